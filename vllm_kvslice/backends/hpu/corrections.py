"""These checks stop start-up unless a model's windows, sinks and caps will be exact."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from vllm_kvslice import log, settings
from vllm_kvslice.backends.hpu.exactness import exactness_test
from vllm_kvslice.backends.hpu.known import TESTED_RELEASE
from vllm_kvslice.backends.hpu.selftest import LayerShape
from vllm_kvslice.errors import UserError

_WINDOW, _SINKS, _CAP = "a sliding window", "sinks", "capped logits"
_SERVE_UNCHECKED = f"{settings.ENABLED}=0 serves vllm-gaudi's own answers, which may be wrong"


@dataclass(frozen=True)
class LayerFacts:
    """This is what the start-up checks need to know about one attention layer."""

    shape: LayerShape | None  # This is None for a layer of another backend.
    decoder: bool = True
    chunked: bool = False
    calibrating: bool = False
    # This is None if there is no window, or if no sequence can outgrow it.
    window: int | None = None
    alibi: bool = False

    @property
    def features(self) -> list[str]:
        """Return the features of this layer that vllm-gaudi computes wrongly."""
        shape = self.shape
        return _features(self.window, shape.has_sinks, shape.capped) if shape else []


def window_sizes(layers: Iterable[LayerFacts]) -> tuple[int, ...]:
    return tuple(sorted({layer.window for layer in layers if layer.shape and layer.window}))


def stop_startup(cause: str, remedy: str) -> NoReturn:
    """Log the cause and raise it. vLLM buries a worker's exception in a long traceback."""
    message = " ".join(f"cannot start: {cause}. {remedy}.".split())
    log.warning_once(message)
    raise UserError(log.PREFIX + message)


def verify(
    layers: Sequence[LayerFacts],
    *,
    prefill_impl: str,
    own_mask: str | None,
    missing_hook: str | None,
    softmax_mode: str,
    device: torch.device,
) -> None:
    """Stop start-up unless every layer with a window, sinks or a cap can be made exact."""
    corrected = [layer for layer in layers if layer.features]
    features, sizes = _features_of(corrected), window_sizes(layers)
    if missing_hook:
        _stop_for_hook(features, sizes, missing_hook)
    if prefill_impl == "flex_impl":
        stop_startup(
            f"the model has {_listed(features)}, which vllm-gaudi's flex attention ignores",
            "Unset VLLM_PROMPT_USE_FLEX_ATTENTION",
        )
    for layer in corrected:
        if other := _unsupported_feature(layer):
            cause = f"a layer has {_listed(layer.features)} with {other}, which is not supported"
            blocked = _features_of(filter(_unsupported_feature, corrected))
            stop_startup(cause, _remedy(blocked, sizes))
    if own_mask and len(sizes) > 1:
        cause = f"the model has its own mask and {len(sizes)} window sizes; vllm-gaudi allows one"
        stop_startup(cause, _remedy([_WINDOW], sizes))
    if sizes and any(layer.window and not layer.shape for layer in layers):
        cause = "layers of two attention backends have a sliding window"
        stop_startup(cause, _remedy([_WINDOW], sizes))
    # Test sinks and caps first. If one of them fails, advising a shorter length would not help.
    kinds = {layer.shape: layer for layer in corrected if layer.shape}
    for shape, layer in sorted(kinds.items(), key=lambda kind: kind[1].features == [_WINDOW]):
        if failure := exactness_test(shape, device, softmax_mode):
            cause = f"SELF-TEST FAILED for {shape} and {_listed(layer.features)}: {failure}"
            stop_startup(cause, _remedy(layer.features, sizes))
    log.info_once(
        f"exact on Gaudi: {len(corrected)} layers with {_listed(features)}, self-test passed"
    )


def require_none(model_config: Any, has_sinks: bool, missing_hook: str) -> None:
    """Stop start-up if the config has a window, sinks or a cap, since our backend cannot load."""
    window = model_config.get_sliding_window()
    sizes = (window,) if window and window < model_config.max_model_len else ()
    softcap = getattr(model_config.hf_text_config, "attn_logit_softcapping", None)
    if features := _features(sizes, has_sinks, softcap):
        _stop_for_hook(features, sizes, missing_hook)


def _stop_for_hook(features: list[str], sizes: tuple[int, ...], missing_hook: str) -> NoReturn:
    stop_startup(
        f"the model has {_listed(features)}, and this vllm-gaudi lacks a hook that the plugin "
        f"needs for exact answers ({missing_hook})",
        _remedy(features, sizes, f"install vllm-gaudi {TESTED_RELEASE}"),
    )


def _unsupported_feature(layer: LayerFacts) -> str | None:
    assert layer.shape is not None
    found = {"chunked attention": layer.chunked, "ALiBi": layer.alibi, "MLA": not layer.shape.step}
    return next((name for name, is_there in found.items() if is_there), None)


def _remedy(features: list[str], sizes: tuple[int, ...], other: str = "") -> str:
    ways = [f"set --max-model-len {min(sizes)} or less"] if features == [_WINDOW] else []
    ways += [other or "serve this model on another kind of device"]
    text = ", or ".join(ways)
    return f"{text[0].upper()}{text[1:]}; {_SERVE_UNCHECKED}"


def _features(window: object, sinks: object, softcap: object) -> list[str]:
    return [name for name, has in ((_WINDOW, window), (_SINKS, sinks), (_CAP, softcap)) if has]


def _features_of(layers: Iterable[LayerFacts]) -> list[str]:
    found = {name for layer in layers for name in layer.features}
    return [name for name in (_WINDOW, _SINKS, _CAP) if name in found]


def _listed(features: list[str]) -> str:
    return " and ".join(features)
