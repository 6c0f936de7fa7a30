"""The padded prefill shapes of vllm-gaudi's `pad` strategy. Pure Python."""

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
    blocks: int  # of context


@dataclass(frozen=True)
class BucketRange:
    """One dimension's ladder. A `pad_max` of 0 stands for `max`."""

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
        """The first step after `last` that is kept, found without walking the others.

        Step k is kept if it is a multiple of `pad_max`, or if the worst padding without it,
        (k + 1) * step - 1, exceeds `pad_max` or `pad_percent` of step k + 1.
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
    """The buckets that an engine warms up, in sorted order."""

    block_size: int
    max_num_batched_tokens: int
    max_model_len: int
    query_range: BucketRange
    context_range: BucketRange
    buckets: tuple[Bucket, ...]

    def find(self, query_len: int, context_len: int) -> Bucket:
        """The bucket of one request: the first that is large enough, or else a fallback."""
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
        """How much context the plan may take for real, given the request's true `context_len`."""
        return proven_context(self.buckets, bucket, self.block_size, context_len)


def pad_ladder(
    settings: Settings, block_size: int, max_num_batched_tokens: int, max_model_len: int
) -> Ladder:
    """The `pad` buckets for one sequence a prefill. It serves even where vllm-gaudi would not."""
    tokens, length = max_num_batched_tokens, max_model_len
    queries = _in_order(pad_queries(settings, block_size, tokens), settings.query_buckets, "QUERY")
    contexts = pad_contexts(settings, block_size, tokens, max(length - queries.min, 0))
    contexts = _in_order(contexts, settings.context_buckets, "CTX")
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
    """Every combination of the three that an engine with these limits keeps."""
    longest = ceil_div(length - 1, block_size)
    every = contexts.values()
    lower = [blocks for blocks in every[:-1] if blocks <= longest]
    query_lens = [query for query in queries.values() if query <= length and every]
    limit = settings.context_buckets.max
    buckets: list[Bucket] = []
    for batch in batches:
        for query in query_lens:
            if batch * query > tokens:
                break
            # With a long model, each query's top context is all that fits beside it.
            room = (length - query) // block_size
            is_fitted = length >= LONG_MODEL_LEN and (limit is None or room < limit)
            top = room if is_fitted else every[-1]
            sizes = sorted({*lower, top}) if top <= longest else lower
            _check_count(len(buckets) + len(sizes))
            buckets += [Bucket(batch, query, blocks) for blocks in sizes]
    return Ladder(block_size, tokens, length, queries, contexts, tuple(buckets))


def proven_context(
    buckets: Iterable[tuple[int, int, int]], bucket: Bucket, block_size: int, shortest: int
) -> int:
    """The next smaller bucket's context if the `shortest` true context reaches it, or else 0.

    A request normally does, or it would have taken that bucket. But a batch can have shorter
    members, and data parallelism pads further, so it has to be checked. Allowing only these two
    answers keeps each bucket to two plans.

    Every step asks this, so `buckets` is searched by bisection and should be sorted.
    """
    ordered = buckets if isinstance(buckets, Sequence) else sorted(buckets)
    position = bisect_left(ordered, bucket)
    below = ordered[position - 1] if position else None
    floor = below[2] * block_size if below and below[:2] == bucket[:2] else 0
    return floor if shortest >= floor else 0


def fallback_value(value: int, base_step: int = _FALLBACK_STEP) -> int:
    """What a dimension that fits no bucket is padded to."""
    if value <= 1:
        return value
    # The root is taken in floating point, as vllm-gaudi takes it.
    step = math.ceil(value ** (1 / 3)) * base_step
    return ceil_div(value, step) * step


def with_overrides(default: Range, overrides: BucketOverrides) -> Range:
    given = {field: value for field, value in asdict(overrides).items() if value is not None}
    return replace(default, **given)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _in_order(chosen: BucketRange, overrides: BucketOverrides, name: str) -> BucketRange:
    """A default minimum gives way to a lower maximum. One that the user set does not."""
    if chosen.min <= chosen.max:
        return chosen
    if overrides.min is None:
        return replace(chosen, min=chosen.max)
    raise SettingsError(
        f"VLLM_PROMPT_{name}_BUCKET_MIN={chosen.min} is not valid. "
        f"Allowed: at most the largest bucket, {chosen.max}."
    )


def _check_count(buckets: int) -> None:
    if buckets > MAX_BUCKETS:
        raise SettingsError(
            f"these settings make more than {MAX_BUCKETS:,} buckets, which is the limit. "
            "Lower --max-model-len, or raise the bucket variables' _STEP and _PAD_MAX."
        )
