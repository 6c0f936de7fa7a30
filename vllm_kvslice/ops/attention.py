"""Attention to the paged cache: plan once a step, then attend in each layer."""

import operator
from itertools import pairwise

import torch
from torch import Tensor

from vllm_kvslice import formats, limits
from vllm_kvslice.ops import _checks, attention_reference
from vllm_kvslice.ops._checks import require, require_shape
from vllm_kvslice.ops._library import declare, has_kernels_for
from vllm_kvslice.ops._types import naming_wrong_types
from vllm_kvslice.ops.plan import AttentionPlan

_CACHE_TYPES = (*_checks.HALF_TYPES, torch.float8_e4m3fn, *formats.COMPACT)
_plan = declare(
    "plan_attention(Tensor block_table, Tensor seq_lens, Tensor query_starts, "
    "Tensor(a!)? key_counts, int tokens, int max_query_len, int query_heads, int kv_heads, "
    "int head_size, int block_size, int token_bytes, int? window, bool share) -> (Tensor, int)"
)
_attend = declare(
    "paged_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) workspace, Tensor query, "
    "Tensor key_cache, Tensor value_cache, Tensor plan, Tensor block_table, int max_query_len, "
    "int? window, bool share, float scale, Tensor? sinks, float softcap, Tensor? q_scale, "
    "Tensor? k_scale, Tensor? v_scale) -> ()"
)


@naming_wrong_types
def plan_attention(
    block_table: Tensor,  # [R, blocks], int32
    seq_lens: Tensor,  # [R], int32
    query_starts: Tensor,  # [R + 1], int32
    *,
    tokens: int,
    max_query_len: int,
    query_heads: int,
    kv_heads: int,
    head_size: int,
    block_size: int,
    cache_dtype: torch.dtype | str,  # or a compact format's name
    window: int | None = None,
    share: bool = True,
    key_counts: Tensor | None = None,  # [2], int64
) -> AttentionPlan:
    """Divide one step's attention into work items of equal cost. `limits` has the allowed sizes.

    Request i has the tokens `query_starts[i]:query_starts[i + 1]`, which are the last of its
    `seq_lens[i]` keys. A token sees the keys up to its own, or the last `window` of those. With
    `share`, blocks that several requests hold in the same columns are read once for all of them.

    The tensors are read on the device only, so a CUDA graph that holds this call serves any
    lengths. `block_table` must not change while the plan is in use. A value out of range is
    reported: see `raise_if_faulted`. The step's keys that are attended to, and those that are
    read, are added to `key_counts`.
    """
    _checks.check_step(block_table, seq_lens, window)
    _check_sizes(len(seq_lens), tokens, max_query_len, query_heads, kv_heads, head_size, block_size)
    require(
        cache_dtype in _CACHE_TYPES,
        "cache_dtype must be torch.float16, bfloat16 or float8_e4m3fn, or a compact format's name, "
        f"not {cache_dtype!r}",
    )
    if isinstance(cache_dtype, str):
        sizes_allowed = limits.COMPACT_HEAD_SIZES
        require(head_size in sizes_allowed, f"head_size must be in {sizes_allowed} to be compact")
    sizes = tokens, max_query_len, query_heads, kv_heads, head_size, block_size
    if has_kernels_for("plan_attention", block_table):
        inputs = block_table, seq_lens, query_starts, key_counts
        dtype, width = _stored(cache_dtype, head_size)
        token_bytes = width if dtype == torch.uint8 else 2 * width * dtype.itemsize
        work, floats = _plan(*inputs, *sizes, token_bytes, window, share)
    else:
        for whole in (*sizes, window or 0, share):  # The op's schema refuses any other.
            operator.index(whole)
        starts = _checked_starts(query_starts, len(seq_lens), tokens, max_query_len)
        work = attention_reference.plan(block_table, seq_lens, starts, block_size, window, share)
        floats = 0
        if key_counts is not None:
            require_shape("key_counts", key_counts, "[attended, read]", 2)
            require(key_counts.dtype == torch.int64, "key_counts must be int64")
            key_counts += key_counts.new_tensor(attention_reference.count_keys(work, starts))
    return AttentionPlan(block_table, work, *sizes, cache_dtype, window, share, floats)


@naming_wrong_types
def paged_attention(
    out: Tensor,  # [tokens, Hq, D], float16 or bfloat16
    query: Tensor,  # [tokens, Hq, D], of that dtype or, with an e4m3 cache, e4m3
    key_cache: Tensor,  # [B, N, H, D], of the query's dtype or e4m3; or a compact cache
    value_cache: Tensor,  # [B, N, H, D]; or that same compact cache
    plan: AttentionPlan,
    *,
    scale: float,
    sinks: Tensor | None = None,  # [Hq]
    softcap: float = 0.0,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    lse: Tensor | None = None,  # [tokens, Hq], float32
) -> None:
    """One layer's causal attention, as `plan` divides it. Keys that no token sees are never read.

    A sink is one more logit, whose value is zero. A `softcap` other than 0 turns each logit x into
    softcap * tanh(x / softcap). The three scales multiply their tensors; each is one float32, or
    one for each KV head. `lse` receives the natural log-sum-exp of the logits, sinks included.
    A token that sees no key, or that belongs to no request, gets zeros.
    """
    _checks.check_logits(scale, softcap)
    rows = plan.tokens, plan.query_heads, plan.head_size
    dtype, width = _stored(plan.cache_dtype, plan.head_size)
    blocks = plan.block_size, plan.kv_heads, width
    if query.shape != rows or key_cache.shape[1:] != blocks or key_cache.dtype != dtype:
        require_shape("query", query, "the plan's [tokens, heads, head size]", *rows)
        meaning = "the plan's [blocks, block size, heads, head size]"
        require_shape("key_cache", key_cache, meaning, None, *blocks)
        require(False, f"key_cache must have the plan's cache_dtype, {plan.cache_dtype}")
    if isinstance(plan.work, Tensor):
        workspace = plan.workspace
        if workspace is None:
            workspace = plan.work.new_empty(plan.workspace_floats, dtype=torch.float32)
        _attend(
            out, lse, workspace, query, key_cache, value_cache, plan.work, plan.block_table,
            plan.max_query_len, plan.window, plan.share, scale, sinks, softcap,
            q_scale, k_scale, v_scale,
        )  # fmt: skip
        return

    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    require(out.dtype in _checks.HALF_TYPES, "out must be float16 or bfloat16")
    _checks.check_layer(out, query, key_cache, value_cache, scales)
    require(query.device == plan.block_table.device, "query must be on the plan's device")
    if sinks is not None:
        require_shape("sinks", sinks, "[heads]", plan.query_heads)
        _checks.require_floats("sinks", sinks)
    if lse is not None:
        require_shape("lse", lse, "[tokens, heads]", *rows[:2])
        require(lse.dtype == torch.float32, "lse must be float32")
    layer = out, query, key_cache, value_cache, plan.block_table, plan.work
    exact_lse = attention_reference.attend(*layer, scale, scales.values(), sinks, softcap)
    if lse is not None:
        lse.copy_(exact_lse)


def _stored(cache_dtype: torch.dtype | str, head_size: int) -> tuple[torch.dtype, int]:
    """A cache tensor's type and last size."""
    if isinstance(cache_dtype, str):
        return torch.uint8, formats.COMPACT[cache_dtype].token_bytes(head_size)
    return cache_dtype, head_size


def _check_sizes(
    requests: int,
    tokens: int,
    max_query_len: int,
    query_heads: int,
    kv_heads: int,
    head_size: int,
    block_size: int,
) -> None:
    for name, value, low, high in (
        ("block_table's requests", requests, 0, limits.MAX_REQUESTS),
        ("tokens", tokens, 0, limits.MAX_TOKENS),
        ("max_query_len", max_query_len, 1, limits.MAX_TOKENS),
    ):
        require(low <= value <= high, f"{name} must be from {low} to {high}, not {value}")
    most = limits.MAX_GROUPS.get(head_size, 0)
    require(most > 0, f"head_size must be one of {tuple(limits.MAX_GROUPS)}, not {head_size}")
    require(
        0 < kv_heads <= query_heads <= most * kv_heads and query_heads % kv_heads == 0,
        f"query_heads must be 1 to {most} times kv_heads, not {query_heads} with {kv_heads}",
    )
    require(
        block_size > 0 and block_size % limits.BLOCK_MULTIPLE == 0,
        f"block_size must be a multiple of {limits.BLOCK_MULTIPLE}, not {block_size}",
    )


def _checked_starts(query_starts: Tensor, requests: int, tokens: int, longest: int) -> list[int]:
    require_shape("query_starts", query_starts, "[requests + 1]", requests + 1)
    require(query_starts.dtype == torch.int32, "query_starts must be int32")
    starts = query_starts.tolist()
    for earlier, start in pairwise([max(starts[0], 0), *starts]):
        if not earlier <= start <= min(earlier + longest, tokens):
            raise RuntimeError(
                f"kvslice: query_starts held {start}, but each entry must be 0 to max_query_len "
                "above the last, and at most tokens"
            )
    return starts
