"""Every place where vllm-gaudi is wrapped, and every private name of its that we use.

The platform is wrapped when the plugin loads. The model runner, which only workers import, is
wrapped when it first asks for an attention backend.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
from vllm_gaudi.extension.runtime import get_config
from vllm_gaudi.platform import HpuPlatform

from vllm_kvslice import log
from vllm_kvslice.backends.hpu import startup
from vllm_kvslice.settings import Settings, SliceSettings, gaudi_mode
from vllm_kvslice.slicing.policy import (
    OVERFLOW,
    SlicedPrefill,
    choose_prefill,
    full_mask_overflows,
    may_prove_context,
)

_OUR_MODULE = "vllm_kvslice.backends.hpu.attention"
_STOCK_BACKENDS = (
    "vllm_gaudi.v1.attention.backends.hpu_attn.HPUAttentionBackendV1",
    "vllm_gaudi.attention.backends.hpu_attn.HPUMLAAttentionBackend",
)
_replace_fields: Callable[..., Any]


@dataclass
class _RunnerState:
    """Kept on each model runner, since one worker may hold several models."""

    slicing: SliceSettings
    may_prove_context: bool
    warming_up: bool = False
    has_sliced: bool = False


def wrap_platform(chosen: Settings) -> None:
    stock = HpuPlatform.get_attn_backend_cls.__func__

    @wraps(stock)
    def get_attn_backend_cls(cls: type, *args: Any, **kwargs: Any) -> str:
        path = stock(cls, *args, **kwargs)
        if path not in _STOCK_BACKENDS:
            log.info_once(f"inactive for the layers that use {path}")
            return path
        return f"{_OUR_MODULE}.{path.rpartition('.')[2]}" if _wrap_runner(chosen) else path

    HpuPlatform.get_attn_backend_cls = classmethod(get_attn_backend_cls)


def disable_stock_slicer() -> None:
    """vllm-gaudi's own slicer obeys the same variables, and reads this as a layer is built."""
    get_config().enable_fsdpa_slicing = False


def with_mask(metadata: Any, mask: object) -> Any:
    """A step's trimmed metadata, with `mask` for full and for windowed layers alike."""
    return _replace_fields(
        metadata, "TrimmedAttentionMetadata", attn_bias=mask, window_attn_bias=mask
    )


@cache
def _wrap_runner(chosen: Settings) -> bool:
    """All of the wraps or none."""
    global _replace_fields
    try:
        import_module(_OUR_MODULE)
        module = import_module("vllm_gaudi.v1.worker.hpu_model_runner")
        runner, processor = module.HPUModelRunner, module.HPUAttentionMetadataProcessor
        _replace_fields = module.custom_tuple_replace
        warm_up = _deciding_first(runner.warmup_model, chosen)
        form_batch = _marking_sliced_steps(runner._form_prefill_batch, chosen)
        window_mask = _unless_sliced(processor._set_attn_bias_for_sliding_window)
    except (ImportError, AttributeError) as error:
        log.warning_once(
            f"inactive: this vllm-gaudi lacks a hook that the plugin needs ({error}). "
            "vllm-gaudi's own slicer is left as it is."
        )
        return False
    runner.warmup_model = warm_up
    runner._form_prefill_batch = form_batch
    processor._set_attn_bias_for_sliding_window = window_mask
    return True


def _deciding_first(warmup_model: Callable[..., Any], chosen: Settings) -> Callable[..., Any]:
    """By warm-up, INC has swapped its modules in. It is entered even if warm-up is skipped."""

    @wraps(warmup_model)
    def wrapper(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(runner, "_kvslice"):
            runner._kvslice = _decide(runner, chosen)
        runner._kvslice.warming_up = True
        result = warmup_model(runner, *args, **kwargs)
        runner._kvslice.warming_up = False
        if runner._kvslice.slicing.enabled:
            # vllm-gaudi has just sized these by its buckets, each of which may have a second plan.
            torch._dynamo.config.cache_size_limit *= 2
            torch._dynamo.config.accumulated_cache_size_limit *= 2
        return result

    return wrapper


def _decide(runner: Any, chosen: Settings) -> _RunnerState:
    config = get_config()
    mode = replace(
        gaudi_mode(),
        lazy=config.bridge_mode == "lazy",
        bucketing=runner.enable_bucketing,
        merged_prefill=runner.use_merged_prefill,
        fused_sdpa=config.prompt_attn_impl == "fsdpa_impl",
    )
    # This holds a draft model's layers too, which are given the same metadata.
    modules = runner.vllm_config.compilation_config.static_forward_context.values()
    layers = [
        module.impl.describe() if hasattr(module.impl, "describe") else startup.Layer(None)
        for module in modules
        if hasattr(module, "impl") and hasattr(module, "get_attn_backend")
    ]
    slicing = startup.decide(
        chosen,
        mode,
        layers,
        max_num_batched_tokens=runner.vllm_config.scheduler_config.max_num_batched_tokens,
        pooling=runner.is_pooling_model,
        softmax_mode="fp32" if config.fp32_softmax else "fast",
        device=runner.device,
    )
    return _RunnerState(slicing, may_prove_context(mode))


def _marking_sliced_steps(form_batch: Callable[..., Any], chosen: Settings) -> Callable[..., Any]:
    """Only here are both known on the host: the true lengths, and the shapes after all padding.

    vllm-gaudi builds no full mask for a step whose `attn_bias` is already set.
    """

    @wraps(form_batch)
    def wrapper(runner: Any, contents: Any) -> Any:
        context_lens = [int(length) for length in contents.context_lens]
        batch = form_batch(runner, contents)
        state = getattr(runner, "_kvslice", None)
        if state is None:
            return batch
        for metadata in batch.attn_metadata:
            size, query_len = metadata.slot_mapping.shape
            context_len = metadata.num_blocks() // size * metadata.block_size
            prefill = choose_prefill(
                state.slicing,
                chosen.causal_tiles,
                (size, query_len, context_len),
                context_lens,
                runner.bucketing_manager.prompt_buckets if state.may_prove_context else (),
                runner.block_size,
            )
            if prefill is not None:
                metadata.attn_bias = prefill
            if state.warming_up:
                continue
            if prefill is not None and not state.has_sliced:
                state.has_sliced = True
                log.first_slice(prefill.plan().describe())
            keeps_mask = prefill is None or runner.model_has_chunked_attention
            if keeps_mask and full_mask_overflows(query_len, context_len):
                log.warning_once(OVERFLOW)
        return batch

    return wrapper


def _unless_sliced(build_mask: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(build_mask)
    def wrapper(processor: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if metadata is not None and isinstance(metadata.attn_bias, SlicedPrefill):
            return metadata
        return build_mask(processor, metadata, *args, **kwargs)

    return wrapper
