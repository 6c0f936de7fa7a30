"""A long prefill on CUDA: gather a slice of the cache, attend, merge.

FlashAttention 3 is faster on contiguous keys and values than on small pages, by more than the
gather costs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from vllm_kvslice import log, metrics, settings
from vllm_kvslice.backends.cuda import route
from vllm_kvslice.backends.cuda.batch import Part, Slicing
from vllm_kvslice.backends.cuda.route import Engine, Path, Reason, Route, Verdict
from vllm_kvslice.backends.cuda.step import Planner, Step
from vllm_kvslice.ops.slices import gather_cache
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.kernels.cuda import CudaKernel
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Causal, Span, plan_tiles
from vllm_kvslice.slicing.runner import run_plan

_MIN_WIDENED_HEAD = 128  # Heads of 64 are as fast in fp8, which needs half the workspace.

_SHORT = Reason("short_prefill", "their prefills are too short to gain from it")
_TOO_LONG = Reason("long_sequence", "their sequences are longer than the default chunk size")
_NO_LENGTHS = Reason("no_lengths", "vLLM has their exact lengths on the GPU only")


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
        from vllm.v1.attention.backends import fa_utils  # The table must load without vLLM.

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


def _widens(query: torch.Tensor) -> bool:
    """Whether FlashAttention 3 is faster on these fp8 heads once they are 16 bits wide."""
    return query.itemsize == 1 and query.shape[-1] >= _MIN_WIDENED_HEAD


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
        kv_heads, query = key_cache.shape[2], query[self.rows]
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
            return _as_batch(keys), _as_batch(values)

        kernel = FlashKernel(self.bounds, softcap, descales)
        queries, out = _as_batch(query), _as_batch(output[self.rows])
        run_plan(self.plan, kernel, queries, gather, scale=scale, out=out)


def _slicing(chosen: Settings, engine: Engine) -> Slicing:
    slicing = Slicing.of(chosen, engine.max_batched_tokens, engine.max_model_len)
    assert slicing is not None
    # A prefill no longer than a decode may replay the decodes' CUDA graph, which holds no slice.
    return replace(slicing, min_query=max(slicing.min_query, engine.decode_len + 1))


class SlicePlanner(Planner):
    def __init__(self, route: Route, block_size: int, device: torch.device) -> None:
        super().__init__(route, block_size, device)
        self.slicing = _slicing(route.chosen, route.engine)
        if caveat := self.slicing.caveat(route.engine.max_model_len):
            log.warning_once(caveat)

    @classmethod
    def claim_memory(cls, route: Route, query: torch.Tensor, output: torch.Tensor) -> None:
        claim_memory(_slicing(route.chosen, route.engine), query, output, route.layer.kv_heads)

    def claim(self, step: Step, rows: range) -> Iterable[range]:
        slicing, whole = self.slicing, step.whole
        if whole.max_query_len < slicing.min_query or whole.max_seq_len < slicing.threshold:
            return ()
        if (seq_lens := step.seq_lens) is None:
            return ()
        lens = step.query_lens
        long = (row for row in rows if slicing.takes(lens[row], seq_lens[row]))
        return [range(row, row + 1) for row in long if self._has_exact_length(step, row)]

    def _has_exact_length(self, step: Step, row: int) -> bool:
        return route.SPECULATION not in self.route.engine.features or step.is_prefilling(row)

    def why_not(self, step: Step, row: int) -> Reason:
        if step.seq_lens is None or not self._has_exact_length(step, row):
            return _NO_LENGTHS
        is_long = self.slicing.is_long(step.query_lens[row], step.seq_lens[row])
        return _TOO_LONG if is_long else _SHORT

    def plan(self, step: Step, part: Part) -> Prefill:
        assert step.seq_lens is not None
        # The sizes of a whole step are upper bounds, and a prefill needs the exact ones.
        row = part.requests.start
        tokens = slice(*step.query_starts[row : row + 2])
        exact = Part(part.requests, tokens, step.query_lens[row], step.seq_lens[row])
        prefill = Prefill(exact, self.slicing, step.common.block_table_tensor)
        if metrics.counts():
            log.first_slice(prefill.plan.describe())
        return prefill

    def attend(
        self,
        plan: Prefill,
        layer: Any,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        impl = layer.impl
        key_cache, value_cache = impl.halves(kv_cache)
        plan.attend(
            query,
            key_cache,
            value_cache,
            output,
            scale=impl.scale,
            softcap=impl.logits_soft_cap,
            descales=impl.scales(layer) if query.itemsize == 1 else None,
        )


class Slice(Path):
    name, title, variable = "slice", "sliced prefill", settings.SLICE_ENABLED
    supports = frozenset({route.SPECULATION, route.SOFT_CAP, route.FP8_CACHE, route.SHARED_CACHE})
    planner = SlicePlanner

    def is_on(self, chosen: Settings) -> bool:
        return Slicing.of(chosen, 1, 1) is not None

    def switched_off(self, chosen: Settings) -> str:
        threshold = chosen.slice_threshold
        if threshold is not None and threshold <= 0:
            return f"{settings.SLICE_THRESHOLD} is {threshold}"
        return super().switched_off(chosen)

    def approve(self, chosen: Settings, engine: Engine) -> Verdict:
        slicing = _slicing(chosen, engine)
        how = f"it is on from {slicing.threshold} tokens, in chunks of {slicing.chunk_size}"
        caveat = slicing.caveat(engine.max_model_len)
        return Verdict(True, f"{how}; {caveat}" if caveat else how)


SLICE = Slice()
