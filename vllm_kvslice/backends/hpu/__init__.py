"""Sliced FusedSDPA beside vllm-gaudi.

`hooks` and `attention` are the only modules that import vllm-gaudi; `policy` needs no torch.
"""

from vllm_kvslice import settings


def install(chosen: settings.Settings) -> None:
    from vllm_kvslice.backends.hpu import hooks

    hooks.wrap_platform(chosen)
    # vllm-gaudi reads the same variables with a bare int(), and would stop at `8K` or a blank.
    settings.normalize_environment()
