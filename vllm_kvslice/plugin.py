"""vLLM calls these entry points in the front end, the engine and each worker, more than once."""

import sys
from contextlib import suppress

from vllm_kvslice import backends
from vllm_kvslice import settings as env

_installed = False


def register() -> None:
    """Attach the backend for vLLM's platform. This is the general plugin."""
    global _installed
    if _installed:
        return
    settings = env.load()
    if settings.enabled:
        backends.install(settings)
        _installed = True
    elif "vllm" in sys.modules:  # This holds whenever vLLM is the caller.
        with suppress(ImportError, AttributeError):  # A disabled plugin must not stop a start.
            backends.roll_back()


def platform() -> str | None:
    """Claim the CPU as vLLM's platform, but only on request, so a server that lost its GPU fails.

    vLLM ignores any exception from here, so `register` is the one to validate the settings.
    """
    if env.read(env.ENABLED) is not False and env.read(env.CPU):
        return "vllm_kvslice.backends.cpu.platform.KVSliceCpuPlatform"
    return None
