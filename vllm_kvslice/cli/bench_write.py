"""`kvslice bench write`: the KV-cache write beside its peers and a plain copy."""

import argparse
import json
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from vllm_kvslice import __version__, formats
from vllm_kvslice.bench.write_cases import PRESETS, Case
from vllm_kvslice.cli import _plot
from vllm_kvslice.cli._options import whole_number
from vllm_kvslice.errors import UserError
from vllm_kvslice.limits import BLOCK_MULTIPLE, COMPACT_HEAD_SIZES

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
    case = replace(_DEFAULT, **shape)
    if case.head_size % (16 if case.layout == "paged" else 4):
        raise UserError("--head-size must be a multiple of 4, and of 16 for the paged layout")
    if case.kv_cache_dtype in formats.COMPACT and not (
        case.layout == "flash"
        and case.dtype != "float32"
        and case.head_size in COMPACT_HEAD_SIZES
        and case.block_size % BLOCK_MULTIPLE == 0
    ):
        raise UserError(
            f"{case.kv_cache_dtype} takes the flash layout, a 16-bit --dtype, a --head-size in "
            f"{COMPACT_HEAD_SIZES}, and a --block-size that {BLOCK_MULTIPLE} divides"
        )
    return [replace(case, tokens=tokens) for tokens in args.tokens]


def run(args: argparse.Namespace) -> int:
    from vllm_kvslice.bench import write_report

    cases = _cases(args)
    _plot.check(args.plot)
    if not find_spec("torch"):
        raise UserError("this benchmark needs torch, which is not installed")
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
        report = _measure(cases)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        write_report.print_table(report)
    _plot.save(write_report.save_plot, report, args.plot)
    return int(any(row["writers"]["kvslice"]["status"] != "ok" for row in report["results"]))


def _measure(cases: list[Case]) -> dict[str, Any]:
    import torch
    from rich.console import Console
    from rich.progress import track

    from vllm_kvslice import ops
    from vllm_kvslice.bench import peers, write
    from vllm_kvslice.tools import device

    system = {"GPU": device.name(device.pick("cuda")), "kvslice": __version__}
    if not ops.extension_status().loaded:
        raise UserError(ops.extension_status().reason)
    for package in ("torch", "vllm", "flashinfer-python"):
        with suppress(PackageNotFoundError):
            system[package] = version(package)
    results, too_large = [], []
    for case in track(cases, "Measuring", console=Console(stderr=True), transient=True):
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
