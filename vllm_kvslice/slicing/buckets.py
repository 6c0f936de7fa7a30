"""This module computes the padded prefill shapes of vllm-gaudi's `pad` strategy, without torch."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import ClassVar, NamedTuple, TypeVar

from vllm_kvslice.settings import BucketOverrides, Settings, SettingsError

MAX_BUCKETS = 500_000
PAD_PERCENT = 25
LONG_MODEL_LEN = 8192
_FALLBACK_STEP = 32


class Bucket(NamedTuple):
    batch: int
    query: int
    blocks: int  # the context length in blocks


@dataclass(frozen=True)
class BucketRange:
    """A range generates one dimension's bucket sizes. A `pad_max` of 0 means `max`."""

    min: int
    step: int
    max: int
    pad_max: int
    pad_percent: int

    strategy: ClassVar[str] = "pad"

    def values(self) -> list[int]:
        values = list(islice(self._generate(), MAX_BUCKETS + 1))
        _check_count(len(values))
        return values

    def _generate(self) -> Iterator[int]:
        value = self.min
        while value < self.max:
            yield value
            value = self._after(value) if value > self.step else max(2 * value, 1)
        yield self.max

    def _after(self, last: int) -> int:
        """Return the next bucket size after `last`, without testing each multiple of `step`.

        The size `last + k * step` is a bucket if it is a multiple of `pad_max`. It is also one if
        skipping it would allow padding of (k + 1) * step - 1 that exceeds `pad_max`, or exceeds
        `pad_percent` of the next size.
        """
        step, pad_max, percent = self.step, self.pad_max or self.max, self.pad_percent
        steps = min((pad_max + 1) // step, (percent * last + 100) // (step * (100 - percent)))
        common = math.gcd(step, pad_max)
        if last % common == 0:
            period = pad_max // common
            steps = min(steps, -last // common * pow(step // common, -1, period) % period or period)
        return last + max(steps, 1) * step


Range = TypeVar("Range", bound=BucketRange)


@dataclass(frozen=True)
class Ladder:
    """A ladder is the sorted list of buckets that an engine warms up, with the engine's limits."""

    block_size: int
    max_num_batched_tokens: int
    max_model_len: int
    query_range: BucketRange
    context_range: BucketRange
    buckets: tuple[Bucket, ...]

    def find(self, query_len: int, context_len: int) -> Bucket:
        """Return the first bucket that is large enough for a request, or else a fallback bucket."""
        blocks = ceil_div(context_len, self.block_size)
        wanted = Bucket(1, query_len, blocks)
        while (position := bisect_left(self.buckets, wanted)) < len(self.buckets):
            bucket = self.buckets[position]
            if bucket.query >= query_len and bucket.blocks >= blocks:
                return bucket
            wanted = Bucket(bucket.batch, max(bucket.query, query_len), blocks)
        return Bucket(
            1,
            min(fallback_value(query_len), self.max_num_batched_tokens),
            min(fallback_value(blocks), ceil_div(self.max_model_len - 1, self.block_size)),
        )

    def min_context(self, bucket: Bucket, context_len: int) -> int:
        """Return how much of the padded context a plan may assume to be real tokens."""
        return proven_context(self.buckets, bucket, self.block_size, context_len)


def pad_ladder(
    settings: Settings, block_size: int, max_num_batched_tokens: int, max_model_len: int
) -> Ladder:
    """Return the `pad` buckets for a batch of one, even where vllm-gaudi would refuse to start."""
    tokens, length = max_num_batched_tokens, max_model_len
    queries = _with_valid_min(
        pad_queries(settings, block_size, tokens), settings.query_buckets, "QUERY"
    )
    contexts = pad_contexts(settings, block_size, tokens, max(length - queries.min, 0))
    contexts = _with_valid_min(contexts, settings.context_buckets, "CTX")
    return build_ladder(settings, block_size, tokens, length, [1], queries, contexts)


def pad_queries(settings: Settings, block_size: int, tokens: int) -> BucketRange:
    default = BucketRange(block_size, block_size, tokens, ceil_div(tokens, 4), PAD_PERCENT)
    return with_overrides(default, settings.query_buckets)


def pad_contexts(settings: Settings, block_size: int, tokens: int, longest: int) -> BucketRange:
    top, pad_max = ceil_div(longest, block_size), ceil_div(tokens, block_size)
    return with_overrides(BucketRange(0, 2, top, pad_max, PAD_PERCENT), settings.context_buckets)


def build_ladder(
    settings: Settings,
    block_size: int,
    tokens: int,
    length: int,
    batches: Iterable[int],
    queries: BucketRange,
    contexts: BucketRange,
) -> Ladder:
    """Return every combination of batch, query and context that fits the engine's limits."""
    longest = ceil_div(length - 1, block_size)
    all_contexts = contexts.values()
    lower = [blocks for blocks in all_contexts[:-1] if blocks <= longest]
    query_lens = [query for query in queries.values() if query <= length and all_contexts]
    limit = settings.context_buckets.max
    buckets: list[Bucket] = []
    for batch in batches:
        for query in query_lens:
            if batch * query > tokens:
                break
            # For a long model, each query's largest context is whatever fits beside it.
            room = (length - query) // block_size
            is_fitted = length >= LONG_MODEL_LEN and (limit is None or room < limit)
            top = room if is_fitted else all_contexts[-1]
            sizes = sorted({*lower, top}) if top <= longest else lower
            _check_count(len(buckets) + len(sizes))
            buckets += [Bucket(batch, query, blocks) for blocks in sizes]
    return Ladder(block_size, tokens, length, queries, contexts, tuple(buckets))


def proven_context(
    buckets: Iterable[tuple[int, int, int]], bucket: Bucket, block_size: int, shortest: int
) -> int:
    """Return the next smaller bucket's context if the `shortest` true context fills it, or else 0.

    A request normally fills it, or it would have used that bucket. But a batch can have shorter
    members, and data parallelism adds padding, so this must be checked. Allowing only these two
    results limits each bucket to two plans.

    This runs in every step and searches `buckets` by bisection, so a sequence must be sorted.
    """
    ordered = buckets if isinstance(buckets, Sequence) else sorted(buckets)
    position = bisect_left(ordered, bucket)
    below = ordered[position - 1] if position else None
    floor = below[2] * block_size if below and below[:2] == bucket[:2] else 0
    return floor if shortest >= floor else 0


def fallback_value(value: int, base_step: int = _FALLBACK_STEP) -> int:
    """Return the padded size of a dimension that fits no bucket."""
    if value <= 1:
        return value
    # The cube root uses floating point, so that it rounds as vllm-gaudi's does.
    step = math.ceil(value ** (1 / 3)) * base_step
    return ceil_div(value, step) * step


def with_overrides(default: Range, overrides: BucketOverrides) -> Range:
    given = {field: value for field, value in asdict(overrides).items() if value is not None}
    return replace(default, **given)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _with_valid_min(sizes: BucketRange, overrides: BucketOverrides, name: str) -> BucketRange:
    """Lower a default minimum that exceeds the maximum. If the user set it, raise an error."""
    if sizes.min <= sizes.max:
        return sizes
    if overrides.min is None:
        return replace(sizes, min=sizes.max)
    raise SettingsError(
        f"VLLM_PROMPT_{name}_BUCKET_MIN={sizes.min} is not valid. "
        f"Allowed: at most the largest bucket, {sizes.max}."
    )


def _check_count(buckets: int) -> None:
    if buckets > MAX_BUCKETS:
        raise SettingsError(
            f"these settings make more than {MAX_BUCKETS:,} buckets, which is the limit. "
            "Lower --max-model-len, or raise the bucket variables' _STEP and _PAD_MAX."
        )
