"""This package keeps 16 bits in the layers whose keys a compact format cannot hold.

A format rounds each key in proportion to the key's size. That spoils attention if most of that size
carries no information, as when all keys share a large part, or a few channels are huge.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from vllm_kvslice import log
from vllm_kvslice.backends import compact_refusal, recent
from vllm_kvslice.backends.compact import (
    CompactImpl,
    can_change_format,
    change_format,
    compact_format,
)

# A format may add noise of at most this standard deviation to a layer's attention scores. The
# layers of SmolLM2 and SmolLM3 have 0.003 to 0.03. Each layer that is at the limit adds about
# 0.00006 of KL divergence.
MAX_SCORE_NOISE = 0.05
# In kvslice_int4, those layers have up to 0.13, and the worse half of Pythia's have 0.3 to 27.
MAX_TILED_SCORE_NOISE = 0.25
_SKIP_FLAG = "--kv-cache-dtype-skip-layers"


def install() -> None:
    """Check the keys in each worker, after its weights load and before vLLM lays out a cache."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def load_model(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        wrapper.worker.load_model(*args, **kwargs)
        recent.substitute_formats(wrapper.worker.vllm_config)
        _check(wrapper.worker)

    WorkerWrapperBase.load_model = load_model


def _check(worker: Any) -> None:
    config = worker.vllm_config
    if not (name := compact_format(config)):
        return
    if config.load_config.load_format == "dummy":
        log.warning_once(f"{name} is not checked on dummy weights, or on any that replace them")
        return
    from vllm.config import set_current_vllm_config

    from vllm_kvslice.backends import ranks
    from vllm_kvslice.backends.key_check import probe

    start = time.monotonic()
    with set_current_vllm_config(config):
        noise = combine(ranks.gather(config, probe.score_variances(worker.model_runner)))
        if noise:  # It is empty if only a draft model is compact, or if every layer is skipped.
            apply(config, name, noise)
    log.info_once(f"checking the keys took {time.monotonic() - start:.1f} s")


def combine(ranks: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each layer's noise over the heads of all ranks, given the variances on each rank."""
    variances = defaultdict(list)
    for rank in ranks:
        for layer, variance in rank.items():
            variances[layer].append(variance)
    return {layer: fmean(values) ** 0.5 for layer, values in variances.items()}


def apply(config: Any, name: str, noise: Mapping[str, float]) -> None:
    """Give 16 bits to the layers with too much noise, as if the user had skipped them."""
    from vllm.model_executor.models.utils import extract_layer_index

    limit = MAX_TILED_SCORE_NOISE if recent.keeps_recent_tokens(name) else MAX_SCORE_NOISE
    # A noise of NaN fails this comparison too.
    spoiled = {layer for layer, value in noise.items() if not value <= limit}
    if not spoiled:
        worst = max(noise.values())
        log.info_once(
            f"{name} holds every layer's keys: it adds noise of at most {worst:.2g} to the "
            f"attention scores, and the limit is {limit}"
        )
        return
    layers = config.compilation_config.static_forward_context
    # Layers that share one cache must read it in one format.
    owners = {cache_owner(layers[each]) for each in spoiled & layers.keys()}
    changing = {
        key: layer
        for key, layer in layers.items()
        if isinstance(getattr(layer, "impl", None), CompactImpl) and cache_owner(layer) in owners
    }
    cache = config.cache_config
    numbers = [str(each) for each in sorted(set(map(extract_layer_index, {*spoiled, *changing})))]
    skipped = [*dict.fromkeys([*cache.kv_cache_dtype_skip_layers, *numbers])]
    problem = (
        f"would add noise of up to {max(noise[each] for each in spoiled):.2g} to the attention "
        f"scores of layers {', '.join(numbers)}, where the limit is {limit}"
    )
    remedy = f"{_SKIP_FLAG} {' '.join(skipped)}"
    # In two cases the user must pass the flag. Under elastic expert parallelism, a replica that
    # joins later sees only the flags. And a backend that the model has derived from ours, as for
    # chunked attention, cannot be rebuilt from vLLM's.
    is_fixed = not all(map(can_change_format, changing.values()))
    if config.parallel_config.enable_elastic_ep or is_fixed:
        raise compact_refusal(name, f"it {problem}. Add {remedy}")
    for layer in changing.values():
        change_format(config, layer, "auto")
    cache.kv_cache_dtype_skip_layers = skipped
    log.warning_once(f"{name} {problem}. Those layers keep 16 bits, as with {remedy}")


def cache_owner(layer: Any) -> str:
    """Return the name of the layer that writes the cache which this layer reads."""
    return layer.kv_sharing_target_layer_name or layer.layer_name
