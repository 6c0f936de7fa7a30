"""This module turns vLLM's objects into the plain facts that the `support` package judges.

This module and the adapters list every field of the supported releases whose effect we know. Any
other field that is set becomes a feature that no path supports, so its work is left to vLLM.
"""

from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.support import features as has
from vllm_kvslice.backends.cuda.support.features import Engine, Feature, LayerKind, Reason
from vllm_kvslice.limits import MAX_SOFTCAP


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IN_A_LAYER = names("""
    training layer_name impl backend attn_backend attn_type use_direct_call dtype act_dtype
    num_heads num_kv_heads head_size head_size_v sliding_window attention_chunk_size has_sink
    use_alibi_sqrt use_mm_prefix mm_prefix_clamp_sliding_window kv_sharing_target_layer_name
    kv_cache kv_cache_dtype kv_cache_torch_dtype kv_cache_update_bypass is_draft_layer
    quant_config quant_method query_quant calculate_kv_scales q_range k_range v_range
    get_kv_cache_config
""")  # `paging.py` sets the last of these.
_IN_ANY_IMPL = names("""
    num_heads head_size scale num_kv_heads num_queries_per_kv alibi_slopes sliding_window sinks
    kv_cache_dtype logits_soft_cap kv_sharing_target_layer_name attn_type supports_quant_query_input
    need_to_return_lse_for_decode dcp_combine dcp_world_size dcp_rank pcp_world_size pcp_rank
    total_cp_world_size total_cp_rank
    config bound is_fused
""")  # Our adapters add the fields on the last line.
_IN_ANY_METADATA = names("""
    num_actual_tokens max_query_len query_start_loc max_seq_len seq_lens block_table slot_mapping
    causal use_cascade common_prefix_len cu_prefix_query_lens prefix_kv_lens suffix_kv_lens
    prefix_scheduler_metadata scheduler_metadata rswa_prefix_lens rswa_window
    mm_prefix_range_tensor mm_prefix_query_range_tensor
""")
_IN_A_STEP = names("""
    num_reqs num_actual_tokens max_query_len max_seq_len query_start_loc query_start_loc_cpu causal
    slot_mapping positions mm_req_doc_ranges logits_indices_padded num_logits_indices
    max_logits_per_req dcp_local_seq_lens dcp_local_seq_lens_cpu dcp_local_seq_lens_cpu_upper_bound
    mamba_prefill_checkpoints replayssm_decode_base_cpu
""").union(private.PER_REQUEST_FIELDS, private.CACHED_FIELDS)
_ATTENTION_TYPES = {
    AttentionType.DECODER: None,
    AttentionType.ENCODER: has.ENCODER,
    AttentionType.ENCODER_ONLY: has.ENCODER,
    AttentionType.ENCODER_DECODER: has.CROSS_ATTENTION,
}
_CACHE_TYPES = {"fp8": formats.FP8_E4M3, "fp8_e4m3": formats.FP8_E4M3} | formats.COMPACT
_DTYPES = {"float16": None, "bfloat16": None, "float32": has.FLOAT32}


def of_environment() -> tuple[Feature, ...]:
    """Return the features that any engine started here would have."""
    return (has.BATCH_INVARIANCE,) if envs.VLLM_BATCH_INVARIANT else ()


def of_engine(config: Any) -> Engine:
    if config is None:  # The layer was built outside an engine.
        return Engine(1, 1, features=of_environment())
    model, parallel = config.model_config, config.parallel_config
    scheduler, speculation = config.scheduler_config, config.speculative_config
    flags = {
        has.SPECULATION: speculation is not None,
        has.ADAPTIVE_VERIFICATION: getattr(speculation, "enable_adaptive_verification", False),
        has.CONTEXT_PARALLELISM: parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        has.FAST_PREFILL: config.cache_config.kv_sharing_fast_prefill,
        has.MICRO_BATCHING: parallel.use_ubatching,
        has.OWN_MASK: model is not None and model.rswa_window is not None,
    }
    return Engine(
        max_batched_tokens=scheduler.max_num_batched_tokens,
        max_model_len=model.max_model_len if model else scheduler.max_num_batched_tokens,
        max_requests=scheduler.max_num_seqs,
        graph_tokens=config.compilation_config.max_cudagraph_capture_size or 0,
        features=present(flags) + of_environment(),
        not_compiled=_not_compiled(config),
        decode_len=1 + config.num_speculative_tokens + private.extra_draft_slots(speculation),
        caches_prefixes=bool(config.cache_config.enable_prefix_caching),
        generates=model is None or model.runner_type != "pooling",
        has_wide_items=_has_wide_items(),
    )


@cache
def _has_wide_items() -> bool:
    """Predict the kernels' `has_wgmma`. Calling that would give `explain` a CUDA context."""
    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    return is_hopper and "sm_90a" in ops.built_architectures()


def _not_compiled(config: Any) -> Reason | None:
    if config.compilation_config.mode == CompilationMode.VLLM_COMPILE:
        return None
    # Test this first, because dropping --enforce-eager would not help then.
    if private.has_breakable_graphs(config):
        cause = "vLLM runs this model with breakable CUDA graphs instead"
    elif config.model_config is not None and config.model_config.enforce_eager:
        cause = "--enforce-eager turns that off"
    else:
        cause = "the compilation mode turns that off"
    return Reason("not_compiled", f"it needs torch.compile, and {cause}")


def mixed_graphs(compilation: Any) -> str | None:
    """Return the setting that makes vLLM capture steps with prefills in full CUDA graphs, if any.

    vLLM turns that mode off again if it finds that one of its backends does not support it.
    """
    if compilation.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL:
        return None
    is_implied = compilation.pass_config.fuse_attn_quant
    return "cudagraph_mode=FULL" + ", which fuse_attn_quant brings" * bool(is_implied)


def of_layer(layer: Any, impl: Any, config: Any, more: tuple[Feature, ...]) -> LayerKind:
    """Read the facts that all backends have in common, and add `more` features from an adapter."""
    earlier_keys = impl.sliding_window[0]
    shape = (
        impl.num_heads,
        impl.num_kv_heads,
        impl.head_size,
        None if earlier_keys < 0 else earlier_keys + 1,
    )
    named = _CACHE_TYPES.get(impl.kv_cache_dtype)
    if not isinstance(layer, Attention):
        foreign = has.unknown(f"a layer of {type(layer).__name__}")
        return LayerKind(*shape, features=(foreign,), format=named or formats.BFLOAT16)
    model, dtype = config and config.model_config, str(layer.dtype).removeprefix("torch.")
    flags = {
        has.WINDOW: tuple(impl.sliding_window) != (-1, -1),
        has.SOFT_CAP: impl.logits_soft_cap,
        has.LARGE_CAP: (impl.logits_soft_cap or 0) > MAX_SOFTCAP,
        has.SINKS: impl.sinks is not None,
        has.ALIBI: impl.alibi_slopes is not None,
        has.SHARED_CACHE: impl.kv_sharing_target_layer_name is not None,
        has.CONTEXT_PARALLELISM: impl.dcp_world_size > 1,
        has.MULTIMODAL_MASK: model and model.is_mm_prefix_lm and layer.use_mm_prefix,
        has.DRAFT: private.is_draft_layer(layer),
        has.unknown("values of another size than the keys"): layer.head_size_v != layer.head_size,
    }
    cache_types = dict.fromkeys(("auto", dtype, *_CACHE_TYPES))
    # torch keeps its own state under private names.
    options = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
    features = (
        *one_of(_ATTENTION_TYPES, layer.attn_type, "attention of the type"),
        *present(flags),
        *one_of(_DTYPES, dtype, "the type"),
        *one_of(cache_types, impl.kv_cache_dtype, "a cache of the type"),
        *more,
        *_unknown(options, _IN_A_LAYER, "the layer option"),
    )
    return LayerKind(*shape, dtype, features, named or formats.BY_NAME.get(dtype, formats.FLOAT32))


def unknown_in_impl(impl: Any, known: frozenset[str]) -> tuple[Feature, ...]:
    return _unknown(vars(impl), _IN_ANY_IMPL | known, "the layer option")


def unknown_in_metadata(metadata: Any, known: frozenset[str]) -> tuple[Feature, ...]:
    return _unknown_fields(metadata, _IN_ANY_METADATA | known)


def of_step(common: Any, prefix_len: int, arguments: Mapping[str, Any]) -> tuple[Feature, ...]:
    """Return a step's features, given the arguments of `build`. This runs in every step."""
    found: tuple[Feature, ...] = () if common.causal is True else (has.NOT_CAUSAL,)
    if prefix_len:
        found += (has.CASCADE,)
    if arguments:
        found += _unknown(arguments, (), "the argument")
    return found + _unknown_fields(common, _IN_A_STEP)


def present(flags: Mapping[Feature, Any]) -> tuple[Feature, ...]:
    """Return the features whose flags are true."""
    return tuple(feature for feature, flag in flags.items() if flag)


def one_of(known: Mapping[Any, Feature | None], value: Any, what: str) -> tuple[Feature, ...]:
    """Return the feature that `value` stands for, if any. A value that is not listed is unknown."""
    feature = known.get(value, has.unknown(f"{what} {value}"))
    return (feature,) if feature else ()


def _unknown_fields(metadata: Any, known: frozenset[str]) -> tuple[Feature, ...]:
    defaults = _other_fields(type(metadata), known)  # type: ignore[arg-type]
    added = getattr(metadata, "__dict__", {}).keys() - known  # Some classes have __slots__.
    if not defaults and not added:
        return ()
    found = (
        n for n in sorted({*defaults, *added}) if _is_set(getattr(metadata, n), defaults.get(n))
    )
    return tuple(has.unknown(f"the metadata field `{name}`") for name in found)


@cache
def _other_fields(cls: Any, known: frozenset[str]) -> dict[str, Any]:
    """Return a dataclass's unknown fields, each with its default if that is a plain value."""
    plain = (bool, int, float, str, tuple)
    others = (field for field in fields(cls) if field.name not in known)
    return {f.name: f.default if isinstance(f.default, plain) else None for f in others}


def _unknown(values: Mapping[str, Any], known: Collection[str], what: str) -> tuple[Feature, ...]:
    found = (name for name, value in values.items() if name not in known and _is_set(value))
    return tuple(has.unknown(f"{what} `{name}`") for name in found)


def _is_set(value: Any, default: Any = None) -> bool:
    """Return whether a field differs from its default. None, False, 0 and empty count as equal."""
    if value is None or isinstance(value, bool | int | float | str | tuple | list | dict):
        return (value or None) != (default or None)
    return True
