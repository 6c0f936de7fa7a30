"""Loads the compiled kernels, and defines ops that work with or without them."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_kvslice import formats, log

_BINARY = Path(__file__).with_name("_C.abi3.so")
_library = torch.library.Library("kvslice", "FRAGMENT")


class ExtensionStatus(NamedTuple):
    loaded: bool
    reason: str  # This says why the kernels did not load. It is empty if they did.


def _load() -> ExtensionStatus:
    if not _BINARY.exists():
        return ExtensionStatus(
            False,
            "the package was installed without its CUDA kernels; in a clone, beside vLLM, run "
            "`KVSLICE_BUILD_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir .`",
        )
    try:
        torch.ops.load_library(str(_BINARY))
    except OSError as error:
        return ExtensionStatus(False, f"the CUDA kernels do not load: {error.__cause__ or error}")
    return ExtensionStatus(True, "")


_status = _load()
if _status.loaded:
    # The op has no tensors, so torch.compile would otherwise run it once and drop it.
    torch.library.register_fake("kvslice::raise_if_faulted", lambda: None, lib=_library)
    torch.fx.node.has_side_effect(torch.ops.kvslice.raise_if_faulted.default)


def extension_status() -> ExtensionStatus:
    """Return whether the CUDA kernels are loaded, and if not, why."""
    return _status


def built_architectures() -> tuple[str, ...]:
    """Return the GPU targets of the kernels, such as sm_90a or, for PTX, compute_80."""
    if not _status.loaded:
        return ()
    library = ctypes.CDLL(str(_BINARY))
    return tuple(ctypes.c_char_p.in_dll(library, "kvslice_architectures").value.decode().split())  # type: ignore[union-attr]


def raise_if_faulted() -> None:
    """Raise if a kernel that has finished met an index out of range. This never waits for the GPU.

    Every op does this on entry. Code that only replays CUDA graphs must call it itself.
    """
    if _status.loaded:
        torch.ops.kvslice.raise_if_faulted.default()


def unless_same(value_cache: torch.Tensor, key_cache: torch.Tensor) -> torch.Tensor | None:
    """Return `value_cache` as an op's schema takes it, where None stands for `key_cache`.

    A compact cache is one tensor. If it were passed twice, tools that copy each argument, such as
    `torch.library.opcheck`, would split it in two.
    """
    if value_cache is None:
        raise ValueError("kvslice: value_cache must be a tensor, not None")
    return None if value_cache is key_cache else value_cache


def define(schema: str, reference: Callable[..., Any]) -> Any:
    """Define an op that returns no tensor, so that torch.compile has no shape to infer for it.

    The compiled library, if it is loaded, implements the op for CUDA tensors. `reference` serves
    all other tensors, and receives an argument named `cache_format` as a `CacheFormat`.
    """
    name = _library.define(schema)
    op = getattr(torch.ops.kvslice, name).default
    names = [argument.name for argument in op._schema.arguments]

    def run_reference(*args: Any) -> Any:
        named = dict(zip(names, args, strict=False))  # Torch drops trailing default arguments.
        if "cache_format" in named:
            named["cache_format"] = formats.BY_NUMBER[named["cache_format"]]
        if "value_cache" in named and named["value_cache"] is None:
            named["value_cache"] = named["key_cache"]
        return reference(*named.values())

    def run_without_kernels(*args: Any) -> Any:
        log.warning_once(f"{name} runs its slow PyTorch reference: {_status.reason}")
        return run_reference(*args)

    _library.impl(name, run_reference, "CompositeExplicitAutograd")
    if not _status.loaded:
        _library.impl(name, run_without_kernels, "CUDA")
    torch.library.register_fake(op, lambda *args: None, lib=_library)
    return op
