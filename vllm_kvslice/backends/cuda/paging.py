"""Chooses a compact cache's block size and layout, so that vLLM's paging keeps the saving.

vLLM gives all layers pages of equal bytes, which costs a compact cache in two ways:

- A hybrid model's block grows until its page holds a Mamba state, and prefix-cache hits become
  coarser. We keep a 16-bit cache's block size for the Mamba states and the hits, and give
  attention a multiple of it. Small attention blocks would need more Mamba groups, each of which
  slows the scheduler.
- Beside a 16-bit layer, a compact page is padded to the larger size. We pack the layers side by
  side within each block instead, where their pages need not be equal.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from math import ceil
from statistics import mean
from typing import Any

from vllm import envs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import can_share_block_table
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec

from vllm_kvslice import log
from vllm_kvslice.backends import compact_refusal
from vllm_kvslice.backends.compact import PACKED_LAYOUT, CompactBytes
from vllm_kvslice.backends.cuda import capacity
from vllm_kvslice.backends.cuda.adapters.compact import BACKENDS
from vllm_kvslice.backends.cuda.grouping import PlannedLayer
from vllm_kvslice.backends.recent.manager import RecentManager
from vllm_kvslice.backends.recent.pages import Layers, has_recent_tokens, is_window

_KNOWN_MANAGERS = (
    managers.FullAttentionManager,
    managers.SlidingWindowManager,
    managers.DFlashSlidingWindowManager,
    managers.MambaManager,
    RecentManager,
)
# These settings give the cache that stock vLLM would have, for comparison.
_STOCK: dict[str, Any] = {
    "cache_dtype": "auto",
    "kv_cache_dtype_skip_layers": [],
    "kv_cache_layout": "LBNHC",
    "prefix_match_unit": None,
}
_NOTABLE_LOSS = 0.25  # the share of the format's saving that padding may take without a warning
_NEGLIGIBLE_GAIN = 1.1
warnings: list[str] = []  # These concern the latest model, and `explain` repeats them.


@dataclass(frozen=True)
class _Plan:
    attention: Layers
    unit: int  # the tokens in a 16-bit cache's block
    factor: int  # An attention block has `factor * unit` tokens.
    is_packed: bool


def settle(config: Any, by_vllm: Callable[[Any], None]) -> None:
    """Settle a loaded model's block size in place of `by_vllm`, and log what the cache holds."""
    warnings.clear()
    CompactBytes.is_packed = False
    stock = capacity.with_own_cache_config(config, **_STOCK)
    with _quietly():
        by_vllm(stock)
    layers = capacity.layer_configs(
        capacity.with_own_cache_config(stock, mamba_page_size_padded=None)
    )
    if has_recent_tokens(layers):
        _require_room_for_recent_tokens(config, layers)
    if all(map(_is_mamba, layers.values())) or not all(map(_is_known, layers.values())):
        log.info_once("the plugin does not know this mix of layers, so vLLM arranges the cache")
        _leave_to_vllm(config, by_vllm)
        return
    with _quietly():
        as_stock = _without_recent_tokens(capacity.layer_configs(stock)).items()
        plain = capacity.measure(stock, {name: _in_16_bits(config, x) for name, x in as_stock})
    plan = _plan(layers, stock.cache_config.block_size)
    obstacle = _obstacle(config) or (_packing_obstacle(config, plan) if plan.is_packed else None)
    cache = config.cache_config
    # With no prefix-cache hits to keep, vLLM's smaller block pads a Mamba state less.
    if obstacle or (plan.factor > 1 and not plan.is_packed and not cache.enable_prefix_caching):
        _leave_to_vllm(config, by_vllm)
    else:
        cache.block_size, cache.mamba_block_size = plan.unit, stock.cache_config.mamba_block_size
        CompactBytes.is_packed = plan.is_packed
        for name in plan.attention if plan.factor > 1 or plan.is_packed else ():
            _attach(plan, config.compilation_config.static_forward_context[name])
    _report(config, capacity.measure(config), plain, obstacle)
    for warning in warnings:
        log.warning_once(warning)


class _CompactLayer(AttentionLayerBase):
    """This stand-in only names the backend of a compact format."""

    def __init__(self, cache_type: str) -> None:
        self.cache_type = cache_type

    def get_attn_backend(self) -> Any:
        return BACKENDS[self.cache_type]

    def get_kv_cache_config(self, vllm_config: Any) -> None:
        return None


def _leave_to_vllm(config: Any, by_vllm: Callable[[Any], None]) -> None:
    """Let vLLM choose the block size, but for the compact format's real page.

    vLLM asks the first attention layer's backend for that page. If that layer keeps 16 bits, the
    answer is wrong, and two pipeline stages would choose different blocks.
    """
    cache_type, config = config.cache_config.cache_dtype, copy(config)
    if cache_type in BACKENDS:  # Otherwise only the draft model is compact.
        compilation = config.compilation_config = copy(config.compilation_config)
        first = {"compact": _CompactLayer(cache_type)}
        compilation.static_forward_context = first | compilation.static_forward_context
    by_vllm(config)


def _is_mamba(layer: Any) -> bool:
    return isinstance(layer.spec, MambaSpec)


def _is_compact(layer: Any) -> bool:
    return not _is_mamba(layer) and layer.spec.kv_quant_mode == KVQuantMode.CUSTOM


def _is_known(layer: Any) -> bool:
    is_plain = type(layer.spec) is AttentionSpec or _is_mamba(layer)
    return is_plain and layer.manager_cls in _KNOWN_MANAGERS


def _without_recent_tokens(layers: Layers) -> Layers:
    return {name: x for name, x in layers.items() if x.manager_cls is not RecentManager}


def _require_room_for_recent_tokens(config: Any, layers: Layers) -> None:
    """Allow only the mixes of layers in which every prefix hit ends between two tiles."""
    own = _without_recent_tokens(layers).values()
    has_windows = any(map(is_window, own))
    obstacles = {
        "the model groups its cache by itself": config.model_config.supports_kv_cache_grouping,
        "the plugin does not know this mix of layers": not all(map(_is_known, own)),
        "the model or its drafter has sliding windows beside Mamba layers": (
            has_windows and any(map(_is_mamba, own))
        ),
        # The connector ends a hit at any block of a window, and those are shorter than a tile.
        "it cannot offload a model or drafter that has sliding windows": (
            has_windows and config.kv_transfer_config
        ),
    }
    if cause := next((cause for cause, holds in obstacles.items() if holds), None):
        raise compact_refusal(config.cache_config.cache_dtype, f"{cause}. Use kvslice_int8")


def _obstacle(config: Any) -> str | None:
    """Return the setting, if any, under which the paging must stay vLLM's."""
    scheduler = config.scheduler_config
    obstacles = {
        # Stores and peers hold blocks in vLLM's arrangement.
        "the KV connector or offloading": config.kv_transfer_config,
        # A stage sees only its own layers, so two stages could choose different blocks.
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "--prefix-match-unit": config.cache_config.prefix_match_unit,
        "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
        "--scheduler-cls": scheduler.scheduler_cls,
        "the model's own cache groups": config.model_config.supports_kv_cache_grouping,
    }
    return next((name for name, is_set in obstacles.items() if is_set), None)


def _plan(layers: Layers, unit: int) -> _Plan:
    """Plan for `layers`, which have their real formats, in unpadded blocks of `unit` tokens."""
    attention = {n: x for n, x in _without_recent_tokens(layers).items() if not _is_mamba(x)}
    fits_windows = has_recent_tokens(layers)  # Then their blocks are divided to fit any page.
    sizing = (x for x in attention.values() if not (fits_windows and is_window(x)))
    pages = [layer.spec.page_size_bytes for layer in sizing]
    states = [layer.spec.page_size_bytes for layer in layers.values() if _is_mamba(layer)]
    state = max(states, default=0)
    # A sliding window cannot serve a hit that ends inside a block.
    is_full = all(x.manager_cls is managers.FullAttentionManager for x in attention.values())
    factor = ceil(state / mean(pages)) if state and is_full else 1
    has_unequal_pages = len(set(pages)) > 1 or factor * pages[0] < state
    return _Plan(attention, unit, factor, has_unequal_pages and not can_share_block_table(layers))


def _packing_obstacle(config: Any, plan: _Plan) -> str | None:
    """Return what, if anything, keeps the layers from lying side by side in each block."""
    if envs.VLLM_KV_CACHE_LAYOUT not in (None, PACKED_LAYOUT):
        return "VLLM_KV_CACHE_LAYOUT"
    if not any(map(_is_compact, plan.attention.values())):  # Only our backend asks for the layout.
        return "--kv-cache-dtype-skip-layers"
    if PACKED_LAYOUT not in capacity.layouts(config):
        return "a backend that cannot read packed blocks"
    for name, layer in plan.attention.items():
        backend = config.compilation_config.static_forward_context[name].get_attn_backend()
        sizes, size = backend.get_supported_kernel_block_sizes(layer.spec), plan.factor * plan.unit
        fits = (size % x.base == 0 if isinstance(x, MultipleOf) else size == x for x in sizes)
        if layer.spec.block_size != plan.unit or not any(fits):
            return f"the {backend.get_name()} backend, which cannot read blocks of {size} tokens"
    return None


def _attach(plan: _Plan, module: Any) -> None:
    """Add the plan to what an attention layer reports to the engine core."""
    report = module.get_kv_cache_config

    def report_with_plan(vllm_config: Any) -> Any:
        own = report(vllm_config)
        return PlannedLayer(
            own.manager_config, own.spec, plan.factor, plan.is_packed, is_draft=own.is_draft
        )

    module.get_kv_cache_config = report_with_plan


def _in_16_bits(config: Any, layer: Any) -> Any:
    if not _is_compact(layer):
        return layer
    plain = {"kv_quant_mode": KVQuantMode.NONE, "state_content_bytes": None}
    spec = replace(layer.spec, dtype=config.model_config.dtype, page_size_padded=None, **plain)
    return replace(layer, spec=spec)


def _report(config: Any, real: Any, plain: Any, obstacle: str | None) -> None:
    """Log the `real` capacity against `plain`, that of a 16-bit cache, and collect the warnings."""
    gain = plain.typical_bytes / real.typical_bytes
    unpadded = [x.typical_bytes - x.typical_padding for x in (plain, real)]
    holds = (
        f"the cache holds {gain:.2f}x as many requests of {capacity.typical_tokens(config):,} "
        "tokens as a 16-bit cache"
    )
    log.info_once(
        f"{holds}. Its blocks have {real.block_size} tokens, and prefix-cache hits are multiples "
        f"of {real.prefix_hit_unit}"
    )
    saved, possible = plain.typical_bytes - real.typical_bytes, unpadded[0] - unpadded[1]
    if saved < (1 - _NOTABLE_LOSS) * possible:
        choices = [f"do without {obstacle}"] if obstacle else []
        if config.cache_config.kv_cache_dtype_skip_layers:
            choices.append("skip no layer if the model allows that")
        if gain < _NEGLIGIBLE_GAIN or not choices:
            choices.append("use --kv-cache-dtype auto, which is exact")
        warnings.append(
            f"{holds}, not {unpadded[0] / unpadded[1]:.2f}x, because vLLM pads its pages. "
            f"It is better to {', or to '.join(choices)}"
        )
    if config.cache_config.enable_prefix_caching and real.prefix_hit_unit > plain.prefix_hit_unit:
        warnings.append(
            f"prefix-cache hits are multiples of {real.prefix_hit_unit} tokens, against "
            f"{plain.prefix_hit_unit} in a 16-bit cache, so more tokens are computed. If requests "
            f"share long prefixes, do without {obstacle}, or use --kv-cache-dtype auto"
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep vLLM from logging the sizes of a 16-bit cache that it will never allocate."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
