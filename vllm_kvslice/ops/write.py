"""These ops write keys and values into the KV cache, and have vLLM's signatures.

T is the length of `slot_mapping` (int64 or int32); further rows of `key` and `value` are padding.
A negative slot is skipped. A slot past the cache's end is skipped too, and reported: see
`raise_if_faulted`. Where two tokens name one slot, its content is unspecified.

`kv_cache_dtype` is auto, fp8, fp8_e4m3 or fp8_e5m2. For fp8, each element is divided by its scale,
rounded to nearest even and saturated.

The `flash` writes also take kvslice_int8 and kvslice_k8v4. One tensor is then both `key_cache` and
`value_cache`, as `compact.zeros` makes it, and the scales are not read.

kvslice_int4 is written in two stages. Those writes store its recent tokens in a 16-bit cache, and
`encode_tiles` encodes each tile once it is complete.
"""

import torch
from torch import Tensor

from vllm_kvslice import formats
from vllm_kvslice.ops import recent, reference
from vllm_kvslice.ops._checks import HALF_TYPES, LARGEST_FLOAT32, require
from vllm_kvslice.ops._library import define, unless_same
from vllm_kvslice.ops._types import naming_wrong_types

_ROW_TYPES = (*HALF_TYPES, torch.float32)
_NAMED = {x.kv_cache_dtype: x for x in formats.BY_NAME.values() if x is not formats.INT4} | {
    "fp8": formats.FP8_E4M3,
    "float16": formats.FLOAT16,
    "bfloat16": formats.BFLOAT16,
}
# A format that only copies is the one of the keys' dtype, whichever name selected it.
_FORMATS = {
    (name, dtype): formats.BY_NAME[str(dtype).removeprefix("torch.")]
    if each.codec is formats.Codec.COPY
    else each
    for name, each in _NAMED.items()
    for dtype in _ROW_TYPES
}
_WRITE = (
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!)? value_cache, "
    "Tensor slot_mapping, int cache_format, Tensor k_scale, Tensor v_scale"
)
_paged = define(
    f"reshape_and_cache({_WRITE}, bool interleaved_v=False) -> ()", reference.reshape_and_cache
)
_flash = define(f"reshape_and_cache_flash({_WRITE}) -> ()", reference.reshape_and_cache_flash)
_rope = define(
    f"rope_and_cache(Tensor(c!) out, Tensor query, {_WRITE}, Tensor? positions, "
    "Tensor cos_sin_cache, bool is_neox, Tensor? q_weight, Tensor? k_weight, float epsilon, "
    "Tensor? q_scale) -> ()",
    reference.rope_and_cache,
)
_encode = define(
    "encode_tiles(Tensor(a!) kv_cache, Tensor recent_keys, Tensor recent_values, "
    "Tensor block_table, Tensor recent_table, Tensor seq_lens, Tensor query_starts, "
    "SymInt tokens, Tensor? key, Tensor? value) -> ()",
    recent.encode_tiles,
)


def format_for(kv_cache_dtype: str, dtype: torch.dtype) -> formats.CacheFormat:
    """Return the format in which a write stores keys and values of this dtype."""
    cache_format = _FORMATS.get((kv_cache_dtype, dtype))
    if cache_format is None:
        require(dtype in _ROW_TYPES, "key must be float16, bfloat16 or float32")
        names = ", ".join(_NAMED)
        raise ValueError(f"kvslice: kv_cache_dtype must be in ({names}), not {kv_cache_dtype!r}")
    return cache_format


@naming_wrong_types
def reshape_and_cache(
    key: Tensor,  # [>= T, H, D]
    value: Tensor,  # [>= T, H, Dv]
    key_cache: Tensor,  # [B, H, D / x, N, x], where x elements are 16 bytes
    value_cache: Tensor,  # [B, H, Dv, N], or [B, H, N / x, Dv, x] with `interleaved_v`
    slot_mapping: Tensor,  # [T]
    kv_cache_dtype: str,
    k_scale: Tensor,  # [1] or [H], float32
    v_scale: Tensor,  # [1] or [H], float32
    interleaved_v: bool = False,
) -> None:
    """Write into the `paged` layout. No other stream may write the same blocks meanwhile.

    With `interleaved_v`, `value_cache` may also be a dense [B, H, Dv, N], as vLLM passes it. Its
    bytes are then written in the interleaved order.
    """
    number = format_for(kv_cache_dtype, key.dtype).number
    values = unless_same(value_cache, key_cache)
    _paged(key, value, key_cache, values, slot_mapping, number, k_scale, v_scale, interleaved_v)


@naming_wrong_types
def reshape_and_cache_flash(
    key: Tensor,  # [>= T, H, D]
    value: Tensor,  # [>= T, H, Dv]
    key_cache: Tensor,  # [B, N, H, D] under any strides
    value_cache: Tensor,  # [B, N, H, Dv] under any strides
    slot_mapping: Tensor,  # [T]
    kv_cache_dtype: str,
    k_scale: Tensor,  # [1] or [H], float32
    v_scale: Tensor,  # [1] or [H], float32
) -> None:
    """Write into the `flash` layout."""
    number = format_for(kv_cache_dtype, key.dtype).number
    values = unless_same(value_cache, key_cache)
    _flash(key, value, key_cache, values, slot_mapping, number, k_scale, v_scale)


@naming_wrong_types
def rope_and_cache(
    query: Tensor,  # [S, Hq, D], S >= T
    key: Tensor,  # [S, H, D]
    value: Tensor,  # [S, H, D]
    key_cache: Tensor,  # [B, N, H, D]
    value_cache: Tensor,  # [B, N, H, D]
    slot_mapping: Tensor,  # [T]
    kv_cache_dtype: str,
    k_scale: Tensor,  # [1] or [H], float32
    v_scale: Tensor,  # [1] or [H], float32
    *,
    positions: Tensor | None,  # [S]; None if `cos_sin_cache` has a row for each token
    cos_sin_cache: Tensor,  # [positions, rotary dim]: the cosines, then the sines
    is_neox: bool,
    q_weight: Tensor | None = None,  # [D]
    k_weight: Tensor | None = None,  # [D]
    epsilon: float = 1e-6,
    q_scale: Tensor | None = None,  # [1] or [H], float32
) -> Tensor:
    """Apply RMSNorm where a weight is given, then RoPE, and write into the `flash` layout.

    Each result is rounded once. Return the rotated query [S, Hq, D], which is e4m3 with `q_scale`.
    On CUDA the tensors are float16 or bfloat16, and the sizes must satisfy `limits.rope_fits`.
    """
    require(0 <= epsilon <= LARGEST_FLOAT32, "epsilon must be finite and not negative")
    dtype = query.dtype if q_scale is None else torch.float8_e4m3fn
    out = query.new_empty(query.shape, dtype=dtype)
    number = format_for(kv_cache_dtype, key.dtype).number
    values = unless_same(value_cache, key_cache)
    _rope(
        out, query, key, value, key_cache, values, slot_mapping, number, k_scale, v_scale,
        positions, cos_sin_cache, is_neox, q_weight, k_weight, epsilon, q_scale,
    )  # fmt: skip
    return out


@naming_wrong_types
def encode_tiles(
    kv_cache: Tensor,  # [B, N, H, token bytes], in kvslice_int4
    recent_keys: Tensor,  # [B', N', H, D], float16 or bfloat16
    recent_values: Tensor,  # [B', N', H, D]
    block_table: Tensor,  # [R, blocks], int32
    recent_table: Tensor,  # [R, recent blocks], int32
    seq_lens: Tensor,  # [R], int32
    query_starts: Tensor,  # [R + 1], int32
    *,
    tokens: int,
    key: Tensor | None = None,  # [tokens, H, D], of the recent cache's dtype
    value: Tensor | None = None,  # [tokens, H, D]
) -> None:
    """Encode every tile of 64 tokens that this step completes.

    The step is described as for `plan_attention`, and is read on the device only. A tile's earlier
    tokens come from the recent cache. The step's own come from `key` and `value` if those are
    given, and otherwise from the recent cache too. If a tile starts before the step and its first
    recent block is 0, it already has its codes, and is left alone.
    """
    caches = kv_cache, recent_keys, recent_values
    _encode(*caches, block_table, recent_table, seq_lens, query_starts, tokens, key, value)
