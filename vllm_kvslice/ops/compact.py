"""The compact cache formats in plain PyTorch. docs/cpu.md specifies their bytes."""

import hashlib
from functools import cache

import torch
from torch import Tensor

from vllm_kvslice.limits import BLOCK_MULTIPLE, COMPACT_BITS
from vllm_kvslice.ops._checks import require_within

_STEP_BYTES = 4
_SIGNS = int.from_bytes(hashlib.sha256(b"kvslice").digest(), "little")


def token_bytes(name: str, head_size: int) -> int:
    """For one token of one KV head."""
    return sum(_plane_bytes(name, head_size))


def write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor, name: str) -> None:
    """Store [T, H, D] in a cache of [B, H, N, token bytes]. A negative slot is skipped."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    slots, block_size = slots[tokens], kv_cache.shape[2]
    require_within("slot_mapping", slots, len(kv_cache) * block_size)
    block, tile = slots // block_size, slots % block_size // BLOCK_MULTIPLE
    key_bits, value_bits = COMPACT_BITS[name]
    keys, key_steps = _encode(key[tokens], key_bits)
    values, value_steps = _encode(value[tokens], value_bits)
    planes = _planes(kv_cache, name, key.shape[2])
    for plane, rows in zip(planes, (keys, values, key_steps, value_steps), strict=True):
        plane[block, :, tile, slots % BLOCK_MULTIPLE] = rows


def read(blocks: Tensor, name: str, head_size: int) -> tuple[Tensor, Tensor]:
    """The keys and values that [B, H, N, token bytes] stand for, each [B, H, N, D] in float32."""
    keys, values, key_steps, value_steps = (
        plane.flatten(2, 3) for plane in _planes(blocks, name, head_size)
    )
    key_bits, value_bits = COMPACT_BITS[name]
    return _decode(keys, key_steps, key_bits), _decode(values, value_steps, value_bits)


def _plane_bytes(name: str, head_size: int) -> tuple[int, ...]:
    return *(head_size * bits // 8 for bits in COMPACT_BITS[name]), _STEP_BYTES, _STEP_BYTES


def _planes(kv_cache: Tensor, name: str, head_size: int) -> list[Tensor]:
    """Views [B, H, tiles, 16, bytes] of the keys' and values' codes, and then of their steps."""
    sizes = [BLOCK_MULTIPLE * size for size in _plane_bytes(name, head_size)]
    tiles = kv_cache.view(*kv_cache.shape[:2], kv_cache.shape[2] // BLOCK_MULTIPLE, sum(sizes))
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
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return codes, step.view(torch.uint8)


def _decode(codes: Tensor, step: Tensor, bits: int) -> Tensor:
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    levels = codes.float() - (2 ** (bits - 1) - 0.5)
    back = _rotation(codes.shape[-1]).to(levels).T
    return levels @ back * step.contiguous().view(torch.float32)
