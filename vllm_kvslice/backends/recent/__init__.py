"""Gives each layer in a format such as kvslice_int4 a second cache, for its recent tokens.

Such a format encodes whole tiles, and needs a request's latest tokens unrounded. vLLM manages that
cache as it does any layer's. docs/int4.md explains the design.
"""

from typing import Any

from vllm_kvslice import backends, formats, log
from vllm_kvslice.backends.compact import can_change_format, change_format

OLDEST_VLLM = (0, 36, 0)  # The manager extends vLLM's, and is unchecked on earlier releases.
# Recent tokens would be much of a sliding window, so such a layer gains more from this format.
SUBSTITUTE = formats.INT8


def keeps_recent_tokens(cache_type: str | None) -> bool:
    return cache_type in formats.COMPACT and formats.COMPACT[cache_type].recent_tokens > 0


def require_support(config: Any, name: str) -> None:
    """Stop the start if the format has recent tokens, and this engine would mishandle them."""
    if not keeps_recent_tokens(name):
        return
    cache, tile = config.cache_config, formats.COMPACT[name].tile_tokens
    block_size = cache.block_size if cache.user_specified_block_size else 0
    obstacles = {
        "it needs vLLM 0.36 or later": backends.vllm_release() < OLDEST_VLLM,
        # vLLM would then keep every token in the cache for recent tokens too.
        "the hybrid KV cache manager is off": (
            config.scheduler_config.disable_hybrid_kv_cache_manager
        ),
        f"it needs a --block-size that {tile} divides": block_size % tile,
        f"it needs a --prefix-match-unit that {tile} divides": (cache.prefix_match_unit or 0)
        % tile,
    }
    if cause := next((cause for cause, holds in obstacles.items() if holds), None):
        raise backends.compact_refusal(name, cause)


def substitute_formats(config: Any) -> None:
    """Move the layers that recent tokens do not suit to the format `SUBSTITUTE`.

    Besides those with a window, these are the layers that share a cache. The one that only reads
    the cache does not get the step's own keys, which a long prefill finds nowhere else. A draft
    model is small, and some drafters write their cache directly, so its layers move too.
    """
    layers = _layers(config)
    every_layer = config.compilation_config.static_forward_context.values()
    owners = {getattr(layer, "kv_sharing_target_layer_name", None) for layer in every_layer}
    unsuited = [
        layer
        for layer in layers
        if layer.sliding_window
        or layer.kv_sharing_target_layer_name
        or layer.layer_name in owners
        or layer.is_draft_layer
    ]
    if unsuited:
        log.info_once(
            f"{len(unsuited)} of {len(layers)} layers use {SUBSTITUTE.name} in place of "
            f"{layers[0].kv_cache_dtype}, which is not for windows, shared caches or drafters"
        )
    for layer in unsuited:
        change_format(config, layer, SUBSTITUTE.name)


def add_companions(config: Any) -> None:
    """Register a second cache for each layer that needs one, before vLLM sizes the blocks."""
    substitute_formats(config)
    for layer in _layers(config):
        from vllm_kvslice.backends.recent.companion import Companion

        companion = layer.impl.recent = Companion(layer)
        config.compilation_config.static_forward_context[companion.layer_name] = companion


def _layers(config: Any) -> list[Any]:
    layers = config.compilation_config.static_forward_context.values()
    tiled = (x for x in layers if keeps_recent_tokens(getattr(x, "kv_cache_dtype", None)))
    return list(filter(can_change_format, tiled))  # The platform refuses any others.
