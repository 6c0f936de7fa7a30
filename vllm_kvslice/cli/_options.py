"""This module defines and checks the options that several subcommands share."""

import argparse
import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError

_DEVICES = ("cpu", "cuda", "hpu")
ENGINE_LIMITS = {"--block-size": 128, "--max-num-batched-tokens": 8192, "--max-model-len": 131072}


def whole_number(low: int, high: int | None = None) -> Callable[[str], int]:
    """Return an argparse type that reads numbers as the environment variables are read."""

    def parse(text: str) -> int:
        value = settings.parse_number(text.strip())
        if value is None or value < low:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number of {low} or more, such as 4096 or 8K"
            )
        if high is not None and value > high:
            raise argparse.ArgumentTypeError(f"{text!r} is above the limit of {high:,}")
        return value

    return parse


def number(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low} to {high}")
        return value

    return parse


def add_count(
    parser: Any,
    flag: str,
    low: int,
    high: int | None,
    meaning: str = "",
    default: int | None = None,
) -> None:
    """Add a whole-number option. Its help shows the default, if there is one."""
    if default is not None:
        meaning = f"{meaning} (default: {default})".lstrip()
    kind = whole_number(low, high)
    parser.add_argument(flag, type=kind, default=default, metavar="N", help=meaning)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=_DEVICES, help="default: the accelerator, if any")


def add_engine_limits(parser: argparse.ArgumentParser) -> None:
    for option, default in ENGINE_LIMITS.items():
        add_count(parser, option, 1, None, "as given to vllm serve", default)


def require_torch() -> None:
    if not find_spec("torch"):
        raise UserError("this command needs torch, which is not installed")


def require_kernels() -> str:
    """Return the GPU's name, and refuse a machine on which our CUDA kernels cannot run."""
    require_torch()
    from vllm_kvslice import ops
    from vllm_kvslice.tools import device

    name, status = device.name(device.pick("cuda")), ops.extension_status()
    if not status.loaded:
        raise UserError(status.reason)
    return name


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise UserError(f"--heads {heads} is not a multiple of --kv-heads {kv_heads}")


def check_request(query: int, context: int, tokens: int, length: int) -> None:
    """Refuse a prefill that an engine with these limits would never schedule."""
    if query > tokens:
        raise UserError(
            f"--query {query} exceeds --max-num-batched-tokens {tokens}: "
            "vLLM would split that prompt over several steps"
        )
    if query + context > length:
        raise UserError(
            f"--query {query} plus --context {context} exceeds --max-model-len {length}"
        )
