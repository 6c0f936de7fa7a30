"""A preview predicts a Gaudi server's buckets and tiles from its environment, without torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from vllm_kvslice.backends.hpu import warmup
from vllm_kvslice.backends.hpu.memory import input_bytes, peak_bytes
from vllm_kvslice.backends.hpu.shapes import Layers
from vllm_kvslice.errors import UserError
from vllm_kvslice.settings import STRATEGY, GaudiMode, Settings, SettingsError
from vllm_kvslice.slicing.buckets import Bucket, Ladder, ceil_div
from vllm_kvslice.slicing.plan import Kind, Plan, Span, Tile, safe_rows, tile_side
from vllm_kvslice.slicing.policy import (
    MASK_ITEM_BYTES,
    OVERFLOW,
    SlicedPrefill,
    choose_prefill,
    may_prove_context,
    resolve,
)
from vllm_kvslice.slicing.shapes import distinct_calls
from vllm_kvslice.slicing.strategies import server_ladder, server_strategy

MAX_TILES = 100_000


def shown_strategy(settings: Settings, mode: GaudiMode) -> str:
    """Return the server's bucketing strategy, or `pad` if the user has not asked for slicing."""
    is_asked_to_slice = settings.strategy == "pad" or settings.slice_enabled
    return server_strategy(settings, mode) if is_asked_to_slice or mode.strategy_override else "pad"


@dataclass(frozen=True)
class BucketedPrefill:
    bucket: Bucket
    plan: Plan  # An unsliced call is a plan with one tile.
    unsliced_because: str | None


class Preview:
    def __init__(
        self,
        settings: Settings,
        mode: GaudiMode,
        ladder: Ladder,
        window: int | None,
        model: Layers | None = None,
    ):
        """Without `window`, the preview shows the model's global layers if it has any."""
        if window is None and model and not model.has_global:
            window = model.window
        self._chosen, self._mode, self._ladder, self._window = settings, mode, ladder, window
        self._heads = model.heads if model else None
        self._other_window = model.window if model and window is None else None
        self._slicing, self._off_because = resolve(settings, mode, ladder.max_num_batched_tokens)

    def step(self, query_len: int, context_len: int) -> BucketedPrefill:
        bucket = self._ladder.find(query_len, context_len)
        if not self._mode.bucketing:
            bucket = Bucket(1, query_len, ceil_div(context_len, self._ladder.block_size))
        return self._step_in(bucket, [context_len])

    def request_report(self, step: BucketedPrefill) -> dict[str, Any]:
        plan, sliced = step.plan, step.unsliced_because is None
        notes = self._notes()
        if self._mode.bucketing and step.bucket not in self._ladder.buckets:
            notes.append("No bucket is large enough, so this one is compiled on first use.")
        if not sliced and len(plan.tiles) > 1:
            notes.append(OVERFLOW)
        return {
            "settings": asdict(self._slicing),
            "padded": self._padded(step.bucket),
            "sliced": sliced,
            "reason": step.unsliced_because,
            "proven_context": plan.min_context,
            **_costs(plan),
            "unsliced": _costs(self._unsliced(step.bucket)),
            "tiles": [
                {
                    "query": list(tile.query),
                    "kv": list(tile.kv),
                    "masked": tile.masked,
                    "causal": tile.kind is Kind.CAUSAL,
                    "kind": tile.kind.value,
                }
                for tile in sorted(plan.calls, key=lambda tile: (tile.query, tile.kv))
            ],
            "notes": notes,
            "strategy": self._ladder.query_range.strategy,
            "memory": self._memory([step]),
        }

    def warm_up_report(self) -> dict[str, Any]:
        """Report the buckets, and the tiles that warm-up compiles with every context full."""
        buckets = self._ladder.buckets if self._mode.bucketing else ()
        sliced, kinds = 0, set()
        for bucket in buckets:
            if prefill := self._prefill(bucket, self._full_contexts(bucket)):
                sliced += 1
                kinds.add((bucket.batch, distinct_calls(prefill, self._window)))
        calls = {(batch, *call) for batch, found in kinds for call in found}
        advice = warmup.advise(self._chosen, self._mode, self._ladder)
        return {
            "settings": asdict(self._slicing),
            "reason": self._off_because,
            "block_size": self._ladder.block_size,
            "buckets": [self._padded(bucket) for bucket in buckets],
            "sliced_buckets": sliced,
            "tile_shapes": len({(batch, shape) for batch, shape, _ in calls}),
            "tile_shapes_by_mask": len(calls),
            "fewer_buckets": advice and advice.variables,
            "notes": self._notes() + ([str(advice)] if advice else []),
            "strategy": self._ladder.query_range.strategy,
            "memory": self._memory(
                [self._step_in(b, self._full_contexts(b)) for b in self._largest(buckets)]
            ),
        }

    def _padded(self, bucket: Bucket) -> list[int]:
        return [bucket.batch, bucket.query, bucket.blocks * self._ladder.block_size]

    def _full_contexts(self, bucket: Bucket) -> list[int]:
        return [bucket.blocks * self._ladder.block_size] * bucket.batch

    def _prefill(self, bucket: Bucket, context_lens: list[int]) -> SlicedPrefill | None:
        size = self._ladder.block_size
        padded = bucket.batch, bucket.query, bucket.blocks * size
        buckets = self._ladder.buckets if may_prove_context(self._mode) else ()
        return choose_prefill(self._chosen, self._slicing, padded, context_lens, buckets, size)

    def _step_in(self, bucket: Bucket, context_lens: list[int]) -> BucketedPrefill:
        _, query_len, context_len = padded = self._padded(bucket)
        side = tile_side(self._slicing.chunk_size, causal_tiles=False, window=None)
        if ceil_div(query_len, side) * ceil_div(context_len + query_len, side) > MAX_TILES:
            raise UserError(
                f"the bucket {padded} needs more than {MAX_TILES:,} tiles of {side}, "
                "which is the limit"
            )
        if prefill := self._prefill(bucket, context_lens):
            return BucketedPrefill(bucket, prefill.plan(self._window), None)
        reason = f"context and query stay below the threshold of {self._slicing.threshold}"
        if bucket.blocks == 0:
            reason = "a prefill with no context is one call"
        return BucketedPrefill(bucket, self._unsliced(bucket), self._off_because or reason)

    def _unsliced(self, bucket: Bucket) -> Plan:
        _, query_len, context_len = self._padded(bucket)
        keys = Span(0, context_len + query_len)
        tiles = [Tile(Span(0, query_len), keys, Kind.CAUSAL)]
        if context_len or self._window:
            runs = safe_rows(query_len, keys.size, MASK_ITEM_BYTES)
            tiles = [Tile(rows, keys, Kind.UNSLICED) for rows in runs]
        return Plan(query_len, context_len, 0, self._window, tuple(tiles))

    def _largest(self, buckets: Sequence[Bucket]) -> list[Bucket]:
        """Return the buckets where memory can peak: those with the most query and most input."""
        heads = self._heads
        if heads is None or not buckets:
            return []
        return [
            max(buckets, key=lambda bucket: (bucket.batch * bucket.query, *bucket[::2])),
            max(buckets, key=lambda bucket: input_bytes(heads, *self._padded(bucket))),
        ]

    def _memory(self, steps: list[BucketedPrefill]) -> dict[str, Any] | None:
        heads = self._heads
        if heads is None or not steps:
            return None
        peak, bucket = max((peak_bytes(heads, s.plan, s.bucket.batch), s.bucket) for s in steps)
        return {
            "query_heads": heads.query,
            "kv_heads": heads.kv,
            "head_size": heads.size,
            "window": self._window,
            "padded": self._padded(bucket),
            "input_bytes": input_bytes(heads, *self._padded(bucket)),
            "peak_bytes": peak,
            "unsliced_peak_bytes": peak_bytes(heads, self._unsliced(bucket), bucket.batch),
        }

    def _notes(self) -> list[str]:
        """List each way in which the server would differ from this preview."""
        mode, shown = self._mode, self._ladder.query_range.strategy
        actual, notes = server_strategy(self._chosen, mode), []
        if self._other_window:
            notes.append(
                f"These are the global layers. For the others: --window {self._other_window}"
            )
        if not mode.bucketing:
            return notes
        if mode.bucket_file:
            file = f"These are the {shown} buckets; the server reads VLLM_BUCKETING_FROM_FILE."
            return [*notes, file]
        if shown != actual:
            notes.append(
                f"These are the {shown} buckets; the server needs {STRATEGY}={shown} for "
                f"them. {self._comparison(actual)}"
            )
        if mode.strategy_override:
            notes.append(
                f"VLLM_EXPONENTIAL_BUCKETING is set, so the server makes the {actual} buckets "
                f"whatever {STRATEGY} says."
            )
        if mode.merged_prefill:
            notes.append("Under merged prefill the server makes other buckets than these.")
        if mode.window_kernel:
            notes.append(
                "Under PT_HPU_SDPA_QKV_SLICE_MODE_FWD the server drops some of the long buckets "
                "that have no context."
            )
        return notes

    def _comparison(self, strategy: str) -> str:
        ladder = self._ladder
        limits = ladder.block_size, ladder.max_num_batched_tokens, ladder.max_model_len
        try:
            count = len(server_ladder(self._chosen, strategy, *limits).buckets)
        except SettingsError as error:
            return f"Under its current {strategy} strategy, {error}"
        return (
            f"Warm-up would then compile {len(ladder.buckets)} buckets, not {strategy}'s {count}."
        )


def _costs(plan: Plan) -> dict[str, int]:
    """Count the plan's calls, mask bytes and scores, for one layer and one head."""
    calls = plan.calls
    masked = [tile for tile in calls if tile.masked]
    return {
        "calls": len(calls),
        "masked_calls": len(masked),
        "shapes": len({tile.shape for tile in calls}),
        "mask_bytes": plan.mask_bytes(itemsize=MASK_ITEM_BYTES),
        "scores": sum(tile.scores for tile in calls),
        "masked_scores": sum(tile.scores for tile in masked),
    }
