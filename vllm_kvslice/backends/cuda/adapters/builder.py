"""Every adapter's metadata builder routes the step, and lists the calls for each kind of layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from vllm_kvslice import log, metrics, ops
from vllm_kvslice.backends.cuda import facts, private, router, speedcheck
from vllm_kvslice.backends.cuda.adapters import is_adapter, require_served
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl
from vllm_kvslice.backends.cuda.adapters.metadata import (
    DividedStep,
    StockCall,
    masked_batch,
    sub_batch,
)
from vllm_kvslice.backends.cuda.decode import DecodeCall
from vllm_kvslice.backends.cuda.prefill import PrefillCall
from vllm_kvslice.backends.cuda.router import Router, Segment
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Feature, LayerKind, Reason
from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, Support
from vllm_kvslice.backends.cuda.tiles import EncodeCall
from vllm_kvslice.limits import BLOCK_MULTIPLE
from vllm_kvslice.metrics import STOCK

_CALLS = {DECODE: DecodeCall, SLICE: PrefillCall}
_TWO_PARTS = Reason("mixed_layers", "their backend cannot take two different parts of one step")


class KVSliceBuilder:
    """This mixin must precede the backend's own metadata builder among an adapter's bases."""

    # This is the backend's own builder class, or None if vLLM cannot read the cache.
    stock: ClassVar[Any]
    impl_class: ClassVar[type[KVSliceImpl]]
    title: str  # The log calls the backend by this name.
    # These are the fields of the backend's metadata, apart from those that all backends have.
    known_fields: ClassVar[frozenset[str]]
    compiles_for_shapes = False  # The backend compiles a kernel for each new shape of step.
    # If true, each `build` overwrites the metadata that the previous one returned.
    holds_one_plan: ClassVar[bool] = False
    # If true, the backend uses `reorder_batch_threshold` only to order the batch, so we may set it.
    may_sort_batches: ClassVar[bool] = True

    is_warming_up: ClassVar[bool] = False
    # Start-up finds the builders here, oldest first.
    instances: ClassVar["WeakKeyDictionary[KVSliceBuilder, None]"] = WeakKeyDictionary()

    vllm_config: Any
    layer_names: list[str]
    kv_cache_spec: Any
    device: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.compilation = self.vllm_config.compilation_config
        self.layers: dict[LayerKind, Any] = {}  # This holds the first layer of each kind.
        self.routers: dict[LayerKind, Router] = {}
        for layer in map(self.compilation.static_forward_context.get, self.layer_names):
            if impl := self._impl_of(layer):
                support = impl.bind(layer, self.device).support
                if self.layers.setdefault(support.kind, layer) is layer:
                    self.routers[support.kind] = Router(support)
        # The engine's features are read again here, because a draft model's layers were built under
        # a different config from their builder's.
        engine = facts.of_engine(self.vllm_config)
        found = engine.features + (() if is_adapter(type(self)) else (features.DERIVED_BUILDER,))
        self.restrict(lambda support: support.with_features(found))
        if (size := self.kv_cache_spec.block_size) % BLOCK_MULTIPLE:
            reason = Feature("block_size", f"blocks of {size}").unsupported
            self.restrict(lambda support: support.without(DECODE, reason))
        self.has_checked_metadata = not (self.takes_part and self.stock)
        if self.takes_part:
            # Reusing metadata with a new block table would leave the old table in our calls.
            self.supports_update_block_table = False
        if self.may_sort_batches and any(r.support.allows(DECODE) for r in self.routers.values()):
            # vLLM 0.26 puts the decodes first only if a builder asks it to.
            self.reorder_batch_threshold = engine.longest_decode
        self.instances[self] = None

    def restrict(self, narrow: Callable[[Support], Support]) -> None:
        """Apply `narrow` to each kind of layer's verdicts, and route later steps by the result."""
        supports = [require_served(narrow(each.support)) for each in self.routers.values()]
        self.routers = {support.kind: Router(support) for support in supports}
        self.takes_part = any(support.allows(path) for support in supports for path in _CALLS)

    def verdicts_on(self, layer: Any) -> Support | None:
        """Return the verdicts that route this layer's causal steps, if this builder routes them."""
        impl = private.impls(layer)[-1]
        if layer.layer_name not in self.layer_names or impl is not self._impl_of(layer):
            return None
        return self.routers[impl.kvslice_support(layer).kind].support

    def _impl_of(self, layer: Any) -> Any:
        return next((i for i in private.impls(layer) if isinstance(i, self.impl_class)), None)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        **others: Any,
    ) -> Any:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op that would do this.
        common, whole = common_attn_metadata, None

        def build_whole() -> Any:
            return self.stock.build(self, common_prefix_len, common, fast_build, **others)

        if not self.has_checked_metadata:  # The backend also settles some state in its first step.
            self._check_metadata(whole := build_whole())
        found = self._features(common, common_prefix_len, others) if self.takes_part else ()
        step = Step(common, found, is_draft=fast_build)
        routes = {kind: each.route(step) for kind, each in self.routers.items()}
        if self.holds_one_plan and len(_stock_parts(step, routes)) > 1:
            routes = {kind: each.route(step, _TWO_PARTS) for kind, each in self.routers.items()}
        if metrics.counts():
            for kind, segments in routes.items():
                # The layer's name is the key, because it is the same in every micro-batch's
                # builder.
                self.routers[kind].count(step, segments, self.layers[kind].layer_name)
        if any(segment.path != STOCK for segments in routes.values() for segment in segments):
            return self._divided_step(step, routes)
        whole = build_whole() if whole is None else whole
        if self.takes_part and not found and not step.has_image_tokens:
            self.mark_as_causal(whole)
        return whole

    def _check_metadata(self, metadata: Any) -> None:
        """Turn our attention off if the first step's metadata sets a field that we do not know.

        A later vLLM may add such a field, and set it from its config.
        """
        self.has_checked_metadata = True
        unknown = facts.unknown_in_metadata(metadata, self.known_fields)
        for feature in unknown:  # An eager engine may come here after start-up has logged.
            log.warning_once(f"our attention is inactive because {feature.unsupported.text}")
        self.restrict(lambda support: support.with_features(unknown))

    def _features(self, common: Any, prefix_len: int, others: Any) -> tuple[Feature, ...]:
        found, config = facts.of_step(common, prefix_len, others), self.compilation
        if (
            facts.mixed_graphs(config)
            and common.num_actual_tokens <= config.max_cudagraph_capture_size
        ):
            found += (features.MIXED_GRAPH,)  # Steps of any other kind may replay this one's graph.
        return found

    def _divided_step(self, step: Step, routes: Mapping[LayerKind, Sequence[Segment]]) -> Any:
        parts = _stock_parts(step, routes)
        stock = {part: self._stock_call(step, part, is_alone=len(parts) == 1) for part in parts}
        calls: dict[LayerKind, list[Any]] = {
            kind: [
                stock[run] if path == STOCK else _CALLS[path](step, run, self.routers[kind].support)
                for path, run in router.calls(step, segments)
            ]
            for kind, segments in routes.items()
        }
        for kind in calls:
            if kind.format.recent_tokens:
                calls[kind].insert(0, EncodeCall(step, kind.format.tile_tokens))
        # In the warm-up, the backend also runs on the whole step. Otherwise it would compile some
        # of its kernels only when real requests arrive.
        also_whole = self.compiles_for_shapes and self.is_warming_up
        for_warm_up = self.stock.build(self, 0, step.common, True) if also_whole else None
        return DividedStep(step.common, calls, for_warm_up)

    def _stock_call(self, step: Step, requests: range, is_alone: bool) -> StockCall:
        if requests == step.requests:
            common, tokens = step.common, slice(0, step.tokens)
        else:
            cut = masked_batch if self.compiles_for_shapes else sub_batch
            common, tokens = cut(step, requests), step.tokens_of(requests)
        return StockCall(tokens, self.build_part(step, common, is_alone))

    def build_part(self, step: Step, common: Any, is_alone: bool) -> Any:
        """Build the backend's metadata for a part of `step`.

        `is_alone` says that the backend gets no other part of this step.
        """
        return self.stock.build(self, 0, common, step.is_draft)

    def mark_as_causal(self, metadata: Any) -> None:
        """Mark the backend's metadata as plain causal attention. By default this does nothing."""

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Update the metadata after a draft step has advanced the lengths on the device.

        vLLM may capture this call in a CUDA graph.
        """
        if type(metadata) is not DividedStep:
            return self.stock.update_draft_decode_metadata(self, metadata)
        for call in (call for calls in metadata.calls.values() for call in calls):
            if type(call) is StockCall:
                self.stock.update_draft_decode_metadata(self, call.metadata)
            else:
                call.plan = None

    def time_decodes(self, kind: LayerKind) -> DecodeTimes:
        layer = self.layers[kind]
        impl = self._impl_of(layer)
        build, attend = partial(self.stock.build, self, 0), partial(impl.stock.forward, impl)
        times = speedcheck.measure(impl.bind(layer, self.device), layer, build, attend)
        return DecodeTimes(self.title, **times)


def _stock_parts(step: Step, routes: Mapping[LayerKind, Sequence[Segment]]) -> list[range]:
    """Return the distinct runs of requests that any kind of layer leaves to the backend."""
    runs = (call for segments in routes.values() for call in router.calls(step, segments))
    return list(dict.fromkeys(requests for path, requests in runs if path == STOCK))
