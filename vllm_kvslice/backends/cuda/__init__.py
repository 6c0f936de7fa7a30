"""On CUDA, an adapter of ours replaces each backend that has one, and also serves as `CUSTOM`."""

from importlib import import_module
from typing import Any

from vllm_kvslice import __version__, backends, formats, log
from vllm_kvslice import settings as env
from vllm_kvslice.backends import compact, recent
from vllm_kvslice.backends.cuda import connectors
from vllm_kvslice.backends.cuda.support.verdicts import options

_FLASH, _PAGED = "FLASH_ATTN", "paged.KVSlicePagedBackend"
# These are keyed by the name of vLLM's backend, and imported only once vLLM has picked it.
ADAPTERS = {
    _FLASH: "flash.KVSliceFlashBackend",
    "TRITON_ATTN": "triton.KVSliceTritonBackend",
    "FLASHINFER": "flashinfer.KVSliceFlashInferBackend",
    "TRITON_FLASH_ATTN": "triton_flash.KVSliceTritonFlashBackend",
    "TRITON_FLASHINFER": "triton_flashinfer.KVSliceTritonFlashInferBackend",
}
_COMPACT = f"{__name__}.adapters.compact"
_OLDEST_GPU = (8, 0)


def install(settings: env.Settings) -> None:
    from vllm.config import get_current_vllm_config_or_none
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from vllm_kvslice.backends.cuda import models, private

    adapters = ADAPTERS if settings.layout == "flash" else {_FLASH: _PAGED}
    ours = {name: f"{__name__}.adapters.{adapter}" for name, adapter in adapters.items()}
    names = {backend.value: backend.name for backend in AttentionBackendEnum}
    custom, choose = AttentionBackendEnum.CUSTOM, current_platform.get_attn_backend_cls
    if not backends.is_supported():  # Find a missing hook now, not in the first layer.
        import_module(f"{__name__}.startup")
        import_module(ours[_FLASH].rpartition(".")[0])
    connectors.install()
    if settings.fuse and settings.layout == "flash":
        import_module(f"{__name__}.fusion").install()
    private.extend_startup_plan_key(f"{__version__} {settings}")
    private.around_warm_up(lambda config: import_module(f"{__name__}.startup").warm_up(config))
    if not custom.is_overridden():
        register_backend(custom, ours[_FLASH])
    if backends.vllm_release() >= backends.COMPACT_VLLM:
        _plan_compact_paging(current_platform)
    private.after_loading(_require_own_layers)
    compact.register()
    has_options = settings.layout != "flash" or bool(options(settings))

    def choose_ours(selected: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> str:
        if attn_selector_config.kv_cache_dtype in formats.COMPACT:
            return import_module(_COMPACT).choose(selected, attn_selector_config)
        answer = choose(selected, attn_selector_config, *args, **kwargs)
        if answer == ours[_FLASH]:  # The user named CUSTOM.
            answer = AttentionBackendEnum[_FLASH].value
        name = names.get(answer, answer.rpartition(".")[2])
        if name not in ours:
            obstacle = f"which {'vLLM' if selected is None else 'you'} chose"
        elif cause := models.obstacle(get_current_vllm_config_or_none()):
            obstacle = f"because {cause}"
        elif current_platform.get_device_capability()[:2] < _OLDEST_GPU:
            obstacle = "because the kernels need compute capability 8.0"
        elif not (obstacle := _missing_hook(ours[name])):
            if settings.layout == "paged":
                import_module(f"{__name__}.adapters.paged").require_support(attn_selector_config)
            return ours[name]
        say = log.warning_once if has_options else log.info_once
        say(f"inactive for layers on {name}, {obstacle}")
        return answer

    current_platform.get_attn_backend_cls = choose_ours


def roll_back() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        stock = f"{__name__}.adapters.stock.FlashAttentionBackend"
        register_backend(AttentionBackendEnum.CUSTOM, stock)


def _plan_compact_paging(platform: Any) -> None:
    """Let `paging.py` and `grouping.py` arrange any cache that has a compact format."""
    settle, builder = (
        platform.update_block_size_for_backend,
        platform.get_kv_cache_config_builder_cls,
    )

    platform.update_block_size_for_backend = lambda config: (
        import_module(f"{__name__}.paging").settle(config, settle)
        if compact.compact_format(config)
        else settle(config)
    )
    platform.get_kv_cache_config_builder_cls = lambda config: (
        f"{__name__}.grouping.Builder" if compact.compact_format(config) else builder(config)
    )


def _require_own_layers(config: Any) -> None:
    if not (name := compact.compact_format(config)):
        return
    layers = config.compilation_config.static_forward_context
    import_module(_COMPACT).require_own_layers(layers, name)
    in_use = any(getattr(x, "kv_cache_dtype", None) in formats.COMPACT for x in layers.values())
    if not (in_use or config.cache_config.kv_cache_dtype_skip_layers):
        raise backends.compact_refusal(name, "the model has no attention layer that could use it")
    recent.add_companions(config)


def _missing_hook(adapter: str) -> str:
    try:
        import_module(adapter.rpartition(".")[0])
    except (ImportError, AttributeError) as error:
        if backends.is_supported():
            raise
        return f"because this vLLM lacks a hook that the plugin needs ({error})"
    return ""
