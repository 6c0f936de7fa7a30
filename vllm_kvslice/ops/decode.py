"""One call plans and attends, for a step in which every request has one new token."""

from typing import Any

import torch
from torch import Tensor

from vllm_kvslice.limits import MAX_REQUESTS
from vllm_kvslice.ops._checks import HALF_TYPES, Shapes, require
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
    q_scale: Tensor | None = None,  # [1] or [H], float32
    k_scale: Tensor | None = None,  # [1] or [H], float32
    v_scale: Tensor | None = None,  # [1] or [H], float32
) -> None:
    """Each request's query attends to its `seq_lens` cached tokens, or to the last `window`.

    This is `plan_attention` without sharing, then `paged_attention`, for any number of requests.
    """
    scales: dict[str, Any] = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    # These checks cover what is split or passed on as a size. The two ops check the rest.
    shapes, cache_types = Shapes(), (*HALF_TYPES, torch.float8_e4m3fn)
    shapes.check("requests heads head_size", query=query, out=out)
    shapes.check("blocks block_size kv_heads head_size", cache_types, key_cache=key_cache)
    shapes.check("requests columns", block_table=block_table)
    shapes.check("requests", seq_lens=seq_lens)
    heads, kv_heads = query.shape[1], key_cache.shape[2]
    require(kv_heads > 0 and heads % kv_heads == 0, "query must have a multiple of the KV heads")
    parts = (tensor.split(MAX_REQUESTS) for tensor in (out, query, block_table, seq_lens))
    for outs, queries, table, lengths in zip(*parts, strict=True):
        plan = plan_attention(
            table,
            lengths,
            torch.arange(table.shape[0] + 1, dtype=torch.int32, device=table.device),
            tokens=table.shape[0],
            max_query_len=1,
            query_heads=heads,
            kv_heads=kv_heads,
            head_size=query.shape[2],
            block_size=key_cache.shape[1],
            cache_dtype=key_cache.dtype,
            window=window,
            share=False,
        )
        paged_attention(outs, queries, key_cache, value_cache, plan, scale=scale, **scales)
