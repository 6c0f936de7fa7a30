"""The compact caches. No kernel of vLLM's can read them, so this backend serves every step."""

from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from vllm_kvslice import formats, metrics, ops, settings
from vllm_kvslice.backends import compact_refusal
from vllm_kvslice.backends.compact import CompactBytes
from vllm_kvslice.backends.cuda import facts, models, private, selfcheck, widened
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl
from vllm_kvslice.backends.cuda.adapters.metadata import DividedStep
from vllm_kvslice.backends.cuda.decode import DecodeCall
from vllm_kvslice.backends.cuda.dispatch import CompactDispatcher
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.features import Feature
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, Support
from vllm_kvslice.backends.key_check import CompactImpl
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.limits import BLOCK_MULTIPLE
from vllm_kvslice.ops.compact import ONE_CODE


class KVSliceCompactImpl(CompactImpl, KVSliceImpl, AttentionImpl):
    stock, known_fields = AttentionImpl, frozenset({"arguments"})

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        self.config = get_current_vllm_config_or_none()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sinks, self.logits_soft_cap = scale, sinks, logits_soft_cap
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype, self.alibi_slopes = kv_cache_dtype, alibi_slopes
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        for name, value in others.items():  # One that is set is a feature, and stops the start.
            setattr(self, name, value)

    def backend_features(self) -> tuple[Feature, ...]:
        return ()

    def chosen(self) -> settings.Settings:
        return settings.for_compact_cache()

    def write_check(self, support: Support, device: torch.device) -> tuple[Any, float]:
        return partial(selfcheck.compact_error, support.kind, device), ONE_CODE

    def self_check(self, support: Support, device: torch.device) -> None:
        super().self_check(support, device)
        _require_every_path(support)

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
        if output_scale is not None or output_block_scale is not None or others:
            cause = "the model asks its attention for output quantization or another extra"
            raise compact_refusal(self.kv_cache_dtype, cause)
        if attn_metadata is None:
            if not kv_cache.numel():  # Idle data-parallel ranks have no metadata, but a cache.
                widened.claim_memory(bound.support, output)
            return output.zero_()
        for call in attn_metadata.calls[bound.support]:
            call.attend(bound, query, kv_cache, output)
        return output


class KVSliceCompactBuilder(AttentionMetadataBuilder):
    # Only decode attention's calls can be replayed for other lengths.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layers = self.vllm_config.compilation_config.static_forward_context
        names: dict[Support, str] = {}  # the first layer of each kind
        for layer in map(layers.get, self.layer_names):
            names.setdefault(layer.impl.bind(layer, self.device).support, layer.layer_name)
        self.dispatchers = [CompactDispatcher(support, name) for support, name in names.items()]
        engine = facts.of_engine(self.vllm_config)
        self.reorder_batch_threshold = engine.longest_decode
        for support in names:  # A draft model's layers were built under another config.
            support.meet(engine.features)
            _require_every_path(support)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        **others: Any,
    ) -> DividedStep:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op.
        for feature in facts.of_step(common_attn_metadata, common_prefix_len, others):
            raise compact_refusal(
                self.dispatchers[0].support.kind.cache_dtype, feature.unsupported.text
            )
        step, calls = Step(common_attn_metadata, is_draft=fast_build), {}
        for dispatcher in self.dispatchers:
            support, segments = dispatcher.support, dispatcher.divide(step)
            if metrics.counts():
                dispatcher.count(step, segments)
            calls[support] = [
                DecodeCall(step, rows)
                if path == DECODE
                else widened.WidenedCall(step, rows, support)
                for path, rows in segments
            ]
        return DividedStep(common_attn_metadata, calls, None)

    def update_draft_decode_metadata(self, metadata: DividedStep) -> None:
        """A draft step has advanced the lengths on the device. It has only decodes."""
        for (call,) in metadata.calls.values():
            call.plan = None


class _Backend(CompactBytes, AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[Any]] = list(formats.COMPACT)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return KVSliceCompactImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSliceCompactBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True  # A checkpoint's fp8 scales are never read.

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8


class KVSliceInt8Backend(_Backend):
    name = "kvslice_int8"


class KVSliceK8V4Backend(_Backend):
    name = "kvslice_k8v4"


BACKENDS = {each.name: each for each in (KVSliceInt8Backend, KVSliceK8V4Backend)}


def choose(selected: Any, layer: Any) -> str:
    """The backend for a layer that vLLM's selector describes, whose cache is compact."""
    name, backend = layer.kv_cache_dtype, BACKENDS[layer.kv_cache_dtype]
    size, other = (
        layer.head_size,
        selected and selected.name != backend.get_name() and selected.name,
    )
    sizes = COMPACT[layer.kv_cache_dtype].head_sizes
    has_odd_blocks = (layer.block_size or 0) % BLOCK_MULTIPLE
    obstacles = {
        "the model has multi-head latent attention (MLA)": layer.use_mla,
        f"it needs heads of 64, 128 or 256, not {size}": size not in sizes,
        f"it needs a --block-size that {BLOCK_MULTIPLE} divides": has_odd_blocks,
        "the model's image tokens see each other. Add --language-model-only": layer.use_mm_prefix,
        f"only its own attention backend reads it, not {other}": other,
        f"{settings.LAYOUT} is paged": settings.load().layout != "flash",
    }
    causes = [cause for cause, holds in obstacles.items() if holds]
    causes += filter(None, [models.obstacle(get_current_vllm_config_or_none())])
    causes += (f"vLLM finds: {cause}" for cause in private.objections(backend, layer))
    if causes:
        raise compact_refusal(name, causes[0])
    if settings.for_compact_cache().fuse:
        import_module("vllm_kvslice.backends.cuda.fusion").install()
    return f"{__name__}.{backend.__name__}"


def require_own_layers(layers: list[Any]) -> None:
    """Once the model is built. Some name a backend of their own, and never ask the selector."""
    ours = [x for x in layers if isinstance(getattr(x, "impl", None), KVSliceCompactImpl)]
    for layer in layers:
        if layer not in ours and getattr(layer, "kv_cache_dtype", None) in formats.COMPACT:
            backend = layer.get_attn_backend().get_name()
            raise compact_refusal(
                layer.kv_cache_dtype, f"the model insists on the {backend} backend"
            )
    for layer in ours:
        _require_every_path(layer.impl.kvslice_support(layer))


def _require_every_path(support: Support) -> None:
    if cause := support.missing_path():
        raise compact_refusal(support.kind.cache_dtype, cause)
