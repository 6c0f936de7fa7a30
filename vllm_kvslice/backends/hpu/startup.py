"""Once a model is loaded, this module decides whether its engine slices, and logs the decision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_kvslice import log, metrics
from vllm_kvslice.backends.hpu.corrections import LayerFacts, stop_startup
from vllm_kvslice.backends.hpu.selftest import LayerShape, full_size_test, self_test
from vllm_kvslice.settings import GaudiMode, Settings, SliceSettings
from vllm_kvslice.slicing.plan import MIN_SUBTILE, tile_side
from vllm_kvslice.slicing.policy import SlicedPrefill, may_prove_context, resolve


@dataclass(frozen=True)
class Decision(SliceSettings):
    """These are an engine's slice settings. If slicing is off, `label` tells the metrics why."""

    label: str = ""


def decide(
    settings: Settings,
    mode: GaudiMode,
    layers: Sequence[LayerFacts],
    *,
    max_num_batched_tokens: int,
    pooling: bool,
    softmax_mode: str,
    device: torch.device,
    own_mask: str | None = None,
    max_model_len: int = 2**31,
) -> Decision:
    """Return the engine's slice settings. Slicing is on only if no layer needs the full mask."""
    slicing, reason = resolve(settings, mode, max_num_batched_tokens)
    sizes = slicing.threshold, slicing.chunk_size, slicing.graph_breaks
    sliced = [layer.shape for layer in layers if layer.shape and not layer.chunked]
    refusals = {
        "off": reason,
        "own_mask": own_mask and f"the model has a mask of its own: {own_mask}",
        "pooling": pooling and "a pooling model reads the full mask",
        "layer": next(filter(None, map(_refusal, layers)), None),
        "no_layer": not sliced and "no layer attends over the whole context",
    }
    for label, refusal in refusals.items():
        if refusal:
            log.info_once(f"prefill stays unsliced on Gaudi: {refusal}")
            return Decision(False, *sizes, label)

    full_size = _full_size(settings, slicing, max_num_batched_tokens, max_model_len)
    for shape in dict.fromkeys(sliced):
        test = shape, full_size, device, softmax_mode
        if failure := self_test(*test) or _grouped_heads_failure(*test):
            log.warning_once(
                f"SELF-TEST FAILED, so prefill stays unsliced: {failure}. "
                "`kvslice check` shows which assumption this card breaks."
            )
            return Decision(False, *sizes, "self_test")

    if len(sliced) < len(layers):
        log.info_once(
            f"{len(layers) - len(sliced)} layers stay unsliced: chunked attention has its own mask"
        )
    if not may_prove_context(mode):
        cause = "VLLM_FULL_WARMUP allows only one plan for each bucket"
        cause = cause if mode.bucketing else "bucketing is off"
        log.info_once(f"every context tile is masked, because {cause}")
    precisions = " and ".join(sorted({str(shape.precision) for shape in sliced}))
    why = "it was switched on" if settings.slice_enabled else "the bucketing strategy is pad"
    metrics.announce(
        "Gaudi",
        f"{len(sliced)} layers in {precisions} slice each prefill that has a context and reaches "
        f"{slicing.threshold} tokens, in chunks of {slicing.chunk_size}, because {why}; "
        f"graph breaks {_on_or_off(slicing.graph_breaks)}, "
        f"causal tiles {_on_or_off(settings.causal_tiles)}, "
        f"fine diagonal {_on_or_off(settings.fine_diagonal)}, self-test passed",
    )
    return Decision(True, *sizes)


def _full_size(
    settings: Settings, slicing: SliceSettings, max_num_batched_tokens: int, max_model_len: int
) -> SlicedPrefill:
    """Return a prefill with this engine's largest unmasked, row-masked and diagonal tiles."""
    side = min(tile_side(slicing.chunk_size, causal_tiles=False, window=None), max_model_len)
    subtile = MIN_SUBTILE if settings.fine_diagonal else 0
    query_len = min(side, max_num_batched_tokens)
    return SlicedPrefill(
        query_len, 2 * side, side, side, settings.causal_tiles, slicing.graph_breaks, subtile
    )


def _grouped_heads_failure(
    shape: LayerShape, prefill: SlicedPrefill, device: torch.device, softmax_mode: str
) -> str | None:
    """Test grouped heads in full-size tiles, and describe any failure.

    If the unsliced kernel is wrong too, there is no correct fallback, so start-up stops.
    """
    if shape.heads == shape.kv_heads or shape.capped:
        return None
    failure = full_size_test(shape, prefill, device, softmax_mode)
    if failure and (
        unsliced_failure := full_size_test(shape, prefill, device, softmax_mode, sliced=False)
    ):
        stop_startup(
            f"SELF-TEST FAILED: {unsliced_failure}, and slicing is wrong too",
            "Use another release of the Gaudi software, or a --tensor-parallel-size "
            f"{shape.kv_heads} times as large, which leaves each card one KV head",
        )
    return failure


def _refusal(layer: LayerFacts) -> str | None:
    if layer.shape is None:
        return "a layer of another attention backend reads the full mask"
    if not layer.decoder:
        return "the model has encoder or cross attention"
    if layer.calibrating:
        return "INC is calibrating, and it must measure the unsliced kernel"
    if layer.chunked:
        return "a layer has both a window and chunked attention" if layer.shape.windowed else None
    if layer.shape.precision is None:
        return (
            f"a layer runs FusedSDPA through {type(layer.shape.module).__name__} in an unknown way"
        )
    return None


def _on_or_off(flag: bool) -> str:
    return "on" if flag else "off"
