"""The padded prefill shapes of vllm-gaudi's `pad` strategy. Pure Python."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from vllm_kvslice.settings import BucketOverrides, Settings, SettingsError

_PAD_PERCENT = 25
_LONG_MODEL_LEN = 8192
_FALLBACK_STEP = 32


class Bucket(NamedTuple):
    batch: int
    query: int
    blocks: int  # of context


@dataclass(frozen=True)
class BucketRange:
    """One dimension's ladder. A `pad_max` of 0 stands for `max`."""

    min: int
    step: int
    max: int
    pad_max: int
    pad_percent: int

    def values(self) -> list[int]:
        kept = [self.min]
        while kept[-1] <= self.step and max(2 * kept[-1], 1) <= self.max:
            kept.append(max(2 * kept[-1], 1))
        if kept[-1] > self.step:
            pad_max = self.pad_max or self.max
            for candidate in range(kept[-1] + self.step, self.max + 1, self.step):
                following = candidate + self.step
                worst_padding = following - kept[-1] - 1
                if (
                    candidate % pad_max == 0
                    or worst_padding > pad_max
                    or 100 * worst_padding > self.pad_percent * following
                ):
                    kept.append(candidate)
        return kept if kept[-1] == self.max else [*kept, self.max]


@dataclass(frozen=True)
class Ladder:
    """The buckets that an engine warms up, for one sequence a prefill."""

    block_size: int
    max_num_batched_tokens: int
    max_model_len: int
    query_range: BucketRange
    context_range: BucketRange
    buckets: tuple[Bucket, ...]

    def find(self, query_len: int, context_len: int) -> Bucket:
        """The bucket of a request: the first that is large enough, or else a fallback."""
        blocks = _ceil_div(context_len, self.block_size)
        for bucket in self.buckets:
            if bucket.query >= query_len and bucket.blocks >= blocks:
                return bucket
        return Bucket(
            1,
            min(fallback_value(query_len), self.max_num_batched_tokens),
            min(fallback_value(blocks), _ceil_div(self.max_model_len - 1, self.block_size)),
        )

    def min_context(self, bucket: Bucket, context_len: int) -> int:
        """How much context the plan may take for real, given the request's true `context_len`."""
        return proven_context(self.buckets, bucket, self.block_size, context_len)


def pad_ladder(
    settings: Settings, block_size: int, max_num_batched_tokens: int, max_model_len: int
) -> Ladder:
    tokens, length = max_num_batched_tokens, max_model_len
    queries = _with_overrides(
        BucketRange(block_size, block_size, tokens, _ceil_div(tokens, 4), _PAD_PERCENT),
        settings.query_buckets,
        "QUERY",
    )
    top = max(_ceil_div(length - queries.min, block_size), 0)
    contexts = _with_overrides(
        BucketRange(0, 2, top, _ceil_div(tokens, block_size), _PAD_PERCENT),
        settings.context_buckets,
        "CTX",
    )
    *lower, highest = contexts.values()
    limit = settings.context_buckets.max
    buckets: set[Bucket] = set()
    for query in queries.values():
        if query > min(tokens, length):
            continue
        room = (length - query) // block_size
        top = room if length >= _LONG_MODEL_LEN and (limit is None or room < limit) else highest
        buckets.update(
            Bucket(1, query, blocks)
            for blocks in (*lower, top)
            if blocks <= _ceil_div(length - 1, block_size)
        )
    return Ladder(block_size, tokens, length, queries, contexts, tuple(sorted(buckets)))


def proven_context(
    buckets: Iterable[tuple[int, int, int]], bucket: Bucket, block_size: int, shortest: int
) -> int:
    """The floor of `bucket` in tokens if the `shortest` true context reaches it, or else 0.

    The floor is the next smaller bucket's context, which a request normally exceeds, or it would
    have taken that one. But a batch has shorter members and data parallelism pads further, so
    only the comparison is proof. Two answers a bucket keep the number of plans small.
    """
    smaller = [
        blocks
        for batch, query, blocks in buckets
        if (batch, query) == (bucket.batch, bucket.query) and blocks < bucket.blocks
    ]
    floor = max(smaller, default=0) * block_size
    return floor if shortest >= floor else 0


def fallback_value(value: int, base_step: int = _FALLBACK_STEP) -> int:
    """What a dimension that fits no bucket is padded to."""
    if value <= 1:
        return value
    # The root is taken in floating point, as vllm-gaudi takes it.
    step = math.ceil(value ** (1 / 3)) * base_step
    return _ceil_div(value, step) * step


def _with_overrides(default: BucketRange, overrides: BucketOverrides, name: str) -> BucketRange:
    given = {field: value for field, value in asdict(overrides).items() if value is not None}
    chosen = replace(default, **given)
    if chosen.min <= chosen.max:
        return chosen
    if overrides.min is None:
        return replace(chosen, min=chosen.max)
    raise SettingsError(
        f"VLLM_PROMPT_{name}_BUCKET_MIN={chosen.min} is not valid. "
        f"Allowed: at most the largest bucket, {chosen.max}."
    )


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
