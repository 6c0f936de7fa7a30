"""This adapter serves the compact caches. It wraps no backend, since none of vLLM's reads them."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar

from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from vllm_kvslice import formats, settings
from vllm_kvslice.backends import compact_refusal, recent
from vllm_kvslice.backends.compact import CompactBytes, CompactImpl
from vllm_kvslice.backends.cuda import models, private
from vllm_kvslice.backends.cuda.adapters import require_served
from vllm_kvslice.backends.cuda.adapters.builder import KVSliceBuilder
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl


class _NoAttention(AttentionImpl):
    """This takes the place of a backend's impl. It holds a layer's options, and serves no step."""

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
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sinks, self.logits_soft_cap = scale, sinks, logits_soft_cap
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype, self.alibi_slopes = kv_cache_dtype, alibi_slopes
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # If an unknown option is set, the checks find it here and stop start-up.
        self.__dict__.update(others)

    def forward(self, *arguments: Any, **others: Any) -> Tensor:
        """Return zeros, as every backend does in a run without metadata, such as for profiling."""
        metadata, output = arguments[5:7]
        assert metadata is None
        return output.zero_()


class KVSliceCompactImpl(CompactImpl, KVSliceImpl, _NoAttention):
    stock, known_fields = _NoAttention, frozenset({"arguments", "recent"})


class KVSliceCompactBuilder(KVSliceBuilder, AttentionMetadataBuilder):
    stock, impl_class = None, KVSliceCompactImpl
    # A CUDA graph can be replayed for other lengths only if it holds nothing but decode attention.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True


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


BACKENDS = _Backend.for_each_format(globals())


def choose(selected: Any, layer: Any) -> str:
    """Return the path of a compact layer's backend, given the config from vLLM's selector."""
    name, size = layer.kv_cache_dtype, layer.head_size
    backend, sizes = BACKENDS[name], formats.COMPACT[name].head_sizes
    other = selected and selected.name != backend.get_name() and selected.name
    tile, config = formats.COMPACT[name].tile_tokens, get_current_vllm_config_or_none()
    has_odd_blocks = (layer.block_size or 0) % tile
    if config is not None:
        recent.require_support(config, name)
    obstacles = {
        "the model has multi-head latent attention (MLA)": layer.use_mla,
        f"it needs heads of {' or '.join(map(str, sizes))}, not {size}": size not in sizes,
        f"it needs a --block-size that {tile} divides": has_odd_blocks,
        "the model's image tokens see each other. Add --language-model-only": layer.use_mm_prefix,
        f"only its own attention backend reads it, not {other}": other,
        f"{settings.LAYOUT} is paged": settings.load().layout != "flash",
    }
    causes = [cause for cause, holds in obstacles.items() if holds]
    causes += filter(None, [models.obstacle(config)])
    causes += (f"vLLM finds: {cause}" for cause in private.objections(backend, layer))
    if causes:
        raise compact_refusal(name, causes[0])
    if settings.for_compact_cache().fuse:
        import_module("vllm_kvslice.backends.cuda.fusion").install()
    return f"{__name__}.{backend.__name__}"


def require_own_layers(layers: Mapping[str, Any], name: str) -> None:
    """Check a model that is built, since some models pick a backend without vLLM's selector."""

    def is_compact(layer: Any) -> bool:
        return getattr(layer, "kv_cache_dtype", None) in formats.COMPACT

    for layer in layers.values():
        is_ours = isinstance(getattr(layer, "impl", None), KVSliceCompactImpl)
        owner = getattr(layer, "kv_sharing_target_layer_name", None) or ""
        if is_ours and not is_compact(layer):
            raise compact_refusal(name, f"the model does not let {layer.layer_name} skip it")
        if is_compact(layer) and not is_ours:
            backend = layer.get_attn_backend().get_name()
            raise compact_refusal(name, f"the model insists on the {backend} backend")
        if owner in layers and is_compact(layers[owner]) != is_compact(layer):
            cause = f"{layer.layer_name} shares the cache of {owner}. Skip both or neither"
            raise compact_refusal(name, cause)
        if is_ours:
            require_served(layer.impl.kvslice_support(layer))
