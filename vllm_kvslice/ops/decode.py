"""Attention for a step in which every request has one new token."""

from typing import Any

import torch
from torch import Tensor

from vllm_kvslice.limits import MAX_REQUESTS
from vllm_kvslice.ops import _checks
from vllm_kvslice.ops._types import naming_wrong_types
from vllm_kvslice.ops.attention import paged_attention, plan_attention


@naming_wrong_types
def decode_attention(
    out: Tensor,  # [R, Hq, D], float16 or bfloat16
    query: Tensor,  # [R, Hq, D], of that dtype or e4m3
    key_cache: Tensor,  # [B, N, H, D], of the query's dtype or e4m3
    value_cache: Tensor,  # [B, N, H, D]
    block_table: Tensor,  # [R, blocks], int32
    seq_lens: Tensor,  # [R], int32
    *,
    scale: float,
    window: int | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Each request's query attends to its `seq_lens` cached tokens, or to the last `window`.

    This is `plan_attention` without sharing, then `paged_attention`, for any number of requests.
    """
    scales: dict[str, Any] = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    _checks.check_logits(scale)
    _checks.require(key_cache.dtype != torch.uint8, "key_cache must hold floats")
    _checks.check_layer(out, query, key_cache, value_cache, scales)
    _checks.require_shape("block_table", block_table, "[requests, blocks]", len(query), None)
    _checks.check_step(block_table, seq_lens, window)
    parts = (tensor.split(MAX_REQUESTS) for tensor in (out, query, block_table, seq_lens))
    for outs, queries, table, lengths in zip(*parts, strict=True):
        plan = plan_attention(
            table,
            lengths,
            torch.arange(len(table) + 1, dtype=torch.int32, device=table.device),
            tokens=len(table),
            max_query_len=1,
            query_heads=query.shape[1],
            kv_heads=key_cache.shape[2],
            head_size=query.shape[2],
            block_size=key_cache.shape[1],
            cache_dtype=key_cache.dtype,
            window=window,
            share=False,
        )
        paged_attention(outs, queries, key_cache, value_cache, plan, scale=scale, **scales)
