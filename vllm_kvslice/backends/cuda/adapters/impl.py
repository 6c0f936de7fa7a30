"""Every adapter's impl writes the cache, and runs the calls that the metadata builder lists."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from vllm_kvslice import ops
from vllm_kvslice import settings as env
from vllm_kvslice.backends.cuda import decode, facts, prefill, private, selfcheck
from vllm_kvslice.backends.cuda.adapters import is_adapter, require_served
from vllm_kvslice.backends.cuda.adapters.metadata import WAY_OUT, DividedStep, StockCall
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Feature
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, WRITE, Support

# This maps a layer's unchecked verdicts to its verdicts after the self-check, so that the check
# runs only once for each kind of layer.
self_checked: dict[Support, Support] = {}


class KVSliceImpl:
    """This mixin must precede the backend's own impl among an adapter's bases."""

    stock: ClassVar[Any]  # This is the class of the backend's own impl.
    # These are the attributes of the backend's impl, apart from those that all impls have.
    known_fields: ClassVar[frozenset[str]]
    can_quantize_output: ClassVar[bool] = False
    bound: BoundLayer | None = None
    is_fused = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config = get_current_vllm_config_or_none()

    def backend_features(self) -> tuple[Feature, ...]:
        """Return the layer's features that come from this backend, or from options only it has."""
        return ()

    def write_features(self) -> tuple[Feature, ...]:
        return ()

    def captures_prefills(self) -> bool:
        """Return whether vLLM can put this backend's steps with prefills into full CUDA graphs."""
        return False

    def kvslice_support(self, layer: Any) -> Support:
        """Return the layer's verdicts. Call this late, since models change layers as they load."""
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
        more = impls[-1].backend_features() + impls[0].write_features() + facts.present(present)
        for impl in impls:
            more += facts.unknown_in_impl(impl, impl.known_fields)
        kind = facts.of_layer(layer, impls[0], config, more)
        settings = env.load() if kind.format.vllm_can_read else env.for_compact_cache()
        return Support(settings, facts.of_engine(config), kind)

    def bind(self, layer: Any, device: torch.device) -> BoundLayer:
        """Settle the layer's verdicts. vLLM's profiling run does this, before any capture."""
        unchecked = self.kvslice_support(layer)
        if (support := self_checked.get(unchecked)) is None:
            support = unchecked
            if device.type == "cuda":  # On other devices, each op runs its own reference.
                support = private.impls(layer)[0].self_check(support, device)
            if support.allows(DECODE):
                decode.reserve(support, device)
            self_checked[unchecked] = self_checked[support] = support
        self.bound = BoundLayer(require_served(support), layer, self)
        return self.bound

    def process_weights_after_loading(self, *args: Any, **kwargs: Any) -> None:
        self.bound = None  # A reload may bring new tensors for the scales and the sinks.
        self.stock.process_weights_after_loading(self, *args, **kwargs)

    def self_check(self, support: Support, device: torch.device) -> Support:
        """Return the verdicts without the paths whose kernels are wrong on this device."""

        def ours(layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
            _write(BoundLayer(support, layer, self), key, value, kv_cache, slots)

        def stock(*arguments: Any) -> None:
            self.stock.do_kv_cache_update(self, *arguments)

        return selfcheck.run(support, device, ours, stock)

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
            # An idle data-parallel rank has no metadata either, but it does have a cache.
            is_profiling = attn_metadata is None and not kv_cache.numel()
            if is_profiling and bound.support.allows(SLICE):
                prefill.claim_memory(bound.support, query, output)
            arguments = layer, query, key, value, kv_cache, attn_metadata, output
            if is_plain:
                return self.attend_as_stock(*arguments)
            return self.stock.forward(self, *arguments, output_scale, output_block_scale, **others)
        if not is_plain:
            raise NotImplementedError(
                "kvslice: the model asks its attention for output quantization or another extra, "
                f"which ours lacks. {WAY_OUT}"
            )
        if attn_metadata.for_warm_up is not None and not _is_capturing(query):
            whole = attn_metadata.for_warm_up
            self.attend_as_stock(layer, query, key, value, kv_cache, whole, output)
        for call in attn_metadata.calls[bound.support.kind]:
            if type(call) is StockCall:
                # vLLM cuts both tensors to the metadata's length, so only an offset needs a view.
                tokens, metadata = call
                queries, out = (query[tokens], output[tokens]) if tokens.start else (query, output)
                self.attend_as_stock(layer, queries, key, value, kv_cache, metadata, out)
            else:
                call.attend(bound, query, kv_cache, output, (key, value))
        return output

    def attend_as_stock(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: Any,
        output: Tensor,
    ) -> Tensor:
        """Attend as the backend would, given metadata of the backend's own."""
        return self.stock.forward(self, layer, query, key, value, kv_cache, metadata, output)


def _write(layer: BoundLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    destination = layer.destination(kv_cache, slots)
    ops.reshape_and_cache_flash(key, value, *destination, layer.k_scale, layer.v_scale)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
