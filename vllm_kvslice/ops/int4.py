"""This is the codec of `kvslice_int4` in plain PyTorch. docs/compact.md specifies its bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kvslice.formats import INT4
from vllm_kvslice.ops._checks import require, require_within
from vllm_kvslice.ops._rotation import rotate, rotate_back

TILE = INT4.tile_tokens
_VALUE_LEVELS = 2**INT4.value_bits
_KEY_ZERO, _VALUE_ZERO, _CENTER_ZERO = 127.5, 3.5, 32767.5
_VALUE_STEP = 0.586  # For 8 even levels, this multiple of the RMS has the least Gaussian error.


class _Tiles(NamedTuple):
    """These are views of the parts of some tiles, whose shape is [..., tile bytes]."""

    codes: Tensor  # [..., 64, D]
    center: Tensor  # [..., 2, D], the high bytes and then the low bytes
    scales: Tensor  # [..., 2, 64] in bfloat16, the keys' and then the values'

    @classmethod
    def of(cls, tiles: Tensor, size: int) -> "_Tiles":
        codes, center, scales = tiles.split([TILE * size, 2 * size, 4 * TILE], dim=-1)
        scales = scales.view(torch.bfloat16).unflatten(-1, (2, TILE))
        return cls(codes.unflatten(-1, (TILE, size)), center.unflatten(-1, (2, size)), scales)

    def center_step(self) -> Tensor:
        """Return the power of two [..., 1, 1] whose float32 exponent is the first low byte."""
        return (self.center[..., 1:, :1].int() << 23).view(torch.float32)

    def rotated_center(self) -> Tensor:
        high, low = self.center.float().split(1, dim=-2)
        return (256 * high + low - _CENTER_ZERO) * self.center_step()

    def rotated(self) -> tuple[Tensor, Tensor]:
        """Return the keys and the values [..., 64, D] in float32, still rotated."""
        key_scales, value_scales = self.scales.float()[..., None].unbind(-3)
        keys = self.rotated_center() + (self.codes - _KEY_ZERO) * key_scales
        return keys, _alternate((self.codes % _VALUE_LEVELS - _VALUE_ZERO) * value_scales)


def write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor, start: int = 0) -> None:
    """Encode one sequence's tokens [T, H, D] from `start` on, which must fill whole tiles."""
    require(start % TILE == 0 == len(slots) % TILE, f"slots must fill whole tiles of {TILE} tokens")
    keys, values = (rotate(x.unflatten(0, (-1, TILE)).transpose(1, 2)) for x in (key, value))
    encoded = kv_cache.new_empty(*keys.shape[:2], TILE * kv_cache.shape[3])
    tiles = _Tiles.of(encoded, key.shape[2])
    center = keys.mean(2, keepdim=True)
    if start == 0:  # Most heads use the first key as an attention sink, so it must be precise.
        center[:1] = keys[:1, :, :1]
    _store_center(tiles, center)
    value_codes = _store_value_scales(tiles, _alternate(values))
    _store_keys(tiles, keys - tiles.rotated_center(), value_codes)
    require_within("slots", slots, kv_cache.shape[:2].numel())
    _by_tile(kv_cache)[_index(kv_cache, slots[::TILE] // TILE)] = encoded


def read(kv_cache: Tensor, slots: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Return the dequantised keys and values of these slots, each [T, H, D] in float32."""
    require_within("slots", slots, kv_cache.shape[:2].numel())
    numbers, places = (slots // TILE).unique(return_inverse=True)
    tiles = _Tiles.of(_by_tile(kv_cache)[_index(kv_cache, numbers)], head_size)
    keys, values = (rotate_back(each[places, :, slots % TILE]) for each in tiles.rotated())
    return keys, values


def code_distance(found: Tensor, expected: Tensor, head_size: int) -> float:
    """Return the largest difference between two caches' rotated elements, in `expected`'s steps."""
    caches = _by_tile(found), _by_tile(expected)
    differs = (caches[0] != caches[1]).any(-1)
    if not differs.any():
        return 0.0
    ours, theirs = (_Tiles.of(each[differs], head_size) for each in caches)
    key_scales, value_scales = theirs.scales.float()[..., None].unbind(-3)
    # A key that equals its centre leaves only the centre's rounding error to encode.
    steps = _VALUE_LEVELS * key_scales + theirs.center_step(), value_scales
    worst = 0.0
    for a, b, step in zip(ours.rotated(), theirs.rotated(), steps, strict=True):
        is_equal = (a == b) | (a.isnan() & b.isnan())
        apart = ((a - b) / step).abs().masked_fill(is_equal, 0)
        worst = max(worst, float(apart.nan_to_num(nan=torch.inf, posinf=torch.inf).max()))
    return worst


def _alternate(values: Tensor) -> Tensor:
    """Negate the odd tokens' values [..., 64, D], which keeps the kernel's sums of codes small."""
    return values * (1 - 2 * (torch.arange(TILE, device=values.device)[:, None] % 2))


def _by_tile(kv_cache: Tensor) -> Tensor:
    """View a cache as [B, H, tiles, tile bytes]."""
    blocks, block_size, heads, token_bytes = kv_cache.shape
    return kv_cache.transpose(1, 2).view(blocks, heads, block_size // TILE, TILE * token_bytes)


def _index(kv_cache: Tensor, tiles: Tensor) -> tuple[Tensor, slice, Tensor]:
    per_block = kv_cache.shape[1] // TILE
    return tiles // per_block, slice(None), tiles % per_block


def _store_center(tiles: _Tiles, center: Tensor) -> None:
    largest = center.abs().amax(-1, keepdim=True).float()
    exponent = ((largest.view(torch.int32) >> 23 & 255) - 14).clamp(min=0)
    exponent = exponent.where(largest.isfinite(), 255)
    step = (exponent << 23).view(torch.float32)
    levels = (center / step).nan_to_num(0, 0, 0).floor() + 2**15
    high, low = levels // 256, levels % 256
    # The first low byte is the exponent, so its high byte is chosen to suit that.
    high[..., :1] = ((levels[..., :1] - exponent + 128) // 256).clamp(0, 255)
    low[..., :1] = exponent
    tiles.center.copy_(torch.cat([high, low], dim=-2))


def _store_value_scales(tiles: _Tiles, values: Tensor) -> Tensor:
    """Store the scales that make each value unbiased along itself, and return the codes."""
    power = values.square().mean(-1, keepdim=True)
    levels = (values / (_VALUE_STEP * power.sqrt())).nan_to_num(0, 0, 0).floor()
    codes = (levels + _VALUE_LEVELS // 2).clamp(0, _VALUE_LEVELS - 1)
    scale = power / ((codes - _VALUE_ZERO) * values).mean(-1, keepdim=True)
    tiles.scales[..., 1, :] = _stored(scale.where(power != 0, 0))[..., 0]
    return codes


def _store_keys(tiles: _Tiles, keys: Tensor, value_codes: Tensor) -> None:
    """Store the byte that is nearest to each key's element, of those that end in the value's."""
    scale = _stored(keys.abs().amax(-1, keepdim=True) / _KEY_ZERO)
    wanted = (keys / scale).nan_to_num(0, 0, 0) + _KEY_ZERO
    high = ((wanted - value_codes) / _VALUE_LEVELS).round().clamp(0, 2**INT4.key_bits - 1)
    tiles.codes.copy_(high * _VALUE_LEVELS + value_codes)
    tiles.scales[..., 0, :] = scale[..., 0]


def _stored(scale: Tensor) -> Tensor:
    """Round a scale to bfloat16. An infinite one becomes NaN, so that no weight can hide it."""
    scale = scale.float().bfloat16()
    return scale.where(scale.isfinite(), torch.nan)
