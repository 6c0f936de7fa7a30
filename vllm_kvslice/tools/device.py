"""This module picks the device that a command runs on, and measures time and memory there."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

import torch

from vllm_kvslice.errors import UserError

Label = TypeVar("Label")
_HOPPER = 9


def pick(wanted: str | None, *, for_server: bool = False) -> str:
    """Return `wanted` if it is present. The default is the accelerator, or else the CPU.

    A Gaudi card takes one process, so this one leaves the card alone if a server is to use it.
    """
    present = ["cpu"]
    if wanted != "cpu":
        if torch.cuda.device_count():
            present.append("cuda")
        if find_spec("habana_frameworks") and (
            find_spec("vllm_gaudi") if for_server else _open_gaudi()
        ):
            present.append("hpu")
    if wanted is not None and wanted not in present:
        raise UserError(f"there is no {wanted} device on this machine")
    return wanted or present[-1]


def _open_gaudi() -> bool:
    # Importing the bridge is what gives torch the device and its ops.
    import_module("habana_frameworks.torch.core")
    return import_module("habana_frameworks.torch.hpu").is_available()


def has_flash_attention_3() -> bool:
    """Tell whether vLLM is installed and its FlashAttention 3 supports the CUDA device."""
    return find_spec("vllm") is not None and torch.cuda.get_device_capability()[0] == _HOPPER


def name(device: str) -> str:
    if device == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return getattr(torch, device).get_device_name()


def synchronize(device: str) -> None:
    # In lazy mode this also runs the graph that has been gathered so far.
    getattr(torch, device).synchronize()


def time_in_turns(
    works: Mapping[Label, Callable[[], object]], device: str, repeats: int
) -> dict[Label, float]:
    """Return the median milliseconds of each function, with a device sync before and after it.

    The functions take turns, so that thermal throttling affects them all alike.
    """
    samples: dict[Label, list[float]] = {label: [] for label in works}
    for _ in range(1 + repeats):
        for label, work in works.items():
            synchronize(device)
            start = time.perf_counter()
            result = work()  # A lazy device skips work whose result is dropped.
            synchronize(device)
            samples[label].append((time.perf_counter() - start) * 1e3)
            del result
    return {label: statistics.median(times[1:]) for label, times in samples.items()}


def peak_bytes(work: Callable[[], object], device: str) -> int | None:
    """Return the peak memory of `work` and its result, or None on a CPU, which has no counter."""
    if device == "cpu":
        return None
    module = getattr(torch, device)
    synchronize(device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    result = work()
    synchronize(device)
    del result
    return module.max_memory_allocated() - before
