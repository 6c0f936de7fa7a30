"""This package slices FusedSDPA prefills, and corrects windows, sinks and caps, in vllm-gaudi.

Only `hooks`, `attention` and `probes` import vllm-gaudi. `preview`, `memory`, `warmup` and `known`
do not need torch.
"""

from vllm_kvslice.settings import Settings, normalize_environment


def install(settings: Settings) -> None:
    from vllm_kvslice.backends.hpu import hooks, steps

    # This runs before `metrics_hook.count`, which then leaves Gaudi's counting in place.
    steps.count("not_sliced")
    hooks.wrap_platform(settings)
    # vllm-gaudi parses the same variables with int(), which fails on `8K` or an empty value.
    normalize_environment()
