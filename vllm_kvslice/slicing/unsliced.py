"""Unsliced attention reads all the keys in one call, under one Q x KV mask."""

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.masks import hidden_score
from vllm_kvslice.slicing.plan import Span
from vllm_kvslice.slicing.runner import rows


def key_positions(
    query_len: int, context_len: int, context_lens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the positions of the queries [Q, 1] and keys [B, 1, 1, C + Q], and a padding mask.

    Positions count real tokens from the first query, so the context's are negative.
    """
    real, device = context_lens.view(-1, 1, 1, 1), context_lens.device
    slots = torch.arange(context_len + query_len, device=device)
    keys = torch.where(slots < context_len, slots - real, slots - context_len)
    queries = torch.arange(query_len, device=device).view(-1, 1)
    return queries, keys, (slots >= real) & (slots < context_len)


def full_mask(
    query: torch.Tensor, context_len: int, context_lens: torch.Tensor, window: int | None = None
) -> torch.Tensor:
    """Return the additive mask [B, 1, Q, C + Q] for `query` [B, H, Q, D], in the query's dtype."""
    queries, keys, padding = key_positions(query.shape[2], context_len, context_lens)
    hidden = (keys > queries) | padding
    if window is not None:
        hidden |= keys <= queries - window
    mask = torch.zeros(hidden.shape, dtype=query.dtype, device=query.device)
    return mask.masked_fill_(hidden, hidden_score(query.dtype))


def unsliced_attention(
    kernel: TileKernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    *,
    scale: float,
    sinks: torch.Tensor | None = None,
    row_spans: list[Span] | None = None,
) -> torch.Tensor:
    """Attend in one call, or in one call for each of `row_spans`.

    `mask` may hold -inf only if `row_spans` is given.
    """
    key, value = kernel.prepare_kv(key, value)
    if sinks is not None:
        sinks = kernel.sink_logits(sinks, query).view(-1, 1)
    parts = []
    for span in row_spans or [Span(0, query.shape[2])]:
        prepared, bias = kernel.prepare_query(rows(query, span)), rows(mask, span)
        if row_spans:
            bias = bias.clamp(min=hidden_score(mask.dtype))
        out, lse = kernel.attend(prepared, key, value, scale=scale, mask=bias)
        if sinks is not None:
            out = out * torch.sigmoid(lse - sinks).unsqueeze(3)
        parts.append(out.to(query.dtype))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
