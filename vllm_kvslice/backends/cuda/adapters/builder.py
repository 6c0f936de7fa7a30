"""What every adapter's metadata builder does: divide the step, and list each layer's calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from vllm_kvslice import log, metrics, ops
from vllm_kvslice.backends.cuda import facts, private, speedcheck
from vllm_kvslice.backends.cuda.adapters import is_adapter
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl
from vllm_kvslice.backends.cuda.adapters.metadata import DividedStep, Rest, emptied, narrowed
from vllm_kvslice.backends.cuda.decode import DecodeCall
from vllm_kvslice.backends.cuda.dispatch import Dispatcher, Segment
from vllm_kvslice.backends.cuda.prefill import PrefillCall
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Reason
from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, Support
from vllm_kvslice.limits import BLOCK_MULTIPLE
from vllm_kvslice.metrics import STOCK

_TWO_RESTS = Reason("mixed_layers", "their backend cannot take two different parts of one step")


class KVSliceBuilder:
    """It comes before the backend's own builder among an adapter's bases."""

    stock: ClassVar[Any]  # that builder's class
    impl_class: ClassVar[type[KVSliceImpl]]
    title: str  # the backend, as the log names it
    known_fields: ClassVar[frozenset[str]]  # of its metadata, besides those that all backends have
    # It compiles a kernel for each shape of step, on first use. See `emptied`.
    compiles_for_shapes = False
    holds_one_plan: ClassVar[bool] = False  # Each `build` overwrites the metadata of the last.
    may_sort_batches: ClassVar[bool] = True  # `reorder_batch_threshold` means nothing else to it.

    is_warming_up: ClassVar[bool] = False
    # For each kind of layer, a builder of the backend that has its decodes.
    newest: ClassVar["WeakValueDictionary[Support, KVSliceBuilder]"] = WeakValueDictionary()

    vllm_config: Any
    layer_names: list[str]
    kv_cache_spec: Any
    device: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.compilation = self.vllm_config.compilation_config
        self.layers: dict[Support, Any] = {}  # the first of each kind
        for layer in map(self.compilation.static_forward_context.get, self.layer_names):
            if impl := self._impl_of(layer):
                self.layers.setdefault(impl.bind(layer, self.device).support, layer)
        # A draft model's layers were built under another config than their builder.
        engine = facts.of_engine(self.vllm_config)
        found = engine.features
        found += () if is_adapter(type(self)) else (features.DERIVED_BUILDER,)
        size = self.kv_cache_spec.block_size
        for support, layer in self.layers.items():
            support.meet(found)
            if size % BLOCK_MULTIPLE:
                support.refuse(
                    DECODE, features.Feature("block_size", f"blocks of {size}").unsupported
                )
            if private.impls(layer)[-1] is self._impl_of(layer):
                self.newest[support] = self
        self.dispatchers = [Dispatcher(each, at.layer_name) for each, at in self.layers.items()]
        self.takes_part = any(each.allows(path) for each in self.layers for path in (DECODE, SLICE))
        self.has_read_metadata = not self.takes_part
        if self.takes_part:
            self.supports_update_block_table = False  # It would leave our calls' tables stale.
        if self.may_sort_batches and any(each.allows(DECODE) for each in self.layers):
            # vLLM 0.26 sorts only if a builder asks.
            self.reorder_batch_threshold = engine.longest_decode

    def _impl_of(self, layer: Any) -> Any:
        return next((i for i in private.impls(layer) if isinstance(i, self.impl_class)), None)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        **others: Any,
    ) -> Any:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op.
        common, whole = common_attn_metadata, None
        build_whole = partial(
            self.stock.build, self, common_prefix_len, common, fast_build, **others
        )
        if not self.has_read_metadata:
            # A field that a later vLLM sets from its config shows in the first step. One that it
            # sets from the step shows in `common`. The backend also settles some state here.
            whole, self.has_read_metadata = build_whole(), True
            for feature in facts.unknown_in_metadata(whole, self.known_fields):
                # An eager engine may take its first step after start-up has had its say.
                log.warning_once(f"our attention is inactive because {feature.unsupported.text}")
                for support in self.layers:
                    support.meet([feature])
        found = self._features(common, common_prefix_len, others) if self.takes_part else ()
        step, cause = Step(common, found, is_draft=fast_build), None
        divided = [dispatcher.divide(step) for dispatcher in self.dispatchers]
        if self.holds_one_plan and len(_left_over(step, divided)) > 1:
            divided, cause = [[Segment(STOCK, step.rows)] for _ in divided], _TWO_RESTS
        if metrics.counts():
            for dispatcher, segments in zip(self.dispatchers, divided, strict=True):
                dispatcher.count(step, segments, cause)
        if any(path != STOCK for segments in divided for path, _ in segments):
            return self._divided_step(step, divided)
        whole = build_whole() if whole is None else whole
        if self.takes_part and not found and not step.has_image_tokens:
            self.mark_as_causal(whole)
        return whole

    def _features(self, common: Any, prefix_len: int, others: Any) -> tuple[features.Feature, ...]:
        found, config = facts.of_step(common, prefix_len, others), self.compilation
        if (
            facts.mixed_graphs(config)
            and common.num_actual_tokens <= config.max_cudagraph_capture_size
        ):
            found += (features.MIXED_GRAPH,)  # Steps of any other kind may replay this one's graph.
        return found

    def _divided_step(self, step: Step, divided: Sequence[Sequence[Segment]]) -> DividedStep:
        left = _left_over(step, divided)
        rests = {rows: self._rest(step, rows, is_alone=len(left) == 1) for rows in left}
        calls: dict[Support, list[Any]] = {}
        for support, segments in zip(self.layers, divided, strict=True):
            mine = calls[support] = []
            for path, rows in segments:
                if path == DECODE:
                    mine.append(DecodeCall(step, rows))
                elif path == SLICE:
                    mine.append(PrefillCall.of(step, rows.start, support.slicing))
                elif rows in rests:
                    mine.append(rests[rows])
        # So the backend compiles in the warm-up all that it would without us, and not in traffic.
        rehearses = self.compiles_for_shapes and self.is_warming_up
        rehearsal = self.stock.build(self, 0, step.common, True) if rehearses else None
        return DividedStep(step.common, calls, rehearsal)

    def _rest(self, step: Step, rows: range, is_alone: bool) -> Rest:
        if rows == step.rows:
            common, tokens = step.common, slice(0, step.tokens)
        else:
            cut = emptied if self.compiles_for_shapes else narrowed
            common, tokens = cut(step, rows), step.tokens_of(rows)
        return Rest(tokens, self.build_rest(step, common, is_alone))

    def build_rest(self, step: Step, common: Any, is_alone: bool) -> Any:
        """The backend's metadata for a part of `step`. Unless `is_alone`, it has other parts."""
        return self.stock.build(self, 0, common, step.is_draft)

    def mark_as_causal(self, metadata: Any) -> None:
        """Told of the backend's metadata for a step that has no feature and no image."""

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A draft step has advanced the lengths on the device. vLLM may capture this call."""
        if type(metadata) is not DividedStep:
            return self.stock.update_draft_decode_metadata(self, metadata)
        for call in (call for calls in metadata.calls.values() for call in calls):
            if type(call) is Rest:
                self.stock.update_draft_decode_metadata(self, call.metadata)
            else:
                call.plan = None

    def time_decodes(self, support: Support) -> DecodeTimes:
        layer = self.layers[support]
        impl = self._impl_of(layer)
        build, attend = partial(self.stock.build, self, 0), partial(impl.stock.forward, impl)
        times = speedcheck.measure(impl.bind(layer, self.device), layer, build, attend)
        return DecodeTimes(self.title, **times)


def _left_over(step: Step, divided: Sequence[Sequence[Segment]]) -> list[range]:
    """The distinct runs of rows that any kind of layer leaves to the backend, save padding."""
    left = (rows for segments in divided for path, rows in segments if path == STOCK)
    return [rows for rows in dict.fromkeys(left) if rows == step.rows or step.count_tokens(rows)]
