"""This module measures how many tokens a built model's KV cache holds.

It calls vLLM's own code for grouping layers, and so needs vLLM 0.35 or later.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

_TYPICAL_TOKENS = 8192


@dataclass(frozen=True)
class Capacity:
    """A decoding request of n tokens takes `request_bytes + n * token_bytes` of one rank's cache.

    Both figures include vLLM's padding.
    """

    token_bytes: float  # Only the layers that keep every token add to this.
    request_bytes: int  # Mamba states and full sliding windows take these bytes.
    block_size: int  # The layers that keep every token have blocks of this many tokens.
    prefix_hit_unit: int  # A prefix-cache hit is a multiple of this many tokens.
    typical_bytes: float  # A request of `typical_tokens` tokens takes this many bytes.
    typical_padding: float  # This many of those bytes are padding.


def typical_tokens(config: Any) -> int:
    """Return the length of the request by which two arrangements of a cache are compared."""
    return min(_TYPICAL_TOKENS, config.model_config.max_model_len)


def with_own_cache_config(config: Any, **changes: Any) -> Any:
    """Return a config that shares the model's layers, but whose cache settings may be changed."""
    config = copy(config)
    config.cache_config = copy(config.cache_config)
    vars(config.cache_config).update(changes)
    return config


def layer_configs(config: Any) -> dict[str, Any]:
    """Return vLLM's cache config for each layer that has a cache, by the layer's name."""
    with set_current_vllm_config(config):
        return get_kv_cache_layer_configs(config)


def layouts(config: Any) -> list[str]:
    """Return the cache layouts that all the model's backends can read, best first."""
    layers = get_layers_from_vllm_config(config, AttentionLayerBase).values()
    backends = dict.fromkeys(layer.get_attn_backend() for layer in layers)
    return [layout.name for layout in get_supported_kv_cache_layouts(backends)]


def measure(config: Any, layers: dict[str, Any] | None = None) -> Capacity | None:
    """Return the capacity of a model whose block size is settled, or None if it has no cache."""
    config = with_own_cache_config(config)  # vLLM records the layout in it.
    if not (layers := layers or layer_configs(config)):
        return None
    resolve_kv_cache_layout(config, [layouts(config)], layers.values())
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
    pool = get_kv_cache_config_builder(config).get_kv_cache_config_from_groups(config, groups, 1)
    block_bytes, tokens = pool.kv_cache_tensors[0].size, typical_tokens(config)
    bounded = [bounded_blocks(config, group) for group in groups]
    growing = [x.block_size for x, blocks in zip(groups, bounded, strict=True) if not blocks]
    held = [blocks or tokens / x.block_size for x, blocks in zip(groups, bounded, strict=True)]
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(pool, config)
    return Capacity(
        token_bytes=sum(block_bytes / size for size in growing),
        request_bytes=block_bytes * sum(bounded),
        block_size=max(growing, default=groups[0].block_size),
        prefix_hit_unit=kv_cache_utils.resolve_cache_hit_alignment_tokens(pool, config, *sizes),
        typical_bytes=block_bytes * sum(held),
        typical_padding=sum(
            blocks * (block_bytes - sum(map(_unpadded_bytes, group.kv_cache_specs.values())))
            for group, blocks in zip(groups, held, strict=True)
        ),
    )


def _unpadded_bytes(spec: Any) -> int:
    return replace(spec, page_size_padded=None).page_size_bytes


def bounded_blocks(config: Any, group: Any) -> int:
    """Return the blocks that a long decoding request holds, or 0 if they grow with its length."""
    if kv_cache_utils.is_mamba_group(group):
        return 1 + group.manager_config.params.num_speculative_blocks
    longest = config.model_config.max_model_len
    blocks = group.manager_cls.max_admission_blocks(
        group.manager_config, group.block_size, max_in_flight_tokens=1, max_model_len=longest
    )
    return blocks if blocks and blocks * group.block_size < longest else 0
