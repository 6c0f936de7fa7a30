"""This module compares sliced attention on a device's tile kernel with a float64 reference."""

from dataclasses import dataclass
from functools import partial

import torch

from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.slicing.attention import kernel_for
from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.plan import plan_tiles
from vllm_kvslice.slicing.reference import BF16_LIMIT, reference_attention, worst_head_error
from vllm_kvslice.slicing.runner import run_plan

QUERY, CONTEXT, CHUNK = 384, 768, 256


@dataclass(frozen=True)
class Case:
    context_lens: tuple[int, ...] = (CONTEXT,)
    heads: int = 2
    kv_heads: int = 2
    head_size: int = 128
    value_size: int = 128
    window: int | None = None
    sink: float | None = None

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the query, key and value as [B, H, S, D] views. The context's padding is NaN."""
        generator = torch.Generator().manual_seed(0)

        def draw(tokens: int, heads: int, size: int) -> torch.Tensor:
            shape = (len(self.context_lens), tokens, heads, size)
            return torch.randn(shape, generator=generator).bfloat16().transpose(1, 2)

        key = draw(CONTEXT + QUERY, self.kv_heads, self.head_size)
        value = draw(CONTEXT + QUERY, self.kv_heads, self.value_size)
        for i, real in enumerate(self.context_lens):
            key[i, :, real:CONTEXT] = value[i, :, real:CONTEXT] = torch.nan
        return draw(QUERY, self.heads, self.head_size), key, value

    def error(
        self, kernel: TileKernel, device: str, inputs: tuple[torch.Tensor, ...] | None = None
    ) -> float:
        """Return the worst head's relative error against the float64 reference."""
        query, key, value = inputs or self.inputs()
        lens = torch.tensor(self.context_lens, dtype=torch.int32)
        sinks = None if self.sink is None else torch.full((self.heads,), self.sink)
        plan = plan_tiles(
            QUERY,
            CONTEXT,
            CHUNK,
            causal_tiles=kernel.causal_tiles,
            min_context=min(self.context_lens),
            window=self.window,
            min_subtile=CHUNK // 2,
        )
        out = run_plan(
            plan,
            kernel,
            query.to(device),
            key.to(device),
            value.to(device),
            scale=self.head_size**-0.5,
            context_lens=lens.to(device),
            sinks=None if sinks is None else sinks.to(device),
        )
        expected = reference_attention(query, key, value, lens, window=self.window, sinks=sinks)
        return worst_head_error(out, expected)


_CASES = {
    "true lengths": Case(),
    "padded batch": Case(context_lens=(700, 0), heads=4),
    "window": Case(context_lens=(700, 300), window=400),
    "sinks": Case(sink=6.0),
    "MLA head sizes": Case(head_size=192),
}


def checks(device: str) -> dict[str, Check]:
    return {f"attention, {name}": partial(_check, case, device) for name, case in _CASES.items()}


def _check(case: Case, device: str) -> Finding:
    # Gaudi's limit is wider, because FusedSDPA's fast mode also rounds the scores to bfloat16.
    limit = BF16_LIMIT if device == "hpu" else TOLERANCE[torch.bfloat16]
    return within(case.error(kernel_for(device), device), limit)
