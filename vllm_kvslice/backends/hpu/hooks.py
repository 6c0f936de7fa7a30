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

from vllm_kvslice import log, metrics
from vllm_kvslice.backends.hpu import known, startup
from vllm_kvslice.backends.hpu.selftest import Probe
from vllm_kvslice.settings import Settings, gaudi_mode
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
_RUNNER_MODULE = "vllm_gaudi.v1.worker.hpu_model_runner"
_PROBE_BLOCK_SIZE = 128
_DUMMY_REQUEST = ["-1"]  # the ids of a batch that only keeps data-parallel ranks in step
_replace_fields: Callable[..., Any]


@dataclass
class _RunnerState:
    """Kept on each model runner, since one worker may hold several models."""

    slicing: startup.Decision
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


def metadata_of(probe: Probe) -> Any:
    """The metadata that a layer would be given for this prefill, had it no cache."""
    module, lens = import_module(_RUNNER_MODULE), probe.context_lens
    metadata = module.HPUAttentionMetadataV1.make_prefill_metadata(
        attn_bias=probe.mask,
        block_list=None,
        context_lens_tensor=lens,
        seq_lens_tensor=torch.full_like(lens, probe.query.shape[1]),
        slot_mapping=None,
        block_size=_PROBE_BLOCK_SIZE,
    )
    if isinstance(probe.mask, torch.Tensor):
        metadata.window_attn_bias = probe.mask
    return module.trim_attn_metadata(metadata)


@cache
def _wrap_runner(chosen: Settings) -> bool:
    """Wrap the runner and its mask builder, or nothing if any hook is missing."""
    global _replace_fields
    if warning := known.release_warning():
        log.warning_once(warning)
    try:
        import_module(_OUR_MODULE)
        module = import_module(_RUNNER_MODULE)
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
    """Decide at the start of warm-up, when INC's modules are in place.

    vllm-gaudi calls `warmup_model` even if warm-up is skipped.
    """

    @wraps(warmup_model)
    def wrapper(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(runner, "_kvslice"):
            runner._kvslice = _decide(runner, chosen)
        runner._kvslice.warming_up = True
        result = warmup_model(runner, *args, **kwargs)
        runner._kvslice.warming_up = False
        if runner._kvslice.slicing.enabled:
            # vllm-gaudi sized these limits for one graph a bucket, and a bucket has two plans.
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
        module.impl.describe(module) if hasattr(module.impl, "describe") else startup.Layer(None)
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
        own_mask=known.own_mask(runner.model_config),
    )
    if not runner.interleaved_sliding_window and not runner.is_pooling_model:
        startup.warn_of_ignored_window(runner.sliding_window, runner.max_model_len)
    return _RunnerState(slicing, may_prove_context(mode))


def _marking_sliced_steps(form_batch: Callable[..., Any], chosen: Settings) -> Callable[..., Any]:
    """This is the one place where the host knows both the true lengths and the padded shapes."""

    @wraps(form_batch)
    def wrapper(runner: Any, contents: Any) -> Any:
        # vllm-gaudi pads these lists in place.
        context_lens = [int(length) for length in contents.context_lens]
        tokens = sum(map(len, contents.token_ids))
        batch = form_batch(runner, contents)
        if hasattr(runner, "_kvslice"):
            for metadata in batch.attn_metadata:
                label = _mark(runner, metadata, context_lens, chosen)
                if contents.req_ids != _DUMMY_REQUEST:
                    metrics.count(metrics.STOCK if label else metrics.SLICE, tokens, label)
        return batch

    return wrapper


def _mark(runner: Any, metadata: Any, context_lens: list[int], chosen: Settings) -> str:
    """Mark a step as sliced, or else return the metrics' label for why it is not.

    vllm-gaudi builds no full mask for a step whose `attn_bias` is already set.
    """
    state = runner._kvslice
    size, query_len = metadata.slot_mapping.shape
    context_len = metadata.num_blocks() // size * metadata.block_size
    prefill = choose_prefill(
        state.slicing,
        chosen.causal_tiles,
        (size, query_len, context_len),
        context_lens,
        runner.bucketing_manager.prompt_buckets if state.may_prove_context else (),
        runner.block_size,
        chosen.fine_diagonal,
    )
    label = ""
    if prefill is None:
        label = state.slicing.label or ("below_threshold" if context_len else "no_context")
    elif field := known.unknown_field(metadata):
        label = f"unknown_{field}"
        log.warning_once(
            f"a prefill whose metadata sets `{field}` stays unsliced, because that field may "
            "change its mask"
        )
    else:
        metadata.attn_bias = prefill
        if not state.warming_up and not state.has_sliced:
            state.has_sliced = True
            log.first_slice(prefill.plan().describe())
    keeps_mask = label or runner.model_has_chunked_attention
    if keeps_mask and full_mask_overflows(query_len, context_len):
        log.info_once(OVERFLOW)
    return label


def _unless_sliced(build_mask: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(build_mask)
    def wrapper(processor: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if metadata is not None and isinstance(metadata.attn_bias, SlicedPrefill):
            return metadata
        return build_mask(processor, metadata, *args, **kwargs)

    return wrapper
