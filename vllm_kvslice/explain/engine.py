"""This module reads the sizes of a model that vLLM has built, and the limits of its engine."""

import math
from dataclasses import asdict
from typing import Any

from vllm_kvslice import backends
from vllm_kvslice.backends.hpu import known
from vllm_kvslice.explain import survey, weights


def describe(config: Any, model: Any) -> dict[str, Any]:
    """Return the sizes on one tensor-parallel rank, for all pipeline stages together."""
    cache, scheduler, described = config.cache_config, config.scheduler_config, config.model_config
    parallel, offload = config.parallel_config, config.offload_config
    states = survey.mamba_states(config)
    sizes, unknown_methods = weights.describe(model)
    uncounted = {
        "weights offloaded to the host": offload.uva.cpu_offload_gb
        or offload.prefetch.offload_group_size,
        "context parallelism": parallel.decode_context_parallel_size > 1,
        "--num-gpu-blocks-override": cache.num_gpu_blocks_override,
        **{f"what {name} saves": True for name in unknown_methods},
    }
    is_length_fitted = described.original_max_model_len == -1  # --max-model-len auto
    traits = {
        "a mixture of experts": described.is_moe,
        "a hybrid model": states,
        "a multimodal model": described.is_multimodal_model,
        "quantized weights": described.quantization,
        "several GPUs": parallel.world_size_across_dp > 1,
        "layers that skip the cache type": cache.kv_cache_dtype_skip_layers,
        "speculation": config.speculative_config,
        "eager mode": described.enforce_eager,
    }
    return {
        "dtype": str(described.dtype).removeprefix("torch."),
        "cache_dtype": cache.cache_dtype,
        "cache_bytes": cache.kv_cache_memory_bytes,
        "gpu_memory_utilization": cache.gpu_memory_utilization,
        "caches_prefixes": bool(cache.enable_prefix_caching),
        "block_size": cache.block_size,
        "capacity": _capacity(config),
        "max_model_len": described.max_model_len,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_num_seqs": scheduler.max_num_seqs,
        "max_cudagraph_capture_size": config.compilation_config.max_cudagraph_capture_size or 0,
        **sizes,
        "state_bytes": sum(math.prod(shape) * dtype.itemsize for shape, dtype in states),
        "pipeline_stages": parallel.pipeline_parallel_size,
        "required_length": None if is_length_fitted else described.max_model_len,
        "uncounted_memory": [name for name, is_present in uncounted.items() if is_present],
        "has_connector": bool(config.kv_transfer_config),
        "layers": described.get_total_num_hidden_layers(),
        "hidden_size": described.get_hidden_size(),
        "vocabulary": described.get_vocab_size() // parallel.tensor_parallel_size,
        "traits": [name for name, is_present in traits.items() if is_present],
        "own_mask": known.own_mask(described),
    }


def _capacity(config: Any) -> dict[str, Any] | None:
    """Return the fields of a `Capacity`, or None on a vLLM that is too old to measure it."""
    if backends.vllm_release() < backends.COMPACT_VLLM:
        return None
    from vllm_kvslice.backends.cuda import capacity

    found = capacity.measure(config)
    return asdict(found) if found else None
