"""`kvslice bench attention` times sliced attention, its baselines and its tiles on any device."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from vllm_kvslice.cli._options import (
    add_device,
    check_heads,
    check_request,
    require_torch,
    whole_number,
)
from vllm_kvslice.cli._output import as_json
from vllm_kvslice.errors import UserError
from vllm_kvslice.settings import Settings, load

if TYPE_CHECKING:
    from vllm_kvslice.tools.padded import Case

# Each option maps to its field, its default on an accelerator, and its default on the CPU.
_SIZES = {
    "--query": ("query_len", 9037, 1130),
    "--context": ("context_len", 8832, 2208),
    "--heads": ("heads", 32, 4),
    "--kv-heads": ("kv_heads", 8, 2),
    "--head-size": ("head_size", 128, 64),
    "--block-size": ("block_size", 64, 64),
    "--max-num-batched-tokens": ("max_num_batched_tokens", 16384, 2048),
    "--max-model-len": ("max_model_len", 131072, 131072),
}
_LONG_CONTEXT_FACTOR = 10
_MAX_ELEMENTS = {"cpu": 2**28, "cuda": 2**30, "hpu": 2**30}  # query, keys and values together
_MAX_TILES = 20_000
_MAX_REPEATS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    for option, (field, default, on_cpu) in _SIZES.items():
        note = f"default: {default}" + ("" if default == on_cpu else f"; on the CPU {on_cpu}")
        parser.add_argument(option, dest=field, type=whole_number(1), metavar="N", help=note)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument(
        "--chunk-size",
        type=whole_number(1),
        nargs="+",
        metavar="N",
        help="one or several to compare; default: the server's",
    )
    parser.add_argument("--repeats", type=whole_number(1), metavar="N", help="default: 15; CPU 3")


def run(args: argparse.Namespace) -> int:
    require_torch()
    import torch

    try:
        report = _measure(args)
    except torch.OutOfMemoryError:
        raise UserError(
            "the device ran out of memory: lower --query, --context or --heads"
        ) from None
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0 if all(result["correct"] for result in report["results"]) else 1


def _check_limits(
    case: "Case", settings: Settings, device: str, chunk_size: int, repeats: int
) -> None:
    query, context, _ = case.padded(settings)
    request = f"the longer request, a query of {query} on a context of {context},"
    elements = (query * case.heads + 2 * (context + query) * case.kv_heads) * case.head_size
    if elements > _MAX_ELEMENTS[device]:
        raise UserError(
            f"{request} has {elements:,} input elements, and the limit on this device is "
            f"{_MAX_ELEMENTS[device]:,}: lower the lengths, --heads or --head-size"
        )
    tiles = -(-query // chunk_size) * -(-(context + query) // chunk_size)
    if tiles > _MAX_TILES:
        raise UserError(
            f"{request} has {tiles:,} tiles of {chunk_size}, and the limit is {_MAX_TILES:,}: "
            "raise --chunk-size"
        )
    if repeats > _MAX_REPEATS:
        raise UserError(f"--repeats {repeats} is above the limit of {_MAX_REPEATS}")


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    import torch
    from rich.console import Console
    from rich.progress import track

    from vllm_kvslice.bench import attention
    from vllm_kvslice.tools import device as devices
    from vllm_kvslice.tools.padded import Case

    settings, device = load(), devices.pick(args.device)
    case = Case(
        dtype=args.dtype,
        **{
            field: getattr(args, field) or (on_cpu if device == "cpu" else default)
            for field, default, on_cpu in _SIZES.values()
        },
    )
    check_request(case.query_len, case.context_len, case.max_num_batched_tokens, case.max_model_len)
    check_heads(case.heads, case.kv_heads)
    chunk_sizes = args.chunk_size or [settings.slicing(case.max_num_batched_tokens).chunk_size]
    repeats = args.repeats or (3 if device == "cpu" else 15)
    longer_case = case.with_context(_LONG_CONTEXT_FACTOR * case.context_len)
    _check_limits(longer_case, settings, device, min(chunk_sizes), repeats)

    request, longer = (attention.Request(each, settings, device) for each in (case, longer_case))
    results = []
    for chunk in track(chunk_sizes, "Measuring", console=Console(stderr=True), transient=True):
        figures = attention.measure(request, request.peers(chunk) | request.sliced(chunk), repeats)
        longer_figures = attention.measure(
            longer, {attention.PADDED: longer.sliced(chunk)[attention.PADDED]}, min(repeats, 3)
        )
        side, tiles = attention.measure_tiles(request, chunk, repeats)
        # The exit status ignores the baselines, which are not our code, and causal tiles, which are
        # known to be wrong on some Gaudi releases.
        ours = attention.PADDED, attention.PADDED_WHOLE, attention.TRUE_LENGTHS
        served = [figure for figure in figures if figure.schedule in ours]
        results.append(
            {
                "chunk_size": chunk,
                "correct": all(figure.ms is not None for figure in served + longer_figures),
                "schedules": [as_json(figure) for figure in figures],
                "longer_context": {
                    "context": longer.case.context_len,
                    "full_mask_bytes": longer.full_mask_bytes,
                    **as_json(longer_figures[0]),
                },
                "tiles": {"side": side, "ms": tiles},
            }
        )
    return {
        "device": devices.name(device),
        "torch": torch.__version__,
        "tile_kernel": type(request.kernel).__name__,
        "case": asdict(case),
        "padded": [1, request.query_len, request.context_len],
        "results": results,
    }


def _print(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    console, case = Console(markup=False, highlight=False), report["case"]
    console.print(f"{report['device']}, torch {report['torch']}, {report['tile_kernel']}")
    console.print(
        f"[1, {case['query_len']}, {case['context_len']}] padded to {report['padded']}; "
        f"{case['heads']} heads, {case['kv_heads']} KV heads x {case['head_size']}, {case['dtype']}"
    )
    for result in report["results"]:
        table = Table("Schedule", title=f"Chunk size {result['chunk_size']}")
        for heading in ("ms", "Speed", "Peak MB", "Error"):
            table.add_column(heading, justify="right")
        longer = result["longer_context"]
        for figure in result["schedules"]:
            table.add_row(figure["schedule"], *_cells(figure, result["schedules"][0]["ms"]))
        table.add_section()
        table.add_row(f"{longer['schedule']}, context {longer['context']}", *_cells(longer, None))
        console.print(table)
        tiles = ", ".join(f"{kind} {ms:.3f}" for kind, ms in result["tiles"]["ms"].items())
        console.print(f"One tile of side {result['tiles']['side']}, ms: {tiles}")


def _cells(figure: dict[str, Any], baseline_ms: float | None) -> list[str]:
    ms, peak, error = figure["ms"], figure["peak_bytes"], figure["error"]
    return [
        "wrong" if ms is None else f"{ms:.2f}",
        f"{baseline_ms / ms:.2f}x" if ms and baseline_ms else "",
        "" if peak is None else f"{peak / 1e6:.0f}",
        "NaN" if error is None else f"{error:.4f}",
    ]
