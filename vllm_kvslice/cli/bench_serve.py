"""`kvslice bench serve MODEL`."""

import argparse
import json
from typing import Any

from rich import box
from rich.table import Table

from vllm_kvslice.bench.serve import Comparison
from vllm_kvslice.bench.workloads import workloads
from vllm_kvslice.cli._options import whole_number
from vllm_kvslice.cli._serving import Status, add_vllm_arguments, plain_console
from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import variants
from vllm_kvslice.tools.server import Paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=list(workloads()),
        default=list(workloads()),
        help="default: all",
    )
    for flag, default, low, meaning in (
        ("--rounds", 5, 1, "timed runs of each workload on each server"),
        ("--long-tokens", 32768, 16, "length of the long prompt"),
        ("--short-tokens", 256, 16, "length of the short prompts"),
        ("--output-tokens", 128, 2, "tokens to decode"),
    ):
        meaning += " (default: %(default)s)"
        parser.add_argument(
            flag, type=whole_number(low), default=default, metavar="N", help=meaning
        )
    parser.add_argument(
        "--variant",
        action="append",
        nargs="+",
        metavar=("NAME", "VARIABLE=VALUE"),
        help="a set-up of the plugin to compare; repeatable (default: your environment)",
    )
    parser.add_argument(
        "--restart",
        action="store_true",
        help="run one server at a time, for a model that fills the device; always so on Gaudi",
    )
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device = variants.best_device()
    chosen = [variants.parse(device, words) for words in args.variant or [["plugin"]]]
    chosen.insert(0, variants.baseline(device))
    names = [variant.name for variant in chosen]
    if len(set(names)) < len(names):
        raise UserError(f"each variant needs a name of its own, but they are {', '.join(names)}")
    known = workloads(args.long_tokens, args.short_tokens, args.output_tokens)

    with Status() as status:
        status.say(f"Serving {args.model} on {device} as: {', '.join(names)}")
        report = Comparison(
            model=args.model,
            device=device,
            variants=chosen,
            workloads=[known[name] for name in dict.fromkeys(args.workloads)],
            rounds=args.rounds,
            restart=args.restart or device == "hpu",  # a Gaudi card takes one process
            vllm_arguments=args.vllm,
            show=status.show,
            record=status.say,
        ).run()
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


def print_report(report: dict[str, Any]) -> None:
    table = Table("Workload", "Variant", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("ms", "range", "Speed-up", "range"):
        table.add_column(heading, justify="right", no_wrap=True)
    for workload in report["workloads"]:
        labels = iter([workload["name"], f"({workload['metric']})"])
        for index, (name, result) in enumerate(workload["results"].items()):
            ms, speedup = result["ms"], result["speedup"]
            digits = 3 if ms["median"] < 100 else 0
            cells = [f"{ms['median']:.{digits}f}", f"{ms['min']:.{digits}f}-{ms['max']:.{digits}f}"]
            if index:
                cells += [f"{speedup['median']:.3f}x", f"{speedup['min']:.3f}-{speedup['max']:.3f}"]
            table.add_row(next(labels, ""), name, *cells)

    console = plain_console()
    console.print(
        f"{report['model']} on {report['device']}, vLLM {report['versions']['vllm']}: "
        f"median and range of {report['rounds']} rounds",
        soft_wrap=True,
    )
    console.print(table)
    for workload in report["workloads"]:
        console.print(f"{workload['name']}: {workload['description']}")
    for variant in report["variants"]:
        lines = Paths(**variant["paths"]).lines()
        console.print(f"{variant['name']}: {'; '.join(lines)}", soft_wrap=True)
