"""Sliced FusedSDPA beside vllm-gaudi.

Only `hooks` and `attention` import vllm-gaudi. `preview`, `memory` and `known` need no torch.
"""

from vllm_kvslice import settings


def install(chosen: settings.Settings) -> None:
    from vllm_kvslice.backends.hpu import hooks, steps

    steps.count("not_sliced")  # Installed first, so the hook of backends/steps.py is skipped.
    hooks.wrap_platform(chosen)
    # vllm-gaudi reads the same variables with a bare int(), and would stop at `8K` or a blank.
    settings.normalize_environment()
