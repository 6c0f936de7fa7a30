"""This module computes a Gaudi server's prefill buckets under each strategy, without torch."""

import math
from collections.abc import Iterator

from vllm_kvslice.settings import GaudiMode, Settings, SettingsError, bucket_variable
from vllm_kvslice.slicing.buckets import (
    LONG_MODEL_LEN,
    PAD_PERCENT,
    BucketRange,
    Ladder,
    build_ladder,
    ceil_div,
    pad_contexts,
    pad_queries,
    with_overrides,
)

_Ranges = tuple[BucketRange, BucketRange, BucketRange]  # batch, query, context


class _LinearRange(BucketRange):
    """These sizes double up to `step`, and then take every multiple of it."""

    strategy = "lin"

    def _generate(self) -> Iterator[int]:
        value = self.min
        if value == 0:
            yield 0
            value = self.step
        while value < self.step and value <= self.max:
            yield value
            value *= 2
        first = max(ceil_div(self.min, self.step), 1) * self.step
        yield from range(first, self.max + 1, self.step)


class _ExponentialRange(BucketRange):
    """These `count` sizes form a geometric series, each rounded up to a multiple of `step`."""

    strategy = "exp"

    def __init__(self, low: int, step: int, high: int, count: int) -> None:
        super().__init__(low, step, high, 0, 0)
        self._count = count

    def _generate(self) -> Iterator[int]:
        if self._count <= 1:
            return iter([self.max])
        first = self.min if self.min > 1 else self.step
        # The order of these operations affects the rounding, so it matches vllm-gaudi's.
        powers = ((self.max / first) ** (1 / (self._count - 1) * i) for i in range(self._count))
        sizes = {math.ceil(first * power / self.step) * self.step for power in powers}
        sizes |= {self.min} if self.min <= 1 else set()
        return iter(sorted({min(size, self.max) for size in sizes}))


def server_strategy(settings: Settings, mode: GaudiMode) -> str:
    return mode.strategy_override or settings.strategy or "exp"


def server_ladder(
    settings: Settings, strategy: str, block_size: int, tokens: int, length: int
) -> Ladder:
    """Return vllm-gaudi's buckets. Raise SettingsError where vllm-gaudi would refuse to start."""
    for dimension, overrides in (("bs", settings.batch_buckets), ("query", settings.query_buckets)):
        for field in ("min", "max"):
            if getattr(overrides, field) == 0:
                raise SettingsError(
                    f"{bucket_variable(dimension, field)}=0 is not valid, because it makes a "
                    "bucket that holds no token. Allowed: 1 or more."
                )
    make = {"pad": _pad, "lin": _linear, "exp": _exponential}[strategy]
    batches, queries, contexts = ranges = make(settings, block_size, tokens, length)
    for dimension, found in zip(("bs", "query", "ctx"), ranges, strict=True):
        if found.min > found.max and strategy != "exp":
            raise SettingsError(
                f"vllm-gaudi would refuse to start: {bucket_variable(dimension, 'min')} is "
                f"{found.min}, above {bucket_variable(dimension, 'max')}, which is {found.max}."
            )
    ladder = build_ladder(settings, block_size, tokens, length, batches.values(), queries, contexts)
    if not ladder.buckets:
        raise SettingsError(
            "vllm-gaudi would refuse to start, because no bucket fits: the smallest has a batch "
            f"of {batches.min}, a query of {queries.min} and a context of "
            f"{contexts.min * block_size}, with --max-num-batched-tokens {tokens} and "
            f"--max-model-len {length}."
        )
    return ladder


def _pad(settings: Settings, block_size: int, tokens: int, length: int) -> _Ranges:
    most = settings.batch_buckets.max or 1
    batches = BucketRange(1, 1, most, ceil_div(most, 4), PAD_PERCENT)
    queries = pad_queries(settings, block_size, tokens)
    contexts = pad_contexts(settings, block_size, tokens, length - queries.min)
    return with_overrides(batches, settings.batch_buckets), queries, contexts


def _linear(settings: Settings, block_size: int, tokens: int, length: int) -> _Ranges:
    batches = with_overrides(_LinearRange(1, 1, 1, 0, 0), settings.batch_buckets)
    queries = _LinearRange(block_size, block_size, tokens, 0, 0)
    queries = with_overrides(queries, settings.query_buckets)
    contexts = _LinearRange(0, 1, (length - queries.min) // block_size, 0, 0)
    return batches, queries, with_overrides(contexts, settings.context_buckets)


def _exponential(settings: Settings, block_size: int, tokens: int, length: int) -> _Ranges:
    most = settings.batch_buckets.max or 1
    shortest = 1 if settings.query_buckets.min == 1 else block_size
    top = max((length - (tokens if length >= LONG_MODEL_LEN else shortest)) // block_size, 1)
    return (
        _ExponentialRange(1, 2, most, _ceil_log2(most) + 1),
        _ExponentialRange(shortest, block_size, tokens, _ceil_log2(tokens)),
        _ExponentialRange(0, 1, top, max(_ceil_log2(top) + 1, 2)),
    )


def _ceil_log2(value: int) -> int:
    return (value - 1).bit_length()
