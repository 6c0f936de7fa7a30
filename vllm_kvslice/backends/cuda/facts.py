"""vLLM's objects as the plain facts that `route` judges.

The names below are all the fields that vLLM 0.26 to 0.35 have and that we have read the use of. Any
other field that is set becomes a feature, which no path supports.
"""

from dataclasses import fields, replace
from functools import cache
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
from vllm.v1.attention.selector import get_attn_backend

from vllm_kvslice.backends.cuda import private, route
from vllm_kvslice.backends.cuda.route import Engine, Feature, Layer, Reason

_IMPL_FIELDS = """
    num_heads head_size scale num_kv_heads num_queries_per_kv alibi_slopes sliding_window sinks
    kv_cache_dtype logits_soft_cap kv_sharing_target_layer_name attn_type vllm_flash_attn_version
    batch_invariant_enabled supports_quant_query_input need_to_return_lse_for_decode dcp_combine
    dcp_world_size dcp_rank pcp_world_size pcp_rank total_cp_world_size total_cp_rank
    _dcp_dtype _dcp_max_num_tokens fa4_hd256
    config is_fused _route
"""  # The last line is ours.
_LAYER_FIELDS = """
    training layer_name impl backend attn_backend attn_type use_direct_call dtype act_dtype
    num_heads num_kv_heads head_size head_size_v sliding_window attention_chunk_size has_sink
    use_alibi_sqrt use_mm_prefix mm_prefix_clamp_sliding_window kv_sharing_target_layer_name
    kv_cache kv_cache_dtype kv_cache_torch_dtype kv_cache_update_bypass
    quant_config quant_method query_quant calculate_kv_scales q_range k_range v_range is_draft_layer
"""
_METADATA_FIELDS = """
    num_actual_tokens max_query_len query_start_loc max_seq_len seq_lens block_table slot_mapping
    scheduler_metadata max_num_splits sliding_window causal
"""
_KNOWN_IN_IMPL, _KNOWN_IN_LAYER, _KNOWN_IN_METADATA = (
    frozenset(names.split()) for names in (_IMPL_FIELDS, _LAYER_FIELDS, _METADATA_FIELDS)
)
_METADATA_FEATURES = {"use_cascade": route.CASCADE}
_CACHE_TYPES = {
    **dict.fromkeys(("auto", "float16", "bfloat16")),
    **dict.fromkeys(("fp8", "fp8_e4m3"), route.FP8_CACHE),
}
_ATTENTION_TYPES = {
    AttentionType.DECODER: None,
    AttentionType.ENCODER: route.ENCODER,
    AttentionType.ENCODER_ONLY: route.ENCODER,
    AttentionType.ENCODER_DECODER: route.CROSS_ATTENTION,
}
_FLASH_VERSIONS = {2: route.FLASH_2, 3: None, 4: route.FLASH_4}


def of_environment() -> tuple[Feature, ...]:
    """The features that any engine started here would have."""
    return (route.BATCH_INVARIANCE,) if envs.VLLM_BATCH_INVARIANT else ()


def of_engine(config: Any) -> Engine:
    if config is None:  # a layer that was built outside an engine
        return Engine(1, 1, features=of_environment())
    model, parallel, scheduler = (
        config.model_config,
        config.parallel_config,
        config.scheduler_config,
    )
    speculation = config.speculative_config
    present = {
        route.SPECULATION: speculation is not None,
        route.ADAPTIVE_VERIFICATION: getattr(speculation, "enable_adaptive_verification", False),
        route.CONTEXT_PARALLELISM: parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        route.MICRO_BATCHING: parallel.use_ubatching,
        route.OWN_MASK: model is not None and private.has_own_mask(model),
    }
    return Engine(
        max_batched_tokens=scheduler.max_num_batched_tokens,
        max_model_len=model.max_model_len if model else scheduler.max_num_batched_tokens,
        max_requests=max(
            scheduler.max_num_seqs, config.compilation_config.max_cudagraph_capture_size or 0
        ),
        features=_those(present) + of_environment(),
        not_compiled=_not_compiled(config),
        decode_len=1 + config.num_speculative_tokens,
    )


def _not_compiled(config: Any) -> Reason | None:
    if config.compilation_config.mode == CompilationMode.VLLM_COMPILE:
        return None
    if private.has_breakable_graphs(config):  # First, since dropping a flag would not help.
        cause = "vLLM runs this model with breakable CUDA graphs instead"
    elif config.model_config is not None and config.model_config.enforce_eager:
        cause = "--enforce-eager turns that off"
    else:
        cause = "the compilation mode turns that off"
    return Reason("not_compiled", f"it needs torch.compile, and {cause}")


def of_impl(impl: Any) -> Layer:
    """What a FlashAttentionImpl says of its layer."""
    earlier = impl.sliding_window[0]
    present = {
        route.WINDOW: impl.sliding_window != (-1, -1),
        route.SOFT_CAP: impl.logits_soft_cap,
        route.SINKS: impl.sinks is not None,
        route.ALIBI: impl.alibi_slopes is not None,
        route.SHARED_CACHE: impl.kv_sharing_target_layer_name is not None,
        route.CONTEXT_PARALLELISM: impl.dcp_world_size > 1,
    }
    features = (
        *_one_of(_ATTENTION_TYPES, impl.attn_type, "attention of the type"),
        *_those(present),
        *_one_of(_CACHE_TYPES, impl.kv_cache_dtype, "a cache of the type"),
        *of_flash_version(impl.vllm_flash_attn_version),
        *_unknown(vars(impl), _KNOWN_IN_IMPL, "the layer option"),
    )
    window = None if earlier < 0 else earlier + 1
    return Layer(impl.num_heads, impl.num_kv_heads, impl.head_size, window, features=features)


def of_flash_version(version: int | None) -> tuple[Feature, ...]:
    return _one_of(_FLASH_VERSIONS, version, "FlashAttention")


def of_this_gpu(query_heads: int, kv_heads: int, head_size: int) -> Layer | str:
    """A plain bfloat16 layer as vLLM would set it up here, or the other backend that it picks."""
    if not current_platform.is_cuda():
        return Layer(query_heads, kv_heads, head_size)
    with set_current_vllm_config(VllmConfig()):
        backend = get_attn_backend(head_size, torch.bfloat16, "auto", num_heads=query_heads)
        features = of_flash_version(get_flash_attn_version(head_size=head_size))
    if backend.get_name() != "FLASH_ATTN":
        return backend.get_name()
    return Layer(query_heads, kv_heads, head_size, features=features)


def of_layer(layer: Any, impl: Any, backend: Any) -> Layer:
    """The facts of vLLM's Attention module, whose backend is `backend` or is derived from it."""
    found = of_impl(impl)
    if not isinstance(layer, Attention):
        return replace(found, features=(route.unknown(f"a layer of {type(layer).__name__}"),))
    present = {
        route.DERIVED_BUILDER: layer.attn_backend.get_builder_cls()
        is not backend.get_builder_cls(),
        route.DERIVED_IMPL: type(impl) is not backend.get_impl_cls(),
        route.unknown("values of another size than the keys"): layer.head_size_v != layer.head_size,
    }
    # torch keeps its own state under private names.
    options = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
    features = _those(present) + _unknown(options, _KNOWN_IN_LAYER, "the layer option")
    dtype = str(layer.dtype).removeprefix("torch.")
    return replace(found, dtype=dtype, features=found.features + features)


def of_metadata(metadata: Any) -> tuple[Feature, ...]:
    """The features of one step. This runs in every step that a path claims."""
    found = () if metadata.causal is True else (route.NOT_CAUSAL,)
    values, defaults = vars(metadata), _defaults(metadata.__class__)
    names = [
        name
        for name in values.keys() - _KNOWN_IN_METADATA
        if (value := values[name]) is not (default := defaults.get(name))
        and _is_set(value, default)
    ]
    if not names:
        return found
    named = tuple(_METADATA_FEATURES[name] for name in names if name in _METADATA_FEATURES)
    others = sorted(set(names) - _METADATA_FEATURES.keys())
    return (*found, *named, *(route.unknown(f"the metadata field `{name}`") for name in others))


@cache
def _defaults(metadata_class: Any) -> dict[str, Any]:
    plain = (bool, int, float, str, tuple)
    return {f.name: f.default for f in fields(metadata_class) if isinstance(f.default, plain)}


def _is_set(value: Any, default: Any = None) -> bool:
    """Whether a field has left its default. None, False, 0 and empty all count as no value."""
    if value is None or isinstance(value, bool | int | float | str | tuple | list | dict):
        return (value or None) != (default or None)
    return True


def _those(present: dict[Feature, Any]) -> tuple[Feature, ...]:
    return tuple(feature for feature, is_present in present.items() if is_present)


def _one_of(known: dict[Any, Any], value: Any, what: str) -> tuple[Feature, ...]:
    feature = known.get(value, route.unknown(f"{what} {value}"))
    return (feature,) if feature else ()


def _unknown(values: dict[str, Any], known: frozenset[str], what: str) -> tuple[Feature, ...]:
    names = (name for name, value in values.items() if name not in known and _is_set(value))
    return tuple(route.unknown(f"{what} `{name}`") for name in names)
