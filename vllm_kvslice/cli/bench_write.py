"""`kvslice bench write` times the KV-cache write beside its peers and a plain copy."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vllm_kvslice import __version__, formats
from vllm_kvslice.bench.write_cases import PRESETS, Case
from vllm_kvslice.cli import _plot
from vllm_kvslice.cli._options import require_kernels, whole_number
from vllm_kvslice.cli._output import plain_console, print_result, table, with_progress
from vllm_kvslice.errors import UserError
from vllm_kvslice.limits import MAX_REQUESTS
from vllm_kvslice.tools.attachment import version

_DEFAULT = Case("flash", 0, "run")
_SHAPE = {
    "layout": ("flash", "flash-split", "paged"),
    "slots": ("run", "offset", "scatter"),
    "heads": None,
    "head_size": None,
    "block_size": None,
    "dtype": ("bfloat16", "float16", "float32"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e5m2", *formats.COMPACT),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--preset", choices=PRESETS, nargs="+", help="default: models")
    which.add_argument(
        "--tokens", type=whole_number(1), nargs="+", metavar="N", help="measure your own shape"
    )
    _plot.add_argument(parser)
    shape = parser.add_argument_group("your own shape, with --tokens")
    for name, choices in _SHAPE.items():
        kind: dict[str, Any] = {"choices": choices} if choices else {"type": whole_number(1)}
        note = f"default: {getattr(_DEFAULT, name)}"
        shape.add_argument(f"--{name.replace('_', '-')}", help=note, **kind)


def _cases(args: argparse.Namespace) -> list[Case]:
    shape = {name: getattr(args, name) for name in _SHAPE if getattr(args, name)}
    if not args.tokens:
        if shape:
            raise UserError(f"--{next(iter(shape)).replace('_', '-')} needs --tokens")
        return [case for preset in args.preset or ["models"] for case in PRESETS[preset]()]
    compact = formats.COMPACT.get(args.kv_cache_dtype)
    default = replace(_DEFAULT, block_size=compact.tile_tokens) if compact else _DEFAULT
    case = replace(default, **shape)
    if case.head_size % (16 if case.layout == "paged" else 4):
        raise UserError("--head-size must be a multiple of 4, and of 16 for the paged layout")
    if compact and not (
        case.layout == "flash"
        and case.dtype != "float32"
        and case.head_size in compact.head_sizes
        and case.block_size % compact.tile_tokens == 0
    ):
        raise UserError(
            f"{case.kv_cache_dtype} takes the flash layout, a 16-bit --dtype, a --head-size in "
            f"{compact.head_sizes}, and a --block-size that {compact.tile_tokens} divides"
        )
    if compact is formats.INT4 and case.slots == "scatter" and max(args.tokens) > MAX_REQUESTS:
        raise UserError(f"{compact.name} takes at most {MAX_REQUESTS} scattered --tokens")
    return [replace(case, tokens=tokens) for tokens in args.tokens]


def run(args: argparse.Namespace) -> int:
    cases = _cases(args)
    _plot.check(args.plot)
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
        report = _measure(cases)
    print_result(args, report, _print)
    if args.plot:
        _save_plot(report, args.plot)
    return int(any(row["writers"]["kvslice"]["status"] != "ok" for row in report["results"]))


def _measure(cases: list[Case]) -> dict[str, Any]:
    system = {"GPU": require_kernels(), "kvslice": __version__}
    system |= {name: v for name in ("torch", "vllm", "flashinfer-python") if (v := version(name))}
    import torch

    from vllm_kvslice.bench import peers, write

    results, too_large = [], []
    for case in with_progress(cases):
        try:
            timings = write.measure(case, peers.installed(case.layout == "paged"))
        except torch.OutOfMemoryError:
            too_large.append(asdict(case))
            continue
        writers = {name: asdict(timing) for name, timing in timings.items()}
        results.append({"case": asdict(case), "writers": writers})
    if not results:
        raise UserError("no case fits in this GPU's free memory")
    return {"system": system, "results": results, "out_of_memory": too_large}


def _label(case: dict[str, Any]) -> str:
    stored = "" if case["kv_cache_dtype"] == "auto" else f" to {case['kv_cache_dtype']}"
    form = "{layout} {heads}x{head_size} block {block_size} {dtype}{stored}, {tokens} {slots}"
    return form.format(**case, stored=stored)


def _cell(timing: dict[str, Any], ours: dict[str, Any]) -> str:
    if (time := timing["microseconds"]) is None:
        return timing["status"].partition(":")[0]
    if timing is ours or ours["microseconds"] is None:
        return f"{time:.2f}"
    return f"{time:.2f} ({time / ours['microseconds']:.2f}x)"


def _print(report: dict[str, Any]) -> None:
    names = list(dict.fromkeys(name for row in report["results"] for name in row["writers"]))
    rows, notes = table(["Case"], names), ["Times are microseconds a call, and ratios to ours."]
    for row in report["results"]:
        timings = row["writers"]
        cells = {name: _cell(timing, timings["kvslice"]) for name, timing in timings.items()}
        rows.add_row(_label(row["case"]), *(cells.get(name, "") for name in names))
        notes += (f"{name}, {t['status']}" for name, t in timings.items() if ":" in t["status"])
    notes += (f"Skipped for lack of GPU memory: {_label(case)}" for case in report["out_of_memory"])
    console = plain_console()
    if not console.is_terminal:
        console.width = 160
    console.print(", ".join(f"{name} {value}" for name, value in report["system"].items()))
    console.print(rows, *dict.fromkeys(notes), sep="\n")


def _save_plot(report: dict[str, Any], path: Path) -> None:
    rows = []
    for row in report["results"]:
        copy = row["writers"]["copy"]["microseconds"]
        bars = {
            name: copy / each["microseconds"] if each["microseconds"] else f"{name}: wrong bytes"
            for name, each in row["writers"].items()
            if name != "copy" and each["status"] in ("ok", "wrong")
        }
        rows.append((_label(row["case"]), bars))
    _plot.save_bars(path, report["system"]["GPU"], "Speed relative to a plain copy", "copy", rows)
