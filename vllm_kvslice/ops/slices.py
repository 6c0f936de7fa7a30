"""The ops around FlashAttention in a prefill on CUDA."""

import torch
from torch import Tensor

from vllm_kvslice.ops import reference
from vllm_kvslice.ops._library import define
from vllm_kvslice.ops._types import naming_wrong_types

_gather = define(
    "gather_cache(Tensor(a!) key, Tensor(b!) value, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, int start, Tensor? k_scale=None, Tensor? v_scale=None) -> ()",
    reference.gather_cache,
)
_widen = define(
    "widen_cache(Tensor(a!) key, Tensor(b!) value, Tensor cache, Tensor slots) -> ()",
    reference.widen_cache,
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
    block_table: Tensor,  # one sequence's blocks
    start: int,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Copy a sequence's tokens [start, start + S) from a `flash` cache to `key` and `value`.

    An e4m3 cache may be widened into 16-bit tensors, and then multiplied by the scales.
    """
    _gather(key, value, key_cache, value_cache, block_table, start, k_scale, v_scale)


@naming_wrong_types
def widen_cache(
    key: Tensor,  # [S, H, D]
    value: Tensor,  # [S, H, D]
    cache: Tensor,  # [B, N, H, token bytes]
    slots: Tensor,  # [S]
) -> None:
    """Decode these slots of a compact cache. A slot of -1 gives zeros, and -2 leaves its row."""
    _widen(key, value, cache, slots)


@naming_wrong_types
def merge_attention(out: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Tensor:
    """Join two results [B, H, Q, D] over disjoint keys into `out`, which may be `a`.

    Takes and returns log-sum-exps [B, H, Q] in float32. `a` has no empty row. A row of `b` whose
    log-sum-exp is -inf is dropped, whatever it holds.
    """
    out_lse = b.new_empty(b.shape[:3], dtype=torch.float32)
    _merge(out, out_lse, a, a_lse, b, b_lse)
    return out_lse
