"""This package keeps 16 bits in the layers whose keys a compact format cannot hold.

A format rounds each key in proportion to the key's size. That spoils attention if most of that size
carries no information, as when all keys share a large part, or a few channels are huge.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from vllm_kvslice import formats, log
from vllm_kvslice.backends import compact_refusal
from vllm_kvslice.backends.compact import compact_format

# A format may add noise of at most this standard deviation to a layer's attention scores. The
# layers of SmolLM2 and SmolLM3 have 0.003 to 0.03. Each layer that is at the limit adds about
# 0.00006 of KL divergence.
MAX_SCORE_NOISE = 0.05
_SKIP_FLAG = "--kv-cache-dtype-skip-layers"


class CompactImpl:
    """This base marks an impl for a compact cache, and lets the check build it again in 16 bits."""

    arguments: tuple[Sequence[Any], Mapping[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        impl = super().__new__(cls, *args, **kwargs)
        impl.arguments = args, kwargs
        return impl


def install() -> None:
    """Check the keys in each worker, after its weights load and before vLLM lays out a cache."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def load_model(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        wrapper.worker.load_model(*args, **kwargs)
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

    # A noise of NaN fails this comparison too.
    spoiled = {layer for layer, value in noise.items() if not value <= MAX_SCORE_NOISE}
    if not spoiled:
        worst = max(noise.values())
        log.info_once(f"{name} holds every layer's keys: it adds at most {worst:.2g} to the scores")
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
        f"scores of layers {', '.join(numbers)}, where the limit is {MAX_SCORE_NOISE}"
    )
    remedy = f"{_SKIP_FLAG} {' '.join(skipped)}"
    # In two cases the user must pass the flag. Under elastic expert parallelism, a replica that
    # joins later sees only the flags. And a backend that the model has derived from ours, as for
    # chunked attention, cannot be rebuilt from vLLM's.
    is_derived = any(x.attn_backend.__name__ not in formats.COMPACT for x in changing.values())
    if config.parallel_config.enable_elastic_ep or is_derived:
        raise compact_refusal(name, f"it {problem}. Add {remedy}")
    for layer in changing.values():
        _use_16_bits(layer)
    cache.kv_cache_dtype_skip_layers = skipped
    log.warning_once(f"{name} {problem}. Those layers keep 16 bits, as with {remedy}")


def cache_owner(layer: Any) -> str:
    """Return the name of the layer that writes the cache which this layer reads."""
    return layer.kv_sharing_target_layer_name or layer.layer_name


def _use_16_bits(layer: Any) -> None:
    """Set the fields in which vLLM's `Attention` differs when it is built as a skipped layer."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import get_attn_backend

    args, kwargs = layer.impl.arguments
    args = ["auto" if each is layer.kv_cache_dtype else each for each in args]
    layer.attn_backend = get_attn_backend(
        layer.head_size,
        layer.dtype,
        "auto",
        has_sink=layer.has_sink,
        attn_type=layer.attn_type,
        has_sliding_window=layer.sliding_window is not None,
    )
    layer.backend = AttentionBackendEnum[layer.attn_backend.get_name()]
    layer.kv_cache_dtype, layer.kv_cache_torch_dtype = "auto", layer.dtype
    layer.impl = layer.attn_backend.get_impl_cls()(*args, **kwargs)
    layer.impl.process_weights_after_loading(layer.dtype)
