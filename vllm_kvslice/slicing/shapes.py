"""This module finds a plan's distinct kernel calls, in a time independent of the plan's length."""

from functools import lru_cache

from vllm_kvslice.slicing.plan import Kind, tile_side
from vllm_kvslice.slicing.policy import SlicedPrefill

Call = tuple[tuple[int, int], Kind]  # a tile's (rows, keys) and its kind of mask


def distinct_calls(prefill: SlicedPrefill, window: int | None = None) -> frozenset[Call]:
    """Return the distinct calls of the prefill's plan, by planning a shorter prefill.

    Once a length exceeds the window plus two chunks, further whole chunks only repeat calls. So
    they are dropped from the query, from the known-real context and from the rest of the context.
    """
    if window is not None and window >= prefill.context_len + prefill.query_len:
        window = None
    chunk = tile_side(prefill.chunk_size, prefill.causal_tiles, window)
    keep = (window or 0) + 2 * chunk
    lengths = prefill.query_len, prefill.min_context, prefill.context_len - prefill.min_context
    query, proven, rest = (size - max(size - keep, 0) // chunk * chunk for size in lengths)
    return _calls(SlicedPrefill(query, proven + rest, proven, *prefill[3:]), window)


@lru_cache(maxsize=2**15)
def _calls(prefill: SlicedPrefill, window: int | None) -> frozenset[Call]:
    return frozenset((tile.shape, tile.kind) for tile in prefill.plan(window).calls)
