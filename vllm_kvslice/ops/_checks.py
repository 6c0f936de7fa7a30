"""The references' argument checks. csrc/torch/ makes the same ones, under the same tests."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vllm_kvslice import formats
from vllm_kvslice.limits import BLOCK_MULTIPLE, COMPACT_HEAD_SIZES, MAX_SOFTCAP

FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
HALF_TYPES = (torch.float16, torch.bfloat16)
_PLAIN_TYPES = ("auto", "float16", "bfloat16")
_ROWS = "[tokens, heads, head size]"
PIECE_BYTES = 16
LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"kvslice: {rule}")


def require_shape(name: str, tensor: Tensor, meaning: str, *shape: int | None) -> None:
    fits = tensor.ndim == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    require(fits, f"{name} must be {meaning} = [{sizes}], not {list(tensor.shape)}")


def require_floats(name: str, tensor: Tensor) -> None:
    is_wide = tensor.is_floating_point() and tensor.itemsize > 1
    require(is_wide, f"{name} must hold floats of 16 bits or more")


def require_indices(name: str, indices: Tensor) -> None:
    require_shape(name, indices, "[tokens]", None)
    require(indices.dtype in (torch.int64, torch.int32), f"{name} must be int64 or int32")


def require_scale(name: str, scale: Tensor, key: Tensor) -> None:
    require(scale.dtype == torch.float32, f"{name} must be float32")
    require(
        scale.numel() == 1 or scale.shape == key.shape[1:2],
        f"{name} must hold one value, or one for each KV head",
    )
    require(scale.device == key.device, f"{name} must be on key's device")


def check_write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """All but the caches' shapes."""
    fp8 = FP8_TYPES.get(kv_cache_dtype)
    require(
        fp8 is not None or kv_cache_dtype in (*_PLAIN_TYPES, *formats.COMPACT),
        "kv_cache_dtype must be auto, fp8, fp8_e4m3, fp8_e5m2, kvslice_int8 or kvslice_k8v4, "
        f"not {kv_cache_dtype!r}",
    )
    require_indices("slot_mapping", slot_mapping)
    require_shape("key", key, _ROWS, None, None, None)
    require_shape("value", value, _ROWS, None, key.shape[1], None)
    require(
        key.dtype in (torch.float16, torch.bfloat16, torch.float32),
        "key must be float16, bfloat16 or float32",
    )
    require(value.dtype == key.dtype, "value must have key's dtype")
    require(slot_mapping.device == key.device, "slot_mapping must be on key's device")
    sides = {"key": (key, key_cache, k_scale), "value": (value, value_cache, v_scale)}
    for name, (rows, cache, scale) in sides.items():
        require(
            len(rows) >= len(slot_mapping), f"{name} has fewer rows than slot_mapping has slots"
        )
        require(rows.shape[2] > 0, f"{name} has a head size of 0")
        require(rows.device == key.device, f"{name} must be on key's device")
        require(cache.device == key.device, f"{name}_cache must be on key's device")
        if kv_cache_dtype in formats.COMPACT:
            require_shape("value", value, _ROWS, None, *key.shape[1:])
            check_compact(key_cache, value_cache, key.shape[1], key.shape[2], [kv_cache_dtype])
        elif fp8 is None:
            rule = "must have key's dtype unless kv_cache_dtype is fp8"
            require(cache.dtype == key.dtype, f"{name}_cache {rule}")
        else:
            rule = "must be uint8, or the fp8 type that kv_cache_dtype names"
            require(cache.dtype in (torch.uint8, fp8), f"{name}_cache {rule}")
            require_scale(f"{name[0]}_scale", scale, key)


def check_compact(
    key_cache: Tensor,
    value_cache: Tensor,
    heads: int | None,
    size: int,
    names: Iterable[str] = formats.COMPACT,
    name: str = "key_cache",
) -> None:
    meaning = "[blocks, block size, heads, token bytes]"
    require_shape(name, key_cache, meaning, None, None, heads, None)
    require(size in COMPACT_HEAD_SIZES, f"{name} must be for heads of 64, 128 or 256 to be compact")
    _, block_size, _, token_bytes = key_cache.shape
    require(
        key_cache.dtype == torch.uint8
        and token_bytes in (formats.COMPACT[f].token_bytes(size) for f in names),
        f"{name} must be uint8, with its compact format's bytes for each token",
    )
    require(block_size % BLOCK_MULTIPLE == 0, f"{name} must have blocks of a size that 16 divides")
    require(
        key_cache[:1, :, :1].is_contiguous(), f"{name} must hold each head of a block in one run"
    )
    layouts = {(each.data_ptr(), each.shape, each.stride()) for each in (key_cache, value_cache)}
    require(len(layouts) == 1, "value_cache must be key_cache itself in a compact format")


def check_flash(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
    meaning = "[blocks, block size, heads, head size]"
    require_shape("key_cache", key_cache, meaning, None, None, *key.shape[1:])
    require_shape("value_cache", value_cache, meaning, *key_cache.shape[:2], *value.shape[1:])


def check_paged(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, interleaved_v: bool
) -> None:
    x = PIECE_BYTES // key_cache.element_size()
    heads, size = value.shape[1:]
    require(key.shape[2] % x == 0, f"key must have a head size that x = {x} divides")
    meaning = "[blocks, heads, head size / x, block size, x]"
    require_shape("key_cache", key_cache, meaning, None, heads, key.shape[2] // x, None, x)
    blocks, block_size = key_cache.shape[0], key_cache.shape[3]
    require(
        not interleaved_v or block_size % x == 0,
        "value_cache needs a block size that x divides to interleave",
    )
    if interleaved_v and value_cache.ndim == 5:
        meaning = "[blocks, heads, block size / x, head size, x]"
        require_shape("value_cache", value_cache, meaning, blocks, heads, block_size // x, size, x)
        return
    meaning = "[blocks, heads, head size, block size]"
    require_shape("value_cache", value_cache, meaning, blocks, heads, size, block_size)
    require(
        not interleaved_v or value_cache[:1, :1].is_contiguous(),
        "value_cache must have dense heads to be interleaved in four dimensions",
    )


def check_rope(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor | None,
    cos_sin_cache: Tensor,
    weights: dict[str, Tensor | None],
    q_scale: Tensor | None,
) -> None:
    tokens, heads, size = key.shape
    require_shape("value", value, _ROWS, tokens, heads, size)
    require_shape("query", query, _ROWS, tokens, None, size)
    require(query.dtype == key.dtype, "query must have key's dtype")
    require(heads > 0 and query.shape[1] % heads == 0, "query must have a multiple of key's heads")
    require_shape("out", out, _ROWS, *query.shape)
    if positions is not None:
        require_shape("positions", positions, "[tokens]", tokens)
        require_indices("positions", positions)
    rows = tokens if positions is None else None
    require_floats("cos_sin_cache", cos_sin_cache)
    require_shape("cos_sin_cache", cos_sin_cache, "[positions, rotary dim]", rows, None)
    require(
        cos_sin_cache.shape[1] <= size and cos_sin_cache.shape[1] % 2 == 0,
        "cos_sin_cache must have an even width, no more than a head's",
    )
    for name, weight in weights.items():
        if weight is not None:
            require_shape(name, weight, "[head size]", size)
            require_floats(name, weight)
    if q_scale is not None:
        require_scale("q_scale", q_scale, key)


def check_gather(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    start: int,
    scales: dict[str, Tensor | None],
) -> None:
    require_shape("key", key, _ROWS, None, None, None)
    require_shape("value", value, _ROWS, *key.shape)
    check_flash(key, value, key_cache, value_cache)
    widens = key_cache.dtype == torch.float8_e4m3fn and key.dtype in HALF_TYPES
    require(value.dtype == key.dtype, "value must have key's dtype")
    require(
        widens or key_cache.dtype == key.dtype,
        "key_cache must have key's dtype, or be float8_e4m3fn with a 16-bit key",
    )
    require(value_cache.dtype == key_cache.dtype, "value_cache must have key_cache's dtype")
    for name, scale in scales.items():
        if scale is not None:
            require_scale(name, scale, key)
            require(widens, "key_cache takes scales only if it is widened from fp8")
    require_indices("block_table", block_table)
    require(
        start >= 0 and start + len(key) <= len(block_table) * key_cache.shape[1],
        "block_table does not reach all of the tokens from start on",
    )


def check_widen(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    require_indices("slots", slots)
    require_shape("key", key, _ROWS, len(slots), None, None)
    require_shape("value", value, _ROWS, *key.shape)
    require_floats("key", key)
    require(value.dtype == key.dtype, "value must have key's dtype")
    check_compact(cache, cache, key.shape[1], key.shape[2], name="cache")


def check_merge(
    out: Tensor, out_lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor
) -> None:
    meaning = "[batch, heads, tokens, head size]"
    require_shape("b", b, meaning, None, None, None, None)
    require_floats("b", b)
    for name, tensor in {"out": out, "a": a}.items():
        require_shape(name, tensor, meaning, *b.shape)
        is_allowed = tensor.dtype in (b.dtype, torch.float32)
        require(is_allowed, f"{name} must be float32 or have b's dtype")
    for name, tensor in {"out_lse": out_lse, "a_lse": a_lse, "b_lse": b_lse}.items():
        require_shape(name, tensor, "[batch, heads, tokens]", *b.shape[:3])
        require(tensor.dtype == torch.float32, f"{name} must be float32")


def check_step(block_table: Tensor, seq_lens: Tensor, window: int | None) -> None:
    require_shape("block_table", block_table, "[requests, blocks]", None, None)
    require_shape("seq_lens", seq_lens, "[requests]", len(block_table))
    for name, tensor in {"block_table": block_table, "seq_lens": seq_lens}.items():
        require(tensor.dtype == torch.int32, f"{name} must be int32")
    require(window is None or window >= 1, "window must be at least 1")


def check_logits(scale: float, softcap: float = 0.0) -> None:
    """For the kernel too."""
    if not (0 <= softcap <= MAX_SOFTCAP and abs(scale) <= LARGEST_FLOAT32):
        require(abs(scale) <= LARGEST_FLOAT32, f"scale must be finite, not {scale}")
        require(False, f"softcap must be from 0 to {MAX_SOFTCAP}, not {softcap}")


def check_layer(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scales: dict[str, Tensor | None],
) -> None:
    cache = "[blocks, block size, heads, head size]"
    require_shape("query", query, _ROWS, None, None, None)
    _, heads, size = query.shape
    require_shape("out", out, _ROWS, *query.shape)
    if is_compact := key_cache.dtype == torch.uint8:
        check_compact(key_cache, value_cache, None, size)
        require(query.dtype in HALF_TYPES, "query must be float16 or bfloat16 for a compact cache")
    else:
        require_shape("key_cache", key_cache, cache, None, None, None, size)
    require_shape("value_cache", value_cache, cache, *key_cache.shape)
    kv_heads = key_cache.shape[2]
    require(
        query.dtype in (torch.float8_e4m3fn, out.dtype),
        "query must be float8_e4m3fn or have out's dtype",
    )
    require(
        kv_heads > 0 and heads > 0 and heads % kv_heads == 0,
        "query must have a multiple of key_cache's heads",
    )
    require(
        is_compact or key_cache.dtype in (torch.float8_e4m3fn, query.dtype),
        "key_cache must be float8_e4m3fn or have query's dtype",
    )
    require(value_cache.dtype == key_cache.dtype, "value_cache must have key_cache's dtype")
    for name, scale in scales.items():
        if scale is not None:
            require_scale(name, scale, key_cache[:0].flatten(0, 1))


def require_within(name: str, indices: Tensor, limit: int) -> None:
    """The kernels report the same fault, through `raise_if_faulted`."""
    outside = indices[(indices < 0) | (indices >= limit)]
    if len(outside):
        raise RuntimeError(f"kvslice: {name} held {int(outside[0])}, outside [0, {limit})")
