"""This vLLM platform needs only PyTorch. It runs dense, unquantised decoder models eagerly."""

import os
from typing import TYPE_CHECKING, Any

import psutil
from vllm import envs
from vllm.platforms.cpu import CpuPlatform

from vllm_kvslice.backends import recent
from vllm_kvslice.backends.cpu import internals

# Importing vllm.config here would be circular, because it needs the platform.
if TYPE_CHECKING:
    from vllm.config import VllmConfig

_BLOCK_SIZE = 128  # This is Gaudi's block size, so `pad` gives the same buckets.
_CACHED_SEQUENCES = 4
_MIN_CACHE_BYTES = 2**28


class KVSliceCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        internals.provide_operators()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm_kvslice.backends.cpu import attention, compact

        name = attn_selector_config.kv_cache_dtype
        backend = compact.BACKENDS.get(name, attention.KVSliceCpuBackend)
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        recent.add_companions(vllm_config)
        super().update_block_size_for_backend(vllm_config)

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        if recent.keeps_recent_tokens(vllm_config.cache_config.cache_dtype):
            return f"{recent.__name__}.pages.Builder"
        return super().get_kv_cache_config_builder_cls(vllm_config)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        internals.hide_triton()
        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        if not {"all", "none"} & set(compilation.custom_ops):
            compilation.custom_ops.append("none")
        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Replace the parent's checks, which need triton-cpu and libraries that the wheel lacks."""
        from vllm_kvslice.backends.cpu import limits

        if vllm_config.model_config is None:
            return
        limits.check_engine(vllm_config)
        vllm_config.model_config.disable_cascade_attn = True
        # Otherwise vLLM 0.26's CPU sampler ignores seeds in a batch of seeded and unseeded
        # requests.
        vllm_config.model_config.use_fp64_gumbel = True
        vllm_config.scheduler_config.async_scheduling = False

        cache = vllm_config.cache_config
        if not cache.user_specified_block_size:
            cache.block_size = _BLOCK_SIZE
        if cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = _default_cache_bytes(vllm_config)

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.KVSliceCpuWorker"
        # vLLM's automatic binding sets a core aside for each worker, and fails on a small host.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # A forked child hangs in OpenMP once its parent has run a parallel region.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"


def _default_cache_bytes(config: "VllmConfig") -> int:
    """Size the cache for a few full sequences. vLLM's default takes nearly all of the memory."""
    if envs.VLLM_CPU_KVCACHE_SPACE:
        return envs.VLLM_CPU_KVCACHE_SPACE * 2**30
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
    wanted = max(_CACHED_SEQUENCES * model.max_model_len * token_bytes, _MIN_CACHE_BYTES)
    return min(wanted, psutil.virtual_memory().total // (4 * parallel.world_size))
