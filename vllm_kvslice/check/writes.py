"""These checks run the cache writes on a device, and compare them with the ops' references."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_kvslice import ops
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.ops import reference
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.ops.write import format_for
from vllm_kvslice.slicing.reference import worst_head_error

# 40 heads of 128 would expose a kernel that writes at most 512 vectors of a token.
_HEADS, _SIZE, _BLOCKS, _BLOCK = 40, 128, 6, 16
# The slots are a run that starts inside a block, then padding, and then scattered ones.
_SLOTS = [*range(20, 52), -1, 95, 3, 70, 0]
_SENTINEL = 90


def checks(device: str) -> dict[str, Check]:
    found: dict[str, Check] = {
        f"{layout} write, {kind}": partial(_write, device, layout, kind)
        for layout in ("flash", "paged")
        for kind in ("auto", "fp8_e4m3", "fp8_e5m2")
    }
    return found | {"fused write": partial(_fused_write, device)}


def _draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def _write(device: str, layout: str, kind: str) -> Finding:
    def written(write: Callable[..., None], where: str, cache_format: object) -> torch.Tensor:
        rows = _draw(2, len(_SLOTS), _HEADS, _SIZE).to(where)
        rows[:, 0, 0, 0] = 1e6  # This saturates in fp8.
        dtype = rows.dtype if kind == "auto" else torch.uint8
        caches = rows.new_full((2, _BLOCKS, _BLOCK, _HEADS, _SIZE), _SENTINEL, dtype=dtype)
        keys, values = caches
        if layout == "paged":
            keys = keys.view(_BLOCKS, _HEADS, -1, _BLOCK, 16 // dtype.itemsize)
            values = values.view(_BLOCKS, _HEADS, _SIZE, _BLOCK)
        slots, scale = torch.tensor(_SLOTS, device=where), torch.tensor(0.3, device=where)
        write(*rows, keys, values, slots, cache_format, scale, scale)
        return caches.cpu()

    name = "reshape_and_cache" if layout == "paged" else "reshape_and_cache_flash"
    expected = written(getattr(reference, name), "cpu", format_for(kind, torch.bfloat16))
    wrong = int((written(getattr(ops, name), device, kind) != expected).sum())
    return Finding(wrong == 0, f"{wrong} of {expected.numel()} cache elements differ")


def _fused_write(device: str) -> Finding:
    rows, weight, angles = _draw(3, _BLOCK, 4, _SIZE), _draw(_SIZE), _draw(_BLOCK, _SIZE // 2)
    cos_sin, epsilon = torch.cat([angles.cos(), angles.sin()], dim=1), 1e-6
    expected = rows.double()
    for each in expected[:2]:  # The queries and the keys are rotated, and the values are not.
        each.copy_(reference.norm_and_rotate(each, weight, epsilon, cos_sin, is_neox=True))

    query, key, value = rows.to(device)
    caches, weight = key.new_full((2, 1, *key.shape), _SENTINEL), weight.to(device)
    order, one = torch.arange(_BLOCK, device=device), torch.ones((), device=device)
    query = ops.rope_and_cache(
        *(query, key, value, caches[0], caches[1], order, "auto", one, one),
        positions=order,
        cos_sin_cache=cos_sin.to(device),
        is_neox=True,
        q_weight=weight,
        k_weight=weight,
        epsilon=epsilon,
    )
    found = torch.cat([query[None], caches[:, 0]])
    error = worst_head_error(found.transpose(1, 2), expected.transpose(1, 2))
    return within(error, TOLERANCE[torch.bfloat16])
