"""This module mocks a GPU, so that vLLM's own code can pick each layer's backend without one.

The mock cannot be undone, and must be installed before vLLM is imported.
"""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vllm_kvslice import ops

# The process must start with these variables.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # This hides a real GPU, and makes vLLM skip its check of Triton.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Otherwise vLLM asks NVIDIA's server for the kernels.
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it may open a socket to find its own address.
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # That library would compile kernels on import.
}
# vLLM's kernel libraries need the driver. Nothing is computed, so empty modules replace them.
_COMPILED = ("_C*.so", "_*_C*.so", "vllm_flash_attn/*.so")
_CACHING = ("vllm.v1.attention.selector", "vllm.utils.flashinfer", "vllm.utils.deep_gemm")
_GPUS_ON_THE_HOST = 1024


def install(
    name: str,
    capability: tuple[int, int],
    memory: int,
    multiprocessors: int,
    obstacle: str | None = None,
) -> None:
    """Mock this GPU, in place of any earlier one. An `obstacle` keeps the plugin inactive."""
    ops.extension_status = lambda: ops.ExtensionStatus(not obstacle, obstacle or "")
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
    if find_spec("humming") and find_spec("humming.device"):  # That library asks the driver.
        version = 10 * capability[0] + capability[1]
        import_module("humming.device").current_device._value = SimpleNamespace(sm_version=version)
    for module in _CACHING:
        for value in vars(import_module(module)).values():
            if type(value) is type(_replace_what_needs_a_driver):
                value.cache_clear()  # It holds answers about the previous GPU.


@cache
def _replace_what_needs_a_driver() -> None:
    vars(torch.cuda).update(current_device=lambda: 0, Stream=_Idle, Event=_Idle)
    vars(torch.accelerator).update(current_device_index=lambda: 0)
    compiled = _compiled_modules()
    for name in compiled:
        sys.modules[name] = ModuleType(name)

    # vLLM looks up its kernels while it imports and builds layers, and calls some of them to ask
    # what they support.
    namespaces = {name.rpartition(".")[2].removesuffix("_stable_libtorch") for name in compiled}
    for namespace in namespaces:
        setattr(torch.ops, namespace, _Kernels(name=namespace))
    register_fake = torch.library.register_fake

    def unless_missing(op: Any, *args: Any, **kwargs: Any) -> Any:
        is_missing = isinstance(op, str) and op.partition("::")[0] in namespaces
        return (lambda fake: fake) if is_missing else register_fake(op, *args, **kwargs)

    torch.library.register_fake = unless_missing

    # Some releases choose a platform during their import, and a few modules keep a reference to it.
    platform = _platform()
    vars(import_module("vllm.platforms")).update(_current_platform=platform)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "current_platform" in vars(module):
            vars(module)["current_platform"] = platform
    _disconnect_the_ranks()
    # The server has the compiler that DeepGEMM needs, whether or not this machine does.
    vars(import_module("vllm.utils.deep_gemm")).update(
        _deep_gemm_nvcc_path=lambda: "nvcc", _nvcc_version=lambda path: None
    )


def _compiled_modules() -> set[str]:
    """Return this release's compiled modules, and `vllm._C`, which some import but none ships."""
    package = Path(find_spec("vllm").origin).parent  # type: ignore[arg-type, union-attr]
    files = (file.relative_to(package.parent) for each in _COMPILED for file in package.glob(each))
    return {"vllm._C", *(str(file).partition(".")[0].replace("/", ".") for file in files)}


def _disconnect_the_ranks() -> None:
    """Report that there is no NVLink, so that no layer maps the memory of an absent rank."""
    name = "vllm.distributed.device_communicators.nvlink_fabric"
    if find_spec(name):
        vars(import_module(name)).update(
            in_the_same_node_as=lambda *args, **kwargs: [False],
            has_cross_node_nvlink=lambda group: False,
        )


class _Kernels(mock.MagicMock):
    """Each kernel returns 1, which serves both as "supported" and as the size of a workspace."""

    def _get_child_mock(self, **kwargs: Any) -> Any:
        return mock.MagicMock(return_value=1, **kwargs)


class _Idle:
    """This replaces the CUDA streams and events that some layers create in their constructors."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


def _platform() -> Any:
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class MockedPlatform(NonNvmlCudaPlatform):
        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> Any:  # vLLM's method caches this.
            return DeviceCapability(*torch.cuda.get_device_capability())

        @classmethod
        def device_count(cls) -> int:
            return _GPUS_ON_THE_HOST

        def is_cumem_allocator_available(self) -> bool:  # Sleep mode requires it.
            return True

    return MockedPlatform()
