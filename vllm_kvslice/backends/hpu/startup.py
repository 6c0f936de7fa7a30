"""Decides, once a model is loaded, whether its engine slices, and says so in the log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from vllm_kvslice import log
from vllm_kvslice.backends.hpu.selftest import LayerShape, self_test
from vllm_kvslice.settings import GaudiMode, Settings, SliceSettings
from vllm_kvslice.slicing.policy import may_prove_context, resolve


@dataclass(frozen=True)
class Layer:
    """An attention layer, as far as the decision goes."""

    shape: LayerShape | None  # None for a layer of another backend
    decoder: bool = True
    chunked: bool = False
    calibrating: bool = False


def decide(
    chosen: Settings,
    mode: GaudiMode,
    layers: Sequence[Layer],
    *,
    max_num_batched_tokens: int,
    pooling: bool,
    softmax_mode: str,
    device: torch.device,
) -> SliceSettings:
    """The engine's slice settings. They are enabled only if every layer can do without the mask."""
    slicing, reason = resolve(chosen, mode, max_num_batched_tokens)
    if reason is None and pooling:
        reason = "a pooling model reads the full mask"
    reason = reason or next(filter(None, map(_refusal, layers)), None)
    sliced = [layer.shape for layer in layers if layer.shape and not layer.chunked]
    if reason is None and not sliced:
        reason = "no layer attends over the whole context"
    if reason is not None:
        log.info_once(f"prefill stays unsliced on Gaudi: {reason}")
        return replace(slicing, enabled=False)

    for shape in dict.fromkeys(sliced):
        failure = self_test(
            shape,
            device,
            softmax_mode,
            causal_tiles=chosen.causal_tiles,
            breaks=slicing.graph_breaks,
        )
        if failure is not None:
            log.warning_once(
                f"SELF-TEST FAILED, so prefill stays unsliced: {failure}. "
                "`kvslice check` shows which assumption this card breaks."
            )
            return replace(slicing, enabled=False)

    if len(sliced) < len(layers):
        log.info_once(
            f"{len(layers) - len(sliced)} layers stay unsliced: chunked attention has its own mask"
        )
    if not may_prove_context(mode):
        cause = "VLLM_FULL_WARMUP allows one plan a bucket" if mode.bucketing else "no buckets"
        log.info_once(f"every context tile is masked: {cause}")
    precisions = " and ".join(sorted({str(shape.precision) for shape in sliced}))
    why = "it was switched on" if chosen.slice_enabled else "the bucketing strategy is pad"
    log.active(
        "Gaudi",
        f"{len(sliced)} layers in {precisions} slice each prefill that has a context and reaches "
        f"{slicing.threshold} tokens, in chunks of {slicing.chunk_size}, because {why}; "
        f"graph breaks {_on(slicing.graph_breaks)}, causal tiles {_on(chosen.causal_tiles)}, "
        "self-test passed",
    )
    return slicing


def _refusal(layer: Layer) -> str | None:
    if layer.shape is None:
        return "a layer of another attention backend reads the full mask"
    if not layer.decoder:
        return "the model has encoder or cross attention"
    if layer.calibrating:
        return "INC is calibrating, and must measure the unsliced kernel"
    if layer.chunked:
        return "a layer has both a window and chunked attention" if layer.shape.windowed else None
    if layer.shape.precision is None:
        return f"the arithmetic of {type(layer.shape.module).__name__} is not one that we follow"
    return None


def _on(flag: bool) -> str:
    return "on" if flag else "off"
