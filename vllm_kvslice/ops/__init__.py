"""Our torch custom ops run the kernels in csrc/ on CUDA, and a PyTorch reference elsewhere."""

from vllm_kvslice.ops._library import (
    ExtensionStatus,
    built_architectures,
    extension_status,
    raise_if_faulted,
)
from vllm_kvslice.ops.attention import paged_attention, plan_attention
from vllm_kvslice.ops.plan import AttentionPlan
from vllm_kvslice.ops.write import (
    encode_tiles,
    reshape_and_cache,
    reshape_and_cache_flash,
    rope_and_cache,
)

__all__ = [
    "AttentionPlan",
    "ExtensionStatus",
    "built_architectures",
    "encode_tiles",
    "extension_status",
    "paged_attention",
    "plan_attention",
    "raise_if_faulted",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rope_and_cache",
]
