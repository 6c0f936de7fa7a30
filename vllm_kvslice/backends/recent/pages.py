"""Keeps the recent tokens and sliding windows from padding the tiles' pages, in the engine core.

vLLM gives all layers pages of equal bytes. With equal blocks, the 16-bit pages would set that size,
and the cache would hold fewer tokens than a 16-bit one.
"""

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


def fit_windows(layers: Layers) -> Layers:
    """In a model with recent tokens, divide each window's block until it fits the others' page."""
    if not any(layer.manager_cls is RecentManager for layer in layers.values()):
        return layers
    windows = {n: x for n, x in layers.items() if issubclass(x.manager_cls, SlidingWindowManager)}
    page = max(x.spec.page_size_bytes for name, x in layers.items() if name not in windows)
    return layers | {name: replace(x, spec=_fitted(x.spec, page)) for name, x in windows.items()}


def _fitted(spec: Any, page: int) -> Any:
    sizes = range(spec.block_size, 0, -BLOCK_MULTIPLE)
    specs = [
        replace(spec, block_size=size, page_size_padded=None)
        for size in sizes
        if spec.block_size % size == 0
    ]
    return next((x for x in specs if x.page_size_bytes <= page), specs[-1])
