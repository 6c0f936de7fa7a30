"""The KV-cache writes, with vLLM's signatures.

T is the length of `slot_mapping` (int64 or int32); further rows of `key` and `value` are padding.
A negative slot is skipped. A slot past the cache's end is skipped too, and reported: see
`raise_if_faulted`. Where two tokens name one slot, its content is unspecified.

`kv_cache_dtype` is auto, fp8, fp8_e4m3 or fp8_e5m2. fp8 is the element divided by its scale,
rounded to nearest even and saturated. A scale is one float32, or one for each head.

The `flash` writes also take kvslice_int8 and kvslice_k8v4. One tensor is then both `key_cache` and
`value_cache`, as `compact.zeros` makes it, and the scales are not read.
"""

import torch
from torch import Tensor

from vllm_kvslice.ops import reference
from vllm_kvslice.ops._checks import LARGEST_FLOAT32, require
from vllm_kvslice.ops._library import define
from vllm_kvslice.ops._types import naming_wrong_types

_WRITE = (
    "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, str kv_cache_dtype, Tensor k_scale, Tensor v_scale"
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


@naming_wrong_types
def reshape_and_cache(
    key: Tensor,  # [>= T, H, D]
    value: Tensor,  # [>= T, H, Dv]
    key_cache: Tensor,  # [B, H, D / x, N, x], where x elements are 16 bytes
    value_cache: Tensor,  # [B, H, Dv, N]; interleaved, [B, H, N / x, Dv, x] or its bytes as that
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    interleaved_v: bool = False,
) -> None:
    """Write into the `paged` layout. No other stream may write the same blocks meanwhile."""
    _paged(
        key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale,
        interleaved_v,
    )  # fmt: skip


@naming_wrong_types
def reshape_and_cache_flash(
    key: Tensor,  # [>= T, H, D]
    value: Tensor,  # [>= T, H, Dv]
    key_cache: Tensor,  # [B, N, H, D] under any strides
    value_cache: Tensor,  # [B, N, H, Dv] under any strides
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Write into the `flash` layout."""
    _flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)


@naming_wrong_types
def rope_and_cache(
    query: Tensor,  # [S, Hq, D], S >= T
    key: Tensor,  # [S, H, D]
    value: Tensor,  # [S, H, D]
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
    *,
    positions: Tensor | None,  # [S]; None if `cos_sin_cache` has a row for each token
    cos_sin_cache: Tensor,  # [positions, rotary dim]: the cosines, then the sines
    is_neox: bool,
    q_weight: Tensor | None = None,  # [D]
    k_weight: Tensor | None = None,  # [D]
    epsilon: float = 1e-6,
    q_scale: Tensor | None = None,
) -> Tensor:
    """RMSNorm of each head that has a weight, RoPE, and the `flash` write, rounded once.

    Returns the rotated query; with `q_scale` (one, or one for each KV head), as e4m3.
    On CUDA the tensors are float16 or bfloat16, and the sizes must satisfy `limits.rope_fits`.
    """
    require(0 <= epsilon <= LARGEST_FLOAT32, "epsilon must be finite and not negative")
    dtype = query.dtype if q_scale is None else torch.float8_e4m3fn
    out = query.new_empty(query.shape, dtype=dtype)
    _rope(
        out, query, key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale,
        v_scale, positions, cos_sin_cache, is_neox, q_weight, k_weight, epsilon, q_scale,
    )  # fmt: skip
    return out
