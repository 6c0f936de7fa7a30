"""`kvslice bench layer`: sliced prefill and decode attention beside FlashAttention 3."""

import argparse
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from vllm_kvslice.backends.cuda.batch import MAX_DECODES
from vllm_kvslice.cli._figures import as_json
from vllm_kvslice.cli._options import check_heads, require_torch, whole_number
from vllm_kvslice.errors import UserError

_SHAPE = {"--heads": 32, "--kv-heads": 8, "--head-size": 128, "--block-size": 64}
_STEPS = "8K+0 8K+24K 2K+24K 8K+120K 1x320 1x4K 1x32K 8x1-8K 32x320 32x4K 32x1-8K 64x1-2K"
_BLOCK_MULTIPLE, _MAX_HEAD_SIZE = 16, 256


def _step(text: str) -> tuple[str, tuple[int, int, int, int]]:
    """The text, and the fields of a `Step`."""
    positive = whole_number(1)
    if match := re.fullmatch(r"([^+x]+)\+([^+x]+)", text):
        query = whole_number(2)(match[1])
        length = query + whole_number(0)(match[2])
        return text, (1, query, length, length)
    if match := re.fullmatch(r"([^+x]+)x([^+x-]+)(?:-(.+))?", text):
        shortest, longest = sorted(map(positive, (match[2], match[3] or match[2])))
        return text, (positive(match[1]), 1, shortest, longest)
    raise argparse.ArgumentTypeError(f"{text!r} is not a step such as 8K+24K, 32x320 or 32x1-8K")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "steps",
        type=_step,
        nargs="*",
        metavar="STEP",
        help="a prefill QUERY+CONTEXT, or decodes REQUESTSxLENGTH or REQUESTSxSHORTEST-LONGEST "
        f"(default: {_STEPS})",
    )
    for option, default in _SHAPE.items():
        note = f"default: {default}"
        parser.add_argument(option, type=whole_number(1), default=default, metavar="N", help=note)
    parser.add_argument("--fp8", action="store_true", help="an fp8 cache, not bfloat16")
    parser.add_argument(
        "--chunk-size",
        type=whole_number(1),
        nargs="+",
        default=[],
        metavar="N",
        help="chunk sizes to time beside the default",
    )


def run(args: argparse.Namespace) -> int:
    require_torch()
    args.steps = dict(args.steps or map(_step, _STEPS.split()))
    _check(args)
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
        report = _measure(args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    ours = [each for result in report["results"] for each in [*result["figures"].values()][1:]]
    return 0 if all(figure["microseconds"] is not None for figure in ours) else 1


def _check(args: argparse.Namespace) -> None:
    from vllm_kvslice.ops.decode import decode_fits

    check_heads(args.heads, args.kv_heads)
    for option, value in (("--block-size", args.block_size), ("--head-size", args.head_size)):
        if value % _BLOCK_MULTIPLE:
            raise UserError(f"{option} {value} is not a multiple of {_BLOCK_MULTIPLE}")
    if args.head_size > _MAX_HEAD_SIZE:
        raise UserError(f"FlashAttention 3 takes a --head-size of at most {_MAX_HEAD_SIZE}")
    decodes = any(query_len == 1 for _, query_len, _, _ in args.steps.values())
    if decodes and not decode_fits(args.head_size, args.heads // args.kv_heads):
        raise UserError(
            "decode attention takes a --head-size of 64 or 128, and at most 8 heads for each KV "
            "head; name prefill steps only"
        )


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from vllm_kvslice import ops
    from vllm_kvslice.bench import layer
    from vllm_kvslice.tools import device as devices

    device, status = devices.pick("cuda"), ops.extension_status()
    if not status.loaded:
        raise UserError(status.reason)
    if not devices.has_flash_attention_3():
        raise UserError("FlashAttention 3 needs vLLM and a Hopper GPU")
    shape = layer.Shape(args.heads, args.kv_heads, args.head_size, args.block_size, args.fp8)
    results = []
    for name, fields in args.steps.items():
        try:
            figures = layer.measure(shape, layer.Step(*fields), args.chunk_size)
        except torch.OutOfMemoryError:
            raise UserError(f"the step {name} does not fit in the GPU's memory") from None
        results.append({"step": name, "figures": {n: as_json(f) for n, f in figures.items()}})
    return {
        "device": devices.name(device),
        "torch": torch.__version__,
        "shape": asdict(shape),
        "results": results,
    }


def _print(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    console, shape = Console(markup=False, highlight=False), report["shape"]
    console.print(
        f"{report['device']}, torch {report['torch']}; {shape['heads']} heads, "
        f"{shape['kv_heads']} KV heads x {shape['head_size']}, blocks of {shape['block_size']}, "
        f"{'fp8' if shape['fp8'] else 'bfloat16'}"
    )
    table = Table("Step", "Kernel")
    for heading in ("us", "Speed", "Error"):
        table.add_column(heading, justify="right")
    for result in report["results"]:
        stock = next(iter(result["figures"].values()))["microseconds"]
        for name, figure in result["figures"].items():
            time, error = figure["microseconds"], figure["error"]
            table.add_row(
                result["step"],
                name,
                "wrong" if time is None else f"{time:.1f}",
                f"{stock / time:.2f}x" if stock and time else "",
                "NaN" if error is None else f"{error:.4f}",
            )
        table.add_section()
    console.print(table)
    console.print(
        f"A server uses our kernels for up to {MAX_DECODES} decodes, and for prefills that reach "
        "the slicing threshold."
    )
