"""This module runs each kernel on a small case at start-up, and turns off any that is wrong.

vLLM's own code then runs in its place. On a compact cache, which vLLM cannot read, a wrong write or
decode stops start-up.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import LayerKind, Reason
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, FUSION, SLICE, WRITE, Support
from vllm_kvslice.limits import SHORT_QUERY
from vllm_kvslice.ops import compact, int4
from vllm_kvslice.ops.slices import gather_slots
from vllm_kvslice.ops.tolerances import TOLERANCE, eight_bit_query

# A write takes keys, values, slots and an fp8 scale, and returns the cache that it has written.
Write = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

BLOCK, WRITTEN_BLOCKS = 16, 4
# These slots have a run that starts inside a block, a padding token, and some scattered tokens.
_SLOTS = [*range(20, 52), -1, 63, 3, 0]
_SCALE = 0.25  # Every backend divides exactly by a power of two.
_PREFIX_KEYS, _OWN_KEYS = 384, 64
# This many requests share each prefix. With 1 to 8 tokens each, they reach every kernel variant.
_GROUPS = (1, 3, 6, 16)
_DEVIATION = 2  # This is the standard deviation of the logits.
# These replace the layer's own window and cap, which are too large to affect so small a step.
_WINDOW, _SOFT_CAP = 300, 3.0


def run(
    support: Support, device: torch.device, ours: Callable[..., None], stock: Callable[..., None]
) -> Support:
    """Return the verdicts without any path that fails its check.

    `ours` and `stock` are the plugin's and the backend's `do_kv_cache_update`.
    """
    kind = support.kind
    if kind.format.vllm_can_read:
        writes = (partial(_written_cache, kind, update) for update in (ours, stock))
        write_check = partial(write_error, kind, device, *writes), 0.0
    else:
        write_check = partial(compact_error, kind, device), compact.ONE_CODE
    checks = {
        WRITE: write_check,
        FUSION: (partial(fusion_error, kind, device), TOLERANCE[torch.bfloat16]),
        DECODE: (partial(decode_error, kind, device), tolerance(kind)),
    }
    for path, (measure, limit) in checks.items():
        if support.allows(path) and (reason := failure(measure, limit)):
            support = support.without(path, reason)
            if path == WRITE:  # The gather shares the write's code.
                support = support.without(SLICE, reason)
    return support


def _written_cache(
    kind: LayerKind,
    update: Callable[..., None],
    key: Tensor,
    value: Tensor,
    slots: Tensor,
    scale: Tensor,
) -> Tensor:
    shape = WRITTEN_BLOCKS, BLOCK, kind.kv_heads, 2 * kind.head_size
    dtype = torch.uint8 if kind.format == formats.FP8_E4M3 else key.dtype
    kv_cache = torch.ones(shape, dtype=dtype, device=key.device).transpose(1, 2)
    update(private.layer_with_scale(scale), key, value, kv_cache, slots)
    return kv_cache


def failure(measure: Callable[[], float], limit: float = 0) -> Reason | None:
    """Return why a kernel must stay off, if its error is above the limit or it cannot launch.

    Any other exception, such as a lack of memory, says nothing about the kernel and is raised.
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
    """Return the error that rounding to the layer's type may cause."""
    return TOLERANCE[getattr(torch, kind.dtype)]


def _normal(*shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _worst_error(found: Tensor, expected: Tensor, allowance: Tensor | float = 0) -> float:
    """Return the largest relative error of any row, after subtracting that row's allowance."""
    found, expected = (each.cpu().float().flatten(1) for each in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1) - allowance
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def write_error(kind: LayerKind, device: torch.device, ours: Write, theirs: Write) -> float:
    """Return the share of a cache's bytes in which two writes differ."""
    rows = _normal(2, len(_SLOTS), kind.kv_heads, kind.head_size)
    rows *= torch.logspace(-4, 3, kind.head_size, device="cpu")  # This makes fp8 overflow too.
    key, value = rows.to(device, getattr(torch, kind.dtype))
    slots = torch.tensor(_SLOTS, device=device)
    scale = torch.tensor(_SCALE, dtype=torch.float32, device=device)
    found, expected = (
        write(key, value, slots, scale).cpu().view(torch.uint8) for write in (ours, theirs)
    )
    return float((found != expected).float().mean())


def compact_error(kind: LayerKind, device: torch.device) -> float:
    """Return the largest difference from the reference's codes, or infinity if the gather errs."""
    heads, size, dtype = kind.kv_heads, kind.head_size, getattr(torch, kind.dtype)
    is_tiled = kind.format is formats.INT4
    slots = torch.tensor(range(int4.TILE, 3 * int4.TILE) if is_tiled else _SLOTS, device=device)
    key, value = _normal(2, len(slots), heads, size).to(device, dtype)
    found, expected = (_empty_cache(kind, WRITTEN_BLOCKS, heads, x)[0] for x in (device, "cpu"))
    if is_tiled:
        _encode_two_tiles(key, value, found)
        int4.write(key.cpu(), value.cpu(), expected, slots.cpu())
    else:
        ops.reshape_and_cache_flash(key, value, found, found, slots, kind.format.name, key, key)
        compact.write(kind.format, key.cpu(), value.cpu(), expected, slots.cpu())
    gather_slots(key, value, found, found, slots, kind.format)
    found, is_written = found.cpu(), slots.cpu() >= 0
    decoded = torch.stack(compact.read(kind.format, found, slots.cpu()[is_written], size))
    if _worst_error(torch.stack([key, value]).cpu()[:, is_written], decoded) > tolerance(kind):
        return torch.inf
    return compact.code_distance(kind.format, found, expected, size)


def _encode_two_tiles(key: Tensor, value: Tensor, kv_cache: Tensor) -> None:
    """Fill blocks 1 and 2, partly from a recent cache and partly from a step's own tokens."""
    recent = (torch.cat([x[: int4.TILE], x]).unflatten(0, (-1, int4.TILE)) for x in (key, value))
    context, tokens = 21, len(key) - 21
    step = [[1, 2]], [[1, 2]], [len(key)], [0, tokens]
    ints = (torch.tensor(each, dtype=torch.int32, device=key.device) for each in step)
    own = {"key": key[context:], "value": value[context:]}
    ops.encode_tiles(kv_cache, *recent, *ints, tokens=tokens, **own)


def _empty_cache(kind: LayerKind, blocks: int, heads: int, where: Any) -> tuple[Tensor, ...]:
    name, block = kind.format.name, kind.format.tile_tokens
    if not kind.format.vllm_can_read:
        return (compact.zeros(name, blocks, block, heads, kind.head_size, device=where),) * 2
    shape = blocks, block, heads, 2 * kind.head_size
    return torch.zeros(shape, dtype=getattr(torch, name), device=where).chunk(2, -1)


def fusion_error(kind: LayerKind, device: torch.device) -> float:
    """Return the fused write's largest error in the queries or the cache, in both RoPE styles."""
    if kind.format.recent_tokens:  # The fused write stores only the recent tokens.
        kind = replace(kind, format=formats.BY_NAME[kind.dtype])
    dtype, size, tokens = getattr(torch, kind.dtype), kind.head_size, len(_SLOTS)
    heads = [kind.query_heads, kind.kv_heads, kind.kv_heads]
    rows, weight, angles = (
        _normal(tokens, sum(heads), size),
        _normal(size),
        _normal(tokens, size // 2),
    )
    is_fp8 = kind.format == formats.FP8_E4M3

    def fuse(where: torch.device | str, is_neox: bool) -> tuple[Tensor, Tensor]:
        scale = torch.tensor(_SCALE, dtype=torch.float32, device=where)
        query, key, value = rows.to(where, dtype).split(heads, dim=1)
        key_cache, value_cache = _empty_cache(kind, WRITTEN_BLOCKS, kind.kv_heads, where)
        query = ops.rope_and_cache(
            *(query, key, value, key_cache, value_cache, torch.tensor(_SLOTS, device=where)),
            *(kind.format.kv_cache_dtype, scale, scale),
            positions=None,
            cos_sin_cache=torch.cat([angles.cos(), angles.sin()], dim=1).to(where, dtype),
            is_neox=is_neox,
            q_weight=weight.to(where, dtype),
            k_weight=weight.to(where, dtype),
            q_scale=scale if is_fp8 else None,
        )
        return query, key_cache if key_cache is value_cache else torch.cat(
            [key_cache, value_cache], -1
        )

    errors = []
    for is_neox in (True, False):
        (query, cache), (exact_query, exact_cache) = fuse(device, is_neox), fuse("cpu", is_neox)
        errors.append(_worst_error(query[None], exact_query[None]))
        if kind.format.vllm_can_read:
            errors.append(_worst_error(cache[None], exact_cache[None]))
        elif compact.code_distance(kind.format, cache.cpu(), exact_cache, size) > compact.ONE_CODE:
            return torch.inf
    return max(errors)


def decode_error(kind: LayerKind, device: torch.device, share: bool = True) -> float:
    """Return decode attention's error for its worst token. The cache's unused bytes are NaN.

    If the plan rounds a token's query to 8 bits, the error that this may cause is not counted.
    """
    kv_heads, size = min(kind.kv_heads, 2), kind.head_size
    heads = kv_heads * (kind.query_heads // kind.kv_heads)
    prefixes = [prefix for prefix, count in enumerate(_GROUPS) for _ in range(count)]
    block, has_recent = kind.format.tile_tokens, bool(kind.format.recent_tokens)
    prefix_blocks, own_blocks = _PREFIX_KEYS // block, _OWN_KEYS // block
    shared_blocks = len(_GROUPS) * prefix_blocks
    cache = _normal(shared_blocks + len(prefixes) * own_blocks, block, kv_heads, 2 * size)
    table, lengths, tokens = [], [], []
    for request, prefix in enumerate(prefixes):
        first, own_keys = shared_blocks + request * own_blocks, SHORT_QUERY + 13 * request % 50
        cache[first : first + own_blocks].flatten(0, 1)[own_keys:] = torch.nan
        shared = range(prefix * prefix_blocks, (prefix + 1) * prefix_blocks)
        table.append([*shared, *range(first, first + own_blocks)])
        lengths.append(_PREFIX_KEYS + own_keys)
        tokens.append(1 if request < 10 else 1 + request % SHORT_QUERY)
    is_compact = not kind.format.vllm_can_read
    dtype = getattr(torch, kind.dtype if is_compact else kind.format.name)
    query, sinks = _normal(sum(tokens), heads, size).to(dtype), _normal(heads) + 5
    dense = cache
    if is_compact:
        key, value = dense.flatten(0, 1).chunk(2, dim=-1)
        cache, _ = _empty_cache(kind, len(cache), kv_heads, "cpu")
        write = int4.write if has_recent else partial(compact.write, kind.format)
        write(key, value, cache, torch.arange(len(key), device="cpu"))

    def attend(where: torch.device | str, shares: bool) -> tuple[Tensor, ops.AttentionPlan]:
        step = table, lengths, [0, *accumulate(tokens)]
        inputs = [torch.tensor(each, dtype=torch.int32, device=where) for each in step]
        plan = ops.plan_attention(
            *inputs,
            tokens=len(query),
            max_query_len=SHORT_QUERY,
            query_heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            block_size=block,
            cache_dtype=kind.format.name if is_compact else dtype,
            window=_WINDOW if kind.window else None,
            share=shares,
            recent_table=inputs[0] if has_recent else None,
            recent_block_size=block,
        )
        out = torch.full(query.shape, torch.nan, dtype=getattr(torch, kind.dtype), device=where)
        key_cache, value_cache = (
            [cache.to(where)] * 2 if is_compact else cache.to(where, dtype).chunk(2, -1)
        )
        recent = None
        if has_recent:
            recent = dense[..., :size].to(where, dtype), dense[..., size:].to(where, dtype)
        ops.paged_attention(
            out,
            query.to(where),
            key_cache,
            value_cache,
            plan,
            scale=_DEVIATION * size**-0.5,
            sinks=sinks.to(where) if features.SINKS in kind.features else None,
            softcap=_SOFT_CAP if features.SOFT_CAP in kind.features else 0,
            recent=recent,
        )
        return out, plan

    (found, plan), (expected, _) = attend(device, share), attend("cpu", False)
    allowance = torch.zeros(len(query), dtype=torch.float32, device="cpu")
    allowance[plan.tokens_with_8_bit_query()] = eight_bit_query(_DEVIATION)
    return _worst_error(found, expected, allowance)
