"""A prefill on CUDA gathers its keys and values for FlashAttention, and merges the results."""

import torch
from torch import Tensor

from vllm_kvslice.formats import CacheFormat
from vllm_kvslice.ops import reference
from vllm_kvslice.ops._library import define, unless_same
from vllm_kvslice.ops._types import naming_wrong_types

ZEROS, SKIPPED = reference.ZEROS, reference.SKIPPED

_gather = define(
    "gather_cache(Tensor(a!) key, Tensor(b!) value, Tensor key_cache, Tensor? value_cache, "
    "Tensor block_table, SymInt start, Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
    reference.gather_cache,
)
_gather_slots = define(
    "gather_slots(Tensor(a!) key, Tensor(b!) value, Tensor key_cache, Tensor? value_cache, "
    "Tensor slots, int cache_format, Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
    reference.gather_slots,
)
_merge = define(
    "merge_attention(Tensor(a!) out, Tensor(b!) out_lse, Tensor a, Tensor a_lse, Tensor b, "
    "Tensor b_lse) -> ()",
    reference.merge_attention,
)


@naming_wrong_types
def gather_cache(
    key: Tensor,  # [S, H, D]
    value: Tensor,  # [S, H, D]
    key_cache: Tensor,  # [B, N, H, D]
    value_cache: Tensor,  # [B, N, H, D]
    block_table: Tensor,  # [blocks], the row of one sequence
    start: int,
    k_scale: Tensor | None = None,  # [1] or [H], float32
    v_scale: Tensor | None = None,  # [1] or [H], float32
) -> None:
    """Copy a sequence's tokens [start, start + S) from a `flash` cache to `key` and `value`.

    An e4m3 cache may be dequantised into 16-bit tensors, and then multiplied by the scales.
    """
    values = unless_same(value_cache, key_cache)
    _gather(key, value, key_cache, values, block_table, start, k_scale, v_scale)


@naming_wrong_types
def gather_slots(
    key: Tensor,  # [S, H, D]
    value: Tensor,  # [S, H, D]
    key_cache: Tensor,  # [B, N, H, D], or [B, N, H, token bytes] in a compact format
    value_cache: Tensor,  # [B, N, H, D], or key_cache itself in a compact format
    slots: Tensor,  # [S]
    cache_format: CacheFormat,
    k_scale: Tensor | None = None,  # [1] or [H], float32
    v_scale: Tensor | None = None,  # [1] or [H], float32
) -> None:
    """Fill row i of `key` and `value` from slot `slots[i]` of a `flash` cache in any format.

    The slot `ZEROS` gives a row of zeros, and `SKIPPED` leaves the row as it is. The elements are
    copied if the rows have the cache's dtype. Otherwise the rows are float16 or bfloat16, and an
    e4m3 or compact cache is dequantised. Only a dequantised e4m3 cache takes the scales.
    """
    values = unless_same(value_cache, key_cache)
    _gather_slots(key, value, key_cache, values, slots, cache_format.number, k_scale, v_scale)


@naming_wrong_types
def merge_attention(
    out: Tensor,  # [B, H, Q, D], which may be `a`
    a: Tensor,  # [B, H, Q, D], of b's dtype or float32
    a_lse: Tensor,  # [B, H, Q], float32
    b: Tensor,  # [B, H, Q, D]
    b_lse: Tensor,  # [B, H, Q], float32
) -> Tensor:
    """Merge two results over disjoint keys into `out`, and return its log-sum-exps [B, H, Q].

    `a` has no empty row. A row of `b` whose log-sum-exp is -inf is dropped, whatever it holds.
    """
    out_lse = b.new_empty(b.shape[:3], dtype=torch.float32)
    _merge(out, out_lse, a, a_lse, b, b_lse)
    return out_lse
