"""What keeps an engine or a layer from one of our paths. Each function names the first it finds."""

from typing import Any

from vllm import envs
from vllm.v1.attention.backend import AttentionType

from vllm_kvslice.backends.cuda import private
from vllm_kvslice.ops.decode import decode_fits

_OWN_MASK = "a mask other than the causal one"


def _first(obstacles: dict[str, object]) -> str | None:
    return next((name for name, is_present in obstacles.items() if is_present), None)


def in_engine(config: Any) -> str | None:
    """Our attention needs the host to know each query, and to be free to split its keys."""
    parallel = config.parallel_config
    return _first(
        {
            "speculative decoding": config.speculative_config is not None,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "micro-batching": parallel.use_ubatching,
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            _OWN_MASK: private.has_own_mask(config.model_config),
        }
    )


def _in_layer(impl: Any) -> str | None:
    return _first(
        {
            "attention sinks": impl.sinks is not None,
            "encoder attention": impl.attn_type != AttentionType.DECODER,
            "a FlashAttention other than 3": impl.vllm_flash_attn_version != 3,
        }
    )


def to_slicing(impl: Any) -> str | None:
    return _first({"a sliding window": impl.sliding_window != (-1, -1)}) or _in_layer(impl)


def to_decode(impl: Any) -> str | None:
    size, group = impl.head_size, impl.num_queries_per_kv
    own = {
        "capped logits": impl.logits_soft_cap,
        f"heads of size {size} in groups of {group}": not decode_fits(size, group),
    }
    return _first(own) or _in_layer(impl)


def to_paged(impl: Any, config: Any) -> str | None:
    """vLLM's readers would take each of these without a word, and get it wrong."""
    model = config and config.model_config
    return _first(
        {
            "capped logits": impl.logits_soft_cap,
            "a cache that layers share": impl.kv_sharing_target_layer_name is not None,
            _OWN_MASK: model and private.has_own_mask(model),
            "a sliding window in this vLLM": impl.sliding_window != (-1, -1)
            and not private.paged_window_is_exact(),
        }
    )
