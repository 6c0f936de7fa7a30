"""One engine step as the paths see it, and what a path that attends must provide."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from vllm_kvslice.backends.cuda.batch import Part
from vllm_kvslice.backends.cuda.route import FP8_CACHE, Layer, Reason, Route


def cache_dtype(layer: Layer) -> torch.dtype:
    return torch.float8_e4m3fn if FP8_CACHE in layer.features else getattr(torch, layer.dtype)


class Step:
    """A batch. The lists are made on first use, so a step pays only for those that it needs.

    A batch for a CUDA graph ends in rows with no tokens, and its `tokens` include the padding.
    """

    def __init__(self, common: Any, is_draft: bool = False) -> None:
        self.common = common  # vLLM's CommonAttentionMetadata
        self.is_draft = is_draft
        self.rows = range(common.num_reqs)
        self.whole = Part(
            slice(0, common.num_reqs),
            slice(0, common.num_actual_tokens),
            common.max_query_len,
            common.max_seq_len,
        )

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

    def is_prefilling(self, row: int) -> bool:
        """Whether the target model reads this request's prompt, so that its bound is exact."""
        flags = self.common.is_prefilling
        return flags is not None and bool(flags[row])

    def real_tokens(self, rows: range) -> int:
        """The query tokens of these rows, without padding."""
        return self.query_starts[rows.stop] - self.query_starts[rows.start]

    def part(self, rows: range) -> Part:
        if rows == self.rows:
            return self.whole
        requests = slice(rows.start, rows.stop)
        return Part(
            requests,
            slice(self.query_starts[rows.start], self.query_starts[rows.stop]),
            max(self.query_lens[requests]),
            max(self.seq_lens[requests]) if self.seq_lens else self.whole.max_seq_len,
        )

    def tensors(self, part: Part) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The block table, lengths and query starts on the device, as if `part` were the batch.

        For a part that begins the batch they lie in vLLM's buffers, so a CUDA graph may read them.
        """
        common, rows = self.common, part.requests
        if part is self.whole:
            return common.block_table_tensor, common.seq_lens, common.query_start_loc
        starts = common.query_start_loc[rows.start : rows.stop + 1]
        if part.tokens.start:
            starts = starts - part.tokens.start
        return common.block_table_tensor[rows], common.seq_lens[rows], starts


class Planner:
    """A path's state for one kind of layer in one of vLLM's metadata builders.

    `claim` and `plan` run once a step, outside any CUDA graph. `attend` runs once a layer, and a
    graph may capture it. Such a step must be claimed whole or not at all, by its sizes alone.
    """

    leading_query_len: int | None = None  # Requests with at most this many tokens should lead.

    def __init__(self, route: Route, block_size: int, device: torch.device) -> None:
        self.route, self.block_size, self.device = route, block_size, device
        self.cache_dtype = cache_dtype(route.layer)

    @classmethod
    def claim_memory(cls, route: Route, query: torch.Tensor, output: torch.Tensor) -> None:
        """Allocate what a step will, so that vLLM's profiling run counts it."""

    def self_check(self) -> Reason | None:
        """Runs once at start-up, on the device. A reason switches the path off."""
        return None

    def claim(self, step: Step, rows: range) -> Iterable[range]:
        """The runs of `rows` that this path takes, in order. It must have no side effects."""
        raise NotImplementedError

    def why_not(self, step: Step, row: int) -> Reason:
        """Why `claim` passed over that request."""
        raise NotImplementedError

    def plan(self, step: Step, part: Part) -> Any:
        """What all layers of the kind need in order to attend to one claimed run."""
        raise NotImplementedError

    def refresh(self, plan: Any) -> None:
        """Update a plan in place after a draft step has advanced the lengths on the device.

        vLLM may capture this call in a CUDA graph.
        """
        raise NotImplementedError

    def attend(
        self,
        plan: Any,
        layer: Any,  # vLLM's Attention, whose `impl` is ours
        query: torch.Tensor,  # [T, H, D], the whole batch's
        kv_cache: torch.Tensor,
        output: torch.Tensor,  # [T, H, D], the whole batch's
    ) -> None:
        raise NotImplementedError


class Segment(NamedTuple):
    """Adjacent requests that one path serves. With no planner, the plan is vLLM's metadata."""

    planner: Planner | None
    tokens: slice
    plan: Any
