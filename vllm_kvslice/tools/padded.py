"""The checks and benchmarks time this request, which is padded as Gaudi would pad it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch

from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.attention import kernel_for
from vllm_kvslice.slicing.buckets import pad_ladder
from vllm_kvslice.slicing.plan import MIN_SUBTILE, Plan, plan_tiles
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error
from vllm_kvslice.slicing.runner import run_plan

_CHECKED_ROWS = 48


@dataclass(frozen=True)
class Case:
    query_len: int
    context_len: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: str
    block_size: int
    max_num_batched_tokens: int
    max_model_len: int

    def with_context(self, context_len: int) -> "Case":
        length = max(self.max_model_len, 2 * (context_len + self.query_len))
        return replace(self, context_len=context_len, max_model_len=length)

    def padded(self, settings: Settings) -> tuple[int, int, int]:
        """Return the padded query and context lengths, and how much context is known to be real."""
        ladder = pad_ladder(
            settings, self.block_size, self.max_num_batched_tokens, self.max_model_len
        )
        bucket = ladder.find(self.query_len, self.context_len)
        proven = ladder.min_context(bucket, self.context_len)
        return bucket.query, bucket.blocks * self.block_size, proven


class PaddedRequest:
    """This holds one layer's padded inputs, as [B, H, S, D] views of [B, S, H, D] tensors."""

    def __init__(self, case: Case, settings: Settings, device: str) -> None:
        self.case, self.device = case, device
        self.kernel = kernel_for(device)
        self.scale = case.head_size**-0.5
        self.query_len, self.context_len, self.min_context = case.padded(settings)
        self.context_lens = torch.tensor([case.context_len], dtype=torch.int32, device=device)

        def draw(tokens: int, heads: int) -> torch.Tensor:
            shape, dtype = (1, tokens, heads, case.head_size), getattr(torch, case.dtype)
            return torch.randn(shape, dtype=dtype, device=device).transpose(1, 2)

        torch.manual_seed(0)
        self.query = draw(self.query_len, case.heads)
        self.key = draw(self.context_len + self.query_len, case.kv_heads)
        self.value = draw(self.context_len + self.query_len, case.kv_heads)
        self._cached_plan = cache(self.plan)
        self._rows = torch.linspace(0, case.query_len - 1, _CHECKED_ROWS).long()

    def plan(self, chunk_size: int, causal_tiles: bool, fine_diagonal: bool = True) -> Plan:
        return plan_tiles(
            self.query_len,
            self.context_len,
            chunk_size,
            causal_tiles=causal_tiles,
            min_context=self.min_context,
            min_subtile=MIN_SUBTILE if fine_diagonal else None,
        )

    def padded(
        self, chunk_size: int, causal_tiles: bool, fine_diagonal: bool = True
    ) -> torch.Tensor:
        """Run sliced attention. As in a compiled graph, the plan is cached, so it is not timed."""
        plan = self._cached_plan(chunk_size, causal_tiles, fine_diagonal)
        inputs = self.query, self.key, self.value
        return run_plan(
            plan, self.kernel, *inputs, scale=self.scale, context_lens=self.context_lens
        )

    def error(self, out: torch.Tensor) -> float:
        return worst_head_error(out[:, :, self._rows.to(out.device)], self._expected)

    @cached_property
    def _expected(self) -> torch.Tensor:
        inputs = self.query, self.key, self.value, self.context_lens
        return reference_attention(*inputs, rows=self._rows)
