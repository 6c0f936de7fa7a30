"""vLLM's tensors in the shapes that the ops take."""

import torch
from torch import Tensor
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides


def as_batch(tokens: Tensor) -> Tensor:
    """[S, H, D] as [1, H, S, D]."""
    return tokens[None].transpose(1, 2)


def halves(kv_cache: Tensor, is_compact: bool = False) -> tuple[Tensor, ...]:
    """[blocks, heads, block size, 2 * D] as keys and values [blocks, block size, heads, D].

    vLLM holds an fp8 cache as bytes. They come back as e4m3, the only kind that a path supports.
    A compact cache has no halves, and the ops take the whole of it for both.
    """
    layout = kv_cache.data_ptr(), kv_cache.dtype, kv_cache.shape, kv_cache.stride()
    # Views cost the host as much as a launch, so they are kept: on the tensor, so that they never
    # outlive a cache that vLLM has dropped.
    kept_layout, views = vars(kv_cache).get("_kvslice_halves", (None, ()))
    if kept_layout != layout:
        alias = kv_cache.data  # A view of the tensor itself would refer back to it.
        alias = alias.transpose(1, 2)
        if is_compact:
            views = alias, alias
        else:
            alias = alias.view(torch.float8_e4m3fn) if alias.dtype == torch.uint8 else alias
            # FlashAttention 3 needs an aligned stride even for a single KV head.
            views = tuple(map(canonicalize_singleton_dim_strides, alias.chunk(2, -1)))
        vars(kv_cache)["_kvslice_halves"] = layout, views
    return views
