"""This module describes the requests of one engine step, with only what the host knows of them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from vllm_kvslice.backends.cuda.support.features import Feature


class Batch:
    """A batch holds the lengths that the router needs, as plain numbers."""

    features: tuple[Feature, ...] = ()
    has_image_tokens = False

    def __init__(self, query_lens: Sequence[int], seq_lens: Sequence[int]) -> None:
        self.query_lens = query_lens
        self.query_starts: Sequence[int] = [0, *accumulate(query_lens)]
        self.seq_lens: Sequence[int] | None = seq_lens
        self.requests, self.tokens = range(len(query_lens)), self.query_starts[-1]
        self.max_query_len, self.max_seq_len = max(query_lens), max(seq_lens)

    def is_prefilling(self, request: int) -> bool:
        """Return whether the request is still in its prompt. Its `seq_lens` entry is then exact."""
        return True

    def tokens_of(self, requests: range) -> slice:
        """Return where the query tokens of these requests lie, without padding."""
        return slice(self.query_starts[requests.start], self.query_starts[requests.stop])

    def count_tokens(self, requests: range) -> int:
        return self.query_starts[requests.stop] - self.query_starts[requests.start]


class Step(Batch):
    """A step wraps vLLM's batch. Its lists are built lazily, so a decode step builds none.

    A batch for a CUDA graph ends in requests without tokens, and its `tokens` include the padding.
    """

    def __init__(
        self, common: Any, features: tuple[Feature, ...] = (), is_draft: bool = False
    ) -> None:
        self.common = common  # This is vLLM's CommonAttentionMetadata.
        self.features, self.is_draft = features, is_draft
        self.requests, self.tokens = range(common.num_reqs), common.num_actual_tokens
        self.max_query_len, self.max_seq_len = common.max_query_len, common.max_seq_len

    @cached_property
    def query_starts(self) -> Sequence[int]:  # type: ignore[override]
        return self.common.query_start_loc_cpu.tolist()[: len(self.requests) + 1]

    @cached_property
    def query_lens(self) -> Sequence[int]:  # type: ignore[override]
        return [stop - start for start, stop in pairwise(self.query_starts)]

    @cached_property
    def seq_lens(self) -> Sequence[int] | None:  # type: ignore[override]
        """Return an upper bound of each sequence's length, or None if the host has none.

        A draft step gets None, because vLLM 0.26 leaves the bounds stale there.
        """
        bounds = None if self.is_draft else self.common.seq_lens_cpu_upper_bound
        return None if bounds is None else bounds.tolist()[: len(self.requests)]

    @cached_property
    def on_device(self) -> tuple[Any, Any, Any]:
        """These are the block table, the lengths and the query starts of just these requests."""
        common, count = self.common, len(self.requests)
        starts = common.query_start_loc[: count + 1]
        return common.block_table_tensor[:count], common.seq_lens[:count], starts

    @cached_property
    def has_image_tokens(self) -> bool:  # type: ignore[override]
        """Return whether a query token may lie in an image, whose tokens all attend to each other.

        vLLM gives each image as an inclusive range of positions.
        """
        for request, ranges in (self.common.mm_req_doc_ranges or {}).items():
            for first, last in ranges:
                if self.seq_lens is None:
                    return True
                length, tokens = self.seq_lens[request], self.query_lens[request]
                if tokens and first < length and last >= length - tokens:
                    return True
        return False

    def is_prefilling(self, request: int) -> bool:
        flags = self.common.is_prefilling
        return flags is not None and bool(flags[request])
