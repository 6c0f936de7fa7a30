"""This module registers the compact cache formats with vLLM, on each device that can serve them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from vllm_kvslice import formats
from vllm_kvslice.backends import compact_refusal

PACKED_LAYOUT = (
    "BLHNC"  # Each block holds its layers' pages side by side, so their sizes may differ.
)


def register() -> None:
    """Make the formats' names valid for `--kv-cache-dtype`, on a device that can read them."""
    import torch
    from vllm.config import cache

    class Handler:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> Any:
            from vllm.v1.kv_cache_interface import KVQuantMode

            return KVQuantMode.CUSTOM

    for name in formats.COMPACT if hasattr(cache, "register_kv_cache_dtype") else ():
        cache.register_kv_cache_dtype(name)(type(name, (Handler,), {"name": name}))


def compact_format(config: Any) -> str | None:
    """Return the name of the compact format that the model or its draft model uses, if any."""
    draft = getattr(config.speculative_config, "kv_cache_dtype", None)
    return next((x for x in (config.cache_config.cache_dtype, draft) if x in formats.COMPACT), None)


class CompactImpl:
    """This base marks an impl for a compact cache, and lets `change_format` build it again."""

    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    recent: Any = None  # This is the `Companion` of a layer whose format has recent tokens.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        impl = super().__new__(cls, *args, **kwargs)
        impl.arguments = args, kwargs
        return impl


def can_change_format(layer: Any) -> bool:
    """Return False if the model chose the backend or derived its own, as for chunked attention."""
    return layer.get_attn_backend().__name__ in formats.COMPACT


def change_format(config: Any, layer: Any, cache_type: str) -> None:
    """Set the fields in which vLLM's `Attention` differs when it is built with this cache type."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import get_attn_backend

    args, kwargs = layer.impl.arguments
    args = [cache_type if each is layer.kv_cache_dtype else each for each in args]
    with set_current_vllm_config(getattr(layer.impl, "config", config)):  # A drafter has its own.
        layer.attn_backend = get_attn_backend(
            layer.head_size,
            layer.dtype,
            cache_type,
            has_sink=layer.has_sink,
            attn_type=layer.attn_type,
            has_sliding_window=layer.sliding_window is not None,
        )
        layer.impl = layer.attn_backend.get_impl_cls()(*args, **kwargs)
    layer.backend = AttentionBackendEnum[layer.attn_backend.get_name()]
    layer.kv_cache_dtype = cache_type
    if cache_type not in formats.COMPACT:
        layer.kv_cache_torch_dtype = layer.dtype
    layer.impl.process_weights_after_loading(layer.dtype)


class CompactBytes:
    """This mixin describes a compact format's bytes to vLLM. It must be a backend's first base.

    vLLM does not tell `customize_spec` the format, so each format has a class of its own.
    """

    name: ClassVar[str]
    # vLLM asks for the layouts without a config, so `cuda/paging.py` leaves its choice here.
    is_packed: ClassVar[bool] = False

    @classmethod
    def for_each_format(cls, namespace: dict[str, Any]) -> dict[str, Any]:
        """Derive a backend for each format, and put it into a module so that vLLM can import it."""
        backends = {}
        for name in formats.COMPACT:
            members = {"name": name, "__module__": namespace["__name__"]}
            backends[name] = namespace[name] = type(name, (cls,), members)
        return backends

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.dtype.itemsize > 1:  # vLLM also asks about the layers that it leaves uncompressed.
            return spec
        if spec.head_size_v != spec.head_size:
            raise compact_refusal(
                cls.name, "it does not support values of another size than the keys"
            )
        return replace(
            spec, state_content_bytes=formats.COMPACT[cls.name].token_bytes(spec.head_size)
        )

    @classmethod
    def get_supported_kernel_block_sizes(cls, *_: Any, **__: Any) -> list[Any]:
        from vllm.v1.attention.backend import MultipleOf

        return [MultipleOf(formats.COMPACT[cls.name].tile_tokens)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Return the layouts that keep a head's tokens adjacent, as a tile needs."""
        from vllm.v1.attention.backends.utils import KVCacheLayout

        if cls.is_packed:
            return (KVCacheLayout[PACKED_LAYOUT],)
        return tuple(layout for layout in KVCacheLayout if layout.is_block_contiguous)
