"""The cache-write ops against float64 arithmetic and plain indexing, on sentinel-filled caches."""

from functools import partial

import torch

from vllm_kvslice import ops
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.ops.reference import norm_and_rotate
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.slicing.reference import worst_head_error

# 40 heads of 128 are more than a writer that stops at 512 pieces a token would reach.
_HEADS, _SIZE, _BLOCKS, _BLOCK = 40, 128, 6, 16
_SLOTS = [*range(20, 52), -1, 95, 3, 70, 0]  # a run from inside a block, padding, then scattered
_SENTINEL = 0x5A
_SCALE = 0.25  # a power of two, so that float64 and float32 divide alike
_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def checks(device: str) -> dict[str, Check]:
    found: dict[str, Check] = {
        f"{layout} write, {kind}": partial(_write, device, layout, kind)
        for layout in ("flash", "paged")
        for kind in ("auto", *_FP8)
    }
    return found | {"fused write": partial(_fused_write, device)}


def _draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def _sentinels(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(torch.uint8).fill_(_SENTINEL)
    return tensor


def _write(device: str, layout: str, kind: str) -> Finding:
    rows = _draw(len(_SLOTS), 2, _HEADS, _SIZE)
    rows[0, :, 0, 0] = 1e6  # saturates in fp8
    stored = rows
    if kind in _FP8:
        limit = torch.finfo(_FP8[kind]).max
        stored = (rows.double() / _SCALE).clamp(-limit, limit).to(_FP8[kind]).view(torch.uint8)
    expected = _sentinels((2, _BLOCKS * _BLOCK, _HEADS, _SIZE), stored.dtype)
    for token, slot in enumerate(_SLOTS):
        if slot >= 0:
            expected[:, slot] = stored[token]
    keys, values = expected.unflatten(1, (_BLOCKS, _BLOCK))
    if layout == "paged":
        keys = keys.unflatten(3, (-1, 16 // stored.element_size())).permute(0, 2, 3, 1, 4)
        values = values.permute(0, 2, 3, 1)

    key_cache, value_cache = (_sentinels(x.shape, x.dtype).to(device) for x in (keys, values))
    key, value = rows.to(device).unbind(1)
    slots, scale = torch.tensor(_SLOTS, device=device), torch.tensor(_SCALE, device=device)
    write = ops.reshape_and_cache if layout == "paged" else ops.reshape_and_cache_flash
    write(key, value, key_cache, value_cache, slots, kind, scale, scale)
    wrong = int((key_cache.cpu() != keys).sum() + (value_cache.cpu() != values).sum())
    return Finding(wrong == 0, f"{wrong} of {expected.numel()} cache elements differ")


def _fused_write(device: str) -> Finding:
    tokens, heads, epsilon = _BLOCK, 4, 1e-6
    qkv, weight = _draw(tokens, 3, heads, _SIZE), _draw(_SIZE)
    angles = _draw(tokens, _SIZE // 2).double()
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()
    query, key, value = qkv.double().unbind(1)
    rotate = partial(norm_and_rotate, weight=weight.double(), epsilon=epsilon, is_neox=True)
    expected = [
        rotate(query, cos_sin=cos_sin.double()),
        rotate(key, cos_sin=cos_sin.double()),
        value,
    ]

    caches = _sentinels((2, 1, _BLOCK, heads, _SIZE), torch.bfloat16).to(device)
    order, one = torch.arange(tokens, device=device), torch.ones((), device=device)
    query, key, value = qkv.to(device).unbind(1)
    rotated = ops.rope_and_cache(
        query,
        key,
        value,
        caches[0],
        caches[1],
        order,
        "auto",
        one,
        one,
        positions=order,
        cos_sin_cache=cos_sin.to(device),
        is_neox=True,
        q_weight=weight.to(device),
        k_weight=weight.to(device),
        epsilon=epsilon,
    )
    actual = torch.stack([rotated, caches[0, 0], caches[1, 0]])
    error = worst_head_error(actual.transpose(1, 2), torch.stack(expected).transpose(1, 2))
    return within(error, TOLERANCE[torch.bfloat16])
