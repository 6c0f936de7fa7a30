"""The memory that one layer's prefill attention holds on one rank. Pure Python.

It counts the tensors that are alive at once when nothing is fused. FusedSDPA's own workspace is
not known, and neither the weights nor the KV cache are counted.
"""

from dataclasses import dataclass

from vllm_kvslice.slicing.plan import Kind, Plan

_BF16, _FP32 = 2, 4


@dataclass(frozen=True)
class Heads:
    """One rank's share of an attention layer."""

    query: int
    kv: int
    size: int


def input_bytes(heads: Heads, batch: int, query_len: int, context_len: int) -> int:
    """The query, and the keys and values that vllm-gaudi gathers from the cache."""
    vectors = query_len * heads.query + 2 * (context_len + query_len) * heads.kv
    return batch * vectors * heads.size * _BF16


def peak_bytes(heads: Heads, plan: Plan, batch: int = 1) -> int:
    """The inputs, the masks, the output and what is held on the way to it."""
    row, key = (batch * count * heads.size for count in (heads.query, heads.kv))
    held = input_bytes(heads, batch, plan.query_len, plan.context_len)
    if plan.tiles[0].kind is Kind.UNSLICED:
        mask = batch * plan.query_len * (plan.context_len + plan.query_len)
        copies = 1 if len(plan.tiles) == 1 else 2  # Several calls' outputs are joined.
        return held + (mask + copies * plan.query_len * row) * _BF16
    if plan.context_len == 0:
        return held + plan.query_len * row * _BF16
    rows, keys = (max(sizes) for sizes in zip(*(tile.shape for tile in plan.tiles), strict=True))
    every_row = plan.query_len * row * (_BF16 + _FP32)  # a contiguous query, and its running sum
    # The tile's output and that without its empty rows; the old sum scaled, and the new sum.
    one_merge = rows * row * 2 * (_BF16 + _FP32)
    return held + every_row + one_merge + 2 * keys * key * _BF16 + plan.mask_bytes(batch)
