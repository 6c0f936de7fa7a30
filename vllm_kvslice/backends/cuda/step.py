"""One engine step, as the host knows it."""

from functools import cached_property
from itertools import pairwise
from typing import Any

from vllm_kvslice.backends.cuda.support.features import Feature


class Step:
    """A batch. The lists are made on first use, so a step pays only for those that it needs.

    A batch for a CUDA graph ends in rows with no tokens, and its `tokens` include the padding.
    """

    def __init__(
        self, common: Any, features: tuple[Feature, ...] = (), is_draft: bool = False
    ) -> None:
        self.common = common  # vLLM's CommonAttentionMetadata
        self.features, self.is_draft = features, is_draft
        self.rows, self.tokens = range(common.num_reqs), common.num_actual_tokens
        self.max_query_len, self.max_seq_len = common.max_query_len, common.max_seq_len

    @cached_property
    def query_starts(self) -> list[int]:
        return self.common.query_start_loc_cpu.tolist()[: len(self.rows) + 1]

    @cached_property
    def query_lens(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.query_starts)]

    @cached_property
    def seq_lens(self) -> list[int] | None:
        """Upper bounds. Before a draft step, vLLM 0.26 lengthens the requests but not these."""
        bounds = None if self.is_draft else self.common.seq_lens_cpu_upper_bound
        return None if bounds is None else bounds.tolist()[: len(self.rows)]

    @cached_property
    def has_image_tokens(self) -> bool:
        """Whether any query lies in a range, ends included, whose tokens see each other."""
        for row, ranges in (self.common.mm_req_doc_ranges or {}).items():
            if ranges and self.seq_lens is None:
                return True
            for first, last in ranges:
                length, tokens = self.seq_lens[row], self.query_lens[row]  # type: ignore[index]
                if tokens and first < length and last >= length - tokens:
                    return True
        return False

    def is_prefilling(self, row: int) -> bool:
        """Whether the target model reads this request's prompt, so that its bound is exact."""
        flags = self.common.is_prefilling
        return flags is not None and bool(flags[row])

    def tokens_of(self, rows: range) -> slice:
        """The query tokens of these rows, without padding."""
        return slice(self.query_starts[rows.start], self.query_starts[rows.stop])

    def count_tokens(self, rows: range) -> int:
        return self.query_starts[rows.stop] - self.query_starts[rows.start]
