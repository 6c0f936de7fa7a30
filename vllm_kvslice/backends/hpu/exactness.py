"""Checks a layer's window, sinks and cap against float64, on the card, before warm-up."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import unsliced_kernel
from vllm_kvslice.backends.hpu.selftest import LayerShape, draw_inputs, failure_of
from vllm_kvslice.slicing.reference import BF16_LIMIT, reference_attention, worst_head_error

BLOCK_SIZE = 128
_LENGTH = 4 * BLOCK_SIZE
# Each of these weighs enough that its loss shows, as does one key too many or too few.
_PREFILL_WINDOW, _DECODE_WINDOW, _SOFTCAP, _SINKS = 24, 134, 1.0, (2.0, 5.0)
# Where two sequences start, and their new tokens. The decodes' windows overlap three blocks, and
# begin with a block's first slot.
_STEPS = {
    "a first prefill": ((0, 0), 256),
    "a prefill with a context": ((300, 131), 128),
    "a decode": ((386, 261), 1),
}


class StepProbe(NamedTuple):
    """One step of a batch, with what replaces the layer's own settings in it."""

    query: torch.Tensor  # [B, Q, H, D]
    key: torch.Tensor  # [B, S, Hkv, D]: whole sequences, to fill a cache that is the step's own
    value: torch.Tensor
    starts: tuple[int, ...]  # the position of each sequence's first query
    scale: float
    window: int | None
    sinks: torch.Tensor | None
    softcap: float | None
    module: Callable[..., torch.Tensor] | None  # None asks for a new bfloat16 FusedSDPA module


def exactness_test(layer: LayerShape, device: torch.device, softmax_mode: str) -> str | None:
    """What went wrong, or None if every kind of step is exact."""
    for name, (starts, length) in _STEPS.items():
        # The layer's fp8 modules were calibrated for other inputs, and INC may be measuring them.
        # Only the fp8 prefill with sinks is ours, and that kernel is given inputs that suit it.
        is_fp8 = length > 1 and layer.has_sinks and layer.is_fp8
        measure = partial(_error, layer, starts, length, device, softmax_mode if is_fp8 else None)
        if failure := failure_of(name, "float64", layer.limit if is_fp8 else BF16_LIMIT, measure):
            return failure
    return None


def _error(
    layer: LayerShape,
    starts: tuple[int, ...],
    length: int,
    device: torch.device,
    fp8_mode: str | None,
) -> float:
    assert layer.step is not None
    kernel = None if fp8_mode is None else unsliced_kernel(layer.module, device, fp8_mode)
    query, key, value, scale = draw_inputs(layer, kernel, len(starts), length, _LENGTH)
    window = (_PREFILL_WINDOW if length > 1 else _DECODE_WINDOW) if layer.windowed else None
    sinks = torch.linspace(*_SINKS, layer.heads, device="cpu").bfloat16()
    softcap = _SOFTCAP if layer.capped else None
    out = layer.step(
        StepProbe(
            query.to(device),
            key.to(device),
            value.to(device),
            starts,
            scale,
            window,
            sinks.to(device) if layer.has_sinks else None,
            softcap,
            None if kernel is None else layer.module,
        )
    )
    expected = [
        reference_attention(
            query[i, None].transpose(1, 2),
            *(tensor[i, None, : start + length].transpose(1, 2) for tensor in (key, value)),
            scale=scale,
            window=window,
            sinks=sinks if layer.has_sinks else None,
            softcap=softcap,
        )
        for i, start in enumerate(starts)
    ]
    return worst_head_error(out.transpose(1, 2), torch.cat(expected))
