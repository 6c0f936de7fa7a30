"""Keeps the recent tokens and sliding windows from padding the tiles' pages, in the engine core.

vLLM gives all layers pages of equal bytes. With equal blocks, the 16-bit pages would set that size,
and the cache would hold fewer tokens than a 16-bit one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from vllm_kvslice.backends.recent.manager import RecentManager
from vllm_kvslice.limits import BLOCK_MULTIPLE

Layers = dict[str, Any]  # vLLM's KVCacheLayerConfig for each layer's name


class Builder(DefaultKVCacheConfigBuilder):
    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: Layers) -> list[Any]:
        return super().get_kv_cache_groups(vllm_config, fit_windows(layer_configs))


def has_recent_tokens(layers: Layers) -> bool:
    return any(layer.manager_cls is RecentManager for layer in layers.values())


def is_window(layer: Any) -> bool:
    """Return True for a sliding window, and also for a cache of recent tokens."""
    return issubclass(layer.manager_cls, SlidingWindowManager)


def fit_windows(layers: Layers, pick: Callable[..., int] = max) -> Layers:
    """In a model with recent tokens, divide each window's block until it fits the others' page.

    `pick` chooses among unequal pages. vLLM pads them all to the largest, unless they are packed.
    """
    if not has_recent_tokens(layers):
        return layers
    windows = {name: layer for name, layer in layers.items() if is_window(layer)}
    page = pick(x.spec.page_size_bytes for name, x in layers.items() if name not in windows)
    return layers | {name: replace(x, spec=_fitted(x.spec, page)) for name, x in windows.items()}


def _fitted(spec: Any, page: int) -> Any:
    sizes = range(spec.block_size, 0, -BLOCK_MULTIPLE)
    specs = [
        replace(spec, block_size=size, page_size_padded=None)
        for size in sizes
        if spec.block_size % size == 0
    ]
    return next((x for x in specs if x.page_size_bytes <= page), specs[-1])
