"""This is the compact formats' codec in plain PyTorch. docs/compact.md specifies their bytes.

The functions here pass `kvslice_int4` on to the module `int4`.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_kvslice.formats import COMPACT, INT4, CacheFormat
from vllm_kvslice.ops import int4
from vllm_kvslice.ops._checks import Shapes, require, require_within
from vllm_kvslice.ops._rotation import rotate, rotate_back

# As a limit for `code_distance`, this allows a code to be one off and its scale to be rounded.
ONE_CODE = 1.01
_TILE_TOKENS, _SCALE_BYTES = 16, 4


def zeros(name: str, blocks: int, block_size: int, heads: int, size: int, **where: Any) -> Tensor:
    """Return an empty cache [B, N, H, token bytes], in which each head of a block is contiguous."""
    require(name in COMPACT, f"name must be one of {', '.join(COMPACT)}, not {name!r}")
    shape = blocks, heads, block_size, COMPACT[name].token_bytes(size)
    return torch.zeros(shape, dtype=torch.uint8, **where).transpose(1, 2)


def check_cache(
    cache_format: CacheFormat,
    shapes: Shapes,
    key_cache: Tensor,
    value_cache: Tensor,
    name: str = "key_cache",
) -> None:
    """Check that both caches are one tensor like those of `zeros`, for the heads in `shapes`."""
    size, allowed = shapes.sizes["head_size"], cache_format.head_sizes
    require(size in allowed, f"{name} must be for a head size in {allowed} to be compact")
    shapes.sizes["token_bytes"] = cache_format.token_bytes(size)
    shapes.check("blocks block_size kv_heads token_bytes", [torch.uint8], **{name: key_cache})
    tile = cache_format.tile_tokens
    require(
        key_cache.shape[1] % tile == 0 and key_cache[:1, :, :1].is_contiguous(),
        f"{name} must have blocks of a size that {tile} divides, with each head contiguous",
    )
    layouts = {(each.data_ptr(), each.shape, each.stride()) for each in (key_cache, value_cache)}
    require(len(layouts) == 1, "value_cache must be key_cache itself in a compact format")


def write(
    cache_format: CacheFormat, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor
) -> None:
    """Quantise and store keys and values [T, H, D]. A negative slot is skipped."""
    require(cache_format is not INT4, "kvslice_int4 is written in whole tiles, by int4.write")
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    index = _index(kv_cache, slots[tokens], "slot_mapping")
    sides = _sides(cache_format, kv_cache, key.shape[2])
    for rows, (codes, scales, bits) in zip((key, value), sides, strict=True):
        codes[index], scales[index] = _quantize(rows[tokens], bits)


def read(
    cache_format: CacheFormat, kv_cache: Tensor, slots: Tensor, head_size: int
) -> tuple[Tensor, Tensor]:
    """Return the dequantised keys and values of these slots, each [T, H, D] in float32."""
    if cache_format is INT4:
        return int4.read(kv_cache, slots, head_size)
    index = _index(kv_cache, slots, "slots")
    keys, values = (
        _dequantize(codes[index], scales[index], bits)
        for codes, scales, bits in _sides(cache_format, kv_cache, head_size)
    )
    return keys, values


def code_distance(
    cache_format: CacheFormat, found: Tensor, expected: Tensor, head_size: int
) -> float:
    """Return the largest difference between two caches' rotated elements, in `expected`'s scales.

    The kernels round in float32, so now and then a code is one off. NaN equals only NaN.
    """
    if cache_format is INT4:
        return int4.code_distance(found, expected, head_size)
    differs = (found != expected).flatten(1).any(1)
    if not differs.any():
        return 0.0
    caches = (x.transpose(1, 2)[differs].contiguous().transpose(1, 2) for x in (found, expected))
    worst = 0.0
    for pair in zip(*(_sides(cache_format, each, head_size) for each in caches), strict=True):
        (a, a_scale), (b, b_scale) = (
            (_centered(codes, bits), _as_floats(scales).double()) for codes, scales, bits in pair
        )
        apart = (a * a_scale - b * b_scale).abs()
        is_equal = (apart == 0) | (a_scale.isnan() & b_scale.isnan())
        apart = (apart / b_scale.abs()).masked_fill(is_equal, 0)
        worst = max(worst, float(apart.nan_to_num(nan=torch.inf, posinf=torch.inf).max()))
    return worst


def _index(kv_cache: Tensor, slots: Tensor, name: str) -> tuple[Any, ...]:
    """Return the index that selects these slots from a view that `_sides` gives."""
    block_size = kv_cache.shape[1]
    require_within(name, slots, len(kv_cache) * block_size)
    tile = slots % block_size // _TILE_TOKENS
    return slots // block_size, slice(None), tile, slots % _TILE_TOKENS


def _sides(
    cache_format: CacheFormat, kv_cache: Tensor, head_size: int
) -> list[tuple[Tensor, Tensor, int]]:
    """Return the codes, the scales and the bits, first of the keys and then of the values.

    The codes and the scales are views of the cache, with the shape [B, H, tiles, 16, bytes].
    """
    bits = cache_format.key_bits, cache_format.value_bits
    row_bytes = *(head_size * each // 8 for each in bits), _SCALE_BYTES, _SCALE_BYTES
    sizes = [_TILE_TOKENS * each for each in row_bytes]
    blocks, block_size, heads, _ = kv_cache.shape
    tiles = kv_cache.transpose(1, 2).view(blocks, heads, block_size // _TILE_TOKENS, sum(sizes))
    parts = [part.unflatten(3, (_TILE_TOKENS, -1)) for part in tiles.split(sizes, dim=3)]
    return list(zip(parts[:2], parts[2:], bits, strict=True))


def _quantize(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the bytes of each vector's codes and scale."""
    half = 2 ** (bits - 1)
    rotated = rotate(vectors)
    scale = (rotated.abs().amax(-1, keepdim=True) / (half - 0.5)).float()
    scale = scale.where(scale.isfinite(), torch.nan)
    centered = (rotated / scale).floor().clamp(-half, half - 1).where(scale > 0, 0)
    codes = (centered + half).to(torch.uint8)
    if bits == 4:
        first, second = codes.chunk(2, dim=-1)
        codes = first | second << 4
    return codes, _dense(scale).view(torch.uint8)


def _centered(codes: Tensor, bits: int) -> Tensor:
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1)
    return codes.float() - (2 ** (bits - 1) - 0.5)


def _dense(tensor: Tensor) -> Tensor:
    """Return a dense copy. Unlike `contiguous`, this also resets an empty tensor's strides."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_floats(scale: Tensor) -> Tensor:
    return _dense(scale).view(torch.float32)


def _dequantize(codes: Tensor, scale: Tensor, bits: int) -> Tensor:
    return rotate_back(_centered(codes, bits)) * _as_floats(scale)
