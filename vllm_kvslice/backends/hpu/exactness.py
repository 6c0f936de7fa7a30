"""This self-test compares a layer's window, sinks and cap with float64 before warm-up."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import unsliced_kernel
from vllm_kvslice.backends.hpu.selftest import LayerShape, draw_inputs, failure_of
from vllm_kvslice.slicing.reference import BF16_LIMIT, reference_attention, worst_head_error

BLOCK_SIZE = 128
_LENGTH = 4 * BLOCK_SIZE
# With these values, a missing cap, a missing sink or a window that is off by one key each causes an
# error above the limit.
_PREFILL_WINDOW, _DECODE_WINDOW, _SOFTCAP, _SINKS = 24, 134, 1.0, (2.0, 5.0)
# Each step gives the first query position of two sequences, and the query length. In the decode,
# one window overlaps three blocks and the other starts on a block boundary.
_STEPS = {
    "a first prefill": ((0, 0), 256),
    "a prefill with a context": ((300, 131), 128),
    "a decode": ((386, 261), 1),
}


class StepProbe(NamedTuple):
    """A probe holds one step's inputs, and the settings that replace the layer's own."""

    query: torch.Tensor  # [B, Q, H, D]
    key: torch.Tensor  # [B, S, Hkv, D]: whole sequences, which fill a temporary cache
    value: torch.Tensor
    starts: tuple[int, ...]  # the position of each sequence's first query
    scale: float
    window: int | None
    sinks: torch.Tensor | None
    softcap: float | None
    # With None, the step uses a new bfloat16 FusedSDPA module.
    module: Callable[..., torch.Tensor] | None


def exactness_test(layer: LayerShape, device: torch.device, softmax_mode: str) -> str | None:
    """Describe the first kind of step that is wrong, or return None if all are exact."""
    for name, (starts, length) in _STEPS.items():
        # Most steps run in bfloat16, because the layer's fp8 modules were calibrated for other
        # inputs, and INC may be measuring them. The exception is an fp8 prefill with sinks, which
        # the plugin computes itself. It is tested on inputs that suit the layer's scales.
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
