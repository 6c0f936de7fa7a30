"""A long prefill on CUDA: gather a slice of the cache, attend, merge.

FlashAttention 3 is faster on contiguous keys and values than on small pages, by more than the
gather costs.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from vllm.v1.attention.backends import fa_utils

from vllm_kvslice import log, metrics
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.slicing import MIN_WIDENED_HEAD, Slicing
from vllm_kvslice.backends.cuda.views import as_batch
from vllm_kvslice.ops.slices import gather_cache
from vllm_kvslice.slicing.kernels.cuda import CudaKernel
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Causal, Span, plan_tiles
from vllm_kvslice.slicing.runner import run_plan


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
        return Partial(as_batch(result) if out is None else out, lse[None])


def _widens(query: torch.Tensor) -> bool:
    """Whether FlashAttention 3 is faster on these fp8 heads once they are 16 bits wide."""
    return query.itemsize == 1 and query.shape[-1] >= MIN_WIDENED_HEAD


def _workspace(slicing: Slicing, query: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """Keys and values [2, S, H, D]. Always of one size, so the allocator reuses one block."""
    return query.new_empty(2, slicing.longest_slice, kv_heads, query.shape[-1])


def claim_memory(slicing: Slicing, query: torch.Tensor, out: torch.Tensor, kv_heads: int) -> None:
    """Hold for a moment all that a sliced prefill does, so that vLLM's profiling run counts it."""
    if _widens(query):
        query = torch.empty_like(out)
    statistics = out.new_empty((4, *out.shape[:2]), dtype=torch.float32)
    held = [_workspace(slicing, query, kv_heads), statistics]
    if slicing.may_merge:  # Two tiles' results, and their sum in float32.
        held += [torch.empty_like(out, dtype=t) for t in (out.dtype, out.dtype, torch.float32)]


class PrefillCall:
    """One request in one step. All layers share its tiles and its small device tensors."""

    def __init__(self, tokens: slice, seq_len: int, blocks: torch.Tensor, slicing: Slicing) -> None:
        query_len, device = tokens.stop - tokens.start, blocks.device
        self.tokens, self.blocks, self.slicing = tokens, blocks, slicing
        self.plan = plan_tiles(
            query_len, seq_len - query_len, slicing.chunk_size, causal=FlashKernel.causal
        )
        # [0, n], made on the device: a copy from the host would wait for the stream.
        self.bounds = cache(lambda n: torch.arange(0, n + 1, n, dtype=torch.int32, device=device))

    @classmethod
    def of(cls, step: Step, row: int, slicing: Slicing) -> "PrefillCall":
        assert step.seq_lens is not None
        tokens, blocks = step.tokens_of(range(row, row + 1)), step.common.block_table_tensor[row]
        call = cls(tokens, step.seq_lens[row], blocks, slicing)
        if metrics.counts():
            log.first_slice(call.plan.describe())
        return call

    def attend(
        self, layer: BoundLayer, query: torch.Tensor, kv_cache: torch.Tensor, output: torch.Tensor
    ) -> None:
        descales = (layer.q_scale, layer.k_scale, layer.v_scale) if layer.is_fp8 else None
        key_cache, value_cache = layer.halves(kv_cache)
        options = {"scale": layer.scale, "softcap": layer.softcap, "descales": descales}
        self.launch(query, key_cache, value_cache, output, **options)

    def launch(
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
        kv_heads, query = key_cache.shape[2], query[self.tokens]
        cache_scales: Sequence[torch.Tensor] = ()
        if _widens(query):
            query = query.to(output.dtype, memory_format=torch.contiguous_format)
            if descales:
                query.view(len(query), kv_heads, -1).mul_(descales[0].view(-1, 1))
                cache_scales, descales = descales[1:], None
        workspace = _workspace(self.slicing, query, kv_heads)

        def gather(span: Span) -> tuple[torch.Tensor, torch.Tensor]:
            keys, values = workspace.narrow(1, 0, span.size)
            caches = key_cache, value_cache
            gather_cache(keys, values, *caches, self.blocks, span.start, *cache_scales)
            return as_batch(keys), as_batch(values)

        kernel = FlashKernel(self.bounds, softcap, descales)
        queries, out = as_batch(query), as_batch(output[self.tokens])
        run_plan(self.plan, kernel, queries, gather, scale=scale, out=out)
