"""This adapter is for TRITON_FLASH_ATTN, the multimodal composite for Hopper."""

from vllm.v1.attention.backends.triton_flash_attn import TritonFlashAttentionBackend

from vllm_kvslice.backends.cuda.adapters.composite import adapt
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashBackend


class KVSliceTritonFlashBackend(adapt(TritonFlashAttentionBackend, KVSliceFlashBackend)):  # type: ignore[misc]
    pass
