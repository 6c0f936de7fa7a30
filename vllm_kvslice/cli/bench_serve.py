"""`kvslice bench serve` times a server with and without the plugin."""

import argparse
from dataclasses import replace

from vllm_kvslice.bench.replay import Replay
from vllm_kvslice.bench.serve import Comparison
from vllm_kvslice.bench.traffic import MAX_REQUESTS, Traffic
from vllm_kvslice.bench.workloads import LONG, OUTPUT, SHORT, Workload, workloads
from vllm_kvslice.cli import _plot, _traces
from vllm_kvslice.cli._options import add_count, number, whole_number
from vllm_kvslice.cli._output import Status, print_result
from vllm_kvslice.cli._serve_report import print_report, save_plot
from vllm_kvslice.cli._serving import add_vllm_arguments
from vllm_kvslice.cli._traces import MAX_ROUNDS
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import variants

_CUSTOM = "custom"
_CUSTOM_ONLY = ("prefix_tokens", "prefixes", "arrival_rate")
_CUSTOM_OPTIONS = ("concurrency", "requests", *_CUSTOM_ONLY)
_DEFAULT = (*workloads(), "system-prompt")
_NAMES = (*workloads(), *Traffic().workloads(), _CUSTOM)
_MAX_TOKENS = 2**20
_MAX_ROUND_TOKENS = 2**27  # All of a round's prompts are in memory before it starts.
_MIN_RATE = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"{_workloads_help()}\n\n{_traces.FORMATS_HELP}"
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument(
        "--workloads",
        nargs="+",
        type=_workload,
        metavar="NAME[:ROUNDS]",
        help=f"the workloads below, or {_CUSTOM} (default without --trace: {', '.join(_DEFAULT)})",
    )
    add_count(parser, "--rounds", 1, MAX_ROUNDS, "timed runs of each workload on each server", 5)
    add_count(parser, "--long-tokens", 16, _MAX_TOKENS, "scales long prompts and prefixes", LONG)
    add_count(parser, "--short-tokens", 16, _MAX_TOKENS, "scales the short prompts", SHORT)
    add_count(parser, "--output-tokens", 2, _MAX_TOKENS, "scales the outputs", OUTPUT)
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
        help="a server to compare with stock vLLM. Give it variables, and add flags of vllm serve "
        "as vllm='FLAGS'; repeatable (default: the plugin in your environment)",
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
    _traces.add_arguments(parser)
    custom = parser.add_argument_group(
        f"made-up traffic, as the workload '{_CUSTOM}'",
        "This is the workload 'steady' with your own sizes. It also takes\n"
        "--concurrency and --requests.",
    )
    add_count(custom, "--prefix-tokens", 0, _MAX_TOKENS, "length of each prefix (default: 6K)")
    add_count(custom, "--prefixes", 0, MAX_REQUESTS, "number of shared prefixes (default: 4)")
    custom.add_argument(
        "--arrival-rate",
        type=number(_MIN_RATE, MAX_REQUESTS),
        metavar="R",
        help="requests a second, with --concurrency as a cap (default: each when another ends)",
    )
    add_vllm_arguments(parser)


def _workloads_help() -> str:
    lines = ["workloads, at the default lengths:"]
    for name, workload in (workloads() | Traffic().workloads()).items():
        outputs = [n for i, n in enumerate(workload.outputs) if i not in workload.partial]
        lengths = " to ".join(f"{n:,}" for n in sorted({min(outputs), max(outputs)}))
        lines.append(f"  {name:<15}{workload.description} (output: {lengths})")
    return "\n".join(lines)


def _workload(text: str) -> tuple[str, int | None]:
    name, colon, rounds = text.partition(":")
    if name not in _NAMES:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(_NAMES)}")
    return name, whole_number(1, MAX_ROUNDS)(rounds) if colon else None


def run(args: argparse.Namespace) -> int:
    traces = list(_traces.load_all(args))
    replays = [Replay.of(name, trace) for name, _, trace in traces]
    work = [*replays, *_generated_workloads(args)]
    _check(work)
    rounds = [*(args.workloads or []), *((name, count) for name, count, _ in traces)]
    _plot.check(args.plot)
    device = variants.best_device()
    compared = [variants.parse(device, words) for words in args.variant or [["plugin"]]]
    compared.insert(0, variants.baseline(device))
    names = [variant.name for variant in compared]
    if len(set(names)) < len(names):
        raise UserError(f"each variant needs a name of its own, but they are {', '.join(names)}")

    status = Status()
    comparison = Comparison(
        model=args.model,
        device=device,
        variants=compared,
        workloads=work,
        rounds=args.rounds,
        restart=args.restart or device == "hpu",  # A Gaudi card takes only one process.
        vllm_arguments=args.vllm,
        show=status.show,
        record=status.say,
        rounds_of={name: count for name, count in rounds if count},
        only=_restrictions(args.only, names[1:], [workload.name for workload in work]),
    )
    try:
        with status:
            status.say(f"Serving {args.model} on {device} as: {', '.join(names)}")
            for replay in replays:  # A trace that follows its timestamps may take days.
                status.say(f"{replay.name}: {replay.description}")
            comparison.run()
    finally:  # Print what was measured, also after a failure, Ctrl-C or `timeout`.
        if comparison.has_results:
            print_result(args, report := comparison.report(), print_report)
            if args.plot:
                save_plot(report, args.plot)
    return 0


def _generated_workloads(args: argparse.Namespace) -> list[Workload]:
    sizes = args.long_tokens, args.short_tokens, args.output_tokens
    given = {name: value for name in _CUSTOM_OPTIONS if (value := getattr(args, name)) is not None}
    names = [name for name, _ in args.workloads or []]
    if not args.trace:
        names = names + [_CUSTOM] * bool(given) or list(_DEFAULT)
    elif _CUSTOM not in names and given.keys() & _CUSTOM_ONLY:
        raise UserError(
            "--prefix-tokens, --prefixes and --arrival-rate do not apply to a trace. "
            f"To run them beside it, add --workloads {_CUSTOM}"
        )
    traffic = Traffic(*sizes)
    known = workloads(*sizes) | traffic.workloads() | {_CUSTOM: traffic.arrivals(_CUSTOM, **given)}
    work = [known[name] for name in dict.fromkeys(names)]
    return [replace(each, warm=True) for each in work] if args.warm_prefixes else work


def _check(work: list[Workload]) -> None:
    names = [workload.name for workload in work]
    for workload in work:
        if names.count(workload.name) > 1:
            raise UserError(f"two workloads are called {workload.name}: add name=NAME to a --trace")
        if (tokens := sum(workload.prompt_lengths)) > _MAX_ROUND_TOKENS:
            raise UserError(
                f"the prompts of {workload.name} come to {tokens:,} tokens a round, "
                f"and the limit is {_MAX_ROUND_TOKENS:,}. Give fewer --requests"
            )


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
