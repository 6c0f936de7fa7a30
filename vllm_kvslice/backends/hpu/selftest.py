"""These self-tests check sliced attention on the card before warm-up.

One compares a small prefill with the unsliced kernel. The other checks grouped heads in full-size
tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import is_fp8, unsliced_kernel
from vllm_kvslice.slicing.kernels.hpu import Fp8FusedSdpaKernel, FusedSdpaKernel
from vllm_kvslice.slicing.policy import SlicedPrefill
from vllm_kvslice.slicing.reference import (
    BF16_LIMIT,
    FP8_LIMIT,
    reference_attention,
    worst_head_error,
)
from vllm_kvslice.slicing.unsliced import full_mask, unsliced_attention

# For a batch of two, these sizes produce an unmasked tile, a row-masked one, an empty one, a short
# one, and a diagonal one that is cut into subtiles.
_QUERY, _CONTEXT, _PROVEN, _CHUNK, _SUBTILE = 384, 768, 256, 256, 128
_CONTEXT_LENS = (700, 260)
_WINDOW = 400
_SINK = 6.0  # Such a sink weighs about as much as all the keys together.
_FP8_STD = 16.0  # This standard deviation keeps the quantised inputs well inside e4m3's range.
_SAMPLED_ROWS = 24  # The float64 reference computes only this many rows of a full-size prefill.


class Probe(NamedTuple):
    """A probe holds one prefill's inputs, and the settings that replace the layer's own."""

    query: torch.Tensor  # [B, Q, H, D]
    key: torch.Tensor  # [B, C + Q, Hkv, D]. The keys include the context, so no cache is read.
    value: torch.Tensor
    context_lens: torch.Tensor
    mask: torch.Tensor | SlicedPrefill
    scale: float
    window: int | None
    sinks: torch.Tensor | None
    module: Callable[..., torch.Tensor]


@dataclass(frozen=True)
class LayerShape:
    """Layers with equal shapes share one self-test."""

    heads: int
    kv_heads: int
    head_size: int
    windowed: bool
    has_sinks: bool
    precision: str | None
    module: Any = field(compare=False)  # the layer's stock FusedSDPA module
    # This runs a probe through the layer's own prefill code, and returns [B, Q, H, Dv].
    prefill: Callable[[Probe], torch.Tensor] = field(compare=False)
    capped: bool = False
    # This runs an `exactness.StepProbe` through the metadata processor and the layer.
    step: Callable[[Any], torch.Tensor] | None = field(default=None, compare=False)

    @property
    def is_fp8(self) -> bool:
        """Return whether the layer's prefill runs in fp8. A capped one always runs in float32."""
        return is_fp8(self.module) and not self.capped

    @property
    def limit(self) -> float:
        return FP8_LIMIT if self.is_fp8 else BF16_LIMIT

    def __str__(self) -> str:
        return f"{self.precision} attention with {self.heads} heads on {self.kv_heads} KV heads"


def failure_of(name: str, reference: str, limit: float, measure: Callable[[], float]) -> str | None:
    """Describe the failure if `measure` raises or returns an error above `limit`, or else None."""
    try:
        with torch.inference_mode():
            error = measure()
    except Exception as failure:  # The caller decides whether the engine can still serve.
        return f"{name} raised {type(failure).__name__}: {failure}"
    if error > limit:
        return f"{name} differs from {reference} by {error:.3f} (limit {limit})"
    return None


def self_test(
    layer: LayerShape, prefill: SlicedPrefill, device: torch.device, softmax_mode: str
) -> str | None:
    """Compare sliced with unsliced attention on a small prefill, and describe any failure.

    The test takes its options from `prefill`, and chooses its own sizes.
    """
    options = prefill.causal_tiles, prefill.graph_breaks, _SUBTILE if prefill.min_subtile else 0
    small = SlicedPrefill(_QUERY, _CONTEXT, _PROVEN, _CHUNK, *options)
    window = _WINDOW if layer.windowed else None

    def measure() -> float:
        probe, unsliced = _probes(layer, small, _CONTEXT_LENS, window, device, softmax_mode)
        outputs = (layer.prefill(each).transpose(1, 2) for each in (probe, unsliced()))
        return worst_head_error(*outputs)

    return failure_of(f"sliced {layer}", "the unsliced kernel", layer.limit, measure)


def full_size_test(
    layer: LayerShape,
    prefill: SlicedPrefill,
    device: torch.device,
    softmax_mode: str,
    *,
    sliced: bool = True,
) -> str | None:
    """Compare this prefill with float64, and describe any failure.

    Gaudi 3 has corrupted KV groups only in tiles as large as those of real requests.
    """
    real = (prefill.min_context + prefill.context_len) // 2
    # With this window, the tiles at the start of the context need a window mask.
    window = prefill.context_len if layer.windowed else None
    rows = torch.linspace(0, prefill.query_len - 1, _SAMPLED_ROWS, device="cpu").long()

    def measure() -> float:
        probe, unsliced = _probes(layer, prefill, (real,), window, device, softmax_mode)
        out = layer.prefill(probe if sliced else unsliced()).cpu().transpose(1, 2)
        query, key, value = (tensor.transpose(1, 2) for tensor in probe[:3])
        options: dict[str, Any] = {"scale": probe.scale, "window": window, "sinks": probe.sinks}
        expected = reference_attention(query, key, value, probe.context_lens, rows=rows, **options)
        return worst_head_error(out[:, :, rows], expected)

    name = f"{'sliced' if sliced else 'unsliced'} {layer}, in tiles of {prefill.chunk_size},"
    return failure_of(name, "float64", layer.limit, measure)


def draw_inputs(
    layer: LayerShape, kernel: FusedSdpaKernel | None, batch: int, query_len: int, key_len: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]:
    """Return a random query, key and value [B, S, H, D] on the CPU, and a softmax scale.

    The scale gives the scores a variance of 1. For an fp8 kernel, the inputs are exactly
    representable under its scales.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = (query_len, layer.heads), (key_len, layer.kv_heads), (key_len, layer.kv_heads)
    inputs = [
        torch.randn(batch, *size, layer.head_size, generator=generator, device="cpu")
        for size in sizes
    ]
    scale = layer.head_size**-0.5
    if isinstance(kernel, Fp8FusedSdpaKernel):
        scales = [float(factors.dequantize.max()) for factors in kernel.scales[:3]]
        cast = [(x * _FP8_STD).to(torch.float8_e4m3fn).float() for x in inputs]
        inputs = [x * factor for x, factor in zip(cast, scales, strict=True)]
        scale /= _FP8_STD**2 * scales[0] * scales[1]
    query, key, value = (x.bfloat16() for x in inputs)
    return query, key, value, scale


def _probes(
    layer: LayerShape,
    prefill: SlicedPrefill,
    context_lens: tuple[int, ...],
    window: int | None,
    device: torch.device,
    softmax_mode: str,
) -> tuple[Probe, Callable[[], Probe]]:
    """Return a sliced probe, and a function that builds the same probe with a full mask."""
    kernel = unsliced_kernel(layer.module, device, softmax_mode) if layer.is_fp8 else None
    key_len = prefill.context_len + prefill.query_len
    *inputs, scale = draw_inputs(layer, kernel, len(context_lens), prefill.query_len, key_len)
    query, key, value = (tensor.to(device) for tensor in inputs)
    stock, sinks = layer.module, None
    if layer.has_sinks:
        sinks = torch.full((layer.heads,), _SINK, dtype=torch.bfloat16, device=device)
    elif kernel is not None:
        # INC's module would round the output to fp8, with a scale calibrated for other data.
        stock = partial(_one_call, kernel)
    lens = torch.tensor(context_lens, dtype=torch.int32, device=device)
    probe = Probe(query, key, value, lens, prefill, scale, window, sinks, layer.module)

    def unsliced() -> Probe:
        mask = full_mask(query.transpose(1, 2), prefill.context_len, lens, window)
        return probe._replace(mask=mask, module=stock)

    return probe, unsliced


def _one_call(kernel: FusedSdpaKernel, *arguments: Any) -> torch.Tensor:
    """Call `kernel` once, with the arguments of a FusedSDPA module."""
    query, key, value, mask, _dropout, _causal, scale = arguments[:7]
    return unsliced_attention(kernel, query, key, value, mask, scale=scale)
