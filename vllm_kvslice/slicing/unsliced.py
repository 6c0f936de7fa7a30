"""The call that slicing replaces: all the keys at once, under one Q x KV mask."""

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.masks import hidden_score


def full_mask(
    query: torch.Tensor, context_len: int, context_lens: torch.Tensor, window: int | None = None
) -> torch.Tensor:
    """The additive mask [B, 1, Q, C + Q]. `query` [B, H, Q, D] gives its rows, dtype and device."""
    query_len, device = query.shape[2], query.device
    real = context_lens.view(-1, 1, 1, 1)
    slots = torch.arange(context_len + query_len, device=device)
    keys = torch.where(slots < context_len, slots, slots - context_len + real)
    rows = real + torch.arange(query_len, device=device).view(-1, 1)
    hidden = (keys > rows) | ((slots >= real) & (slots < context_len))
    if window is not None:
        hidden |= keys <= rows - window
    mask = torch.zeros(hidden.shape, dtype=query.dtype, device=device)
    return mask.masked_fill_(hidden, hidden_score(query.dtype))


def unsliced_attention(
    kernel: TileKernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    *,
    scale: float,
) -> torch.Tensor:
    prepared = kernel.prepare_query(query), *kernel.prepare_kv(key, value)
    return kernel.attend(*prepared, scale=scale, mask=mask).out.to(query.dtype)
