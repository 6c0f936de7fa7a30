"""These checks refuse, at start-up and by name, whatever the CPU platform cannot run."""

from collections.abc import Mapping

from vllm.config import VllmConfig

from vllm_kvslice import formats, settings
from vllm_kvslice.backends import recent
from vllm_kvslice.limits import BLOCK_MULTIPLE


def refuse(features: Mapping[str, object]) -> None:
    """Raise one error that names every feature whose value is true."""
    if names := [name for name, wanted in features.items() if wanted]:
        raise ValueError(f"The CPU platform ({settings.CPU}=1) cannot run: {', '.join(names)}.")


def check_engine(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    cache_dtype = config.cache_config.cache_dtype
    custom_ops = [op for op in config.compilation_config.custom_ops if op[0] == "+" or op == "all"]
    backend = config.attention_config.backend
    refuse(
        {
            f"quantised weights ({model.quantization})": model.quantization,
            "mixture-of-experts models": model.is_moe,
            "multi-head latent attention (MLA)": model.use_mla,
            "state-space and hybrid models": model.is_hybrid or model.is_attention_free,
            "multimodal models": model.is_multimodal_model,
            "encoder-decoder models": model.is_encoder_decoder,
            "diffusion models": model.is_diffusion,
            "pooling models": model.runner_type == "pooling",
            f"--kv-cache-dtype {cache_dtype}": cache_dtype not in ("auto", *formats.COMPACT),
            f"{cache_dtype} with a --block-size that {BLOCK_MULTIPLE} does not divide": (
                cache_dtype in formats.COMPACT and config.cache_config.block_size % BLOCK_MULTIPLE
            ),
            f"--attention-backend {backend and backend.name}": backend and backend.name != "CUSTOM",
            f"vLLM's compiled custom ops ({' '.join(custom_ops)})": custom_ops,
            "LoRA": config.lora_config,
            "speculative decoding": config.speculative_config,
            "KV transfer": config.kv_transfer_config,
            "KV offloading": config.cache_config.kv_offloading_size,
            "data parallelism": parallel.data_parallel_size > 1,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "dual-batch overlap": parallel.enable_dbo,
        }
    )
    recent.require_support(config, cache_dtype)
