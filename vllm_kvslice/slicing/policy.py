"""These rules decide whether an engine slices, and which prefills. They do not need torch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_kvslice.settings import (
    ENABLED,
    SLICE_ENABLED,
    SLICE_THRESHOLD,
    STRATEGY,
    GaudiMode,
    Settings,
    SliceSettings,
)
from vllm_kvslice.slicing.buckets import Bucket, proven_context
from vllm_kvslice.slicing.plan import MIN_SUBTILE, Plan, mask_overflows, plan_tiles

MASK_ITEM_BYTES = 2  # bfloat16
OVERFLOW = (
    "An unsliced prefill here is cut into several calls by query rows, because FusedSDPA has "
    "returned NaN for a mask of 2^31 bytes or more."
)


class SlicedPrefill(NamedTuple):
    """This takes the place of the full mask in a sliced step's attention metadata.

    Plain values in the metadata are part of an HPU graph's cache key, so a graph captured for one
    plan is never replayed for another. The bucket determines every field except `min_context`. That
    is either the next smaller bucket's context, as in warm-up, or 0.
    """

    query_len: int
    context_len: int
    min_context: int
    chunk_size: int
    causal_tiles: bool
    graph_breaks: bool
    min_subtile: int = 0  # With 0, diagonal tiles are not cut.

    def plan(self, window: int | None = None) -> Plan:
        return plan_tiles(
            self.query_len,
            self.context_len,
            self.chunk_size,
            causal_tiles=self.causal_tiles,
            min_context=self.min_context,
            window=window,
            min_subtile=self.min_subtile or None,
        )


def resolve(
    settings: Settings, mode: GaudiMode, max_num_batched_tokens: int
) -> tuple[SliceSettings, str | None]:
    """Return an engine's slice settings and, if it does not slice, the reason."""
    slicing = settings.slicing(max_num_batched_tokens, lazy_mode=mode.lazy)
    reason = None
    if not settings.enabled:
        reason = f"{ENABLED} is off"
    elif settings.slice_enabled is False:
        reason = f"{SLICE_ENABLED} is off"
    elif slicing.threshold <= 0:
        reason = f"{SLICE_THRESHOLD} is {slicing.threshold}"
    elif not slicing.enabled:
        reason = f"neither {STRATEGY}=pad nor {SLICE_ENABLED}=1 is set"
    elif mode.merged_prefill:
        reason = "merged prefill puts several sequences under one mask"
    elif not mode.fused_sdpa:
        reason = "prefill does not use FusedSDPA"
    elif not mode.bucketing and settings.slice_enabled is None:
        reason = f"bucketing is off, and {SLICE_ENABLED}=1 is not set"
    return replace(slicing, enabled=reason is None), reason


def full_mask_overflows(query_len: int, context_len: int) -> bool:
    return context_len > 0 and mask_overflows(query_len, context_len + query_len, MASK_ITEM_BYTES)


def may_prove_context(mode: GaudiMode) -> bool:
    """Return whether a bucket may have a second plan, which leaves known-real context unmasked.

    It may not if torch.compile skips its guards, because warm-up's graph would then run for both
    plans.
    """
    return mode.bucketing and not mode.full_warmup


def choose_prefill(
    settings: Settings,
    slicing: SliceSettings,
    padded: tuple[int, int, int],
    context_lens: Sequence[int],
    buckets: Iterable[tuple[int, int, int]],
    block_size: int,
) -> SlicedPrefill | None:
    """Return how to slice a step of shape `padded` (batch, query, context tokens), or None.

    `context_lens` are the true lengths. Rows that only pad the batch may be left out.
    """
    batch, query_len, context_len = padded
    if not slicing.enabled or context_len == 0 or context_len + query_len < slicing.threshold:
        return None
    shortest = min(context_lens) if len(context_lens) == batch else 0
    bucket = Bucket(batch, query_len, context_len // block_size)
    return SlicedPrefill(
        query_len,
        context_len,
        proven_context(buckets, bucket, block_size, shortest),
        slicing.chunk_size,
        settings.causal_tiles,
        slicing.graph_breaks,
        MIN_SUBTILE if settings.fine_diagonal else 0,
    )
