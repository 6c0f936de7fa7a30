"""`kvslice eval MODEL`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from vllm_kvslice.cli._options import whole_number
from vllm_kvslice.cli._serving import Status, add_vllm_arguments, plain_console
from vllm_kvslice.errors import UserError
from vllm_kvslice.evaluation import compare, problems
from vllm_kvslice.tools import variants
from vllm_kvslice.tools.server import Paths, serve

# The task files aim past a threshold of 8,192 tokens. The CPU platform's is 2,048.
_CPU_SHOTS = 16
_CPU_CONTEXT_TOKENS = 3000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=list(compare.TASKS),
        default=list(compare.TASKS),
        help="default: all",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="holds test.jsonl and train.jsonl in GSM8K's format (default: the hub's GSM8K)",
    )
    for flag, default, meaning in (
        ("--limit", None, "questions of each task (default: all)"),
        ("--shots", None, f"worked examples in manyshot (default: 64; {_CPU_SHOTS} on a CPU)"),
        ("--context-tokens", None, f"for retrieval (default: 12000; CPU {_CPU_CONTEXT_TOKENS})"),
        ("--concurrency", 16, "requests at once; 1 rules out batching noise (default: 16)"),
    ):
        parser.add_argument(flag, type=whole_number(1), default=default, metavar="N", help=meaning)
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not all(find_spec(name) for name in ("lm_eval", "tenacity")):
        raise UserError("lm-eval is not installed: pip install 'lm-eval[api]'")
    if args.data:
        problems.read_splits(args.data)  # before the slow imports
    with redirect_stdout(sys.stderr):  # stdout is for the result
        report = _evaluate(args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


def _evaluate(args: argparse.Namespace) -> dict[str, Any]:
    device = variants.best_device()
    pair = (variants.baseline(device), variants.plugin(device))
    with Status() as status:
        status.say("Loading the tasks")
        tasks = _load_tasks(args, device)

    outcomes: dict[str, dict[str, compare.Outcome]] = {name: {} for name in tasks}
    described = []
    for variant in pair:
        with serve(args.model, args.vllm, variant.environment) as server:
            with Status() as status:
                status.say(f"{variant.name}: starting vllm serve with {args.model} on {device}")
                server.wait_until_ready(status.show)
            variant.check(server.paths())
            for name, task in tasks.items():
                status.say(f"{variant.name}: {name}")  # lm-eval draws its own progress bar
                outcome = compare.score(server, task, args.limit, args.concurrency)
                outcomes[name][variant.name] = outcome
            described.append({**asdict(variant), "paths": asdict(server.paths())})
    return {
        "model": args.model,
        "device": device,
        "slicing_ran": described[-1]["paths"]["first_slice"] is not None,
        "variants": described,
        "tasks": {name: compare.side_by_side(both) for name, both in outcomes.items()},
    }


def _load_tasks(args: argparse.Namespace, device: str) -> dict[str, Any]:
    on_cpu = device == "cpu"
    shots = args.shots or (_CPU_SHOTS if on_cpu else None)
    options = {
        "data": args.data and str(args.data),
        "context_tokens": args.context_tokens or (_CPU_CONTEXT_TOKENS if on_cpu else None),
        "documents": args.limit,
    }
    given = {name: value for name, value in options.items() if value}
    return {
        name: compare.load_task(name, given, shots if name == "manyshot" else None)
        for name in args.tasks
    }


def print_report(report: dict[str, Any]) -> None:
    def cell(score: dict[str, float | None]) -> str:
        error = score["stderr"]
        return f"{score['score']:.4f}" + ("" if error is None else f" ± {error:.4f}")

    table = Table("Task", "Variant", "Strict", "Flexible", box=box.SIMPLE_HEAD, pad_edge=False)
    lines = []
    for name, task in report["tasks"].items():
        for index, (variant, scores) in enumerate(task["scores"].items()):
            table.add_row("" if index else name, variant, *map(cell, scores.values()))
        lines.append(
            f"{name}: {len(task['different_answers'])} of {task['questions']} answers differ, "
            f"and {len(task['different_texts'])} of the full texts"
        )
    for variant in report["variants"]:
        lines.append(f"{variant['name']}: {'; '.join(Paths(**variant['paths']).lines())}")
    lines.append(
        "Slicing ran."
        if report["slicing_ran"]
        else "Slicing did not run, so these scores say nothing about it."
    )
    console = plain_console()
    console.print(f"{report['model']} on {report['device']}", soft_wrap=True)
    console.print(table)
    console.print("\n".join(lines), soft_wrap=True)
