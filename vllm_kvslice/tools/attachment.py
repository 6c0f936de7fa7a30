"""This module tells whether a server in this environment would attach the plugin at all."""

from importlib import metadata

from vllm_kvslice import backends
from vllm_kvslice.settings import CPU, ENABLED, Settings, allowed_plugins

_ENTRY_POINT = "kvslice"


def obstacle(settings: Settings, device: str, *, needs_kernels: bool = True) -> str | None:
    """Return the reason why the plugin would not attach, or None if it would."""
    allowed = allowed_plugins()
    if not settings.enabled:
        return f"{ENABLED} is off"
    if version("vllm") is None:
        return "vLLM is not installed"
    if not metadata.entry_points(group="vllm.general_plugins", name=_ENTRY_POINT):
        return "the package is importable but not installed, so vLLM cannot find it"
    if allowed is not None and _ENTRY_POINT not in allowed:
        return f"VLLM_PLUGINS does not name {_ENTRY_POINT}"
    if settings.cpu:
        return None
    if device == "cpu":
        return f"there is no accelerator, and {CPU}=1 is not set"
    if device == "hpu":
        return "vllm-gaudi is not installed" if version("vllm-gaudi") is None else None
    return backends.cuda_obstacle(needs_kernels)


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
