"""Sliced FusedSDPA, and exact windows, sinks and capped logits, beside vllm-gaudi.

Only `hooks`, `attention` and `probes` import vllm-gaudi. `preview`, `memory`, `warmup` and `known`
need no torch.
"""

from vllm_kvslice import settings


def install(chosen: settings.Settings) -> None:
    from vllm_kvslice.backends.hpu import hooks, steps

    steps.count("not_sliced")  # It comes first, so `metrics_hook` adds no second count.
    hooks.wrap_platform(chosen)
    # vllm-gaudi reads the same variables with a bare int(), and would stop at `8K` or a blank.
    settings.normalize_environment()
