"""`kvslice bench attention`: sliced attention, its peers and its tiles, on any device."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.cli._figures import as_json
from vllm_kvslice.cli._options import (
    add_device,
    check_heads,
    check_request,
    require_torch,
    whole_number,
)

# option: (field, default on an accelerator, default on the CPU)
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
_LONGER = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    for option, (field, usual, on_cpu) in _SIZES.items():
        note = f"default: {usual}" + ("" if usual == on_cpu else f"; on the CPU {on_cpu}")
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
    report = _measure(args)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0 if all(result["correct"] for result in report["results"]) else 1


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    import torch
    from rich.console import Console
    from rich.progress import track

    from vllm_kvslice.bench import attention
    from vllm_kvslice.tools import device as devices

    chosen, device = settings.load(), devices.pick(args.device)
    case = attention.Case(
        dtype=args.dtype,
        **{
            field: getattr(args, field) or (on_cpu if device == "cpu" else usual)
            for field, usual, on_cpu in _SIZES.values()
        },
    )
    check_request(case.query_len, case.context_len, case.max_num_batched_tokens, case.max_model_len)
    check_heads(case.heads, case.kv_heads)
    chunk_sizes = args.chunk_size or [chosen.slicing(case.max_num_batched_tokens).chunk_size]
    repeats = args.repeats or (3 if device == "cpu" else 15)

    request = attention.Request(case, chosen, device)
    longer = attention.Request(case.with_context(_LONGER * case.context_len), chosen, device)
    results = []
    for chunk in track(chunk_sizes, "Measuring", console=Console(stderr=True), transient=True):
        figures = attention.measure(request, request.peers(chunk) | request.sliced(chunk), repeats)
        at_length = attention.measure(
            longer, {attention.PADDED: longer.sliced(chunk)[attention.PADDED]}, min(repeats, 3)
        )
        side, tiles = attention.measure_tiles(request, chunk, repeats)
        # Causal tiles are expected to be wrong on some Gaudi releases, and peers are not ours.
        served = [f for f in figures if f.schedule in (attention.PADDED, attention.TRUE_LENGTHS)]
        results.append(
            {
                "chunk_size": chunk,
                "correct": all(figure.ms is not None for figure in served + at_length),
                "schedules": [as_json(figure) for figure in figures],
                "longer_context": {
                    "context": longer.case.context_len,
                    "full_mask_bytes": longer.full_mask_bytes,
                    **as_json(at_length[0]),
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
