"""These references compute the writes, the gathers and the merge in plain PyTorch.

The modules `write` and `slices` document the arguments.
"""

import torch
from torch import Tensor

from vllm_kvslice import formats
from vllm_kvslice.formats import CacheFormat, Codec
from vllm_kvslice.ops import compact
from vllm_kvslice.ops._checks import (
    FLOAT_TYPES,
    HALF_TYPES,
    INDEX_TYPES,
    Shapes,
    dtypes_of,
    require,
    require_within,
)

ZEROS, SKIPPED = -1, -2  # `gather_slots` gives these two slots a special meaning.
_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_FP8_NAN = 0x7F
_VECTOR_BYTES = 16

Pair = tuple[Tensor, Tensor]  # The keys' tensor comes first, and then the values'.


def encode(rows: Tensor, kv_cache_dtype: str, scale: Tensor) -> Tensor:
    """Return rows [T, H, D] as vLLM's caches store them: unchanged, or as the bytes of fp8."""
    fp8 = _FP8_TYPES.get(kv_cache_dtype)
    if fp8 is None:
        return rows
    scaled = rows.float() / scale.reshape(-1, 1)
    limit = torch.finfo(fp8).max
    stored = scaled.clamp(-limit, limit).to(fp8).view(torch.uint8)
    return stored.masked_fill(scaled.isnan(), _FP8_NAN)


class _ElementCodec:
    """This codec stores each element by itself, as vLLM's formats do."""

    def check(self, cache_format: CacheFormat, shapes: Shapes, caches: Pair) -> None:
        dtypes = dtypes_of(cache_format)
        shapes.check("blocks block_size kv_heads head_size", dtypes, key_cache=caches[0])
        shapes.check("blocks block_size kv_heads value_size", dtypes, value_cache=caches[1])

    def write(
        self, cache_format: CacheFormat, rows: Pair, caches: Pair, slots: Tensor, scales: Pair
    ) -> None:
        """Write into caches that are viewed as [blocks, block size, a row's axes]."""
        for each, cache, scale in zip(rows, caches, scales, strict=True):
            _scatter(cache, encode(each, cache_format.kv_cache_dtype, scale), slots)
        _report_slots_past_the_end(slots, caches[0].shape[:2].numel())

    def read(self, cache_format: CacheFormat, caches: Pair, slots: Tensor, size: int) -> Pair:
        require_within("slots", slots, caches[0].shape[:2].numel())
        index = slots // caches[0].shape[1], slots % caches[0].shape[1]
        return caches[0][index], caches[1][index]


class _CompactCodec(_ElementCodec):
    def check(self, cache_format: CacheFormat, shapes: Shapes, caches: Pair) -> None:
        is_equal = shapes.sizes["value_size"] == shapes.sizes["head_size"]
        require(is_equal, "value must have key's head size for a compact cache")
        compact.check_cache(cache_format, shapes, *caches)

    def write(
        self, cache_format: CacheFormat, rows: Pair, caches: Pair, slots: Tensor, scales: Pair
    ) -> None:
        compact.write(cache_format, *rows, caches[0], slots)

    def read(self, cache_format: CacheFormat, caches: Pair, slots: Tensor, size: int) -> Pair:
        return compact.read(cache_format, caches[0], slots, size)


CODECS = {
    Codec.COPY: _ElementCodec(),
    Codec.FP8: _ElementCodec(),
    Codec.COMPACT: _CompactCodec(),
    Codec.TILED: _CompactCodec(),
}


def _scatter(cache: Tensor, rows: Tensor, slots: Tensor, slot_dims: int = 1) -> None:
    """Write into a cache that is viewed as [blocks, the slot's `slot_dims` axes, a row's axes]."""
    grid = cache.shape[: 1 + slot_dims]
    (tokens,) = torch.where((slots >= 0) & (slots < grid.numel()))
    if len(tokens):
        index = torch.unravel_index(slots[tokens].long(), grid)
        cache.view(rows.dtype)[index] = rows[tokens].reshape(-1, *cache.shape[len(grid) :])


def _report_slots_past_the_end(slots: Tensor, limit: int) -> None:
    """Call this after the tokens with good slots have been written, as the kernels write those."""
    require_within("slot_mapping", slots[slots >= 0], limit)


def _check_write(cache_format: CacheFormat, rows: Pair, slots: Tensor, scales: Pair) -> Shapes:
    """Check all of a write's arguments except its caches."""
    shapes, (key, value) = Shapes(), rows
    shapes.check("_ kv_heads head_size", key=key)
    shapes.check("_ kv_heads value_size", [key.dtype], value=value)
    shapes.check("slots", INDEX_TYPES, slot_mapping=slots)
    for name, each in {"key": key, "value": value}.items():
        require(len(each) >= len(slots), f"{name} has fewer rows than slot_mapping has slots")
        require(each.shape[2] > 0, f"{name} has a head size of 0")
    if cache_format.codec is Codec.FP8:
        shapes.check_scales(k_scale=scales[0], v_scale=scales[1])
    return shapes


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_format: CacheFormat,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    rows, caches, scales = (key, value), (key_cache, value_cache), (k_scale, v_scale)
    codec = CODECS[cache_format.codec]
    codec.check(cache_format, _check_write(cache_format, rows, slot_mapping, scales), caches)
    codec.write(cache_format, rows, caches, slot_mapping, scales)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_format: CacheFormat,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    require(cache_format.vllm_can_read, "kv_cache_dtype cannot be compact in the paged layout")
    shapes = _check_write(cache_format, (key, value), slot_mapping, (k_scale, v_scale))
    dtypes = dtypes_of(cache_format)
    x = _VECTOR_BYTES // dtypes[0].itemsize
    require(key.shape[2] % x == 0, f"key must have a head size that x = {x} divides")
    shapes.sizes |= {"x": x, "head_size/x": key.shape[2] // x}
    shapes.check("blocks kv_heads head_size/x block_size x", dtypes, key_cache=key_cache)
    blocks, heads, _, block_size, _ = key_cache.shape
    shapes.sizes["block_size/x"] = block_size // x
    is_packed = interleaved_v and value_cache.ndim == 5
    dims = "block_size/x value_size x" if is_packed else "value_size block_size"
    shapes.check(f"blocks kv_heads {dims}", dtypes, value_cache=value_cache)
    values = encode(value, cache_format.kv_cache_dtype, v_scale)
    if interleaved_v:
        require(
            block_size % x == 0 and (is_packed or value_cache[:1, :1].is_contiguous()),
            "value_cache needs a block size that x divides, and dense heads, to be interleaved",
        )
        packed = value_cache.view(blocks, heads, block_size // x, value.shape[2], x)
        _scatter(packed.permute(0, 2, 4, 1, 3), values, slot_mapping, slot_dims=2)
    else:
        _scatter(value_cache.permute(0, 3, 1, 2), values, slot_mapping)
    keys = encode(key, cache_format.kv_cache_dtype, k_scale)
    _scatter(key_cache.permute(0, 3, 1, 2, 4), keys, slot_mapping)
    _report_slots_past_the_end(slot_mapping, blocks * block_size)


def norm_and_rotate(
    rows: Tensor, weight: Tensor | None, epsilon: float, cos_sin: Tensor, is_neox: bool
) -> Tensor:
    """Apply RMSNorm and RoPE to `rows` [T, H, D] in their dtype. `cos_sin` is [T, rotary dim]."""
    if weight is not None:
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + epsilon) * weight
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first = slice(0, half) if is_neox else slice(0, 2 * half, 2)
    second = slice(half, 2 * half) if is_neox else slice(1, 2 * half, 2)
    rotated = rows.clone()
    rotated[..., first] = rows[..., first] * cos - rows[..., second] * sin
    rotated[..., second] = rows[..., second] * cos + rows[..., first] * sin
    return rotated


def rope_and_cache(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_format: CacheFormat,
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
    caches, scales, codec = (key_cache, value_cache), (k_scale, v_scale), CODECS[cache_format.codec]
    shapes = _check_write(cache_format, (key, value), slot_mapping, scales)
    codec.check(cache_format, shapes, caches)
    shapes.check("tokens kv_heads head_size", key=key, value=value)
    shapes.check("tokens heads head_size", [key.dtype], query=query)
    shapes.check("tokens", INDEX_TYPES, positions=positions)
    table = "tokens rotary_dim" if positions is None else "positions rotary_dim"
    shapes.check(table, FLOAT_TYPES, cos_sin_cache=cos_sin_cache)
    shapes.check("head_size", FLOAT_TYPES, q_weight=q_weight, k_weight=k_weight)
    shapes.check_scales(q_scale=q_scale)
    (_, heads, size), width = key.shape, cos_sin_cache.shape[1]
    require(heads > 0 and query.shape[1] % heads == 0, "query must have a multiple of key's heads")
    require(width <= size and width % 2 == 0, "cos_sin_cache must have an even width within a head")
    require(q_scale is None or cache_format.vllm_can_read, "q_scale must be None if compact")
    cos_sin = cos_sin_cache
    if positions is not None:
        require_within("positions", positions, len(cos_sin_cache))
        cos_sin = cos_sin_cache[positions]
    queries = norm_and_rotate(query.float(), q_weight, epsilon, cos_sin, is_neox)
    keys = norm_and_rotate(key.float(), k_weight, epsilon, cos_sin, is_neox)
    if q_scale is None:
        out.copy_(queries)
    else:
        group = query.shape[1] // q_scale.numel()
        out.view(torch.uint8).copy_(encode(queries, "fp8", q_scale.repeat_interleave(group)))
    stored = torch.float32 if key_cache.itemsize == 1 else key.dtype
    codec.write(cache_format, (keys.to(stored), value.to(stored)), caches, slot_mapping, scales)


def _gather(
    cache_format: CacheFormat,
    rows: Pair,
    caches: Pair,
    slots: Tensor,
    scales: tuple[Tensor | None, Tensor | None],
) -> None:
    size, is_read = rows[0].shape[2], slots >= 0
    found = CODECS[cache_format.codec].read(cache_format, caches, slots[is_read], size)
    for out, cached, scale in zip(rows, found, scales, strict=True):
        if cached.dtype == torch.uint8 != out.dtype:
            cached = cached.view(dtypes_of(cache_format)[0])
        if scale is not None:
            cached = cached.float() * scale.reshape(-1, 1)
        out[is_read] = cached.to(out.dtype)
        out[slots == ZEROS] = torch.zeros_like(out[slots == ZEROS])  # fp8 has no masked_fill.


def _check_gather(
    cache_format: CacheFormat, rows: Pair, caches: Pair, scales: tuple[Tensor | None, Tensor | None]
) -> Shapes:
    """Check all of a gather's arguments except its indices and its caches' shapes."""
    shapes, (key, value) = Shapes(), rows
    shapes.check("tokens kv_heads head_size", [key.dtype], key=key, value=value)
    shapes.sizes["value_size"] = key.shape[2]
    takes_scales = cache_format is formats.FP8_E4M3 and key.dtype in HALF_TYPES
    if cache_format.vllm_can_read:
        rule = "key_cache must have key's dtype, or be float8_e4m3fn with a 16-bit key"
        require(takes_scales or caches[0].dtype == key.dtype, rule)
    else:
        shapes.check("_ _ _", FLOAT_TYPES, key=key)
    require(caches[1].dtype == caches[0].dtype, "value_cache must have key_cache's dtype")
    shapes.check_scales(k_scale=scales[0], v_scale=scales[1])
    rule = "key_cache takes scales only if it is dequantised from fp8"
    require(takes_scales or all(scale is None for scale in scales), rule)
    return shapes


def gather_slots(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_format: CacheFormat,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    rows, caches, scales = (key, value), (key_cache, value_cache), (k_scale, v_scale)
    shapes = _check_gather(cache_format, rows, caches, scales)
    shapes.check("tokens", INDEX_TYPES, slots=slots)
    CODECS[cache_format.codec].check(cache_format, shapes, caches)
    _gather(cache_format, rows, caches, slots, scales)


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
    rows, caches, scales = (key, value), (key_cache, value_cache), (k_scale, v_scale)
    # This op copies a cache of any dtype, so only e4m3 needs a format of its own.
    cache_format = formats.FP8_E4M3 if key_cache.dtype == torch.float8_e4m3fn else formats.FLOAT32
    shapes = _check_gather(cache_format, rows, caches, scales)
    dims = "blocks block_size kv_heads head_size"
    shapes.check(dims, key_cache=key_cache, value_cache=value_cache)
    shapes.check("columns", INDEX_TYPES, block_table=block_table)
    block_size = key_cache.shape[1]
    require(
        start >= 0 and start + len(key) <= len(block_table) * block_size,
        "block_table does not reach all of the tokens from start on",
    )
    tokens = torch.arange(start, start + len(key), device=key.device)
    blocks = block_table[tokens // block_size].long()
    require_within("block_table", blocks, len(key_cache))
    _gather(cache_format, rows, caches, blocks * block_size + tokens % block_size, scales)


def merge_attention(
    out: Tensor, out_lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor
) -> None:
    shapes = Shapes()
    shapes.check("batch heads tokens head_size", FLOAT_TYPES, b=b)
    shapes.check("batch heads tokens head_size", [b.dtype, torch.float32], out=out, a=a)
    shapes.check("batch heads tokens", [torch.float32], a_lse=a_lse, b_lse=b_lse)
    share = torch.sigmoid(b_lse - a_lse)[..., None]
    out.copy_(torch.where(b_lse[..., None] == -torch.inf, a, a * (1 - share) + b * share))
    out_lse.copy_(torch.logaddexp(a_lse, b_lse))
