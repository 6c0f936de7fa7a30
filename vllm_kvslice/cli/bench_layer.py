"""`kvslice bench layer` times decode attention and sliced prefill beside FlashAttention."""

import argparse
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import Any

from vllm_kvslice import formats, limits
from vllm_kvslice.bench.layer_steps import SURVEY, Batch, Shape
from vllm_kvslice.cli._options import add_count, check_heads, require_kernels, whole_number
from vllm_kvslice.cli._output import as_json, plain_console, print_result, table
from vllm_kvslice.errors import UserError

_SHAPE = {"--heads": 32, "--kv-heads": 8, "--head-size": 128, "--block-size": 64}
_STEPS = (
    "8K+0 8K+24K 2K+24K 8K+120K 1x320 1x4K 1x32K 8x1-8K 32x320 32x4K 32x1-8K 64x1-2K 32x1-8K:4 "
    "128x1-512@8K"
)
_MAX_SIZE, _MAX_HEADS, _MAX_HEAD_SIZE, _MAX_KEYS = 2**16, 1024, 256, 2**24
_NUMBER = r"([^-+x@:]+)"
_DECODES = re.compile(
    rf"{_NUMBER}x{_NUMBER}(?:-{_NUMBER})?(?:@(?:{_NUMBER}x)?{_NUMBER})?(?::{_NUMBER})?"
)

_Case = tuple[str, Shape, Batch]


def _step(text: str) -> tuple[str, Batch]:
    positive = whole_number(1, _MAX_KEYS)
    if match := re.fullmatch(rf"{_NUMBER}\+{_NUMBER}", text):
        query = whole_number(2, _MAX_KEYS)(match[1])
        length = query + whole_number(0, _MAX_KEYS)(match[2])
        return text, Batch(1, query, length, length, is_decode=False)
    if match := _DECODES.fullmatch(text):
        requests, low, high, prefixes, prefix_len, tokens = match.groups()
        lengths = sorted(map(positive, (low, high or low)))
        shared = positive(prefixes or "1"), positive(prefix_len) if prefix_len else 0
        return text, Batch(
            positive(requests), positive(tokens or "1"), lengths[0], lengths[1], *shared
        )
    examples = "8K+24K, 32x320, 32x1-8K:4 or 128x1-512@8K"
    raise argparse.ArgumentTypeError(f"{text!r} is not a step such as {examples}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "steps",
        type=_step,
        nargs="*",
        metavar="STEP",
        help="a prefill QUERY+CONTEXT, or decodes REQUESTSxKEYS or REQUESTSxFEWEST-MOST; decodes "
        "may add a shared prefix, @KEYS or @PREFIXESxKEYS, and then :TOKENS for each request "
        f"(default: {_STEPS})",
    )
    for option, default in _SHAPE.items():
        add_count(parser, option, 1, _MAX_SIZE, default=default)
    add_count(parser, "--window", 1, _MAX_KEYS, "a sliding window, for decodes")
    cache = parser.add_mutually_exclusive_group()
    cache.add_argument("--fp8", action="store_true", help="an fp8 cache, not bfloat16")
    cache.add_argument(
        "--kv-cache-dtype",
        choices=formats.COMPACT,
        help="a compact cache for our kernels, beside FlashAttention on bfloat16",
    )
    parser.add_argument(
        "--chunk-size",
        type=whole_number(1),
        nargs="+",
        default=[],
        metavar="N",
        help="chunk sizes to time beside the default",
    )
    parser.add_argument(
        "--survey", action="store_true", help="time decodes in the head shapes of many models"
    )


def run(args: argparse.Namespace) -> int:
    args.cases = _cases(args)
    for case in args.cases:
        _check(*case)
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
        report = _measure(args)
    print_result(args, report, _print)
    ours = [each for result in report["results"] for each in [*result["figures"].values()][1:]]
    return 0 if all(figure["microseconds"] is not None for figure in ours) else 1


def _shape(args: argparse.Namespace) -> Shape:
    sizes = args.heads, args.kv_heads, args.head_size, args.block_size
    return Shape(*sizes, args.fp8, args.window, args.kv_cache_dtype)


def _cases(args: argparse.Namespace) -> list[_Case]:
    steps = dict(args.steps or map(_step, () if args.survey else _STEPS.split()))
    cases = [(name, _shape(args), step) for name, step in steps.items()]
    for heads, kv_heads, size, window, names in SURVEY if args.survey else ():
        if window and args.kv_cache_dtype == formats.INT4.name:
            continue  # A server gives such layers another format.
        shape = replace(_shape(args), heads=heads, kv_heads=kv_heads, head_size=size, window=window)
        cases += [(name, shape, step) for name, step in map(_step, names.split())]
    return cases


def _check_format(compact: formats.CacheFormat, shape: Shape) -> None:
    if shape.head_size not in compact.head_sizes:
        raise UserError(f"{compact.name} takes a --head-size in {compact.head_sizes}")
    if shape.block_size % compact.tile_tokens:
        raise UserError(f"{compact.name} takes a --block-size that {compact.tile_tokens} divides")
    if compact.recent_tokens and shape.window:
        raise UserError(f"{compact.name} takes no --window")


def _check(name: str, shape: Shape, step: Batch) -> None:
    check_heads(shape.heads, shape.kv_heads)
    for option, value in (("--block-size", shape.block_size), ("--head-size", shape.head_size)):
        if value % limits.BLOCK_MULTIPLE:
            raise UserError(f"{option} {value} is not a multiple of {limits.BLOCK_MULTIPLE}")
    if shape.head_size > _MAX_HEAD_SIZE and not step.is_decode:
        raise UserError(f"a prefill takes a --head-size of at most {_MAX_HEAD_SIZE}")
    if compact := formats.COMPACT.get(shape.compact or ""):
        _check_format(compact, shape)
    if shape.heads > _MAX_HEADS:
        raise UserError(f"--heads {shape.heads} is above the limit of {_MAX_HEADS}")
    if step.is_decode and not limits.decode_fits(shape.head_size, shape.heads // shape.kv_heads):
        raise UserError(
            f"decode attention takes a --head-size in {tuple(limits.MAX_GROUPS)}, and at most "
            f"{limits.MAX_GROUPS.get(shape.head_size, 32)} heads for each KV head; "
            "name prefill steps only"
        )
    tokens = step.requests * step.query_len
    if step.is_decode and (step.requests > limits.MAX_REQUESTS or tokens > limits.MAX_TOKENS):
        raise UserError(
            f"the step {name} is past the limit of {limits.MAX_REQUESTS} requests and "
            f"{limits.MAX_TOKENS} new tokens"
        )
    if shape.window and not step.is_decode:
        raise UserError(
            f"the prefill {name} is not sliced under a --window; name decode steps only"
        )


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    gpu = require_kernels()
    import torch

    from vllm_kvslice.bench import layer
    from vllm_kvslice.tools.device import has_flash_attention_3

    if not has_flash_attention_3():
        raise UserError("FlashAttention 3 needs vLLM and a Hopper GPU")

    @torch.inference_mode()
    def result(name: str, shape: Shape, step: Batch) -> dict[str, Any]:
        try:
            inputs = layer.Inputs(shape, step)
            figures = inputs.figures(args.chunk_size)
        except torch.OutOfMemoryError:
            raise UserError(f"the step {name} does not fit in the GPU's memory") from None
        return {
            "step": name,
            "shape": asdict(shape),
            "figures": {kernel: as_json(figure) for kernel, figure in figures.items()},
            "limit": inputs.limit(),
            "planner_microseconds": inputs.planner_microseconds() if step.is_decode else None,
        }

    return {
        "device": gpu,
        "torch": torch.__version__,
        "shape": asdict(_shape(args)),
        "copy_bytes_per_second": layer.copy_rate(),
        "results": [result(*case) for case in args.cases],
    }


def _print(report: dict[str, Any]) -> None:
    console, shape = plain_console(), report["shape"]
    console.print(
        f"{report['device']}, torch {report['torch']}; blocks of {shape['block_size']}, "
        f"{shape['compact'] or ('fp8' if shape['fp8'] else 'bfloat16')}"
    )
    rows = table(["Step", "Kernel"], ["us", "Speed", "Of limit", "Error", "Plan, us"])
    for result in report["results"]:
        heads = "{heads}/{kv_heads} x {head_size}".format(**result["shape"])
        window = f", window {result['shape']['window']}" if result["shape"]["window"] else ""
        labels, planner = iter([result["step"], heads + window]), result["planner_microseconds"]
        stock = next(iter(result["figures"].values()))["microseconds"]
        for index, (name, figure) in enumerate(result["figures"].items()):
            time, error = figure["microseconds"], figure["error"]
            rows.add_row(
                next(labels, ""),
                name,
                "wrong" if time is None else f"{time:.1f}",
                f"{stock / time:.2f}x" if stock and time else "",
                f"{result['limit']['microseconds'] / time:.0%}" if time else "",
                "NaN" if error is None else f"{error:.4f}",
                f"{planner:.1f}" if index and planner else "",
            )
        rows.add_section()
    console.print(rows)
    console.print(
        "The limit is the time to read the step's distinct bytes at a copy's rate, or the tensor "
        "cores' time if that is longer. The plan is made once a step, for all layers."
    )
