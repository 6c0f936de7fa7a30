"""vLLM's own configs and cache plans, for a small model with a KV connector."""

import ctypes
from types import SimpleNamespace

import torch
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, VllmConfig
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayerConfig,
    ManagerConfig,
    get_kv_quant_mode,
)
from vllm.v1.worker.utils import allocate_kv_cache

from vllm_kvslice import formats
from vllm_kvslice.backends import compact
from vllm_kvslice.backends.cuda import connectors
from vllm_kvslice.backends.cuda.adapters.compact import BACKENDS
from vllm_kvslice.ops import compact as codec

INT8, K8V4 = formats.INT8.name, formats.K8V4.name
LAYERS = [f"model.layers.{index}.self_attn.attn" for index in range(4)]
BLOCKS, SIZE = 4, 128


def connector(name, fields=None, **extras):
    given = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extras}
    return given | (fields or {})


def configure(transfer, name=INT8, **cache):
    compact.register()
    connectors.install()
    return VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(cache_dtype=name, **cache),
        kv_transfer_config=transfer and KVTransferConfig(**transfer),
    )


def server(transfer, name=INT8, wide=(), block=64, heads=2, layout="LBHNC", size=SIZE):
    """Return a VllmConfig and its KVCacheConfig. No flag says that the `wide` layers are 16-bit."""
    config = configure(transfer, name, block_size=block)
    config.cache_config.kv_cache_layout = layout
    config.model_config = SimpleNamespace(
        model="org/model",
        dtype=torch.bfloat16,
        use_mla=False,
        max_model_len=128,
        get_total_num_kv_heads=lambda: 2,
        get_head_size=lambda: size,
        get_total_num_hidden_layers=lambda: len(LAYERS),
    )
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    shape = {"block_size": block, "num_kv_heads": heads, "head_size": size}
    specs = [AttentionSpec(**shape, dtype=torch.bfloat16)] * len(LAYERS)
    for index in set(range(len(LAYERS))) - set(wide) if name in BACKENDS else ():
        plain = AttentionSpec(**shape, dtype=torch.uint8, kv_quant_mode=get_kv_quant_mode(name))
        specs[index] = BACKENDS[name].customize_spec(plain)
    layers = {x: KVCacheLayerConfig(manager, spec) for x, spec in zip(LAYERS, specs, strict=True)}
    groups = kv_cache_planning.get_kv_cache_groups(config, layers)
    caches = kv_cache_planning.get_kv_cache_config_from_groups(config, groups, BLOCKS)
    caches.kv_cache_layout, caches.global_kv_cache_groups = layout, tuple(groups)
    caches.pipeline_stages = (SimpleNamespace(bytes_per_block=groups[0].page_size_bytes),)
    return config, caches


def allocate(config, caches):
    layout = config.cache_config.get_resolved_kv_cache_layout()
    return allocate_kv_cache(caches, torch.device("cpu"), layout)


def format_of(cache):
    return next(x for x in formats.COMPACT.values() if x.token_bytes(SIZE) == cache.shape[3])


def fill(cache, tokens):
    """Write random tokens from slot 0 of a layer's cache, and return how they read back."""
    key, value = torch.randn(2, tokens, cache.shape[1], SIZE)
    codec.write(format_of(cache), key, value, cache.transpose(1, 2), torch.arange(tokens))
    return read(cache, tokens)


def read(cache, tokens):
    return torch.stack(
        codec.read(format_of(cache), cache.transpose(1, 2), torch.arange(tokens), SIZE)
    )


def move(sources, destinations, sizes):
    """Copy by address, as a transfer engine does."""
    for source, destination, size in zip(sources, destinations, sizes, strict=True):
        ctypes.memmove(destination, source, size)
