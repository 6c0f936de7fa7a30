"""What a Gaudi server would do, worked out from its environment. Pure Python."""

from dataclasses import asdict, dataclass
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.settings import GaudiMode, Settings
from vllm_kvslice.slicing.buckets import Bucket, Ladder
from vllm_kvslice.slicing.plan import Kind, Plan, Span, Tile
from vllm_kvslice.slicing.policy import (
    MASK_ITEM_BYTES,
    OVERFLOW,
    choose_prefill,
    full_mask_overflows,
    may_prove_context,
    resolve,
)


@dataclass(frozen=True)
class Step:
    bucket: Bucket
    plan: Plan  # the unsliced call is a plan of one tile
    unsliced_because: str | None


class Preview:
    def __init__(self, chosen: Settings, mode: GaudiMode, ladder: Ladder, window: int | None):
        self._chosen, self._mode, self._ladder, self._window = chosen, mode, ladder, window
        self._slicing, self._off_because = resolve(chosen, mode, ladder.max_num_batched_tokens)

    def step(self, query_len: int, context_len: int) -> Step:
        bucket = self._ladder.find(query_len, context_len)
        if not self._mode.bucketing:
            bucket = Bucket(1, query_len, -(-context_len // self._ladder.block_size))
        return self._step_in(bucket, context_len)

    def request_report(self, step: Step) -> dict[str, Any]:
        plan, sliced = step.plan, step.unsliced_because is None
        whole = _costs(self._unsliced(plan.query_len, plan.context_len))
        notes = self._notes()
        if self._mode.bucketing and step.bucket not in self._ladder.buckets:
            notes.append("No bucket is large enough, so this one is compiled on first use.")
        if not sliced and full_mask_overflows(plan.query_len, plan.context_len):
            notes.append(OVERFLOW)
        return {
            "settings": asdict(self._slicing),
            "padded": [1, plan.query_len, plan.context_len],
            "sliced": sliced,
            "reason": step.unsliced_because,
            "proven_context": plan.min_context,
            **_costs(plan),
            "unsliced": whole,
            "tiles": [
                {
                    "query": list(tile.query),
                    "kv": list(tile.kv),
                    "masked": tile.masked,
                    "causal": tile.kind is Kind.CAUSAL,
                    "kind": tile.kind.value,
                }
                for tile in sorted(plan.tiles, key=lambda tile: (tile.query, tile.kv))
            ],
            "notes": notes,
        }

    def warm_up_report(self) -> dict[str, Any]:
        """The buckets, and the tiles of the plans that warm-up meets: each context is full."""
        ladder = self._ladder
        buckets = ladder.buckets if self._mode.bucketing else ()
        steps = [self._step_in(bucket, bucket.blocks * ladder.block_size) for bucket in buckets]
        plans = [step.plan for step in steps if step.unsliced_because is None]
        calls = {(tile.shape, tile.kind) for plan in plans for tile in plan.tiles}
        return {
            "settings": asdict(self._slicing),
            "reason": self._off_because,
            "block_size": ladder.block_size,
            "buckets": [[1, bucket.query, bucket.blocks * ladder.block_size] for bucket in buckets],
            "sliced_buckets": len(plans),
            "tile_shapes": len({shape for shape, _ in calls}),
            "tile_shapes_by_mask": len(calls),
            "notes": self._notes(),
        }

    def _step_in(self, bucket: Bucket, context_len: int) -> Step:
        ladder = self._ladder
        padded = (1, bucket.query, bucket.blocks * ladder.block_size)
        prefill = choose_prefill(
            self._slicing,
            self._chosen.causal_tiles,
            padded,
            [context_len],
            ladder.buckets if may_prove_context(self._mode) else (),
            ladder.block_size,
        )
        if prefill is not None:
            return Step(bucket, prefill.plan(self._window), None)
        reason = f"context and query stay below the threshold of {self._slicing.threshold}"
        if bucket.blocks == 0:
            reason = "a prefill with no context is one call"
        return Step(bucket, self._unsliced(*padded[1:]), self._off_because or reason)

    def _unsliced(self, query_len: int, context_len: int) -> Plan:
        kind = Kind.UNSLICED if context_len or self._window else Kind.CAUSAL
        tile = Tile(Span(0, query_len), Span(0, context_len + query_len), kind)
        return Plan(query_len, context_len, 0, self._window, (tile,))

    def _notes(self) -> list[str]:
        if self._mode.bucketing and self._mode.bucket_file:
            return ["These are the pad buckets; the server takes VLLM_BUCKETING_FROM_FILE's."]
        if self._mode.bucketing and self._chosen.strategy != "pad":
            return [
                f"These are the pad buckets; the server needs {settings.STRATEGY}=pad for them."
            ]
        return []


def _costs(plan: Plan) -> dict[str, int]:
    """For one layer and one head."""
    masked = [tile for tile in plan.tiles if tile.masked]
    return {
        "calls": len(plan.tiles),
        "masked_calls": len(masked),
        "shapes": len({tile.shape for tile in plan.tiles}),
        "mask_bytes": plan.mask_bytes(itemsize=MASK_ITEM_BYTES),
        "scores": sum(tile.scores for tile in plan.tiles),
        "masked_scores": sum(tile.scores for tile in masked),
    }
