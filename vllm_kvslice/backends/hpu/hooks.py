"""These hooks attach the plugin to vllm-gaudi. `window_hooks` has those for sliding windows.

The platform is wrapped when the plugin loads. Only workers import the model runner, so it is
wrapped when it first asks for an attention backend.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import torch
from vllm_gaudi.extension.runtime import get_config
from vllm_gaudi.platform import HpuPlatform

from vllm_kvslice import log, metrics
from vllm_kvslice.backends.hpu import corrections, known, startup, warmup, window_hooks
from vllm_kvslice.settings import Settings, gaudi_mode
from vllm_kvslice.slicing.policy import (
    OVERFLOW,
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
_DUMMY_REQUEST = ["-1"]  # Such a batch only keeps data-parallel ranks in lockstep.
_replace_fields: Callable[..., Any]


@dataclass
class _RunnerState:
    """Each model runner has its own state, because one worker may hold several models."""

    slicing: startup.Decision
    may_prove_context: bool
    is_corrected: bool  # Some layer has a window, sinks or capped logits.
    windows: tuple[int, ...]
    own_mask: bool
    warming_up: bool = False
    has_sliced: bool = False


def wrap_platform(settings: Settings) -> None:
    stock = HpuPlatform.get_attn_backend_cls.__func__

    @wraps(stock)
    def get_attn_backend_cls(cls: type, *args: Any, **kwargs: Any) -> str:
        path = stock(cls, *args, **kwargs)
        if path not in _STOCK_BACKENDS:
            log.info_once(f"inactive for the layers that use {path}")
            return path
        if (missing := _wrap_runner(settings)) is None:
            return f"{_OUR_MODULE}.{path.rpartition('.')[2]}"
        model_config = import_module("vllm.config").get_current_vllm_config().model_config
        has_sinks = any(getattr(given, "has_sink", False) for given in (*args, *kwargs.values()))
        corrections.require_none(model_config, has_sinks, missing)
        return path

    HpuPlatform.get_attn_backend_cls = classmethod(get_attn_backend_cls)


def disable_stock_slicer() -> None:
    """Turn off vllm-gaudi's own slicer, which obeys the same variables as ours.

    vllm-gaudi reads this setting when it builds a layer.
    """
    get_config().enable_fsdpa_slicing = False


def with_fields(metadata: Any, **fields: Any) -> Any:
    """Return a step's metadata with these fields replaced. Dynamo cannot trace `_replace`."""
    return _replace_fields(metadata, "TrimmedAttentionMetadata", **fields)


def runner_module() -> Any:
    return import_module(_RUNNER_MODULE)


@cache
def _wrap_runner(settings: Settings) -> str | None:
    """Wrap the runner and its metadata processor.

    If a method is missing, wrap nothing and return the error message.
    """
    global _replace_fields
    if warning := known.release_warning():
        log.warning_once(warning)
    try:
        import_module(_OUR_MODULE)
        module = runner_module()
        runner, processor = module.HPUModelRunner, module.HPUAttentionMetadataProcessor
        _replace_fields = module.custom_tuple_replace
        _wrap_all(
            (runner, "warmup_model", partial(_with_startup_checks, settings=settings)),
            (runner, "_form_prefill_batch", partial(_with_sliced_steps, settings=settings)),
            (processor, "_set_attn_bias_for_sliding_window", window_hooks.skipping_replaced_masks),
        )
    except (ImportError, AttributeError) as error:
        log.warning_once(
            f"inactive: this vllm-gaudi lacks a hook that the plugin needs ({error}). "
            "vllm-gaudi's own slicer is left as it is."
        )
        return str(error)
    # This cannot wait for warm-up: the processor's method is compiled when the model loads.
    _wrap_for_corrections()
    return None


@cache
def _wrap_for_corrections() -> str | None:
    """Add the hooks for windows, sinks and caps, or return why one is missing."""
    module = runner_module()
    runner, processor = module.HPUModelRunner, module.HPUAttentionMetadataProcessor
    masks = partial(window_hooks.with_window_masks, replace_fields=with_fields)
    try:
        _wrap_all(
            (runner, "_create_decode_input_data", window_hooks.with_exact_decodes),
            (processor, "process_metadata", masks),
            (processor, "_set_block_mapping", window_hooks.skipping_replaced_blocks),
        )
    except AttributeError as error:
        return str(error)
    return None


def _wrap_all(*hooks: tuple[type, str, Callable[[Any], Any]]) -> None:
    """Look up every method before changing the first."""
    wrappers = [wrap(getattr(owner, name)) for owner, name, wrap in hooks]
    for (owner, name, _), wrapper in zip(hooks, wrappers, strict=True):
        setattr(owner, name, wrapper)


def _with_startup_checks(
    warmup_model: Callable[..., Any], settings: Settings
) -> Callable[..., Any]:
    """Run the start-up checks before warm-up, when INC has already replaced its modules.

    vllm-gaudi calls `warmup_model` even if warm-up is skipped.
    """

    @wraps(warmup_model)
    def wrapper(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(runner, "_kvslice"):
            runner._kvslice = _run_startup_checks(runner, settings)
        runner._kvslice.warming_up = True
        result = warmup_model(runner, *args, **kwargs)
        runner._kvslice.warming_up = False
        if runner._kvslice.slicing.enabled:
            # vllm-gaudi sizes these limits for one graph per bucket, but a bucket has two plans.
            torch._dynamo.config.cache_size_limit *= 2
            torch._dynamo.config.accumulated_cache_size_limit *= 2
        return result

    return wrapper


def _run_startup_checks(runner: Any, settings: Settings) -> _RunnerState:
    config, vllm_config = get_config(), runner.vllm_config
    mode = replace(
        gaudi_mode(),
        lazy=config.bridge_mode == "lazy",
        bucketing=runner.enable_bucketing,
        merged_prefill=runner.use_merged_prefill,
        fused_sdpa=config.prompt_attn_impl == "fsdpa_impl",
    )
    # This includes a draft model's layers, which receive the same metadata.
    modules = [
        module
        for module in vllm_config.compilation_config.static_forward_context.values()
        if hasattr(module, "impl") and hasattr(module, "get_attn_backend")
    ]

    def process(*step: Any) -> Any:  # Use a new processor, because the model's own is compiled.
        return runner_module().HPUAttentionMetadataProcessor(vllm_config).process_metadata(*step)

    layers = [
        module.impl.describe(module, process)
        if hasattr(module.impl, "describe")
        else corrections.LayerFacts(None, window=getattr(module, "sliding_window", None))
        for module in modules
    ]
    own_mask = known.own_mask(runner.model_config, modules)
    softmax_mode = "fp32" if config.fp32_softmax else "fast"
    is_corrected = any(layer.features for layer in layers)
    if is_corrected:
        if runner.speculative_config and runner.use_contiguous_pa:
            _disable_contiguous_pa(runner, modules)
        corrections.verify(
            layers,
            prefill_impl=config.prompt_attn_impl,
            own_mask=own_mask,
            missing_hook=_wrap_for_corrections(),
            softmax_mode=softmax_mode,
            device=runner.device,
        )
        drafter: Any = getattr(runner, "drafter", None)
        if prepare := getattr(drafter, "prepare_attn_metadata", None):
            drafter.prepare_attn_metadata = window_hooks.with_exact_drafts(prepare)
    tokens = vllm_config.scheduler_config.max_num_batched_tokens
    slicing = startup.decide(
        settings,
        mode,
        layers,
        max_num_batched_tokens=tokens,
        pooling=runner.is_pooling_model,
        softmax_mode=softmax_mode,
        device=runner.device,
        own_mask=own_mask,
        max_model_len=runner.max_model_len,
    )
    warmup.warn(settings, mode, runner.block_size, tokens, runner.max_model_len)
    windows = corrections.window_sizes(layers)
    return _RunnerState(slicing, may_prove_context(mode), is_corrected, windows, bool(own_mask))


def _disable_contiguous_pa(runner: Any, modules: list[Any]) -> None:
    """Turn off contiguous paged attention, which cannot verify draft tokens.

    Its block list assigns each block to one batch row, but a request has a row for each draft
    token. The change is safe here, because the decode buckets and the defragmenter do not exist
    yet.
    """
    log.info_once("contiguous paged attention is off, because it cannot verify draft tokens")
    config = get_config()
    config.use_contiguous_pa = config.defrag = runner.use_contiguous_pa = False
    for module in modules:
        for part in module.modules():
            # INC's cache module forwards each fetch to the module that it replaced.
            for owner in (part, getattr(part, "orig_mod", None)):
                if hasattr(owner, "use_contiguous_pa"):
                    setattr(owner, "use_contiguous_pa", False)  # noqa: B010


def _with_sliced_steps(form_batch: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    """Decide whether to slice as each batch is formed.

    Only at that point does the host know both the true lengths and the padded shapes.
    """

    @wraps(form_batch)
    def wrapper(runner: Any, contents: Any) -> Any:
        # vllm-gaudi pads these lists in place.
        context_lens = [int(length) for length in contents.context_lens]
        tokens = sum(map(len, contents.token_ids))
        batch = form_batch(runner, contents)
        if hasattr(runner, "_kvslice"):
            for metadata in batch.attn_metadata:
                label = _mark_if_sliced(runner, metadata, context_lens, settings)
                if contents.req_ids != _DUMMY_REQUEST:
                    metrics.count(metrics.STOCK if label else metrics.SLICE, tokens, label)
        return batch

    return wrapper


def _mark_if_sliced(runner: Any, metadata: Any, context_lens: list[int], settings: Settings) -> str:
    """Mark the step as sliced and return "", or return the metrics' label for why it is not.

    vllm-gaudi builds no full mask for a step whose `attn_bias` is already set.
    """
    state = runner._kvslice
    size, query_len = metadata.slot_mapping.shape
    context_len = metadata.num_blocks() // size * metadata.block_size
    padded = size, query_len, context_len
    buckets = runner.bucketing_manager.prompt_buckets if state.may_prove_context else ()
    prefill = choose_prefill(
        settings, state.slicing, padded, context_lens, buckets, runner.block_size
    )
    label, field = "", known.unknown_field(metadata)
    if state.windows:
        window_hooks.mark_prefill(metadata, state.windows, state.own_mask or bool(field))
    if prefill is None:
        label = state.slicing.label or ("below_threshold" if context_len else "no_context")
    elif field:
        label = f"unknown_{field}"
        log.warning_once(
            f"a prefill whose metadata sets `{field}` stays unsliced, because that field may "
            "change its mask"
        )
    else:
        metadata.attn_bias, metadata.window_attn_bias = prefill, None
        if not state.warming_up and not state.has_sliced:
            state.has_sliced = True
            log.first_slice(prefill.plan().describe())
    keeps_mask = label or runner.model_has_chunked_attention
    if keeps_mask and full_mask_overflows(query_len, context_len):
        log.info_once(OVERFLOW)
    return label
