"""Loads the compiled kernels, and defines ops that work with or without them."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_kvslice import log

_BINARY = Path(__file__).with_name("_C.abi3.so")
_library = torch.library.Library("kvslice", "FRAGMENT")


class ExtensionStatus(NamedTuple):
    loaded: bool
    reason: str  # Why not; empty if it is loaded.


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


def extension_status() -> ExtensionStatus:
    """Whether the CUDA kernels are loaded, and if not, why."""
    return _status


def built_architectures() -> tuple[str, ...]:
    """The GPU targets that the kernels were built for, such as sm_90a or, for PTX, compute_80."""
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


def declare(schema: str) -> Any:
    """Declare an op that has only a CUDA side. Its caller turns to the reference by itself."""
    return getattr(torch.ops.kvslice, _library.define(schema)).default


def has_kernels_for(name: str, tensor: torch.Tensor) -> bool:
    if tensor.is_cuda and not _status.loaded:
        _warn_of_reference(name)
    return tensor.is_cuda and _status.loaded


def _warn_of_reference(name: str) -> None:
    log.warning_once(f"{name} runs its slow PyTorch reference: {_status.reason}")


def define(schema: str, reference: Callable[..., None]) -> Any:
    """Define an op that only mutates its arguments. The library, if loaded, holds its CUDA side."""
    name = _library.define(schema)

    def unaccelerated(*args: Any) -> None:
        _warn_of_reference(name)
        reference(*args)

    _library.impl(name, reference, "CompositeExplicitAutograd")
    if not _status.loaded:
        _library.impl(name, unaccelerated, "CUDA")
    torch.library.register_fake(f"kvslice::{name}", lambda *args: None, lib=_library)
    return getattr(torch.ops.kvslice, name).default
