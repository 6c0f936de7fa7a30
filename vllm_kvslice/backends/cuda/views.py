"""This module presents vLLM's cache tensor in the shapes that the ops take."""

import torch
from torch import Tensor
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides

from vllm_kvslice.formats import CacheFormat


def keys_and_values(cache_format: CacheFormat, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
    """View [blocks, heads, block size, 2 * D] as keys and values [blocks, block size, heads, D].

    vLLM holds an fp8 cache as bytes, which come back as e4m3. A compact cache interleaves keys and
    values, so the ops take the whole of it for both.
    """
    layout = kv_cache.data_ptr(), kv_cache.dtype, kv_cache.shape, kv_cache.stride()
    # Making the views costs the host as much as a launch, so they are kept. They are stored on the
    # tensor, so that they never outlive a cache that vLLM has dropped.
    kept_layout, views = vars(kv_cache).get("_kvslice_views", (None, ()))
    if kept_layout != layout:
        alias = kv_cache.data.transpose(1, 2)  # A view of the tensor itself would form a cycle.
        if cache_format.vllm_can_read:
            alias = alias.view(torch.float8_e4m3fn) if alias.dtype == torch.uint8 else alias
            # FlashAttention 3 needs an aligned stride even for a single KV head.
            views = tuple(map(canonicalize_singleton_dim_strides, alias.chunk(2, -1)))
        else:
            views = alias, alias
        vars(kv_cache)["_kvslice_views"] = layout, views
    return views
