"""Parts of a batch, and which prefills are long enough to slice on CUDA. Pure Python."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from vllm_kvslice.settings import SLICE_CHUNK_SIZE, Settings, SliceSettings

# One slice is faster than several, and its result is rounded only once. The bound is for the
# workspace, which the KV cache pays for.
DEFAULT_CHUNK_SIZE = 128 * 1024
# Gathering costs the same for any query, and the gain grows with the query's length.
_MIN_QUERY = 2048
MAX_DECODES = 2048  # `ops.limits.MAX_REQUESTS`, which cannot be imported without torch


class Part(NamedTuple):
    """Adjacent requests of a batch, and their query tokens."""

    requests: slice
    tokens: slice
    max_query_len: int
    max_seq_len: int


def resolve(chosen: Settings, max_batched_tokens: int) -> SliceSettings:
    """The slice variables with CUDA's defaults."""
    if chosen.fast and chosen.slice_enabled is None:
        chosen = replace(chosen, slice_enabled=True)
    return chosen.slicing(max_batched_tokens, default_chunk_size=DEFAULT_CHUNK_SIZE)


@dataclass(frozen=True)
class Slicing:
    threshold: int
    min_query: int
    chunk_size: int
    longest_slice: int  # The workspace holds this many tokens.
    may_merge: bool

    @classmethod
    def of(cls, chosen: Settings, max_batched_tokens: int, max_model_len: int) -> "Slicing | None":
        resolved = resolve(chosen, max_batched_tokens)
        if not resolved.enabled:
            return None
        return cls(
            threshold=resolved.threshold,
            min_query=max(min(resolved.threshold // 4, _MIN_QUERY), 2),
            chunk_size=resolved.chunk_size,
            longest_slice=min(max(resolved.chunk_size, max_batched_tokens), max_model_len),
            may_merge=chosen.slice_chunk_size is not None and max_model_len > resolved.chunk_size,
        )

    def caveat(self, max_model_len: int) -> str | None:
        """The warning about prefills longer than a chunk, or None if there can be none."""
        if max_model_len <= self.chunk_size:
            return None
        if not self.may_merge:
            return (
                f"prefill is not sliced beyond {self.chunk_size} tokens. For longer ones, set "
                f"{SLICE_CHUNK_SIZE}={max_model_len}, which takes memory from the KV cache"
            )
        return (
            f"a prefill beyond {self.chunk_size} tokens is merged from slices, which rounds it "
            f"once more than vLLM does. Unset {SLICE_CHUNK_SIZE} to avoid that"
        )

    def is_long(self, query_len: int, seq_len: int) -> bool:
        return query_len >= self.min_query and seq_len >= self.threshold

    def takes(self, query_len: int, seq_len: int) -> bool:
        return self.is_long(query_len, seq_len) and (self.may_merge or seq_len <= self.chunk_size)

    def divide(self, query_starts: list[int], seq_lens: list[int]) -> tuple[list[Part], list[Part]]:
        """A part for each long prefill, and one for each run of other requests between them."""
        query_lens = [stop - start for start, stop in pairwise(query_starts)]

        def part(first: int, stop: int) -> Part:
            rows, tokens = slice(first, stop), slice(query_starts[first], query_starts[stop])
            return Part(rows, tokens, max(query_lens[rows]), max(seq_lens[rows]))

        def is_long(row: int) -> bool:
            return self.takes(query_lens[row], seq_lens[row])

        long, rest = [], []
        for are_long, group in groupby(range(len(seq_lens)), is_long):
            rows = list(group)
            if are_long:
                long += [part(row, row + 1) for row in rows]
            elif any(query_lens[row] for row in rows):
                rest.append(part(rows[0], rows[-1] + 1))
        return long, rest
