"""vLLM's real layers on our CUDA backends, built on the CPU, where the ops run their references."""

from contextlib import contextmanager
from unittest import mock

import torch
from vllm.config import (
    CacheConfig,
    CompilationConfig,
    CompilationMode,
    DeviceConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends import flash_attn

from vllm_kvslice.backends.cuda.adapters import impl
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashBackend

HEADS, KV_HEADS, SIZE, NAME = 4, 2, 64, "layers.0.attn"


@contextmanager
def building(flash_version=3):
    config = VllmConfig(
        device_config=DeviceConfig("cpu"), compilation_config=CompilationConfig(custom_ops=["none"])
    )
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    impl.self_checked.clear()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with (
            set_current_vllm_config(config),
            mock.patch.object(flash_attn, "flash_attn_supports_kv_cache_dtype", create=True),
            mock.patch.object(flash_attn, "flash_attn_supports_sinks", create=True),
            mock.patch.object(flash_attn, "get_flash_attn_version", return_value=flash_version),
            torch.no_grad(),
        ):
            yield config
    finally:
        torch.set_default_dtype(torch.float32)


def attention(
    backend=KVSliceFlashBackend, cache_dtype="auto", name=NAME, heads=HEADS, size=SIZE, **options
):
    layer = Attention(
        heads,
        size,
        size**-0.5,
        KV_HEADS,
        prefix=name,
        attn_backend=backend,
        cache_config=CacheConfig(cache_dtype=cache_dtype),
        **options,
    )
    layer.use_direct_call = False  # As on CUDA.
    return layer
