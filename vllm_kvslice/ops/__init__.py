"""Torch custom ops. CUDA tensors go to the kernels in csrc/, all others to `reference`."""

from vllm_kvslice.ops._library import ExtensionStatus, extension_status, raise_if_faulted
from vllm_kvslice.ops.write import reshape_and_cache, reshape_and_cache_flash, rope_and_cache

__all__ = [
    "ExtensionStatus",
    "extension_status",
    "raise_if_faulted",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rope_and_cache",
]
