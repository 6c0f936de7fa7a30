"""This package attaches the plugin to vLLM, with one subpackage for each device."""

from functools import partial
from importlib import import_module
from importlib.metadata import version

from packaging.version import Version

from vllm_kvslice import formats, log, metrics
from vllm_kvslice import settings as env

OLDEST_VLLM = (0, 26, 0)
NEWEST_VLLM = (0, 36, 0)
COMPACT_VLLM = (0, 35, 0)  # This release was the first to let a plugin add a cache type.


def vllm_release() -> tuple[int, ...]:
    """Return the installed vLLM's version, such as (0, 35, 0), without importing it."""
    found = Version(version("vllm"))
    return found.major, found.minor, found.micro


def is_supported() -> bool:
    return OLDEST_VLLM <= vllm_release() <= NEWEST_VLLM


def cuda_obstacle(needs_kernels: bool = True) -> str | None:
    """Return why the plugin cannot attach on CUDA, or None if it can."""
    if vllm_release() < OLDEST_VLLM:
        return "a vLLM this old may lay its cache out in another way"
    from vllm_kvslice import ops

    loaded, reason = ops.extension_status()
    return reason if needs_kernels and not loaded else None


def compact_refusal(name: str, cause: str) -> ValueError:
    return ValueError(f"kvslice: --kv-cache-dtype {name} cannot be served because {cause}")


def install(settings: env.Settings) -> None:
    """Attach the backend for vLLM's platform.

    A backend's `install` looks up every hook before it changes the first, so an ImportError or
    AttributeError from it means that vLLM is unchanged. From 0.36 this runs before vLLM has set up
    its logging, so only warnings reach the log.
    """
    from vllm import envs
    from vllm.platforms import current_platform

    from vllm_kvslice.backends import compact, key_check, metrics_hook

    # A declared name draws no "unknown variable" warning, reaches Ray workers, and is part of
    # vLLM's compile-cache key.
    for name in env.VARIABLES:
        envs.environment_variables.setdefault(name, partial(env.read, name))

    supported = is_supported()
    if not supported:
        oldest, newest = (".".join(map(str, end)) for end in (OLDEST_VLLM, NEWEST_VLLM))
        log.warning_once(f"vLLM {version('vllm')} is outside the tested {oldest} to {newest}")

    device = "cuda" if current_platform.is_cuda() else current_platform.device_name
    if not settings.cpu and device != "cuda":
        _refuse_compact_caches(f"it needs CUDA or {env.CPU}=1")
    if not settings.cpu and device not in ("cuda", "hpu"):
        log.warning_once(
            f"inactive: there is no backend for {device or 'this machine'}; "
            f"{env.CPU}=1 serves on the CPU"
        )
        return
    if device == "cuda" and (reason := cuda_obstacle()):
        log.warning_once(f"inactive: {reason}")
        _refuse_compact_caches(reason)
        return
    try:
        if settings.cpu:  # The platform plugin brings its own backend.
            compact.register()
        else:
            import_module(f"{__name__}.{device}").install(settings)
        if settings.cpu or device == "cuda":
            key_check.install()
    except (ImportError, AttributeError) as error:
        if supported:
            raise
        log.warning_once(f"inactive: this vLLM lacks a hook that the plugin needs ({error})")
        return
    try:
        metrics_hook.count("other_backend" if device == "cuda" else "not_sliced")
        metrics.start(device, _options(settings, device))
    except (ImportError, AttributeError) as error:
        if supported:
            raise
        log.warning_once(f"the metrics are off, because this vLLM lacks a hook ({error})")
    # vLLM resolves the value `auto` before it starts the engine, so the engine logs this.
    if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
        log.warning_once(
            "our metrics are not on /metrics, because vLLM's Rust front end serves only its own. "
            "Set VLLM_USE_RUST_FRONTEND=0, or serve them from PROMETHEUS_MULTIPROC_DIR as "
            "docs/operating.md shows"
        )


def roll_back() -> None:
    """Let vLLM start with the plugin's flags and variables while the plugin is switched off."""
    from vllm import envs
    from vllm.platforms import current_platform

    for name in env.given():  # --fail-on-environ-validation refuses one that is not declared.
        envs.environment_variables.setdefault(name, lambda: None)
    _refuse_compact_caches(f"{env.ENABLED} is off. Remove the flag too")
    if current_platform.is_cuda():
        import_module(f"{__name__}.cuda").roll_back()
    elif current_platform.device_name == "hpu":
        env.normalize_environment(strict=False)


def _refuse_compact_caches(cause: str) -> None:
    """Make vLLM give `cause` when it refuses a compact cache. Older releases lack the hook."""
    from vllm.config import cache

    if (is_known := getattr(cache, "is_known_kv_cache_dtype", None)) is None:
        return

    def is_known_or_explained(name: str) -> bool:
        if name in formats.COMPACT and not is_known(name):
            raise compact_refusal(name, cause)
        return is_known(name)

    cache.is_known_kv_cache_dtype = is_known_or_explained


def _options(settings: env.Settings, device: str) -> list[str]:
    if device == "cuda":
        return import_module(f"{__name__}.cuda").options(settings)
    return [metrics.SLICE] if settings.slicing(max_num_batched_tokens=1).enabled else []
