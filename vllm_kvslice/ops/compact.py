"""The compact cache formats in plain PyTorch. docs/compact.md specifies their bytes."""

import hashlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import formats
from vllm_kvslice.limits import BLOCK_MULTIPLE
from vllm_kvslice.ops._checks import require_within

ONE_STEP = 1.01  # as a limit for `steps_apart`, since the steps themselves differ by rounding
_STEP_BYTES = 4
_SIGNS = int.from_bytes(hashlib.sha256(b"kvslice").digest(), "little")


def zeros(name: str, blocks: int, block_size: int, heads: int, size: int, **where: Any) -> Tensor:
    """A cache as the ops take it: [B, N, H, token bytes], with each head of a block in one run."""
    shape = blocks, heads, block_size, formats.COMPACT[name].token_bytes(size)
    return torch.zeros(shape, dtype=torch.uint8, **where).transpose(1, 2)


def write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    """Store [T, H, D]. A negative slot is skipped."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    place = _places(kv_cache, slots[tokens], "slot_mapping")
    key_bits, value_bits = _bits(kv_cache, key.shape[2])
    keys, key_steps = _encode(key[tokens], key_bits)
    values, value_steps = _encode(value[tokens], value_bits)
    planes = _planes(kv_cache, key.shape[2])
    for plane, rows in zip(planes, (keys, values, key_steps, value_steps), strict=True):
        plane[place] = rows


def read(kv_cache: Tensor, slots: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """The keys and values that these slots stand for, each [T, H, D] in float32."""
    place = _places(kv_cache, slots, "slots")
    keys, values, key_steps, value_steps = (plane[place] for plane in _planes(kv_cache, head_size))
    key_bits, value_bits = _bits(kv_cache, head_size)
    return _decode(keys, key_steps, key_bits), _decode(values, value_steps, value_bits)


def steps_apart(found: Tensor, expected: Tensor, head_size: int) -> float:
    """The largest difference between two caches in any rotated element, in `expected`'s steps.

    The kernels round in float32, so now and then a code is one off. NaN equals only NaN.
    """
    differs = (found != expected).flatten(1).any(1)
    planes, worst = [_planes(_blocks(each, differs), head_size) for each in (found, expected)], 0.0
    for side, bits in enumerate(_bits(found, head_size) if differs.any() else ()):
        (a, a_step), (b, b_step) = (
            (_levels(each[side], bits), _steps(each[2 + side]).double()) for each in planes
        )
        apart = (a * a_step - b * b_step).abs()
        is_equal = (apart == 0) | (a_step.isnan() & b_step.isnan())
        apart = (apart / b_step.abs()).masked_fill(is_equal, 0)
        worst = max(worst, float(apart.nan_to_num(nan=torch.inf, posinf=torch.inf).max()))
    return worst


def _blocks(kv_cache: Tensor, chosen: Tensor) -> Tensor:
    return kv_cache.transpose(1, 2)[chosen].contiguous().transpose(1, 2)


def _bits(kv_cache: Tensor, head_size: int) -> tuple[int, int]:
    """The bytes of a token tell the format."""
    by_size = {
        f.token_bytes(head_size): (f.key_bits, f.value_bits) for f in formats.COMPACT.values()
    }
    return by_size[kv_cache.shape[3]]


def _places(kv_cache: Tensor, slots: Tensor, name: str) -> tuple[Any, ...]:
    block_size = kv_cache.shape[1]
    require_within(name, slots, len(kv_cache) * block_size)
    tile = slots % block_size // BLOCK_MULTIPLE
    return slots // block_size, slice(None), tile, slots % BLOCK_MULTIPLE


def _planes(kv_cache: Tensor, head_size: int) -> list[Tensor]:
    """Views [B, H, tiles, 16, bytes] of the keys' and values' codes, and then of their steps."""
    codes = (head_size * bits // 8 for bits in _bits(kv_cache, head_size))
    sizes = [BLOCK_MULTIPLE * size for size in (*codes, _STEP_BYTES, _STEP_BYTES)]
    blocks, block_size, heads, _ = kv_cache.shape
    tiles = kv_cache.transpose(1, 2).view(blocks, heads, block_size // BLOCK_MULTIPLE, sum(sizes))
    return [plane.unflatten(3, (BLOCK_MULTIPLE, -1)) for plane in tiles.split(sizes, dim=3)]


@cache
def _rotation(size: int) -> Tensor:
    """A row vector times this has had its signs flipped, and then the Hadamard transform."""
    rows = [
        [-1 if ((i & j).bit_count() + (_SIGNS >> i)) & 1 else 1 for j in range(size)]
        for i in range(size)
    ]
    return torch.tensor(rows, dtype=torch.float64, device="cpu") / size**0.5


def _encode(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The bytes of each vector's codes, and of its step. In float64, all machines agree on them."""
    half = 2 ** (bits - 1)
    rotated = vectors.double() @ _rotation(vectors.shape[-1]).to(vectors.device)
    step = (rotated.abs().amax(-1, keepdim=True) / (half - 0.5)).float()
    step = step.where(step.isfinite(), torch.nan)
    levels = (rotated / step).floor().clamp(-half, half - 1).where(step > 0, 0)
    codes = (levels + half).to(torch.uint8)
    if bits == 4:
        first, second = codes.chunk(2, dim=-1)
        codes = first | second << 4
    return codes, _dense(step).view(torch.uint8)


def _levels(codes: Tensor, bits: int) -> Tensor:
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    return codes.float() - (2 ** (bits - 1) - 0.5)


def _dense(tensor: Tensor) -> Tensor:
    """Unlike `contiguous`, this also gives an empty tensor the strides that `view` asks for."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _steps(step: Tensor) -> Tensor:
    return _dense(step).view(torch.float32)


def _decode(codes: Tensor, step: Tensor, bits: int) -> Tensor:
    levels = _levels(codes, bits)
    return levels @ _rotation(levels.shape[-1]).to(levels).T * _steps(step)
