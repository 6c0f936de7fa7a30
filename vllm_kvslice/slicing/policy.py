"""Whether an engine slices, and which of its prefills. Pure Python, shared with `kvslice plan`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_kvslice import settings
from vllm_kvslice.settings import GaudiMode, Settings, SliceSettings
from vllm_kvslice.slicing.buckets import Bucket, proven_context
from vllm_kvslice.slicing.plan import SMALLEST_PIECE, Causal, Plan, mask_overflows, plan_tiles

MASK_ITEM_BYTES = 2  # bfloat16
OVERFLOW = (
    "An unsliced prefill here is cut into several calls by query rows, because FusedSDPA has "
    "returned NaN for a mask of 2^31 bytes or more."
)


class SlicedPrefill(NamedTuple):
    """Stands in the attention metadata where a step's full mask would.

    Plain values in the metadata are part of a graph's key, so a graph that was captured for one
    plan is never replayed for another. The bucket fixes every field but `min_context`, which is
    either the next smaller bucket's context, as in warm-up, or 0.
    """

    query_len: int
    context_len: int
    min_context: int
    chunk_size: int
    causal_tiles: bool
    graph_breaks: bool
    smallest_piece: int = 0  # of a diagonal tile; 0 leaves it whole

    @property
    def causal(self) -> Causal:
        return Causal.TOP_LEFT if self.causal_tiles else Causal.NONE

    def plan(self, window: int | None = None) -> Plan:
        return plan_tiles(
            self.query_len,
            self.context_len,
            self.chunk_size,
            causal=self.causal,
            min_context=self.min_context,
            window=window,
            smallest_piece=self.smallest_piece or None,
        )


def resolve(
    chosen: Settings, mode: GaudiMode, max_num_batched_tokens: int
) -> tuple[SliceSettings, str | None]:
    """The slice settings of an engine and, if it does not slice, the reason."""
    slicing = chosen.slicing(max_num_batched_tokens, lazy_mode=mode.lazy)
    reason = None
    if not chosen.enabled:
        reason = f"{settings.ENABLED} is off"
    elif chosen.slice_enabled is False:
        reason = f"{settings.SLICE_ENABLED} is off"
    elif slicing.threshold <= 0:
        reason = f"{settings.SLICE_THRESHOLD} is {slicing.threshold}"
    elif not slicing.enabled:
        reason = f"neither {settings.STRATEGY}=pad nor {settings.SLICE_ENABLED}=1 is set"
    elif mode.merged_prefill:
        reason = "merged prefill puts several sequences under one mask"
    elif not mode.fused_sdpa:
        reason = "prefill does not use FusedSDPA"
    elif not mode.bucketing and chosen.slice_enabled is None:
        reason = f"bucketing is off, and {settings.SLICE_ENABLED}=1 is not set"
    return replace(slicing, enabled=reason is None), reason


def full_mask_overflows(query_len: int, context_len: int) -> bool:
    return context_len > 0 and mask_overflows(query_len, context_len + query_len, MASK_ITEM_BYTES)


def may_prove_context(mode: GaudiMode) -> bool:
    """Whether a bucket may have two plans, one of which leaves proven context unmasked.

    It may not where torch.compile skips its guards, since warm-up's graph would then run for both.
    """
    return mode.bucketing and not mode.full_warmup


def choose_prefill(
    chosen: Settings,
    slicing: SliceSettings,
    padded: tuple[int, int, int],
    context_lens: Sequence[int],
    buckets: Iterable[tuple[int, int, int]],
    block_size: int,
) -> SlicedPrefill | None:
    """How to slice a step of shape `padded` (batch, query, context tokens); None if not at all.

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
        chosen.causal_tiles,
        slicing.graph_breaks,
        SMALLEST_PIECE if chosen.fine_diagonal else 0,
    )
