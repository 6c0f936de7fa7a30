"""Groups a compact cache's layers in the engine core, as `paging.py` planned in the workers."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from vllm.utils.math_utils import round_up
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder, can_share_block_table
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig, MambaSpec

from vllm_kvslice.backends.cuda import capacity, partial_hits
from vllm_kvslice.backends.recent.pages import Layers, fit_windows, is_window

_PAGE_ALIGNMENT = 128  # bytes. Every attention page is a multiple of this already.


@dataclass(frozen=True)
class PlannedLayer(KVCacheLayerConfig):
    """An attention layer carries the plan to the engine core, which may be another process."""

    block_factor: int = 1  # An attention block is this many times a 16-bit cache's.
    is_packed: bool = False


class Builder(DefaultKVCacheConfigBuilder):
    """This builder carries out the layers' plan. Without one, it groups them as vLLM does."""

    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: Layers) -> list[Any]:
        plan = next((x for x in layer_configs.values() if isinstance(x, PlannedLayer)), None)
        layers = layer_configs
        if plan and plan.block_factor > 1:
            layers = {name: _lengthened(x, plan.block_factor) for name, x in layers.items()}
            if vllm_config.cache_config.enable_prefix_caching:
                layers = partial_hits.grant(layers)
        if plan and plan.is_packed:
            return _packed_groups(vllm_config, fit_windows(layers, min))
        return super().get_kv_cache_groups(vllm_config, fit_windows(layers))


def _lengthened(layer: Any, factor: int) -> Any:
    if isinstance(layer.spec, MambaSpec) or is_window(layer):  # The window is of recent tokens.
        return layer
    return replace(layer, spec=replace(layer.spec, block_size=factor * layer.spec.block_size))


def _packed_groups(config: Any, layers: Layers) -> list[Any]:
    """Return groups of about equal bytes, whose pages lie side by side in a block of the pool.

    Every group pays for the widest one. vLLM's own packing drops layers from a group that has
    unequal numbers of pages of two sizes, which is what a few 16-bit layers make.
    """
    kinds: list[Layers] = []
    for name, layer in layers.items():
        if isinstance(layer.spec, MambaSpec):
            page = round_up(layer.spec.page_size_bytes, _PAGE_ALIGNMENT)
            layer = replace(layer, spec=replace(layer.spec, page_size_padded=page))
        if kind := next((x for x in kinds if can_share_block_table(x | {name: layer})), None):
            kind[name] = layer
        else:
            kinds.append({name: layer})
    whole = [KVCacheGroup.from_layers(kind) for kind in kinds]
    # Each group costs the scheduler time in every step, so full attention stays in one.
    full = [x.page_size_bytes for x in whole if issubclass(x.manager_cls, FullAttentionManager)]
    narrowest = max(full, default=min(x.page_size_bytes for x in whole))
    splits = [[_split(kind, parts + 1) for parts in range(len(kind))] for kind in kinds]
    widths = {max(narrowest, _width(split)) for options in splits for split in options}

    def within(width: int) -> list[Any]:
        fitting = (next((x for x in each if _width(x) <= width), each[-1]) for each in splits)
        return [group for split in fitting for group in split]

    def cost(groups: list[Any]) -> tuple[float, int]:
        tokens = capacity.typical_tokens(config)
        held = (capacity.bounded_blocks(config, x) or ceil(tokens / x.block_size) for x in groups)
        return _width(groups) * sum(held), len(groups)

    return min(map(within, sorted(widths)), key=cost)


def _split(layers: Layers, parts: int) -> list[Any]:
    """Deal the layers out in turn, largest first, so that the parts have nearly equal bytes."""
    names = sorted(layers, key=lambda name: -layers[name].spec.page_size_bytes)
    dealt = (names[first::parts] for first in range(parts))
    return [KVCacheGroup.from_layers({x: layers[x] for x in layers if x in part}) for part in dealt]


def _width(groups: list[Any]) -> int:
    return max(group.page_size_bytes for group in groups)
