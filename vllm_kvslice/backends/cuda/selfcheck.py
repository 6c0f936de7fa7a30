"""Runs each kernel on a small case at start-up. A GPU on which one is wrong keeps vLLM's."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import LayerKind, Reason
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.limits import SHORT_QUERY
from vllm_kvslice.ops import compact
from vllm_kvslice.ops.slices import gather_slots
from vllm_kvslice.slicing.reference import TOLERANCE

Write = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # key, value, slots, scale -> the cache

BLOCK, WRITTEN_BLOCKS = 16, 4
_SLOTS = [*range(20, 52), -1, 63, 3, 0]  # a run from inside a block, padding, then scattered
_SCALE = 0.25  # a power of two, by which every backend divides exactly
_PREFIX_BLOCKS, _OWN_BLOCKS = 24, 4
# Requests on each prefix. With 1 to 8 tokens each, they take every way of dividing a thread block.
_GROUPS = (1, 3, 6, 16)
_WINDOW, _SOFT_CAP = 300, 3.0  # Unlike the layer's own, these change so small a step's result.


def failure(measure: Callable[[], float], limit: float = 0) -> Reason | None:
    """Why a kernel must stay off, if `measure` finds an error above the limit or cannot launch it.

    Any other exception, above all a lack of memory, says nothing about the kernel and is raised.
    """
    try:
        error = measure()
        ops.raise_if_faulted()
    except RuntimeError as raised:
        cause = str(raised).partition("\n")[0]
        if not cause.startswith("kvslice: ") or "out of memory" in cause:
            raise
        cause = cause.removeprefix("kvslice: ")
    else:
        if error <= limit:
            return None
        cause = f"its error was {error:.2g}, and the limit is {limit:g}"
    return Reason("self_check", f"it failed its self-check: {cause}")


def tolerance(kind: LayerKind) -> float:
    """On a compact cache, weights are rounded to bfloat16 whatever the model's type."""
    return TOLERANCE[torch.bfloat16 if kind.compact else getattr(torch, kind.dtype)]


def _normal(*shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _worst_error(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row."""
    found, expected = (each.cpu().float().flatten(1) for each in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def write_error(kind: LayerKind, device: torch.device, ours: Write, theirs: Write) -> float:
    """The share of a cache's bytes in which two writes differ."""
    rows = _normal(2, len(_SLOTS), kind.kv_heads, kind.head_size)
    rows *= torch.logspace(-4, 3, kind.head_size, device="cpu")  # fp8 underflows and saturates.
    key, value = rows.to(device, getattr(torch, kind.dtype))
    slots = torch.tensor(_SLOTS, device=device)
    scale = torch.tensor(_SCALE, dtype=torch.float32, device=device)
    found, expected = (
        write(key, value, slots, scale).cpu().view(torch.uint8) for write in (ours, theirs)
    )
    return float((found != expected).float().mean())


def compact_error(kind: LayerKind, device: torch.device) -> float:
    """Of the write, in steps, if what it wrote is also widened as the reference widens it."""
    assert kind.compact
    heads, size, dtype = kind.kv_heads, kind.head_size, getattr(torch, kind.dtype)
    key, value = _normal(2, len(_SLOTS), heads, size).to(device, dtype)
    slots = torch.tensor(_SLOTS, device=device)
    found, expected = (
        compact.zeros(kind.compact, WRITTEN_BLOCKS, BLOCK, heads, size, device=where)
        for where in (device, "cpu")
    )
    ops.reshape_and_cache_flash(key, value, found, found, slots, kind.compact, key, key)
    compact.write(COMPACT[kind.compact], key.cpu(), value.cpu(), expected, slots.cpu())
    gather_slots(key, value, found, found, slots, COMPACT[kind.compact])
    found, is_written = found.cpu(), slots.cpu() >= 0
    decoded = torch.stack(compact.read(COMPACT[kind.compact], found, slots.cpu()[is_written], size))
    if _worst_error(torch.stack([key, value]).cpu()[:, is_written], decoded) > tolerance(kind):
        return torch.inf
    return compact.code_distance(COMPACT[kind.compact], found, expected, size)


def _empty_cache(kind: LayerKind, blocks: int, heads: int, where: Any) -> tuple[Tensor, ...]:
    if kind.compact:
        return (
            compact.zeros(kind.compact, blocks, BLOCK, heads, kind.head_size, device=where),
        ) * 2
    shape = blocks, BLOCK, heads, 2 * kind.head_size
    return torch.zeros(shape, dtype=getattr(torch, kind.cache_dtype), device=where).chunk(2, -1)


def fusion_error(kind: LayerKind, device: torch.device) -> float:
    """Of the queries and of the cache, in both styles of RoPE, against the reference."""
    dtype, size, tokens = getattr(torch, kind.dtype), kind.head_size, len(_SLOTS)
    heads = [kind.query_heads, kind.kv_heads, kind.kv_heads]
    rows, weight, angles = (
        _normal(tokens, sum(heads), size),
        _normal(size),
        _normal(tokens, size // 2),
    )
    is_fp8 = features.FP8_CACHE in kind.features

    def run(where: torch.device | str, is_neox: bool) -> tuple[Tensor, Tensor]:
        scale = torch.tensor(_SCALE, dtype=torch.float32, device=where)
        query, key, value = rows.to(where, dtype).split(heads, dim=1)
        key_cache, value_cache = _empty_cache(kind, WRITTEN_BLOCKS, kind.kv_heads, where)
        query = ops.rope_and_cache(
            *(query, key, value, key_cache, value_cache, torch.tensor(_SLOTS, device=where)),
            *("fp8" if is_fp8 else kind.compact or "auto", scale, scale),
            positions=None,
            cos_sin_cache=torch.cat([angles.cos(), angles.sin()], dim=1).to(where, dtype),
            is_neox=is_neox,
            q_weight=weight.to(where, dtype),
            k_weight=weight.to(where, dtype),
            q_scale=scale if is_fp8 else None,
        )
        return query, key_cache if kind.compact else torch.cat([key_cache, value_cache], dim=-1)

    errors = []
    for is_neox in (True, False):
        (query, cache), (exact_query, exact_cache) = run(device, is_neox), run("cpu", is_neox)
        errors.append(_worst_error(query[None], exact_query[None]))
        if not kind.compact:
            errors.append(_worst_error(cache[None], exact_cache[None]))
        elif (
            compact.code_distance(COMPACT[kind.compact], cache.cpu(), exact_cache, size)
            > compact.ONE_CODE
        ):
            return torch.inf
    return max(errors)


def decode_error(kind: LayerKind, device: torch.device, share: bool = True) -> float:
    """Of the worst token, against the reference. Every unused byte of the cache is NaN."""
    kv_heads, size = min(kind.kv_heads, 2), kind.head_size
    heads = kv_heads * (kind.query_heads // kind.kv_heads)
    prefixes = [prefix for prefix, count in enumerate(_GROUPS) for _ in range(count)]
    shared_blocks = len(_GROUPS) * _PREFIX_BLOCKS
    cache = _normal(shared_blocks + len(prefixes) * _OWN_BLOCKS, BLOCK, kv_heads, 2 * size)
    table, lengths, tokens = [], [], []
    for row, prefix in enumerate(prefixes):
        first, own_keys = shared_blocks + row * _OWN_BLOCKS, SHORT_QUERY + 13 * row % 50
        cache[first : first + _OWN_BLOCKS].flatten(0, 1)[own_keys:] = torch.nan
        shared = range(prefix * _PREFIX_BLOCKS, (prefix + 1) * _PREFIX_BLOCKS)
        table.append([*shared, *range(first, first + _OWN_BLOCKS)])
        lengths.append(_PREFIX_BLOCKS * BLOCK + own_keys)
        tokens.append(1 if row < 10 else 1 + row % SHORT_QUERY)
    dtype = getattr(torch, kind.dtype if kind.compact else kind.cache_dtype)
    query, sinks = _normal(sum(tokens), heads, size).to(dtype), _normal(heads) + 5
    if kind.compact:
        key, value = cache.flatten(0, 1).chunk(2, dim=-1)
        cache, _ = _empty_cache(kind, len(cache), kv_heads, "cpu")
        compact.write(
            COMPACT[kind.compact], key, value, cache, torch.arange(len(key), device="cpu")
        )

    def attend(where: torch.device | str, shares: bool) -> Tensor:
        inputs = table, lengths, [0, *accumulate(tokens)]
        plan = ops.plan_attention(
            *(torch.tensor(each, dtype=torch.int32, device=where) for each in inputs),
            tokens=len(query),
            max_query_len=SHORT_QUERY,
            query_heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            block_size=BLOCK,
            cache_dtype=kind.compact or dtype,
            window=_WINDOW if kind.window else None,
            share=shares,
        )
        out = torch.full(query.shape, torch.nan, dtype=getattr(torch, kind.dtype), device=where)
        key_cache, value_cache = (
            [cache.to(where)] * 2 if kind.compact else cache.to(where, dtype).chunk(2, -1)
        )
        ops.paged_attention(
            out,
            query.to(where),
            key_cache,
            value_cache,
            plan,
            scale=2 * size**-0.5,
            sinks=sinks.to(where) if features.SINKS in kind.features else None,
            softcap=_SOFT_CAP if features.SOFT_CAP in kind.features else 0,
        )
        return out

    return _worst_error(attend(device, share), attend("cpu", False))
