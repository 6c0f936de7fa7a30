"""Compares a small sliced attention with the unsliced kernel, on the card, before warm-up."""

from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_kvslice.backends.hpu.precision import kernel_of
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.slicing.kernels.hpu import Fp8FusedSdpaKernel
from vllm_kvslice.slicing.policy import SlicedPrefill
from vllm_kvslice.slicing.reference import BF16_LIMIT, FP8_LIMIT, worst_head_error
from vllm_kvslice.slicing.unsliced import full_mask, unsliced_attention

# These give an unmasked, a row-masked, an empty, a diagonal and a short tile, in a batch of two.
_QUERY, _CONTEXT, _PROVEN, _CHUNK = 384, 768, 256, 256
_CONTEXT_LENS = (700, 260)
_WINDOW = 400
_SINK = 6.0  # about the weight of all the keys together
_FP8_SPREAD = 16.0  # of the cast inputs: well inside e4m3's range, whatever the layer's scales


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


def self_test(
    layer: LayerShape, device: torch.device, softmax_mode: str, *, causal_tiles: bool, breaks: bool
) -> str | None:
    """What went wrong, or None if sliced and unsliced attention agree."""
    prefill = SlicedPrefill(_QUERY, _CONTEXT, _PROVEN, _CHUNK, causal_tiles, breaks)
    name = f"{layer.precision} attention with {layer.heads} heads on {layer.kv_heads} KV heads"
    try:
        error = _difference(layer, prefill, device, softmax_mode)
    except Exception as failure:  # Whatever the bridge raises, the unsliced path may still serve.
        return f"{name} raised {type(failure).__name__}: {failure}"
    limit = BF16_LIMIT if layer.precision == "bf16" else FP8_LIMIT
    if error > limit:
        return f"sliced {name} differs from the unsliced kernel by {error:.3f} (limit {limit})"
    return None


@torch.inference_mode()
def _difference(
    layer: LayerShape, prefill: SlicedPrefill, device: torch.device, softmax_mode: str
) -> float:
    kernel = kernel_of(layer.module, device, softmax_mode, causal_tiles=False, graph_break=None)
    is_fp8 = isinstance(kernel, Fp8FusedSdpaKernel)
    spreads = [1.0, 1.0, 1.0]
    if isinstance(kernel, Fp8FusedSdpaKernel):
        spreads = [_FP8_SPREAD * float(scale.dequantize.max()) for scale in kernel.scales[:3]]
    generator = torch.Generator().manual_seed(0)

    def draw(tokens: int, heads: int, spread: float) -> torch.Tensor:
        shape = (len(_CONTEXT_LENS), tokens, heads, layer.head_size)
        values = torch.randn(shape, generator=generator, device="cpu") * spread
        return values.to(device, torch.bfloat16).transpose(1, 2)

    query = draw(_QUERY, layer.heads, spreads[0])
    key, value = (draw(_CONTEXT + _QUERY, layer.kv_heads, spread) for spread in spreads[1:])
    scale = layer.head_size**-0.5 / (spreads[0] * spreads[1])
    lens = torch.tensor(_CONTEXT_LENS, dtype=torch.int32, device=device)
    window = _WINDOW if layer.windowed else None
    rest: list[Any] = [0.0, False, scale, softmax_mode, True, None, "right"]
    if layer.has_sinks and not is_fp8:  # No stock fp8 module takes sinks.
        rest += [None, torch.full((layer.heads,), _SINK, dtype=torch.bfloat16, device=device)]

    sliced = SlicedOp(layer.module)(query, key, value, SlicedCall(prefill, lens, window), *rest)
    mask = full_mask(query, _CONTEXT, lens, window)
    if is_fp8:
        # INC's module would round to fp8, on a scale that was calibrated for other outputs.
        unsliced = unsliced_attention(kernel, query, key, value, mask, scale=scale)
    else:
        unsliced = layer.module(query, key, value, mask, *rest)
    return worst_head_error(sliced, unsliced)
