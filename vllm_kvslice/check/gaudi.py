"""These checks test, on a real card, the behaviour that FusedSDPA does not document."""

import math
from functools import partial

import torch

from vllm_kvslice import settings
from vllm_kvslice.check.attention import CHUNK, CONTEXT, Case
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.slicing.kernels.hpu import (
    SOFTMAX_MODES,
    Fp8FusedSdpaKernel,
    Fp8Scale,
    Fp8Scales,
    FusedSdpaKernel,
    to_fp8,
)
from vllm_kvslice.slicing.masks import hidden_score
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.reference import BF16_LIMIT, FP8_LIMIT, worst_head_error

_DEVICE = "hpu"
_SCALE = Case.head_size**-0.5
_LSE_LIMIT = 0.05  # A bfloat16 maximum below 8 is off by up to 0.016.
_CAUSAL_SLACK = 1.25
# The query, key, value and softmax factors differ, so that a swap shows. They are powers of two, so
# that scaling is exact.
_FP8_FACTORS = (16.0, 8.0, 32.0, 128.0)


def checks(causal_tiles: bool) -> dict[str, Check]:
    return {
        "row masks with statistics": row_masks,
        "fully masked rows": empty_rows,
        "the 128 factor": reciprocal_factor,
        "causal statistics": partial(causal_statistics, in_use=causal_tiles),
        "grouped heads": grouped_heads,
        "fp8": fp8,
    }


def row_masks() -> Finding:
    """Check that a mask [B, 1, 1, KV] excludes its keys from the output and the statistics."""
    errors = [_masked_tile(FusedSdpaKernel(mode), (64, 200))[1:] for mode in SOFTMAX_MODES]
    out_error, lse_error = (max(kind) for kind in zip(*errors, strict=True))
    return Finding(
        out_error <= BF16_LIMIT and lse_error <= _LSE_LIMIT,
        f"output error {out_error:.2g}, log-sum-exp off by {lse_error:.2g}",
    )


def empty_rows() -> Finding:
    """Check that a fully masked row does not corrupt other rows. Its own result is dropped."""
    part, error, _ = _masked_tile(FusedSdpaKernel(), (CHUNK, 0))
    out, lse = float(part.out[1, 0, 0, 0]), float(part.lse[1, 0, 0])
    remark = f"they return {out:.2g} with a log-sum-exp of {lse:.2g}; other rows' "
    return within(error, BF16_LIMIT, remark)


def reciprocal_factor() -> Finding:
    """Check that the op scales the reciprocal of the softmax sum by one factor in every tile."""
    kernels = {f"bf16 {mode}": FusedSdpaKernel(mode) for mode in SOFTMAX_MODES}
    like = torch.zeros(1, 1, 1, Case.head_size, dtype=torch.bfloat16, device=_DEVICE)
    factors, drift = [], 0.0
    for name, kernel in kernels.items():
        factors.append(f"{name} {math.exp(float(kernel.statistics_offset(like))):.3g}")
        for keys in (CHUNK, CONTEXT):
            drift = max(drift, _masked_tile(kernel, None, keys)[2])
    verdict = "in every tile" if drift <= _LSE_LIMIT else f"but lse is off by {drift:.2g} in tiles"
    return Finding(drift <= _LSE_LIMIT, f"{', '.join(factors)}, {verdict}")


def causal_statistics(*, in_use: bool) -> Finding:
    """Check that causal tiles are about as accurate as masked ones. Fail only if `in_use`."""
    masked, causal = (
        max(Case().error(FusedSdpaKernel(m, causal_tiles=on), _DEVICE) for m in SOFTMAX_MODES)
        for on in (False, True)
    )
    errors = f"error {causal:.2g}, with a mask {masked:.2g}"
    if causal <= min(_CAUSAL_SLACK * masked, BF16_LIMIT):
        return Finding(True, f"they merge with other tiles' ({errors})")
    advice = f"{'unset' if in_use else 'do not set'} {settings.CAUSAL_TILES}"
    return Finding(not in_use, f"they do not merge with other tiles' ({errors}): {advice}")


def grouped_heads() -> Finding:
    """Check grouped heads under each kind of mask. Gaudi 3 has corrupted them under some."""
    cases = [Case((700, 300), heads=8, kv_heads=4, window=window) for window in (None, 400)]
    return within(max(case.error(FusedSdpaKernel(), _DEVICE) for case in cases), BF16_LIMIT)


def fp8() -> Finding:
    """Compare with float64 on inputs that fp8 holds exactly. The sink exposes a wrong factor."""
    tensors = [torch.tensor([factor, 1 / factor], device=_DEVICE) for factor in _FP8_FACTORS]
    scales = Fp8Scales(*(Fp8Scale(pair[0].clone(), pair[1].clone()) for pair in tensors))
    case = Case((260,), heads=4, sink=6.0)
    inputs = tuple(
        ((x.float() * factor).to(torch.float8_e4m3fn).float() / factor).bfloat16()
        for x, factor in zip(case.inputs(), _FP8_FACTORS, strict=False)
    )
    error = max(
        case.error(Fp8FusedSdpaKernel(scales, mode), _DEVICE, inputs) for mode in SOFTMAX_MODES
    )
    huge = to_fp8(torch.full((8,), 1e4, dtype=torch.bfloat16, device=_DEVICE), scales.query)
    top = torch.ops.hpu.cast_from_fp8(huge, torch.ones((), device=_DEVICE), torch.bfloat16)
    return within(error, FP8_LIMIT, f"e4m3 tops out at {float(top[0]):g}; ")


def _masked_tile(
    kernel: FusedSdpaKernel, visible: tuple[int, int] | None, keys: int = CHUNK
) -> tuple[Partial, float, float]:
    """Run one tile for two sequences, each of which attends to its first `visible` keys.

    If `visible` is None, the tile has no mask. Return the result on the CPU, and the errors of its
    output and log-sum-exp over the rows that attend to any key.
    """
    query, key, value = Case((CONTEXT, CONTEXT)).inputs()
    query, key, value = query[:, :, :CHUNK], key[:, :, :keys], value[:, :, :keys]
    counts = torch.tensor(visible or (keys, keys))
    hidden = torch.arange(keys) >= counts.view(2, 1, 1, 1)
    mask = (hidden * hidden_score(torch.bfloat16)).bfloat16().to(_DEVICE)
    out, lse = kernel.attend(
        kernel.prepare_query(query.to(_DEVICE)),
        *kernel.prepare_kv(key.to(_DEVICE), value.to(_DEVICE)),
        scale=_SCALE,
        mask=mask if visible else None,
    )
    out, lse = out.cpu(), (lse - kernel.statistics_offset(query.to(_DEVICE))).cpu()

    seen = counts > 0
    scores = (query.double() @ key.double().mT * _SCALE).masked_fill(hidden, -torch.inf)[seen]
    out_error = worst_head_error(out[seen], scores.softmax(-1) @ value[seen].double())
    lse_error = (lse[seen] - scores.logsumexp(-1)).abs().nan_to_num(nan=torch.inf).max()
    return Partial(out, lse), out_error, float(lse_error)
