"""CUDA: our backend wherever vLLM would pick FlashAttention, and as `CUSTOM`."""

from importlib import import_module
from typing import Any

from vllm_kvslice import __version__, backends, log, settings

_BACKENDS = {
    "flash": f"{__name__}.flash.KVSliceFlashBackend",
    "paged": f"{__name__}.paged.KVSlicePagedBackend",
}


def install(chosen: settings.Settings) -> None:
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from vllm_kvslice.backends.cuda import private

    ours, stock = _BACKENDS[chosen.layout], AttentionBackendEnum.FLASH_ATTN.value
    custom, choose = AttentionBackendEnum.CUSTOM, current_platform.get_attn_backend_cls
    if not backends.is_supported():
        import_module(ours.rpartition(".")[0])  # Find a missing hook now, not in the first layer.
    if chosen.fuse and chosen.layout == "flash":
        import_module(f"{__name__}.fusion").install()
    private.extend_startup_plan_key(f"{__version__} {chosen}")
    if not custom.is_overridden():
        register_backend(custom, ours)
    # Some models name a backend of their own, and never ask the platform.
    has_options = chosen.layout != "flash" or bool(options(chosen))
    if has_options:
        log.info_once("CUDA options are set. Later lines say which layers they apply to")

    def choose_ours(selected: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> str:
        answer = choose(selected, attn_selector_config, *args, **kwargs)
        who = "vLLM chose" if selected is None else "you chose"
        if answer not in (stock, ours):
            say = log.warning_once if has_options else log.info_once
            say(f"inactive for layers on {answer.rpartition('.')[2]}, which {who}")
            return answer
        if answer == stock and chosen.layout == "paged":
            _require_paged_support(attn_selector_config)
        why = f"{who} {'FLASH_ATTN' if answer == stock else 'CUSTOM'}"
        log.active("CUDA", f"{describe(chosen)}; {why}")
        return ours

    current_platform.get_attn_backend_cls = choose_ours


def roll_back() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.stock.FlashAttentionBackend")


def options(chosen: settings.Settings) -> list[str]:
    """The names of the paths that these settings switch on, besides the write."""
    from vllm_kvslice.backends.cuda import paths

    return [path.name for path in paths.OPTIONS if path.is_on(chosen)]


def describe(chosen: settings.Settings) -> str:
    """Which of our paths these settings switch on."""
    from vllm_kvslice.backends.cuda import paths

    extras = [path.title for path in paths.OPTIONS if path.is_on(chosen)]
    write = f"our cache write in the {chosen.layout} layout"
    if chosen.layout == "paged" and extras:
        return f"{write} (these are off, because they need the flash layout: {', '.join(extras)})"
    return ", ".join([write, *extras])


def _require_paged_support(attn_selector_config: Any) -> None:
    from vllm_kvslice.backends.cuda import private
    from vllm_kvslice.backends.cuda.paged import KVSlicePagedBackend

    reasons = private.objections(KVSlicePagedBackend, attn_selector_config)
    if reasons:
        raise settings.SettingsError(
            f"{settings.LAYOUT}=paged cannot serve this model: {'; '.join(reasons)}. Unset it."
        )
