"""What each op computes, in plain PyTorch. `write` and `slices` document the arguments."""

import torch
from torch import Tensor

from vllm_kvslice import formats
from vllm_kvslice.ops import _checks, compact

_FP8_NAN = 0x7F
ZEROS, SKIPPED = -1, -2  # as slots for `widen_cache`


def encode(rows: Tensor, kv_cache_dtype: str, scale: Tensor) -> Tensor:
    """Rows [T, H, D] as the cache stores them: unchanged, or as the bytes of fp8."""
    fp8 = _checks.FP8_TYPES.get(kv_cache_dtype)
    if fp8 is None:
        return rows
    scaled = rows.float() / scale.reshape(-1, 1)
    limit = torch.finfo(fp8).max
    stored = scaled.clamp(-limit, limit).to(fp8).view(torch.uint8)
    return stored.masked_fill(scaled.isnan(), _FP8_NAN)


def _scatter(cache: Tensor, rows: Tensor, slots: Tensor, slot_dims: int = 1) -> None:
    """Write into a cache that is viewed as [blocks, the slot's `slot_dims` axes, a row's axes]."""
    places = cache.shape[: 1 + slot_dims]
    (tokens,) = torch.where((slots >= 0) & (slots < places.numel()))
    if len(tokens):
        index = torch.unravel_index(slots[tokens].long(), places)
        cache.view(rows.dtype)[index] = rows[tokens].view(-1, *cache.shape[len(places) :])


def _report_stray_slots(slots: Tensor, limit: int) -> None:
    """Like the kernels, this comes after the tokens with good slots have been written."""
    _checks.require_within("slot_mapping", slots[slots >= 0], limit)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    _checks.check_write(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
    )
    if kv_cache_dtype in formats.COMPACT:
        return compact.write(key, value, key_cache, slot_mapping)
    _checks.check_flash(key, value, key_cache, value_cache)
    _scatter(key_cache, encode(key, kv_cache_dtype, k_scale).contiguous(), slot_mapping)
    _scatter(value_cache, encode(value, kv_cache_dtype, v_scale).contiguous(), slot_mapping)
    _report_stray_slots(slot_mapping, key_cache.shape[0] * key_cache.shape[1])


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    _checks.check_write(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
    )
    _checks.check_paged(key, value, key_cache, value_cache, interleaved_v)
    blocks, heads, _, block_size, x = key_cache.shape
    keys = encode(key, kv_cache_dtype, k_scale).contiguous()
    values = encode(value, kv_cache_dtype, v_scale).contiguous()
    _scatter(key_cache.permute(0, 3, 1, 2, 4), keys, slot_mapping)
    if interleaved_v:
        packed = value_cache.view(blocks, heads, block_size // x, value.shape[2], x)
        _scatter(packed.permute(0, 2, 4, 1, 3), values, slot_mapping, slot_dims=2)
    else:
        _scatter(value_cache.permute(0, 3, 1, 2), values, slot_mapping)
    _report_stray_slots(slot_mapping, blocks * block_size)


def norm_and_rotate(
    rows: Tensor, weight: Tensor | None, epsilon: float, cos_sin: Tensor, is_neox: bool
) -> Tensor:
    """In the precision of `rows` [T, H, D]. `cos_sin` [T, rotary dim] has each token's angles."""
    if weight is not None:
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + epsilon) * weight
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first = slice(0, half) if is_neox else slice(0, 2 * half, 2)
    second = slice(half, 2 * half) if is_neox else slice(1, 2 * half, 2)
    turned = rows.clone()
    turned[..., first] = rows[..., first] * cos - rows[..., second] * sin
    turned[..., second] = rows[..., second] * cos + rows[..., first] * sin
    return turned


def rope_and_cache(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    positions: Tensor | None,
    cos_sin_cache: Tensor,
    is_neox: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    epsilon: float,
    q_scale: Tensor | None,
) -> None:
    write = (key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)
    weights = {"q_weight": q_weight, "k_weight": k_weight}
    _checks.check_write(key, value, *write)
    if kv_cache_dtype in formats.COMPACT:
        _checks.require(q_scale is None, "q_scale must be None for a compact cache")
    else:
        _checks.check_flash(key, value, key_cache, value_cache)
    _checks.check_rope(out, query, key, value, positions, cos_sin_cache, weights, q_scale)
    cos_sin = cos_sin_cache
    if positions is not None:
        _checks.require_within("positions", positions, len(cos_sin_cache))
        cos_sin = cos_sin_cache[positions]
    queries = norm_and_rotate(query.float(), q_weight, epsilon, cos_sin, is_neox)
    keys = norm_and_rotate(key.float(), k_weight, epsilon, cos_sin, is_neox)
    if q_scale is None:
        out.copy_(queries)
    else:
        group = query.shape[1] // q_scale.numel()
        out.view(torch.uint8).copy_(encode(queries, "fp8", q_scale.repeat_interleave(group)))
    stored = torch.float32 if key_cache.itemsize == 1 else key.dtype
    reshape_and_cache_flash(keys.to(stored), value.to(stored), *write)


def gather_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    start: int,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    _checks.check_gather(key, value, key_cache, value_cache, block_table, start, scales)
    tokens = torch.arange(start, start + len(key), device=key.device)
    block_size = key_cache.shape[1]
    blocks = block_table[tokens // block_size]
    _checks.require_within("block_table", blocks, len(key_cache))
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        cached = cache[blocks, tokens % block_size]
        rows.copy_(cached if scale is None else cached.float() * scale.reshape(-1, 1))


def widen_cache(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    _checks.check_widen(key, value, cache, slots)
    decoded = compact.read(cache, slots[slots >= 0], key.shape[2])
    for rows, found in zip((key, value), decoded, strict=True):
        rows[slots >= 0], rows[slots == ZEROS] = found.to(rows.dtype), 0


def merge_attention(
    out: Tensor, out_lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor
) -> None:
    _checks.check_merge(out, out_lse, a, a_lse, b, b_lse)
    share = torch.sigmoid(b_lse - a_lse)[..., None]
    out.copy_(torch.where(b_lse[..., None] == -torch.inf, a, a * (1 - share) + b * share))
    out_lse.copy_(torch.logaddexp(a_lse, b_lse))
