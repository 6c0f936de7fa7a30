"""`kvslice plan` shows Gaudi's buckets and tiles in this environment. Only --model needs vLLM."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_kvslice.backends.hpu import shapes
from vllm_kvslice.backends.hpu.preview import Preview, shown_strategy
from vllm_kvslice.cli import _plot
from vllm_kvslice.cli._options import add_engine_limits, check_request, whole_number
from vllm_kvslice.errors import UserError
from vllm_kvslice.settings import gaudi_mode, load
from vllm_kvslice.slicing import picture
from vllm_kvslice.slicing.buckets import pad_ladder
from vllm_kvslice.slicing.plan import Plan
from vllm_kvslice.slicing.strategies import server_ladder

_COSTS = {
    "calls": "Calls",
    "masked_calls": "  with a mask",
    "shapes": "  distinct shapes",
    "mask_bytes": "Mask bytes",
    "scores": "Scores a head",
    "masked_scores": "  in masked calls",
}
_PICTURE_WIDTH = 96
_MAX_TOKENS = 2**27


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def number(option: str, low: int, text: str) -> None:
        parser.add_argument(option, type=whole_number(low), metavar="N", help=text)

    parser.epilog = (
        "A hybrid model's server may have other buckets than those listed. The estimate of memory "
        "is for one rank, and leaves out FusedSDPA's own workspace."
    )
    number("--query", 1, "new tokens in the step; without it the buckets are listed")
    number("--context", 0, "tokens that are already cached (default: 0)")
    number("--window", 1, "plan a sliding-window layer (default: --model's window)")
    add_engine_limits(parser)
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the tiles into FILE")
    parser.add_argument(
        "--model", help="show peak attention memory: a config.json, its folder or a hub name"
    )
    number(
        "--tensor-parallel-size", 1, "the number of ranks that share --model's heads (default: 1)"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run --model's own code to read its config"
    )


def run(args: argparse.Namespace) -> int:
    for option in ("block_size", "max_num_batched_tokens", "max_model_len"):
        if getattr(args, option) > _MAX_TOKENS:
            raise UserError(
                f"--{option.replace('_', '-')} {getattr(args, option)} is above the limit of "
                f"{_MAX_TOKENS} (128M)"
            )
    if args.tensor_parallel_size and args.model is None:
        raise UserError("--tensor-parallel-size divides a model's heads, so it needs --model")
    if args.svg:
        _plot.refuse_to_overwrite("--svg", args.svg)
    ranks = args.tensor_parallel_size or 1
    model = None if args.model is None else shapes.read(args.model, ranks, args.trust_remote_code)
    settings, mode = load(), gaudi_mode()
    limits = args.block_size, args.max_num_batched_tokens, args.max_model_len
    if mode.bucketing and not mode.bucket_file:
        ladder = server_ladder(settings, shown_strategy(settings, mode), *limits)
    else:  # The server ignores the bucket variables here, so invalid ones are no error.
        ladder = pad_ladder(settings, *limits)
    preview = Preview(settings, mode, ladder, args.window, model)
    console = Console(markup=False, highlight=False)
    if args.query is None:
        if args.context is not None or args.svg:
            raise UserError("--context and --svg describe a request, so they need --query")
        report = preview.warm_up_report()
        if not args.json:
            _print_buckets(console, report)
    else:
        context = args.context or 0
        check_request(args.query, context, args.max_num_batched_tokens, args.max_model_len)
        step = preview.step(args.query, context)
        report = preview.request_report(step)
        title = f"Request {[1, args.query, context]} pads to {report['padded']}"
        if args.svg:
            _save(args.svg, picture.svg(step.plan, title))
        if not args.json:
            _print_request(console, title, step.plan, report)
    if args.json:
        print(json.dumps(report))
        return 0
    if report["memory"]:
        _print_memory(console, report["memory"])
    for note in report["notes"]:
        console.print(note, soft_wrap=True)  # Unwrapped variables can be copied as one line.
    return 0


def _save(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _print_memory(console: Console, memory: dict[str, Any]) -> None:
    peak, unsliced, inputs = (
        f"{memory[key] / 1e6:,.0f} MB"
        for key in ("peak_bytes", "unsliced_peak_bytes", "input_bytes")
    )
    window = f" and a window of {memory['window']}" if memory["window"] else ""
    console.print(
        f"\nOn one rank, with {memory['query_heads']} query heads and {memory['kv_heads']} KV "
        f"heads of size {memory['head_size']}{window}, attention is estimated to peak at {peak} in "
        f"the bucket {memory['padded']}. Unsliced it would take {unsliced}. Both include {inputs} "
        "of queries, keys and values, but not the weights, the KV cache or FusedSDPA's workspace."
    )


def _slicing_line(report: dict[str, Any]) -> str:
    if report["reason"]:
        return f"Not sliced: {report['reason']}."
    slicing = report["settings"]
    return (
        f"Sliced from {slicing['threshold']} tokens in chunks of {slicing['chunk_size']}, "
        f"graph breaks {'on' if slicing['graph_breaks'] else 'off'}."
    )


def _print_request(console: Console, title: str, plan: Plan, report: dict[str, Any]) -> None:
    console.print(f"{title} (batch, query, context).")
    console.print(_slicing_line(report))
    if report["sliced"]:
        console.print(f"The first {plan.min_context} context positions are proven real.")
    console.print("\nQueries run down, keys across:")
    for row in picture.text_grid(plan, max(min(console.width, _PICTURE_WIDTH), 8)):
        line = Text()
        for kind in row:
            letter, colour, _ = picture.LEGEND[kind] if kind else (" ", None, None)
            line.append(letter, colour and f"black on {colour}")
        line.rstrip()
        console.print(line, no_wrap=True)
    legend, used = Text(), {tile.kind for tile in plan.calls}
    for kind, (letter, colour, meaning) in picture.LEGEND.items():
        if kind in used:
            legend.append(letter, f"black on {colour}").append(f" {meaning}   ")
    console.print(legend, "\n")

    table = Table("A layer", box=None, pad_edge=False)
    sides = {"Sliced": report} if report["sliced"] else {}
    sides["Unsliced"] = report["unsliced"]
    for heading in sides:
        table.add_column(heading, justify="right")
    for key, label in _COSTS.items():
        table.add_row(label, *(f"{side[key]:,}" for side in sides.values()))
    console.print(table)


def _print_buckets(console: Console, report: dict[str, Any]) -> None:
    contexts: dict[int, set[int]] = defaultdict(set)
    longest_query = {}
    for batch, query, context in report["buckets"]:
        contexts[query].add(context)
        longest_query[batch] = query
    if contexts:
        shared = set.intersection(*contexts.values())
        table = Table(show_header=False, box=None, pad_edge=False)
        if list(longest_query) != [1]:
            sizes = (f"{batch} (queries up to {query})" for batch, query in longest_query.items())
            table.add_row("Batch", ", ".join(sizes))
        table.add_row("Query", _joined(contexts))
        table.add_row("Context", _joined(sorted(shared)))
        for query, own in contexts.items():
            if own - shared:
                table.add_row(f"  with {query}", "also " + _joined(sorted(own - shared)))
        console.print(table, "")
    console.print(_slicing_line(report))
    console.print(
        f"{len(report['buckets'])} buckets, {report['sliced_buckets']} of them sliced.\n"
        f"Warm-up compiles {report['tile_shapes']} distinct tile shapes "
        f"({report['tile_shapes_by_mask']} counting each kind of mask)."
    )


def _joined(numbers: Iterable[int]) -> str:
    return " ".join(map(str, numbers))
