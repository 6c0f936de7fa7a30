"""Compares a small sliced attention with the unsliced kernel, on the card, before warm-up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import unsliced_kernel
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.slicing.kernels.hpu import Fp8FusedSdpaKernel, FusedSdpaKernel
from vllm_kvslice.slicing.policy import SlicedPrefill
from vllm_kvslice.slicing.reference import BF16_LIMIT, FP8_LIMIT, worst_head_error
from vllm_kvslice.slicing.unsliced import full_mask, unsliced_attention

# In a batch of two, these give an unmasked, a row-masked, an empty and a short tile, and a
# diagonal one that is cut into pieces.
_QUERY, _CONTEXT, _PROVEN, _CHUNK, _PIECE = 384, 768, 256, 256, 128
_CONTEXT_LENS = (700, 260)
_WINDOW = 400
_SINK = 6.0  # about the weight of all the keys together
_FP8_SPREAD = 16.0  # of the cast inputs: well inside e4m3's range, whatever the layer's scales


class Probe(NamedTuple):
    """One prefill for a layer to run, with what replaces the layer's own settings in it."""

    query: torch.Tensor  # [B, Q, H, D]
    key: torch.Tensor  # [B, C + Q, Hkv, D]: the context comes with it, so no cache is touched
    value: torch.Tensor
    context_lens: torch.Tensor
    mask: torch.Tensor | SlicedPrefill
    scale: float
    window: int | None
    sinks: torch.Tensor | None
    module: Callable[..., torch.Tensor]


@dataclass(frozen=True)
class LayerShape:
    """Layers that are equal in these share one test."""

    heads: int
    kv_heads: int
    head_size: int
    windowed: bool
    has_sinks: bool
    precision: str | None
    module: Any = field(compare=False)  # the layer's stock FusedSDPA module
    # Runs a probe through the layer's own prefill code, and returns [B, Q, H, Dv].
    prefill: Callable[[Probe], torch.Tensor] | None = field(default=None, compare=False)


def self_test(
    layer: LayerShape,
    device: torch.device,
    softmax_mode: str,
    *,
    causal_tiles: bool,
    breaks: bool,
    fine_diagonal: bool = True,
) -> str | None:
    """What went wrong, or None if sliced and unsliced attention agree."""
    piece = _PIECE if fine_diagonal else 0
    prefill = SlicedPrefill(_QUERY, _CONTEXT, _PROVEN, _CHUNK, causal_tiles, breaks, piece)
    name = f"{layer.precision} attention with {layer.heads} heads on {layer.kv_heads} KV heads"
    try:
        error = _difference(layer, prefill, device, softmax_mode)
    except Exception as failure:  # Whatever was raised, the unsliced path may still serve.
        return f"{name} raised {type(failure).__name__}: {failure}"
    limit = BF16_LIMIT if layer.precision == "bf16" else FP8_LIMIT
    if error > limit:
        return f"sliced {name} differs from the unsliced kernel by {error:.3f} (limit {limit})"
    return None


@torch.inference_mode()
def _difference(
    layer: LayerShape, prefill: SlicedPrefill, device: torch.device, softmax_mode: str
) -> float:
    kernel = unsliced_kernel(layer.module, device, softmax_mode)
    spreads, stock, sinks = [1.0, 1.0, 1.0], layer.module, None
    if isinstance(kernel, Fp8FusedSdpaKernel):
        spreads = [_FP8_SPREAD * float(scale.dequantize.max()) for scale in kernel.scales[:3]]
        # INC's module would round to fp8, on a scale that was calibrated for other outputs.
        stock = partial(_one_call, kernel)
    elif layer.has_sinks:  # No stock fp8 module takes sinks.
        sinks = torch.full((layer.heads,), _SINK, dtype=torch.bfloat16, device=device)
    generator = torch.Generator().manual_seed(0)

    def draw(tokens: int, heads: int, spread: float) -> torch.Tensor:
        shape = (len(_CONTEXT_LENS), tokens, heads, layer.head_size)
        values = torch.randn(shape, generator=generator, device="cpu") * spread
        return values.to(device, torch.bfloat16)

    query = draw(_QUERY, layer.heads, spreads[0])
    key, value = (draw(_CONTEXT + _QUERY, layer.kv_heads, spread) for spread in spreads[1:])
    scale = layer.head_size**-0.5 / (spreads[0] * spreads[1])
    lens = torch.tensor(_CONTEXT_LENS, dtype=torch.int32, device=device)
    window = _WINDOW if layer.windowed else None
    mask = full_mask(query.transpose(1, 2), _CONTEXT, lens, window)

    run = layer.prefill or partial(_without_a_layer, softmax_mode)
    probe = Probe(query, key, value, lens, prefill, scale, window, sinks, layer.module)
    sliced, unsliced = run(probe), run(probe._replace(mask=mask, module=stock))
    return worst_head_error(sliced.transpose(1, 2), unsliced.transpose(1, 2))


def _one_call(kernel: FusedSdpaKernel, *arguments: Any) -> torch.Tensor:
    """`kernel`, called as a FusedSDPA module is."""
    query, key, value, mask, _dropout, _causal, scale = arguments[:7]
    return unsliced_attention(kernel, query, key, value, mask, scale=scale)


def _without_a_layer(softmax_mode: str, probe: Probe) -> torch.Tensor:
    """For a `LayerShape` that has only a module: the call that a layer would make of it."""
    mask: Any = probe.mask
    if isinstance(mask, SlicedPrefill):
        mask = SlicedCall(mask, probe.context_lens, probe.window)
    inputs = (tensor.transpose(1, 2) for tensor in (probe.query, probe.key, probe.value))
    rest = [0.0, False, probe.scale, softmax_mode, True, None, "right"]
    sinks = [] if probe.sinks is None else [None, probe.sinks]
    return SlicedOp(probe.module)(*inputs, mask, *rest, *sinks).transpose(1, 2)
