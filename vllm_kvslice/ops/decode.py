"""Attention for a step in which every request has one new token."""

from torch import Tensor

from vllm_kvslice.ops import reference
from vllm_kvslice.ops._library import define
from vllm_kvslice.ops.limits import HEAD_SIZES, MAX_GROUP

_decode = define(
    "decode_attention(Tensor(a!) out, Tensor query, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, Tensor seq_lens, float scale, int? window, Tensor? q_scale, "
    "Tensor? k_scale, Tensor? v_scale) -> ()",
    reference.decode_attention,
)


def decode_attention(
    out: Tensor,  # [R, Hq, D], float16 or bfloat16
    query: Tensor,  # [R, Hq, D], of that dtype or e4m3
    key_cache: Tensor,  # [B, N, H, D], of the query's dtype or e4m3
    value_cache: Tensor,  # [B, N, H, D]
    block_table: Tensor,  # [R, blocks], int32
    seq_lens: Tensor,  # [R], int32
    *,
    scale: float,
    window: int | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Each request's query attends to its `seq_lens` cached tokens, or to the last `window`.

    A request of length 0 gives zeros. Other tokens and blocks are never looked at. The three
    scales multiply their tensors; each is one float32, or one for each KV head. A length or a
    block out of range is reported: see `raise_if_faulted`.

    This is `plan_attention` without sharing, then `paged_attention`, for any number of requests.
    On CUDA the sizes must satisfy `decode_fits`, and 16 must divide N.
    """
    _decode(
        out, query, key_cache, value_cache, block_table, seq_lens, scale, window,
        q_scale, k_scale, v_scale,
    )  # fmt: skip


def decode_fits(head_size: int, queries_per_key: int) -> bool:
    """Whether the kernel takes these sizes."""
    return head_size in HEAD_SIZES and queries_per_key <= MAX_GROUP
