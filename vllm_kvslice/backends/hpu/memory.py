"""This module estimates the peak memory of one layer's prefill attention on one rank.

It counts the tensors that are alive at the same time when nothing is fused. It leaves out the
weights, the KV cache and FusedSDPA's workspace, whose size is unknown. It does not import torch.
"""

from dataclasses import dataclass

from vllm_kvslice.slicing.plan import Kind, Plan

_BF16, _FP32 = 2, 4


@dataclass(frozen=True)
class Heads:
    """These are the numbers of heads on one rank, and their size."""

    query: int
    kv: int
    size: int


def input_bytes(heads: Heads, batch: int, query_len: int, context_len: int) -> int:
    """Return the size of the query, and of the keys and values gathered from the cache."""
    vectors = query_len * heads.query + 2 * (context_len + query_len) * heads.kv
    return batch * vectors * heads.size * _BF16


def peak_bytes(heads: Heads, plan: Plan, batch: int = 1) -> int:
    """Return the peak size of the inputs, masks, output and intermediate results."""
    row, key = (batch * count * heads.size for count in (heads.query, heads.kv))
    held = input_bytes(heads, batch, plan.query_len, plan.context_len)
    if plan.tiles[0].kind is Kind.UNSLICED:
        mask = batch * plan.query_len * (plan.context_len + plan.query_len)
        copies = 1 if len(plan.tiles) == 1 else 2  # Joining several calls' outputs copies them.
        return held + (mask + copies * plan.query_len * row) * _BF16
    if plan.context_len == 0:
        return held + plan.query_len * row * _BF16
    rows, keys = (max(sizes) for sizes in zip(*(tile.shape for tile in plan.tiles), strict=True))
    every_row = plan.query_len * row * (_BF16 + _FP32)  # the contiguous query and the accumulator
    # A merge holds the tile's output with and without its empty rows, the rescaled accumulator, and
    # the new accumulator.
    one_merge = rows * row * 2 * (_BF16 + _FP32)
    return held + every_row + one_merge + 2 * keys * key * _BF16 + plan.mask_bytes(batch)
