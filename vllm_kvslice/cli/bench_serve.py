"""`kvslice bench serve MODEL`."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rich import box
from rich.table import Table

from vllm_kvslice.bench.serve import Comparison
from vllm_kvslice.bench.serve_plot import save_plot
from vllm_kvslice.bench.traffic import MAX_CONCURRENCY, MAX_REQUESTS, Traffic
from vllm_kvslice.bench.workloads import LONG, OUTPUT, SHORT, Workload, workloads
from vllm_kvslice.cli import _plot
from vllm_kvslice.cli._options import whole_number
from vllm_kvslice.cli._serving import Status, add_vllm_arguments, describe, plain_console
from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import variants

_CUSTOM = "custom"
_CUSTOM_OPTIONS = ("concurrency", "prefix_tokens", "prefixes", "arrival_rate", "requests")
_NAMES = (*workloads(), *Traffic().workloads(), _CUSTOM)
_MAX_ROUNDS = 1000
_MAX_TOKENS = 2**20
_MAX_ROUND_TOKENS = 2**27  # all of a round's prompts are in memory before it starts
_MIN_RATE = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument(
        "--workloads",
        nargs="+",
        type=_workload,
        metavar="NAME[:ROUNDS]",
        help=f"of {', '.join(_NAMES)} (default: the first {len(workloads())})",
    )
    for flag, default, low, high, meaning in (
        ("--rounds", 5, 1, _MAX_ROUNDS, "timed runs of each workload on each server"),
        ("--long-tokens", LONG, 16, _MAX_TOKENS, "scales the long prompts and the prefixes"),
        ("--short-tokens", SHORT, 16, _MAX_TOKENS, "scales the short prompts"),
        ("--output-tokens", OUTPUT, 2, _MAX_TOKENS, "scales the outputs"),
    ):
        meaning += " (default: %(default)s)"
        parser.add_argument(
            flag, type=whole_number(low, high), default=default, metavar="N", help=meaning
        )
    parser.add_argument(
        "--warm-prefixes",
        action="store_true",
        help="put the prefix of system-prompt and document in the cache before the clock starts",
    )
    parser.add_argument(
        "--variant",
        action="append",
        nargs="+",
        metavar=("NAME", "VARIABLE=VALUE"),
        help="a set-up of the plugin to compare; repeatable (default: your environment)",
    )
    parser.add_argument(
        "--only",
        action="append",
        nargs="+",
        default=[],
        metavar=("VARIANT", "WORKLOAD"),
        help="give a variant these workloads and no others; repeatable",
    )
    parser.add_argument(
        "--restart",
        action="store_true",
        help="run one server at a time, for a model that fills the device; always so on Gaudi",
    )
    _plot.add_argument(parser)
    custom = parser.add_argument_group(f"your own traffic, as the workload '{_CUSTOM}'")
    for flag, low, high, meaning in (
        ("--concurrency", 1, MAX_CONCURRENCY, "requests in flight (default: 160)"),
        ("--prefix-tokens", 0, _MAX_TOKENS, "length of each shared prefix (default: 6K)"),
        ("--prefixes", 0, MAX_REQUESTS, "number of shared prefixes (default: 4)"),
        ("--requests", 1, MAX_REQUESTS, "in a round (default: one batch, or 10 s of arrivals)"),
    ):
        custom.add_argument(flag, type=whole_number(low, high), metavar="N", help=meaning)
    custom.add_argument(
        "--arrival-rate",
        type=_rate,
        metavar="R",
        help="requests a second, with --concurrency as a cap (default: each when another ends)",
    )
    add_vllm_arguments(parser)


def _workload(text: str) -> tuple[str, int | None]:
    name, colon, rounds = text.partition(":")
    if name not in _NAMES:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(_NAMES)}")
    return name, whole_number(1, _MAX_ROUNDS)(rounds) if colon else None


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not _MIN_RATE <= rate <= MAX_REQUESTS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number from {_MIN_RATE} to {MAX_REQUESTS}"
        )
    return rate


def run(args: argparse.Namespace) -> int:
    work = _chosen_workloads(args)
    _plot.check(args.plot)
    device = variants.best_device()
    chosen = [variants.parse(device, words) for words in args.variant or [["plugin"]]]
    chosen.insert(0, variants.baseline(device))
    names = [variant.name for variant in chosen]
    if len(set(names)) < len(names):
        raise UserError(f"each variant needs a name of its own, but they are {', '.join(names)}")

    status = Status()
    comparison = Comparison(
        model=args.model,
        device=device,
        variants=chosen,
        workloads=work,
        rounds=args.rounds,
        restart=args.restart or device == "hpu",  # a Gaudi card takes one process
        vllm_arguments=args.vllm,
        show=status.show,
        record=status.say,
        rounds_of={name: rounds for name, rounds in args.workloads or [] if rounds},
        only=_restrictions(args.only, names[1:], [workload.name for workload in work]),
    )
    try:
        with status:
            status.say(f"Serving {args.model} on {device} as: {', '.join(names)}")
            comparison.run()
    finally:  # what was measured outlives a failure, Ctrl-C and `timeout`
        if comparison.has_results:
            report = comparison.report()
            if args.json:
                print(json.dumps(report, indent=2))
            else:
                print_report(report)
            _plot.save(save_plot, report, args.plot)
    return 0


def _chosen_workloads(args: argparse.Namespace) -> list[Workload]:
    sizes = args.long_tokens, args.short_tokens, args.output_tokens
    given = {name: value for name in _CUSTOM_OPTIONS if (value := getattr(args, name)) is not None}
    names = [name for name, _ in args.workloads or []] + [_CUSTOM] * bool(given)
    traffic = Traffic(*sizes)
    known = workloads(*sizes) | traffic.workloads() | {_CUSTOM: traffic.arrivals(_CUSTOM, **given)}
    work = [known[name] for name in dict.fromkeys(names or workloads())]
    for workload in work:
        if (tokens := sum(workload.prompt_lengths)) > _MAX_ROUND_TOKENS:
            raise UserError(
                f"the prompts of {workload.name} come to {tokens:,} tokens a round, "
                f"and the limit is {_MAX_ROUND_TOKENS:,}"
            )
    return [replace(each, warm=True) for each in work] if args.warm_prefixes else work


def _restrictions(only: list[list[str]], names: list[str], work: list[str]) -> dict[str, list[str]]:
    restricted: dict[str, list[str]] = {}
    for name, *wanted in only:
        if name not in names or not wanted or not set(wanted) <= set(work):
            raise UserError(
                f"--only takes a variant ({', '.join(names)}) "
                f"and then its workloads ({', '.join(work)})"
            )
        restricted.setdefault(name, []).extend(wanted)
    for workload in work:
        if not any(workload in restricted.get(name, work) for name in names):
            raise UserError(f"--only leaves no variant to run {workload}")
    return restricted


def print_report(report: dict[str, Any]) -> None:
    speed = _table("Rounds", "ms", "Speed-up", "Interval")
    service = _table("Tokens/s", "First token", "Per token", "Request")
    notes = []
    for workload in report["workloads"]:
        notes.append(f"{workload['name']}: {workload['description']}")
        labels = [workload["name"], f"({workload['metric']})"]
        for index, (name, result) in enumerate(workload["results"].items()):
            cells = [str(len(result["ms"]["rounds"])), _ms(result["ms"]["median"])]
            cells += _speedup(result["speedup"]) if index else []
            speed.add_row(labels[index] if index < len(labels) else "", name, *cells)
            service.add_row("" if index else workload["name"], name, *_service(result))
            notes += (f"  {name}: {note}" for note in _notes(result))
    for variant in report["variants"]:
        notes += describe(variant)
    notes += (f"Warning: {warning}" for warning in report["warnings"])
    notes += (f"Failed: {failure}" for failure in report["failures"])

    console = plain_console()
    title = f"{report['model']} on {report['device']}, vLLM {report['versions']['vllm']}"
    console.print(f"{title}: medians, and the speed-up's confidence interval", soft_wrap=True)
    console.print(speed)
    console.print("Output tokens a second, and latencies in ms as median / p99")
    console.print(service)
    console.print("\n".join(notes), soft_wrap=True)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Workload", "Variant", *headings):
        table.add_column(
            heading, justify="right" if heading in headings else "left", overflow="fold"
        )
    return table


def _ms(value: float) -> str:
    return f"{value:.{3 if value < 100 else 0}f}"


def _speedup(speedup: Mapping[str, Any]) -> list[str]:
    low, high, confidence = (speedup["interval"][key] for key in ("low", "high", "confidence"))
    interval = f"{low:.3f}-{high:.3f} ({math.floor(confidence * 100)}%)" if confidence else ""
    return [f"{speedup['median']:.3f}x", interval]


def _service(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"{result['tokens_per_second']:.0f}"
    for kind, digits in (("first_token", 0), ("per_token", 1), ("request", 0)):
        ms = result["latency_ms"].get(kind)
        yield f"{ms['median']:.{digits}f} / {ms['p99']:.{digits}f}" if ms else ""


def _notes(result: Mapping[str, Any]) -> Iterator[str]:
    for other, speedup in result["speedup_over"].items():
        yield f"against {other}: {' '.join(_speedup(speedup))}"
    counters = result["counters"]
    if counters["preemptions"]:
        yield f"{counters['preemptions']:,.0f} preemptions"
    if drafted := counters["draft_tokens"]:
        yield f"{counters['accepted_tokens']:,.0f} of {drafted:,.0f} draft tokens were accepted"
    keys = counters["kv_tokens"]
    if 0 < keys.get("read", 0) < keys.get("attended", 0):
        yield f"decodes attended to {keys['attended'] / keys['read']:.1f}x the keys that they read"
