"""vLLM's entry points. They run in the front end, the engine and every worker, more than once."""

import sys
from contextlib import suppress

from vllm_kvslice import backends, settings

_installed = False


def register() -> None:
    """The general plugin: attach the backend for vLLM's platform."""
    global _installed
    if _installed:
        return
    chosen = settings.load()
    if chosen.enabled:
        backends.install(chosen)
        _installed = True
    elif "vllm" in sys.modules:  # as it is whenever vLLM calls this
        with suppress(ImportError, AttributeError):  # Switched off, we must never stop a start.
            backends.roll_back()


def platform() -> str | None:
    """The platform plugin: claim the CPU, on request only, so a server that lost its GPU fails.

    vLLM swallows whatever is raised here, so judging the settings is left to `register`.
    """
    if settings.read(settings.ENABLED) is not False and settings.read(settings.CPU):
        return "vllm_kvslice.backends.cpu.platform.KVSliceCpuPlatform"
    return None
