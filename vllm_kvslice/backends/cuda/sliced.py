"""A long prefill on CUDA: gather a slice of the cache, attend, merge.

FlashAttention 3 is faster on contiguous keys and values than on small pages, by more than the
gather costs.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from vllm.v1.attention.backends import fa_utils

from vllm_kvslice import log
from vllm_kvslice.backends.cuda.batch import Part, Slicing
from vllm_kvslice.ops.slices import gather_cache
from vllm_kvslice.slicing.kernels.cuda import CudaKernel
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Causal, Span, plan_tiles
from vllm_kvslice.slicing.runner import run_plan


def _as_batch(tokens: torch.Tensor) -> torch.Tensor:
    """[S, H, D] as [1, H, S, D]."""
    return tokens[None].transpose(1, 2)


def _as_tokens(batch: torch.Tensor) -> torch.Tensor:
    return batch[0].transpose(0, 1)


class FlashKernel(CudaKernel):
    """One sequence on true lengths, so it is never given a mask."""

    causal = Causal.BOTTOM_RIGHT

    def __init__(
        self,
        bounds: Callable[[int], torch.Tensor],
        softcap: float,
        descales: Sequence[torch.Tensor] | None,
    ) -> None:
        self.bounds, self.softcap, self.descales = bounds, softcap, descales

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        scale: float,
        mask: torch.Tensor | None = None,
        causal: bool = False,
        out: torch.Tensor | None = None,
    ) -> Partial:
        assert mask is None
        _, kv_heads, keys, _ = key.shape
        descales = {
            f"{name}_descale": descale.expand(1, kv_heads)
            for name, descale in zip("qkv", self.descales or (), strict=False)
        }
        result, lse = fa_utils.flash_attn_varlen_func(
            q=_as_tokens(query),
            k=_as_tokens(key),
            v=_as_tokens(value),
            out=None if out is None else _as_tokens(out),
            cu_seqlens_q=self.bounds(query.shape[2]),
            max_seqlen_q=query.shape[2],
            cu_seqlens_k=self.bounds(keys),
            max_seqlen_k=keys,
            softmax_scale=scale,
            causal=causal,
            softcap=self.softcap,
            return_softmax_lse=True,
            num_splits=1,  # Splits would need a workspace that profiling has not seen.
            fa_version=3,
            **descales,
        )
        return Partial(_as_batch(result) if out is None else out, lse[None])


def _workspace(slicing: Slicing, query: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """Keys and values [2, S, H, D]. Always of one size, so the allocator reuses one block."""
    return query.new_empty(2, slicing.longest_slice, kv_heads, query.shape[-1])


def claim_memory(slicing: Slicing, query: torch.Tensor, out: torch.Tensor, kv_heads: int) -> None:
    """Hold for a moment all that a sliced prefill does, so that vLLM's profiling run counts it."""
    statistics = out.new_empty((4, *out.shape[:2]), dtype=torch.float32)
    held = [_workspace(slicing, query, kv_heads), statistics]
    if slicing.may_merge:  # Two tiles' results, and their sum in float32.
        held += [torch.empty_like(out, dtype=t) for t in (out.dtype, out.dtype, torch.float32)]


class Prefill:
    """One request in one step. All layers share its plan and its small device tensors."""

    def __init__(self, part: Part, slicing: Slicing, block_table: torch.Tensor) -> None:
        query_len, device = part.max_query_len, block_table.device
        self.rows, self.slicing = part.tokens, slicing
        self.blocks = block_table[part.requests.start]
        self.plan = plan_tiles(
            query_len, part.max_seq_len - query_len, slicing.chunk_size, causal=FlashKernel.causal
        )
        # [0, n], made on the device: a copy from the host would wait for the stream.
        self.bounds = cache(lambda n: torch.arange(0, n + 1, n, dtype=torch.int32, device=device))

    def attend(
        self,
        query: torch.Tensor,  # [T, H, D], the whole batch's; fp8 if the cache is
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        output: torch.Tensor,
        *,
        scale: float,
        softcap: float = 0,
        descales: Sequence[torch.Tensor] | None = None,
    ) -> None:
        workspace = _workspace(self.slicing, query, key_cache.shape[2])

        def gather(span: Span) -> tuple[torch.Tensor, torch.Tensor]:
            keys, values = workspace.narrow(1, 0, span.size)
            gather_cache(keys, values, key_cache, value_cache, self.blocks, span.start)
            return _as_batch(keys), _as_batch(values)

        kernel = FlashKernel(self.bounds, softcap, descales)
        queries, out = _as_batch(query[self.rows]), _as_batch(output[self.rows])
        run_plan(self.plan, kernel, queries, gather, scale=scale, out=out)
        log.first_slice(self.plan.describe())
