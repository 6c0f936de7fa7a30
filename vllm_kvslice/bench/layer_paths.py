"""This module routes a step and makes its calls with the server's own code, without an engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import formats, settings
from vllm_kvslice.backends.cuda import decode, private, router
from vllm_kvslice.backends.cuda.adapters import require_served
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashImpl
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.prefill import PrefillCall
from vllm_kvslice.backends.cuda.speedcheck import uniform_batch
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, TITLES, Support
from vllm_kvslice.bench import peers
from vllm_kvslice.bench.layer_inputs import Cache
from vllm_kvslice.metrics import STOCK

Call = Callable[[], object]
# The server has these limits, unless the step needs higher ones.
_BATCHED_TOKENS, _MODEL_LEN, _REQUESTS = 8192, 131072, 256


class Layer:
    """This is a layer on one cache, in a server that has all our options on."""

    def __init__(self, cache: Cache, chunk_size: int | None = None) -> None:
        self.cache, self.inputs, self.chunk_size = cache, cache.inputs, chunk_size
        self.planners: list[Call] = []  # These plan again for the calls of decode attention.
        self.rounds_query = False  # This says whether their plans round any query to 8 bits.

    @cached_property
    def _flash_version(self) -> int:
        is_fp8 = self.cache.format == formats.FP8_E4M3
        return peers.flash_attention_version(self.inputs.shape.head_size, is_fp8)

    @cached_property
    def _kind(self) -> LayerKind:
        shape, cache_format = self.inputs.shape, self.cache.format
        found: tuple[features.Feature, ...] = (features.WINDOW,) if shape.window else ()
        if cache_format.vllm_can_read:
            impl: Any = SimpleNamespace(
                vllm_flash_attn_version=self._flash_version,
                kv_cache_dtype=cache_format.kv_cache_dtype,
                head_size=shape.head_size,
            )
            found += KVSliceFlashImpl.backend_features(impl)
        heads = shape.heads, shape.kv_heads, shape.head_size
        return LayerKind(*heads, shape.window, features=found, format=cache_format)

    @cached_property
    def _support(self) -> Support:
        step, tokens = self.inputs.step, len(self.inputs.query)
        if self.cache.format.vllm_can_read:
            chosen = settings.load({settings.FAST: "1"})
        else:
            chosen = settings.for_compact_cache()
        chosen = replace(chosen, prefill_chunk_size=self.chunk_size)
        engine = Engine(
            max(tokens, _BATCHED_TOKENS),
            max(*self.inputs.lengths, _MODEL_LEN),
            max(step.requests, _REQUESTS),
            graph_tokens=tokens,  # This gives decode attention a workspace for any step.
            has_wide_items=self.inputs.out.is_cuda,  # The command runs only on Hopper.
        )
        if step.is_decode and step.query_len > 1:
            speculating = replace(
                engine, decode_len=step.query_len, features=(features.SPECULATION,)
            )
            # If the format refuses so long a draft, a server meets these tokens as prefills.
            if not (support := Support(chosen, speculating, self._kind)).unserved():
                return support
        return require_served(Support(chosen, engine, self._kind))

    def _step(self, table: Tensor) -> Step:
        inputs = self.inputs
        common = uniform_batch(table, inputs.step.query_len, max(inputs.lengths))
        common.seq_lens = inputs.seq_lens
        common.seq_lens_cpu_upper_bound = torch.tensor(inputs.lengths, dtype=torch.int32)
        return Step(common)

    def routed_path(self) -> str:
        """Return the router's choice. It never divides a step whose queries have one length."""
        step = self._step(self.inputs.tables[0])
        ((path, _),) = router.calls(step, router.Router(self._support).route(step))
        return path

    def our_paths(self) -> list[str]:
        """Return the paths whose kernels can run this step, whatever the router picks."""
        decodes = [DECODE] if self._support.allows(DECODE) else []
        return decodes if self.inputs.step.is_decode else [*decodes, SLICE]

    def title(self, path: str) -> str:
        title = f"FlashAttention {self._flash_version}" if path == STOCK else TITLES[path]
        return f"{title}, chunk {self.chunk_size}" if self.chunk_size else title

    def calls(self, path: str) -> list[Call]:
        """Return one call of this path for each block table."""
        if path == DECODE:
            decode.reserve(self._support, self.inputs.out.device)
        make = self._stock_call if path == STOCK else partial(self._our_call, path)
        return [make(table) for table in self.inputs.tables]

    def _stock_call(self, table: Tensor) -> Call:
        cache, inputs = self.cache, self.inputs
        tensors = inputs.out, cache.query, cache.keys, cache.values, table, inputs.seq_lens
        return peers.paged_attention(*tensors, inputs.shape.window, self._flash_version)

    def _our_call(self, path: str, table: Tensor) -> Call:
        """Attend as a step's first layer, and return the call of a later one.

        The first layer also makes the plan or finds the slots, which all the others reuse.
        """
        step, cache, inputs = self._step(table), self.cache, self.inputs
        call = (decode.DecodeCall if path == DECODE else PrefillCall)(
            step, step.requests, self._support
        )
        tensors = cache.query, cache.kv_cache, inputs.out, inputs.own_rows(table)
        call.attend(self._bind(table), *tensors)
        if isinstance(call, decode.DecodeCall):
            if call.plan and not self.planners:  # The tables differ only in their blocks.
                self.rounds_query = bool(call.plan.tokens_with_8_bit_query())
            size = inputs.shape.block_size
            recent_size = size if cache.format.recent_tokens else 0
            self.planners.append(partial(call.make_plan, size, recent_size))
        return partial(call.attend, self._bind(table), *tensors)

    def _bind(self, table: Tensor) -> BoundLayer:
        blocks, cache_format = self.inputs.blocks, self.cache.format
        recent = SimpleNamespace(kv_cache=blocks.transpose(1, 2), table=lambda: table)
        impl = SimpleNamespace(
            kv_cache_dtype=cache_format.kv_cache_dtype,
            scale=self.inputs.shape.head_size**-0.5,
            sinks=None,
            logits_soft_cap=None,
            recent=recent if cache_format.recent_tokens else None,
        )
        scale = torch.ones((), dtype=torch.float32, device=blocks.device)
        return BoundLayer(self._support, private.layer_with_scale(scale), impl)
