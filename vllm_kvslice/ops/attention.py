"""Attention to the paged cache is planned once a step, and then runs in each layer."""

import torch
from torch import Tensor

from vllm_kvslice import formats, limits
from vllm_kvslice.ops import attention_reference
from vllm_kvslice.ops._checks import LARGEST_FLOAT32, Shapes, dtypes_of, require
from vllm_kvslice.ops._library import define, unless_same
from vllm_kvslice.ops._types import naming_wrong_types
from vllm_kvslice.ops.plan import STEP_SCHEMA, AttentionPlan, buffer_ints

# `cache_dtype` gives one of vLLM's formats as a torch dtype, and a compact format by its name.
_FORMATS: dict[torch.dtype | str, formats.CacheFormat] = {
    dtypes_of(each)[0] if each.vllm_can_read else name: each
    for name, each in formats.BY_NAME.items()
    if each.head_sizes
}
_PLANNED = "tokens", "heads", "head_size", "block_size", "kv_heads", "width"
_plan = define(
    "plan_attention(Tensor(a!) plan, Tensor(b!)? key_counts, Tensor seq_lens, "
    f"Tensor query_starts, {STEP_SCHEMA}, Tensor? recent_table=None, "
    "int recent_block_size=0) -> ()",
    attention_reference.plan_attention,
)
_attend = define(
    "paged_attention(Tensor(a!) out, Tensor(b!)? lse, Tensor(c!)? workspace, Tensor query, "
    "Tensor key_cache, Tensor? value_cache, Tensor plan, Tensor block_table, SymInt max_query_len, "
    "int cache_format, int? window, bool share, float scale, Tensor? sinks, float softcap, "
    "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, Tensor? recent_keys=None, "
    "Tensor? recent_values=None, Tensor? recent_table=None, Tensor? key=None, "
    "Tensor? value=None) -> ()",
    attention_reference.paged_attention,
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
    cache_dtype: torch.dtype | str,  # A compact format is given by its name.
    window: int | None = None,
    share: bool = True,
    key_counts: Tensor | None = None,  # [2], int64
    recent_table: Tensor | None = None,  # [R, blocks], int32
    recent_block_size: int = 0,
) -> AttentionPlan:
    """Divide one step's attention into work items of equal cost. `limits` has the allowed sizes.

    Request i has the tokens `query_starts[i]:query_starts[i + 1]`, which are the last of its
    `seq_lens[i]` keys. A token sees the keys up to its own, or the last `window` of those. With
    `share`, blocks that several requests hold in the same columns are read once for all of them.

    The tensors are read on the device only, so a CUDA graph that holds this call serves any
    lengths. `block_table` must not change while the plan is in use. A value out of range is
    reported: see `raise_if_faulted`. The planner adds two numbers to `key_counts`: how many keys
    the requests attend to, and how many keys are read for that.

    `kvslice_int4` takes no window, and needs the table and the block size of the cache that holds
    its recent tokens. `recent.boundary` says which keys are read from there.
    """
    cache_format = _FORMATS.get(cache_dtype)
    if cache_format is None:
        raise ValueError(f"kvslice: cache_dtype must be in {list(_FORMATS)}, not {cache_dtype!r}")
    sizes = tokens, max_query_len, query_heads, kv_heads, head_size, block_size
    _check_sizes(cache_format, *sizes)
    if (recent_table is None) == bool(cache_format.recent_tokens):
        raise ValueError("kvslice: recent_table must be given for kvslice_int4, and only for it")
    require(window is None or recent_table is None, "window must be None for kvslice_int4")
    recent = recent_table, recent_block_size
    ints = buffer_ints(tokens, query_heads, head_size, share)
    width = head_size if cache_format.vllm_can_read else cache_format.token_bytes(head_size)
    shapes = (tokens, query_heads, head_size), (block_size, kv_heads, width)
    work = block_table.new_empty(ints, dtype=torch.int32)
    plan = AttentionPlan(work, block_table, *sizes, cache_format, window, share, *shapes, *recent)
    _plan(work, key_counts, seq_lens, query_starts, *plan.step_arguments(), *recent)
    return plan


@naming_wrong_types
def paged_attention(
    out: Tensor,  # [tokens, Hq, D], float16 or bfloat16
    query: Tensor,  # [tokens, Hq, D], of that dtype or, with an e4m3 cache, e4m3
    key_cache: Tensor,  # [B, N, H, D], of the query's dtype or e4m3, or [B, N, H, token bytes]
    value_cache: Tensor,  # [B, N, H, D], or key_cache itself in a compact format
    plan: AttentionPlan,
    *,
    scale: float,
    sinks: Tensor | None = None,  # [Hq]
    softcap: float = 0.0,
    q_scale: Tensor | None = None,  # [1] or [H], float32
    k_scale: Tensor | None = None,  # [1] or [H], float32
    v_scale: Tensor | None = None,  # [1] or [H], float32
    lse: Tensor | None = None,  # [tokens, Hq], float32
    recent: tuple[Tensor, Tensor] | None = None,  # Each is [B', N', H, D], of the query's dtype.
    key: Tensor | None = None,  # [tokens, H, D], of the query's dtype
    value: Tensor | None = None,  # [tokens, H, D], of the query's dtype
) -> None:
    """Compute one layer's causal attention by `plan`. Keys that no token sees are never read.

    A sink is one more logit, whose value is zero. A `softcap` other than 0 turns each logit x into
    softcap * tanh(x / softcap). The three scales multiply their tensors. `lse` receives the natural
    log-sum-exp of the logits, sinks included. A token that sees no key, or that belongs to no
    request, gets zeros.

    For `kvslice_int4`, `recent` has the recent keys and values, including the step's own. If `key`
    and `value` are given, a request with over 96 new tokens reads its own from those instead. On
    CUDA they need Hopper.
    """
    if not abs(scale) <= LARGEST_FLOAT32:
        raise ValueError(f"kvslice: scale must be finite, not {scale}")
    if query.shape != plan.query_shape or key_cache.shape[1:] != plan.block_shape:
        planned = Shapes(**dict(zip(_PLANNED, plan.query_shape + plan.block_shape, strict=True)))
        planned.check("tokens heads head_size", query=query)
        planned.check("blocks block_size kv_heads width", key_cache=key_cache)
    if recent is not None or plan.recent_table is not None:
        _check_recent(plan, recent)
    recents = (None,) * 3 if recent is None else (*recent, plan.recent_table)
    values = unless_same(value_cache, key_cache)
    _attend(
        out, lse, plan.workspace, query, key_cache, values, plan.work, plan.block_table,
        plan.max_query_len, plan.cache_format.number, plan.window, plan.share, scale, sinks,
        softcap, q_scale, k_scale, v_scale, *recents, key, value,
    )  # fmt: skip


def _check_recent(plan: AttentionPlan, recent: tuple[Tensor, Tensor] | None) -> None:
    if recent is None or plan.recent_table is None:
        raise ValueError("kvslice: recent must be given for kvslice_int4, and only for it")
    require(len(recent) == 2, "recent must hold the keys and the values")
    require(recent[0].shape[1] == plan.recent_block_size, "recent must have the planned block size")


def _check_sizes(
    cache_format: formats.CacheFormat,
    tokens: int,
    max_query_len: int,
    query_heads: int,
    kv_heads: int,
    head_size: int,
    block_size: int,
) -> None:
    """Build a message only on failure: it is slow, and would fix a dynamic size when compiled."""
    group = limits.MAX_GROUPS.get(head_size, 0)
    if not 0 <= tokens <= limits.MAX_TOKENS:
        rule = f"tokens must be from 0 to {limits.MAX_TOKENS}, not {tokens}"
    elif not 1 <= max_query_len <= limits.MAX_TOKENS:
        rule = f"max_query_len must be from 1 to {limits.MAX_TOKENS}, not {max_query_len}"
    elif head_size not in cache_format.head_sizes:
        allowed = f"one of {cache_format.head_sizes} for {cache_format.name}"
        rule = f"head_size must be {allowed}, not {head_size}"
    elif not 0 < kv_heads <= query_heads <= group * kv_heads or query_heads % kv_heads:
        rule = f"query_heads must be 1 to {group} times kv_heads, not {query_heads} with {kv_heads}"
    elif block_size <= 0 or block_size % cache_format.tile_tokens:
        rule = f"block_size must be a multiple of {cache_format.tile_tokens}, not {block_size}"
    else:
        return
    raise ValueError(f"kvslice: {rule}")
