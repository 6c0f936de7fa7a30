"""What every adapter's impl does: write the cache, and run the calls that the builder lists."""

from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from vllm_kvslice import ops, settings
from vllm_kvslice.backends.cuda import decode, facts, prefill, private, selfcheck
from vllm_kvslice.backends.cuda.adapters import is_adapter
from vllm_kvslice.backends.cuda.adapters.metadata import DividedStep, Rest
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Feature
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, FUSION, SLICE, WRITE, Support
from vllm_kvslice.slicing.reference import TOLERANCE

shared_support = cache(Support)  # Layers of one kind get one object, so it can serve as a key.
_prepared: set[Support] = set()


class KVSliceImpl:
    """It comes before the backend's own impl among an adapter's bases."""

    stock: ClassVar[Any]  # that impl's class
    known_fields: ClassVar[frozenset[str]]  # its attributes, besides those that all impls have
    can_quantize_output: ClassVar[bool] = False
    bound: BoundLayer | None = None
    is_fused = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config = get_current_vllm_config_or_none()

    def backend_features(self) -> tuple[Feature, ...]:
        """What the backend itself, and the options that only it has, add to a layer."""
        raise NotImplementedError

    def captures_prefills(self) -> bool:
        """Whether vLLM can put the backend's steps with prefills into full CUDA graphs."""
        return False

    def kvslice_support(self, layer: Any) -> Support:
        """Asked no earlier than needed, since models still change their layers while they load."""
        if self.bound:
            return self.bound.support
        impls, config = private.impls(layer), self.config
        backend = getattr(layer, "attn_backend", None)
        quantizes = config and config.compilation_config.pass_config.fuse_attn_quant
        present = {
            features.DERIVED_BUILDER: backend and not is_adapter(backend.get_builder_cls()),
            features.DERIVED_IMPL: not all(is_adapter(type(impl)) for impl in impls),
            features.OUTPUT_QUANTIZATION: quantizes and all(i.can_quantize_output for i in impls),
        }
        # A composite's causal steps go to its last impl, and its writes to the first.
        more = impls[-1].backend_features() + impls[0].write_features() + facts.those(present)
        for impl in impls:
            more += facts.unknown_in_impl(impl, impl.known_fields)
        kind = facts.of_layer(layer, impls[0], config, more)
        return shared_support(self.chosen(), facts.of_engine(config), kind)

    def chosen(self) -> settings.Settings:
        return settings.load()

    def write_features(self) -> tuple[Feature, ...]:
        return ()

    def bind(self, layer: Any, device: torch.device) -> BoundLayer:
        """The first layer of a kind comes here in vLLM's profiling run, before any CUDA graph."""
        support = self.kvslice_support(layer)
        if support not in _prepared:
            if device.type == "cuda":  # Elsewhere each op is its own reference.
                private.impls(layer)[0].self_check(support, device)
            if support.allows(DECODE):
                decode.reserve(support, device)
            _prepared.add(support)
        self.bound = BoundLayer(support, layer, self)
        return self.bound

    def process_weights_after_loading(self, *args: Any, **kwargs: Any) -> None:
        self.bound = None  # A reload may bring new tensors for the scales and the sinks.
        self.stock.process_weights_after_loading(self, *args, **kwargs)

    def write_check(self: Any, support: Support, device: torch.device) -> tuple[Any, float]:
        """A function that measures the write's error, and the limit for that."""
        kind = support.kind

        def written(write: Any, key: Tensor, value: Tensor, slots: Tensor, scale: Tensor) -> Tensor:
            shape = selfcheck.WRITTEN_BLOCKS, selfcheck.BLOCK, kind.kv_heads, 2 * kind.head_size
            dtype = torch.uint8 if features.FP8_CACHE in kind.features else key.dtype
            kv_cache = torch.ones(shape, dtype=dtype, device=device).transpose(1, 2)
            write(private.layer_with_scale(scale), key, value, kv_cache, slots)
            return kv_cache

        def ours(layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
            _write(BoundLayer(support, layer, self), key, value, kv_cache, slots)

        writes = (partial(written, w) for w in (ours, partial(self.stock.do_kv_cache_update, self)))
        return partial(selfcheck.write_error, kind, device, *writes), 0.0

    def self_check(self, support: Support, device: torch.device) -> None:
        kind = support.kind
        checks = {
            WRITE: self.write_check(support, device),
            FUSION: (partial(selfcheck.fusion_error, kind, device), TOLERANCE[torch.bfloat16]),
            DECODE: (partial(selfcheck.decode_error, kind, device), selfcheck.tolerance(kind)),
        }
        for name, check in checks.items():
            if support.allows(name) and (reason := selfcheck.failure(*check)):
                support.refuse(name, reason)
                if name == WRITE:  # The gather is built on the same code.
                    support.refuse(SLICE, reason)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        bound = self.bound or self.bind(layer, key.device)
        if bound.support.allows(WRITE):
            _write(bound, key, value, kv_cache, slot_mapping)
        else:
            self.stock.do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        bound = self.bound or self.bind(layer, query.device)
        is_plain = output_scale is None and output_block_scale is None and not others
        if type(attn_metadata) is not DividedStep:
            # Idle data-parallel ranks have no metadata either, but they do have a cache.
            if attn_metadata is None and not kv_cache.numel() and bound.support.allows(SLICE):
                kv_heads = bound.support.kind.kv_heads
                prefill.claim_memory(bound.support.slicing, query, output, kv_heads)
            arguments = layer, query, key, value, kv_cache, attn_metadata, output
            if is_plain:
                return self.attend_as_stock(*arguments)
            return self.stock.forward(self, *arguments, output_scale, output_block_scale, **others)
        if not is_plain:
            raise NotImplementedError(
                "kvslice: the model asks its attention for output quantization or another extra, "
                f"which ours lacks. Set {settings.DECODE}=0 and {settings.PREFILL}=0."
            )
        if attn_metadata.rehearsal is not None and not _is_capturing(query):
            self.attend_as_stock(
                layer, query, key, value, kv_cache, attn_metadata.rehearsal, output
            )
        for call in attn_metadata.calls[bound.support]:
            if type(call) is Rest:
                # vLLM cuts both to the metadata's length, so only a later start needs a view.
                tokens, metadata = call
                queries, out = (query[tokens], output[tokens]) if tokens.start else (query, output)
                self.attend_as_stock(layer, queries, key, value, kv_cache, metadata, out)
            else:
                call.attend(bound, query, kv_cache, output)
        return output

    def attend_as_stock(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: Any,  # the backend's own
        output: Tensor,
    ) -> Tensor:
        return self.stock.forward(self, layer, query, key, value, kv_cache, metadata, output)


def _write(layer: BoundLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    key_cache, value_cache = layer.halves(kv_cache)
    ops.reshape_and_cache_flash(
        key,
        value,
        key_cache,
        value_cache,
        slots,
        layer.kv_cache_dtype,
        layer.k_scale,
        layer.v_scale,
    )


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
