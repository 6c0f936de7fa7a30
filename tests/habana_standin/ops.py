"""`torch.ops.hpu`: sdpa_recomp_fwd, fp8_sdpa_recomp_fwd, the fp8 product and the two fp8 casts."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

FP8 = torch.float8_e4m3fn
# What a fully masked row returns, as (out, m, linv). None leaves the arithmetic's own result.
EMPTY_ROWS = {
    "uniform": None,
    "-inf": (0.0, -torch.inf, 1.0),
    "+inf": (torch.inf, torch.inf, torch.inf),
    "nan": (torch.nan, torch.nan, torch.nan),
    "zero reciprocal": (0.0, 0.0, 0.0),
}


class Call(NamedTuple):
    query: torch.Size
    key: torch.Size
    dtype: torch.dtype
    mask: torch.Size | None
    causal: bool
    statistics: bool


@dataclass
class Card:
    """The answers to what is unknown, then faults that a sound card does not have."""

    empty_row: str = "nan"
    statistics_dtype: torch.dtype = torch.bfloat16
    bf16_fast_factor: float = 128.0
    causal_statistics_merge: bool = False
    fp8_max: float = 448.0
    max_mask_bytes: int = 2**31  # a mask plane of this size gives NaN; tests scale it down

    row_mask: str = "works"  # with statistics; or "ignored", or "refused"
    empty_rows_spread: bool = False  # NaN from a fully masked row reaches its neighbours
    factor_varies: bool = False  # the reciprocal's scaling depends on the number of keys
    corrupts_groups: bool = False  # all KV groups but the first, under a mask with statistics
    corrupts_groups_from: float = torch.inf  # the same, but only in tiles of this many rows
    corrupts_unsliced_from: float = torch.inf  # the same in the call that has no statistics
    ignores_sinks: bool = False
    fp8_ignores_value_scale: bool = False
    fp8_fast_is_coarse: bool = False  # `fast` mode is wrong in fp8, sliced or not

    calls: list[Call] = field(default_factory=list)
    mark_steps: int = 0


card = Card()


@contextmanager
def using(**answers):
    """Another card for the length of the block."""
    global card
    before, card = card, Card(**answers)
    try:
        yield card
    finally:
        card = before


def require(condition, message):
    if not condition:
        raise RuntimeError(f"stand-in: {message}")


def softmax_parts(query, key, value, mask, scale, causal):
    """(out, m, linv) in float32, as a kernel whose maximum has the statistics' dtype."""
    scores = (query.float() * scale) @ key.float().mT
    if mask is not None:
        scores += mask
        if mask.dtype == torch.bfloat16 and mask.shape[-2:].numel() * 2 >= card.max_mask_bytes:
            scores.fill_(torch.nan)
    if causal:  # aligned top-left
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1)
        scores.masked_fill_(hidden, -torch.inf)
    maximum = scores.amax(-1, keepdim=True).to(card.statistics_dtype).float()
    reciprocal = 1 / scores.sub_(maximum).exp_().sum(-1, keepdim=True)
    return scores @ value.float() * reciprocal, maximum, reciprocal


def _check(query, key, value, mask, dropout, causal, statistics, mode, valid_lens, side):
    require(query.dim() == key.dim() == value.dim() in (4, 5), "q, k and v must be 4-D or 5-D")
    pairs = zip(query.shape[1:-2], key.shape[1:-2], strict=True)
    require(all(ours in (1, theirs) for theirs, ours in pairs), "the op only broadcasts heads")
    require(query.shape[0] == key.shape[0], "q and k must have one batch size")
    require(key.shape == value.shape and key.shape[-1] == query.shape[-1], "one head size only")
    tensors = [query, key, value] + ([] if mask is None else [mask])
    require(all(tensor.is_contiguous() for tensor in tensors), "tiles must be contiguous")
    require(dropout == 0, "no dropout in inference")
    modes = ("fast", "fp32", "None") if query.dtype == FP8 else ("fast", "fp32")  # INC passes None
    require(mode in modes, f"{mode!r} would silently mean the default softmax")
    require(side in ("left", "right"), "the padding side is left or right")
    require(valid_lens is None or not statistics, "valid_seq_len excludes statistics")
    if mask is not None:
        require(not causal, "causal takes no mask")
        require(mask.dtype == torch.bfloat16, "masks are additive bfloat16")
        require(mask.dim() == query.dim(), "the mask needs as many axes as the query")
        require(mask.shape[-1] == key.shape[-2], "the mask must span the keys")
        require(mask.shape[-2] in (1, query.shape[-2]), "the mask has one row or all")


def _attend(query, key, value, mask, scale, causal, statistics, factor):
    if statistics and mask is not None and mask.shape[-2] == 1 < query.shape[-2]:
        require(card.row_mask != "refused", "a one-row mask excludes statistics")
        mask = None if card.row_mask == "ignored" else mask
    out, maximum, reciprocal = softmax_parts(query, key, value, mask, scale, causal)
    reciprocal /= factor * (key.shape[-2] / 128 if card.factor_varies else 1)
    if causal and not card.causal_statistics_merge:
        maximum = maximum * 1.4427 + 1  # as if from another algorithm, in base 2
    if mask is not None:
        empty = (mask < -1e30).all(-1, keepdim=True)
        if EMPTY_ROWS[card.empty_row]:
            for tensor, fill in zip(
                (out, maximum, reciprocal), EMPTY_ROWS[card.empty_row], strict=True
            ):
                tensor.masked_fill_(empty, fill)
        if card.empty_rows_spread and empty.any():
            out.fill_(torch.nan)
        corrupts = card.corrupts_groups or query.shape[-2] >= card.corrupts_groups_from
        if corrupts and statistics and query.dim() == 5:
            out[:, 1:] = out[:, :1].clone()
    if not statistics:
        return out, out.new_empty(1), out.new_empty(1)
    return out, maximum.to(card.statistics_dtype), reciprocal.to(card.statistics_dtype)


def _record(query, key, mask, causal, statistics):
    shape = None if mask is None else mask.shape
    card.calls.append(Call(query.shape, key.shape, query.dtype, shape, causal, statistics))


def _check_scale(scale):
    require(scale is not None and scale.dtype == torch.float32, "scales are float32 tensors")
    require(scale.numel() == 1, "scales are per tensor")


def _sdpa(query, key, value, mask, dropout, scale, causal, statistics, mode, valid_lens, side):
    _check(query, key, value, mask, dropout, causal, statistics, mode, valid_lens, side)
    require(query.dtype == key.dtype == value.dtype == torch.bfloat16, "inputs must be bfloat16")
    _record(query, key, mask, causal, statistics)
    factor = card.bf16_fast_factor if mode == "fast" else 1
    out, maximum, reciprocal = _attend(query, key, value, mask, scale, causal, statistics, factor)
    return out.bfloat16(), maximum, reciprocal, out.new_zeros(1)


def _fp8_sdpa(query, key, value, mask, dropout, scale, causal, statistics, mode, *rest):
    *input_scales, q_scale_s, q_scale_o, d_scale_s = rest[:6]
    amax_s, amax_o, valid_lens, side, window, sinks = rest[6:]
    _check(query, key, value, mask, dropout, causal, statistics, mode, valid_lens, side)
    require(query.dtype == key.dtype == value.dtype == FP8, "inputs must be e4m3")
    require(not (amax_s or amax_o), "maxima are for calibration")
    require(list(window) == [-1, -1] and sinks is None, "no window and no sinks in a tile")
    for factor in (*input_scales, q_scale_s, d_scale_s):
        _check_scale(factor)
    _record(query, key, mask, causal, statistics)
    if card.fp8_ignores_value_scale:
        input_scales[2] = torch.ones(())
    inputs = [x.float() * s for x, s in zip((query, key, value), input_scales, strict=True)]
    factor = 128 if mode == "fast" else 1
    scale *= 0.7 if card.fp8_fast_is_coarse and mode == "fast" else 1
    out, maximum, reciprocal = _attend(*inputs, mask, scale, causal, statistics, factor)
    out = out * q_scale_s * d_scale_s
    out = out.bfloat16() if q_scale_o is None else _to_fp8(out, q_scale_o, False, False, FP8)[0]
    return out, maximum, reciprocal, *(torch.zeros(1) for _ in range(3))


def _to_fp8(tensor, scale, stochastic, is_amax, dtype):
    _check_scale(scale)
    require(dtype == FP8 and not stochastic and not is_amax, "only plain casts to e4m3")
    scaled = (tensor.float() * scale).clamp(-card.fp8_max, card.fp8_max)
    return scaled.to(FP8), torch.zeros(1)


def _from_fp8(tensor, scale, dtype):
    _check_scale(scale)
    return (tensor.float() * scale).to(dtype)


def _fp8_product(a, turn_a, b, turn_b, into, dtype, a_scale, b_scale, bias, accumulate):
    require(a.dtype == b.dtype == FP8, "inputs must be e4m3")
    require(not (turn_a or turn_b or accumulate) and into is bias is None, "only a plain product")
    return (a.float() @ b.float() * a_scale * b_scale).to(dtype)


def _fake_attention(results):
    def fake(query, *_):
        out = query.new_empty(query.shape, dtype=torch.bfloat16)
        shape = (*query.shape[:-1], 1)
        statistics = [query.new_empty(shape, dtype=card.statistics_dtype) for _ in range(2)]
        rest = [query.new_empty(1, dtype=torch.float32) for _ in range(results - 3)]
        return out, *statistics, *rest

    return fake


def _define(name, types, results, implementation, fake):
    # Meaningless names, since the real ops' names are no part of the contract.
    arguments = ", ".join(f"{kind} a{i}" for i, kind in enumerate(types.split()))
    returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    torch.library.define(f"hpu::{name}", f"({arguments}) -> {returned}")
    torch.library.impl(f"hpu::{name}", "cpu", implementation)
    if fake:
        torch.library.register_fake(f"hpu::{name}", fake)


_COMMON = "Tensor Tensor Tensor Tensor? float float bool bool str"
_define("sdpa_recomp_fwd", f"{_COMMON} Tensor? str", 4, _sdpa, _fake_attention(4))
_define(
    "fp8_sdpa_recomp_fwd",
    f"{_COMMON} {'Tensor? ' * 6} bool bool Tensor? str int[] Tensor?",
    6,
    _fp8_sdpa,
    _fake_attention(6),
)
_define(
    "cast_to_fp8_v2",
    "Tensor Tensor? bool bool ScalarType",
    2,
    _to_fp8,
    lambda tensor, *_: (torch.empty_like(tensor, dtype=FP8), torch.empty(1)),
)
_define(
    "cast_from_fp8",
    "Tensor Tensor? ScalarType",
    1,
    _from_fp8,
    lambda tensor, _, dtype: torch.empty_like(tensor, dtype=dtype),
)
# vllm-gaudi calls this one by keyword.
torch.library.define(
    "hpu::fp8_gemm_v2",
    "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "float A_scale_inv, float B_scale_inv, Tensor? bias, bool accumulate) -> Tensor",
)
torch.library.impl("hpu::fp8_gemm_v2", "cpu", _fp8_product)
# vllm-gaudi's fp8 cache passes its scale as a float.
_define(
    "cast_to_fp8_v2.scalar",
    "Tensor float bool bool ScalarType",
    2,
    lambda tensor, scale, *rest: _to_fp8(tensor, torch.tensor(scale), *rest),
    None,
)
_define(
    "cast_from_fp8.scalar",
    "Tensor float ScalarType",
    1,
    lambda tensor, scale, dtype: _from_fp8(tensor, torch.tensor(scale), dtype),
    None,
)
