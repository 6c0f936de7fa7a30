"""`kvslice eval` scores stock vLLM and the plugin with lm-eval, and gives a verdict."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_kvslice import backends, formats, metrics, settings
from vllm_kvslice.backends import recent
from vllm_kvslice.cli._options import add_count
from vllm_kvslice.cli._output import Status, plain_console, print_result, table
from vllm_kvslice.cli._serving import add_vllm_arguments, describe
from vllm_kvslice.errors import UserError
from vllm_kvslice.evaluation import compare, problems, verdict
from vllm_kvslice.servers import server_arguments, variants
from vllm_kvslice.servers.server import Server, serve

# Prompts must exceed the slicing threshold, which is 8,192 tokens, or 2,048 on the CPU platform.
_CPU_SHOTS = 16
_CONTEXT_TOKENS, _CPU_CONTEXT_TOKENS = 12000, 3000
_DOCUMENTS = 50
_MAX_RETRIEVAL_TOKENS = 2**25  # All the documents are in memory before the first is sent.
_CONCURRENCY = 16
_CACHE_TYPE = "--kv-cache-dtype"
_NOISE_QUESTIONS = 64
_SENTENCES = {
    verdict.IDENTICAL: "PASS. The answers and their logprobs are identical.",
    verdict.ROUNDING: "PASS. The answers are as good: they differ by no more than rounding.",
    verdict.UNKNOWN: "NONE. The servers gave no logprobs to compare.",
    verdict.DIFFERENT: "FAIL. The answers differ by more than rounding explains.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder")
    tasks = list(compare.TASKS)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks, help="default: all")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="holds test.jsonl and train.jsonl in GSM8K's format (default: the hub's GSM8K)",
    )
    context = f"for retrieval (default: {_CONTEXT_TOKENS}; {_CPU_CONTEXT_TOKENS} on a CPU)"
    shots = f"worked examples in manyshot and shared (default: 64; {_CPU_SHOTS} on a CPU)"
    add_count(parser, "--limit", 1, 100_000, "questions of each task (default: all)")
    add_count(parser, "--shots", 1, 1024, shots)
    add_count(parser, "--context-tokens", 1, 2**20, context)
    add_count(parser, "--concurrency", 1, 1024, "requests at once", _CONCURRENCY)
    parser.add_argument(
        _CACHE_TYPE,
        metavar="NAME",
        help="give only the plugin's server this cache, to compare it with stock's default one",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also exit with 1 if there is no verdict, or an option that is on has never run",
    )
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not find_spec("lm_eval"):
        raise UserError("lm-eval is not installed: pip install lm-eval")
    if args.data:
        problems.read_splits(args.data)  # Report a bad file before the slow imports.
    server_arguments.check(args.model, args.vllm)
    with redirect_stdout(sys.stderr), Status() as status:  # stdout is only for the result.
        report = _evaluate(args, status)
    print_result(args, report, print_report)
    judged = report["verdict"]
    is_proven = judged["passed"] and not judged["never_ran"]
    return int(judged["result"] == verdict.DIFFERENT or (args.strict and not is_proven))


def _evaluate(args: argparse.Namespace, status: Status) -> dict[str, Any]:
    device = variants.best_device()
    baseline, plugin = variants.baseline(device), variants.plugin(device)
    if args.kv_cache_dtype:
        _check_cache_type(args.kv_cache_dtype, device, args.vllm)
        plugin = replace(plugin, arguments=(f"{_CACHE_TYPE}={args.kv_cache_dtype}",))
    tasks = _load_tasks(args, device, status)
    other_concurrency = 1 if args.concurrency > 1 else _CONCURRENCY

    @contextmanager
    def running(variant: variants.Variant) -> Iterator[Server]:
        with serve(args.model, [*args.vllm, *variant.arguments], variant.environment) as server:
            status.say(f"{variant.name}: starting vllm serve with {args.model} on {device}")
            server.wait_until_ready(status.show)
            variant.check(server.paths())
            yield server

    def score(
        server: Server, label: str, limit: int | None, concurrency: int
    ) -> dict[str, compare.Outcome]:
        outcomes = {}
        for name, task in tasks.items():
            status.say(f"{label}: {name}, {concurrency} at once")
            salt = f"{concurrency} at once"  # The second run must not reuse the first's cache.
            outcomes[name] = compare.score(server, task, limit, concurrency, salt, status.show)
        return outcomes

    with running(baseline) as server:
        before = score(server, baseline.name, args.limit, args.concurrency)
        few = min(args.limit or _NOISE_QUESTIONS, _NOISE_QUESTIONS)
        again = score(server, baseline.name, few, other_concurrency)
        precision, baseline_paths = verdict.precision_of(server), server.paths()
    tolerance = _tolerance(args.kv_cache_dtype) if args.kv_cache_dtype else precision
    with running(plugin) as server:
        after = score(server, plugin.name, args.limit, args.concurrency)
        paths = server.paths()
    judged = {
        name: compare.side_by_side({baseline.name: before[name], plugin.name: after[name]})
        | verdict.judge_task(before[name], again[name], after[name], tolerance)
        for name in tasks
    }
    return {
        "model": args.model,
        "device": device,
        "precision": precision,
        "tolerance": tolerance,
        "slicing_ran": metrics.SLICE in paths.ran,
        "variants": [baseline.describe(baseline_paths), plugin.describe(paths)],
        "tasks": judged,
        "verdict": verdict.overall(judged, paths),
    }


def _tolerance(cache_type: str) -> str:
    """Return the precision to which another cache type is held. The smallest ones rival fp8."""
    compact = formats.COMPACT.get(cache_type)
    return "fp8" if compact and compact.value_bits < formats.FP8_E4M3.value_bits else "bfloat16"


def _check_cache_type(name: str, device: str, flags: list[str]) -> None:
    """Refuse a bad type now, since the plugin's server starts only after the baseline's run."""
    if server_arguments.values(flags, _CACHE_TYPE):
        raise UserError(f"give {_CACHE_TYPE} before --vllm for the plugin, or after it for both")
    if name.startswith("kvslice") and name not in formats.COMPACT:
        raise UserError(f"{_CACHE_TYPE} {name} is none of {', '.join(formats.COMPACT)}")
    if name in formats.COMPACT and device == "hpu":
        raise UserError(f"{name} needs CUDA or {settings.CPU}=1")
    if name not in ("auto", *formats.COMPACT) and device == "cpu":
        raise UserError(f"the CPU platform has no {name} cache, only {', '.join(formats.COMPACT)}")
    if name in formats.COMPACT and backends.vllm_release() < backends.COMPACT_VLLM:
        raise UserError(f"{name} needs vLLM 0.35 or later")
    if recent.keeps_recent_tokens(name) and backends.vllm_release() < recent.OLDEST_VLLM:
        raise UserError(f"{name} needs vLLM 0.36 or later")


def _load_tasks(args: argparse.Namespace, device: str, status: Status) -> dict[str, Any]:
    on_cpu = device == "cpu"
    shots = args.shots or (_CPU_SHOTS if on_cpu else None)
    context = args.context_tokens or (_CPU_CONTEXT_TOKENS if on_cpu else _CONTEXT_TOKENS)
    documents = args.limit or _DOCUMENTS
    if "retrieval" in args.tasks and context * documents > _MAX_RETRIEVAL_TOKENS:
        raise UserError(
            f"retrieval would write {documents:,} documents of {context:,} tokens, and the limit "
            f"is {_MAX_RETRIEVAL_TOKENS:,} tokens in all: lower --limit or --context-tokens"
        )
    status.say("Loading the tasks")
    options = {"context_tokens": context, "documents": documents}
    options |= {"data": str(args.data)} if args.data else {}
    return {
        name: compare.load_task(name, options, shots if name in ("manyshot", "shared") else None)
        for name in args.tasks
    }


def print_report(report: dict[str, Any]) -> None:
    def cell(score: dict[str, float | None]) -> str:
        error = score["stderr"]
        return f"{score['score']:.4f}" + ("" if error is None else f" ± {error:.4f}")

    rows = table(["Task", "Variant", "Strict", "Flexible"], [])
    lines: list[str] = []
    for name, task in report["tasks"].items():
        for index, (variant, scores) in enumerate(task["scores"].items()):
            rows.add_row("" if index else name, variant, *map(cell, scores.values()))
        lines += _task_lines(name, task, report["variants"][0]["name"])
    for variant in report["variants"]:
        lines += describe(variant)
    lines.append("Slicing ran." if report["slicing_ran"] else "Slicing did not run.")

    judged = report["verdict"]
    lines.append("")
    if (divergence := judged["kl_divergence"]) is not None:
        lines.append(f"KL divergence from the baseline, on the likeliest tokens: {divergence:.2g}")
    if report["tolerance"] != report["precision"]:
        rival = "an fp8 cache" if report["tolerance"] == "fp8" else report["tolerance"]
        lines.append(f"The plugin's cache is judged by the tolerance of {rival}.")
    lines.append(f"Verdict: {_SENTENCES[judged['result']]}")
    lines += (f"  {fault}" for fault in judged["faults"])
    lines.append(f"Paths that it covers: {', '.join(judged['covers']) or 'none'}")
    if judged["never_ran"]:
        lines.append(f"Switched on but never ran, so not covered: {', '.join(judged['never_ran'])}")
    console = plain_console()
    console.print(f"{report['model']} on {report['device']}, {report['precision']}", soft_wrap=True)
    console.print(rows)
    console.print("\n".join(lines), soft_wrap=True)


def _task_lines(name: str, task: Mapping[str, Any], baseline: str) -> Iterator[str]:
    def differing(pair: Mapping[str, Any]) -> str:
        return (
            f"{len(pair['different_answers'])} of {pair['questions']} answers differ, "
            f"and {len(pair['different_texts'])} of the full texts"
        )

    noise, logprobs = task["noise"], task["logprobs"]
    yield f"{name}: {differing(task)}"
    yield (
        f"  Logprobs: they differ by {logprobs['mean_difference']:.2g} on average over "
        f"{logprobs['tokens']:,} tokens, and the limit is {logprobs['limit']:.2g}"
    )
    if forks := logprobs["partings"]:
        ties = sum(fork["near_tie"] for fork in forks)
        yield f"  Diverged: {ties} of {len(forks)} at a near tie"
    yield "  Scores:   " + "; ".join(
        f"{kind} lost {test['lost']} and won {test['won']} (p = {test['p']:.2g})"
        for kind, test in task["paired"].items()
    )
    if noise["tokens_moved"]:
        yield (
            f"  Noise:    for {baseline} against itself under other batching, {differing(noise)}; "
            f"logprobs differ by {noise['mean_difference']:.2g}"
        )
    else:
        yield (
            f"  Noise:    another batch size does not change {baseline}'s logprobs, "
            f"so the limit is the usual one for {logprobs['precision']}"
        )
