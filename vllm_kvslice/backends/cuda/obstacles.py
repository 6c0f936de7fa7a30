"""What keeps an engine or a layer from one of our paths. Each function names the first it finds.

The server calls only `to_paged`. The others are released names, and ask the routing table.
"""

from typing import Any

from vllm_kvslice.backends.cuda import facts, paths, private, route
from vllm_kvslice.backends.cuda.route import Engine, Path

_PHRASE = "it does not support "
# vLLM's paged readers would take each of these without a word, and get it wrong.
_WRONG_WHEN_PAGED = (route.SOFT_CAP, route.SHARED_CACHE, route.OWN_MASK)


def in_engine(config: Any) -> str | None:
    """A feature of the engine that one of our attention paths does not support."""
    features = facts.of_engine(config).features
    return next(
        (f.name for f in features if any(p.unsupported([f]) for p in paths.ATTENTION)), None
    )


def _in_layer(path: Path, impl: Any) -> str | None:
    layer = facts.of_impl(impl)
    reason = path.unsupported(layer.features) or path.obstacle(Engine(1, 1), layer)
    return reason.text.removeprefix(_PHRASE) if reason else None


def to_slicing(impl: Any) -> str | None:
    return _in_layer(paths.SLICE, impl)


def to_decode(impl: Any) -> str | None:
    return _in_layer(paths.DECODE, impl)


def to_paged(impl: Any, config: Any) -> str | None:
    """What the `paged` layout refuses at start-up."""
    model = config and config.model_config
    found = (
        impl.logits_soft_cap,
        impl.kv_sharing_target_layer_name is not None,
        model and private.has_own_mask(model),
    )
    for feature, is_present in zip(_WRONG_WHEN_PAGED, found, strict=True):
        if is_present:
            return feature.name
    if impl.sliding_window != (-1, -1) and not private.paged_window_is_exact():
        return "a sliding window in this vLLM"
    return None
