"""`kvslice check` reports the set-up and tests this device. It exits with 1 on a failure."""

import argparse
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

from rich.table import Table
from rich.text import Text

from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.cli._options import (
    ENGINE_LIMITS,
    add_device,
    add_engine_limits,
    check_heads,
    require_torch,
    whole_number,
)
from vllm_kvslice.cli._output import plain_console, print_result, with_progress
from vllm_kvslice.cli._serving import add_vllm_arguments
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import server_arguments

_REQUIREMENTS = ("plugin", "kernels", "write", "fusion", "decode", "share", "slice")
_MODEL_OPTIONS = {"--heads": 32, "--kv-heads": 8, "--head-size": 128}
_LIMITS = {option[2:].replace("-", "_"): value for option, value in ENGINE_LIMITS.items()}
_MAX_MODEL_SIZE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without a model, the command judges a plain Llama in bfloat16. A path counts as active if "
        "it may serve any layer, and the requirement 'kernels' needs no GPU. A write must equal "
        "the PyTorch reference exactly. Attention and the fused write may have a relative L2 error "
        "of 0.005 in their worst head or token. That limit is 0.001 for decodes in float16, and "
        "0.02 on Gaudi."
    )
    parser.add_argument(
        "model", nargs="?", help="judge this model's layers: a name on the hub, or a folder"
    )
    add_device(parser)
    add_engine_limits(parser)
    parser.set_defaults(**dict.fromkeys(_LIMITS))  # A model has defaults of its own.
    parser.add_argument(
        "--require",
        nargs="+",
        action="extend",
        default=[],
        choices=_REQUIREMENTS,
        metavar="PATH",
        help=f"exit with 1 unless each of these is active: {', '.join(_REQUIREMENTS)}",
    )
    parser.add_argument(
        "--no-timing",
        action="store_true",
        help="time neither decodes on CUDA nor chunk sizes on Gaudi",
    )
    for option, default in _MODEL_OPTIONS.items():
        note = f"of a layer on one device, in place of a model (default: {default})"
        parser.add_argument(option, type=whole_number(1, _MAX_MODEL_SIZE), metavar="N", help=note)
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_torch()
    from vllm_kvslice.check import report as reports
    from vllm_kvslice.tools import device as devices
    from vllm_kvslice.tools.padded import Case

    flags, layers = _server(args)
    limits = flags.block_size, flags.max_num_batched_tokens, flags.max_model_len
    # Gaudi is timed on the third full step of a long prompt, cut to the model's length if need be.
    query = min(flags.max_num_batched_tokens, max(flags.max_model_len // 2, 1))
    context = min(2 * query, flags.max_model_len - query)
    timed = Case(query, context, flags.heads, flags.kv_heads, flags.head_size, "bfloat16", *limits)
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is for the report.
        report = reports.build(
            devices.pick(args.device),
            flags,
            None if args.no_timing else timed,
            partial(with_progress, description="Checking"),
            args.require,
            layers,
        )
    print_result(args, report, _print)
    return 0 if report["passed"] else 1


def _server(args: argparse.Namespace) -> tuple[Flags, list[dict[str, Any]] | None]:
    """Return the server's flags and its layers. Raise a UserError if it would not start."""
    from vllm_kvslice.check import model, plain_layer
    from vllm_kvslice.explain import memory
    from vllm_kvslice.explain import report as reports

    limits = {name: value for name in _LIMITS if (value := getattr(args, name))}
    heads = {n: value for n in ("heads", "kv_heads", "head_size") if (value := getattr(args, n))}
    sizes: dict[str, Any] = _LIMITS | limits | heads
    flags = Flags(**sizes)
    if args.model and heads:
        raise UserError("a model has heads of its own: leave out --heads, --kv-heads, --head-size")
    check_heads(flags.heads, flags.kv_heads)
    if not args.model:
        if not args.vllm:
            return flags, None
        limits["max_model_len"] = flags.max_model_len
    given = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    with nullcontext(args.model) if args.model else plain_layer.model(flags) as folder:
        server_arguments.check(folder, ())
        try:
            explained = reports.build(folder, None, [*given, *args.vllm], args.device)
        except UserError as error:
            raise UserError(str(error).replace(folder, args.model or "a plain model")) from None
    # If the cache is too small even with no memory reserved for activations, vLLM is certain to
    # stop.
    size = args.model and explained["device"]["memory"]
    if size and (cause := memory.shortage(explained, size, 0)):
        raise UserError(f"the server would not start: {cause}")
    return model.flags_of(explained, flags), explained["layers"]


def _print(report: dict[str, Any]) -> None:
    console = plain_console()

    def section(title: str, rows: list[tuple[str | Text, ...]]) -> None:
        table = Table(show_header=False, box=None)
        for _ in rows[0]:
            table.add_column(overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(Text(title, "bold"), table, "")

    installed = [(name, version) for name, version in report["versions"].items() if version]
    kernels = report["kernels"]
    built_for = ", ".join(kernels["architectures"])
    state = (
        f"loaded, built for {built_for}" if kernels["loaded"] else f"not loaded: {kernels['why']}"
    )
    section("Set-up", [*installed, ("device", report["device"]["name"]), ("CUDA kernels", state)])
    section(
        "Settings",
        [(row["name"], _word(row["value"]), row["source"]) for row in report["settings"]],
    )
    section(
        "Paths", [(path["name"], _word(path["active"]), path["why"]) for path in report["paths"]]
    )
    for times in filter(None, (path["microseconds"] for path in report["paths"])):
        section("Speed", [(str(DecodeTimes(**times)),)])
    verdicts = {True: Text("ok", "green"), False: Text("FAILED", "bold red")}
    section("Checks", [(c["name"], verdicts[c["passed"]], c["detail"]) for c in report["checks"]])
    if report.get("timings"):
        section("Chunk sizes, one layer in eager mode", [_timing(t) for t in report["timings"]])
    failed = sum(not check["passed"] for check in report["checks"])
    total = len(report["checks"])
    console.print(
        f"{failed} of {total} checks failed." if failed else f"All {total} checks passed."
    )
    plugin = report["paths"][0]
    if not plugin["active"]:
        console.print(f"A server here would not use the plugin: {plugin['why']}.", soft_wrap=True)
    for name, why in report["unmet"].items():
        console.print(f"FAILED: {name} is required, but is not active: {why}.", soft_wrap=True)
    for name, value in report.get("export", {}).items():
        console.print(f"export {name}={value}", soft_wrap=True)


def _timing(timing: dict[str, Any]) -> tuple[str, ...]:
    tiles = "causal tiles" if timing["causal_tiles"] else "triangular mask"
    tiles += "" if timing["fine_diagonal"] else ", whole diagonal"
    ms = "wrong" if timing["ms"] is None else f"{timing['ms']:.2f} ms"
    return str(timing["chunk_size"]), tiles, ms


def _word(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)
