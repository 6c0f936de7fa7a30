"""Makes vLLM believe in a GPU, so that its own code picks each layer's backend without one.

This changes the process for good, and must come before vLLM is imported.
"""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vllm_kvslice import ops

# The process must start with these.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # A real GPU is left alone, and vLLM then trusts Triton unasked.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Otherwise vLLM asks NVIDIA's server for them.
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it may open a socket to find its own address.
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # That library would compile kernels on import.
}
# These need the driver. Nothing is computed, so empty modules do.
_COMPILED = (
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
_NAMESPACES = ("_C", "_moe_C")
_GPUS_ON_THE_HOST = 1024


def install(name: str, capability: tuple[int, int], memory: int, multiprocessors: int) -> None:
    """A later call changes the GPU."""
    properties = SimpleNamespace(
        name=name,
        major=capability[0],
        minor=capability[1],
        total_memory=memory,
        multi_processor_count=multiprocessors,
        is_integrated=False,
    )
    vars(torch.cuda).update(
        get_device_capability=lambda device=None: tuple(capability),
        get_device_name=lambda device=None: name,
        get_device_properties=lambda device=None: properties,
    )
    _replace_what_needs_a_driver()
    for module in ("vllm.v1.attention.selector", "vllm.utils.flashinfer"):
        for value in vars(import_module(module)).values():
            if type(value) is type(_replace_what_needs_a_driver):  # answers about the last GPU
                value.cache_clear()


@cache
def _replace_what_needs_a_driver() -> None:
    vars(torch.cuda).update(current_device=lambda: 0, Stream=_Idle, Event=_Idle)
    vars(torch.accelerator).update(current_device_index=lambda: 0)
    ops.extension_status = lambda: ops.ExtensionStatus(True, "")
    for name in _COMPILED:
        sys.modules[name] = ModuleType(name)

    # vLLM looks its kernels up as it imports and builds layers, and asks some what they support.
    for namespace in _NAMESPACES:
        setattr(torch.ops, namespace, mock.MagicMock(name=namespace))
    register_fake = torch.library.register_fake

    def unless_missing(op: Any, *args: Any, **kwargs: Any) -> Any:
        is_missing = isinstance(op, str) and op.partition("::")[0] in _NAMESPACES
        return (lambda fake: fake) if is_missing else register_fake(op, *args, **kwargs)

    torch.library.register_fake = unless_missing

    # Some releases settle on a platform while they are imported, and a few modules keep that one.
    platform = _platform()
    vars(import_module("vllm.platforms")).update(_current_platform=platform)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "current_platform" in vars(module):
            vars(module)["current_platform"] = platform


class _Idle:
    """A stream or an event, which some layers make as they are built."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


def _platform() -> Any:
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class MockedPlatform(NonNvmlCudaPlatform):
        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:  # vLLM's caches its answer.
            return DeviceCapability(*torch.cuda.get_device_capability())

        @classmethod
        def device_count(cls) -> int:
            return _GPUS_ON_THE_HOST

    return MockedPlatform()
