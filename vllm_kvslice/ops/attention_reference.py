"""These references compute the plan and the attention in plain Python and float64."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kvslice.formats import INT4, CacheFormat
from vllm_kvslice.limits import MAX_SOFTCAP
from vllm_kvslice.ops import compact, recent
from vllm_kvslice.ops._checks import (
    FLOAT_TYPES,
    HALF_TYPES,
    Shapes,
    dtypes_of,
    require,
    require_starts,
    require_within,
)

_WINDOW_PARTS = 8


class WorkItem(NamedTuple):
    """A work item has some query tokens, and keys that are read once for all of them."""

    request: int  # This row of the block table holds the keys.
    keys: range
    visible: dict[int, range]  # This maps each query token to the part of the keys that it sees.
    is_wide: bool = False  # If set, the item runs on wgmma.


def own_item(request: int, keys: range, tokens: range, limit: int, window: int | None) -> WorkItem:
    """Return an item of one request's tokens, the first of which sees no key from `limit` on."""
    visible = {
        token: range(max(keys.start, stop - (window or stop)), min(keys.stop, stop))
        for stop, token in enumerate(tokens, limit)
    }
    return WorkItem(request, keys, visible)


class _Request(NamedTuple):
    table_row: int
    tokens: range
    keys: range  # At least one of its tokens sees each of these keys.
    columns: range  # All of its tokens see the whole blocks in these columns of the block table.


def _requests(
    lengths: list[int],
    boundaries: list[int],
    starts: list[int],
    block_size: int,
    window: int | None,
) -> Iterable[_Request]:
    for row, (length, (start, stop)) in enumerate(zip(lengths, pairwise(starts), strict=True)):
        count, reach = min(stop - start, length), window or length
        # Under a window, requests of similar lengths must begin to compare at the same column.
        granule = max(reach // _WINDOW_PARTS // block_size, 1)
        first_column = -(-max(length - reach, 0) // (granule * block_size)) * granule
        columns = range(first_column, min(length - count, boundaries[row]) // block_size)
        keys = range(max(length - count + 1 - reach, 0), length)
        if count:
            yield _Request(row, range(stop - count, stop), keys, columns)


def _shared_runs(
    table: list[list[int]], requests: list[_Request]
) -> Iterable[tuple[list[_Request], range]]:
    """Yield each group of requests with the columns in which they all agree, parents first."""
    by_start = defaultdict(list)
    for request in requests:
        by_start[request.columns.start].append(request)
    pending = list(by_start.items())
    while pending:
        column, parent = pending.pop()
        groups = defaultdict(list)
        for request in parent:
            if column in request.columns:
                groups[table[request.table_row][column]].append(request)
        for group in (group for group in groups.values() if len(group) > 1):
            end, stop = column + 1, min(request.columns.stop for request in group)
            while end < stop and len({table[request.table_row][end] for request in group}) == 1:
                end += 1
            yield group, range(column, end)
            pending.append((end, group))


def _planned(plan: Tensor, count: int) -> tuple[list[int], list[int], list[int]]:
    """Return the lengths, the boundaries and the query starts of a plan's `count` requests."""
    ints = plan[: 3 * count + 1].tolist()
    return ints[:count], ints[count : 2 * count], ints[2 * count :]


def work_items(
    plan: Tensor, block_table: Tensor, block_size: int, window: int | None, share: bool
) -> list[WorkItem]:
    """Return a plan's items. Unlike the kernel, this shares every run and never splits an item."""
    requests = list(_requests(*_planned(plan, len(block_table)), block_size, window))
    items, shared_until = [], {}
    for group, columns in _shared_runs(block_table.tolist(), requests) if share else ():
        keys = range(columns.start * block_size, columns.stop * block_size)
        visible = {token: keys for request in group for token in request.tokens}
        items.append(WorkItem(group[0].table_row, keys, visible))
        shared_until.update({request.table_row: keys.stop for request in group})
    for row, tokens, keys, columns in requests:
        own = [keys]
        if row in shared_until:
            own = [range(keys.start, columns.start * block_size)]
            own.append(range(shared_until[row], keys.stop))
        limit = keys.stop - len(tokens) + 1
        items += [own_item(row, part, tokens, limit, window) for part in own if part]
    return items


def plan_attention(
    plan: Tensor,
    key_counts: Tensor | None,
    seq_lens: Tensor,
    query_starts: Tensor,
    block_table: Tensor,
    tokens: int,
    max_query_len: int,
    _query_heads: int,
    _kv_heads: int,
    _head_size: int,
    block_size: int,
    _cache_format: CacheFormat,
    window: int | None,
    share: bool,
    recent_table: Tensor | None = None,
    recent_block_size: int = 0,
) -> None:
    """Store the lengths, the boundaries and the query starts, from which `work_items` plans."""
    shapes = Shapes(counts=2)
    shapes.check_step(block_table, seq_lens, query_starts)
    shapes.check("counts", [torch.int64], key_counts=key_counts)
    require(window is None or window >= 1, "window must be at least 1")
    starts, lengths = query_starts.tolist(), seq_lens.tolist()
    require_starts(starts, tokens, max_query_len)
    require_within("seq_lens", seq_lens, block_table.shape[1] * block_size + 1)
    boundaries = lengths
    if recent_table is not None:
        recent.check_table(shapes, recent_table, recent_block_size)
        require_within("seq_lens", seq_lens, recent_table.shape[1] * recent_block_size + 1)
        contexts = (seq_lens - query_starts.diff()).tolist()
        rows = zip(contexts, recent_table.tolist(), strict=True)
        boundaries = [recent.boundary(*row, recent_block_size) for row in rows]
    plan[: 3 * len(lengths) + 1] = plan.new_tensor(lengths + boundaries + starts)
    if key_counts is not None:
        items = work_items(plan, block_table, block_size, window, share)
        last_tokens = {stop - 1 for stop in starts}
        key_counts[0] += sum(len(i.keys) * len(last_tokens.intersection(i.visible)) for i in items)
        key_counts[1] += sum(len(item.keys) for item in items)


def paged_attention(
    out: Tensor,
    lse: Tensor | None,
    _workspace: Tensor | None,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    plan: Tensor,
    block_table: Tensor,
    _max_query_len: int,
    cache_format: CacheFormat,
    window: int | None,
    share: bool,
    scale: float,
    sinks: Tensor | None,
    softcap: float,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    recent_keys: Tensor | None = None,
    recent_values: Tensor | None = None,
    recent_table: Tensor | None = None,
    key: Tensor | None = None,
    value: Tensor | None = None,
) -> None:
    scales = q_scale, k_scale, v_scale
    shapes, rows, dtypes = Shapes(), "tokens heads head_size", dtypes_of(cache_format)[:1]
    shapes.check("_", plan=plan)
    shapes.check(rows, query=query)
    shapes.check(rows, HALF_TYPES, out=out)
    caches = {"key_cache": key_cache, "value_cache": value_cache}
    if cache_format.vllm_can_read:
        shapes.check("blocks block_size kv_heads head_size", dtypes, **caches)
    else:
        compact.check_cache(cache_format, shapes, key_cache, value_cache)
    is_fp8 = key_cache.dtype == torch.float8_e4m3fn
    shapes.check(rows, [out.dtype, *dtypes] if is_fp8 else [out.dtype], query=query)
    if key_cache.itemsize > 1:
        require(key_cache.dtype == query.dtype, "key_cache must have query's dtype")
    shapes.check("heads", FLOAT_TYPES, sinks=sinks)
    shapes.check("tokens heads", [torch.float32], lse=lse)
    shapes.check_scales(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
    require(0 <= softcap <= MAX_SOFTCAP, f"softcap must be from 0 to {MAX_SOFTCAP}")
    items = work_items(plan, block_table, key_cache.shape[1], window, share)
    layer = out, query, key_cache, value_cache, block_table, items
    recents = None
    require((key is None) == (value is None), "key and value must be given together")
    require(key is None or recent_table is not None, "key and value are only for kvslice_int4")
    if recent_keys is not None and recent_values is not None and recent_table is not None:
        recent_cache = recent.RecentCache(recent_keys, recent_values, recent_table)
        recent_cache.check(shapes, (query.dtype,))
        shapes.check("tokens kv_heads head_size", [query.dtype], key=key, value=value)
        lengths, boundaries, starts = _planned(plan, len(block_table))
        if key is not None and value is not None:
            recent_cache = recent_cache.with_own_rows(
                key, value, lengths, starts, INT4.recent_tokens
            )
        recents = recent_cache, boundaries
    exact_lse = attend(*layer, scale, scales, sinks, softcap, cache_format, recents)
    if lse is not None:
        lse.copy_(exact_lse)


def attend(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    items: Iterable[WorkItem],
    scale: float,
    scales: Iterable[Tensor | None],
    sinks: Tensor | None = None,
    softcap: float = 0,
    cache_format: CacheFormat | None = None,  # Only a compact cache needs this.
    recents: tuple[recent.RecentCache, list[int]] | None = None,  # The list has the boundaries.
) -> Tensor:
    """Attend to each item's keys, merge each token's results, and return the log-sum-exps."""
    block_size, kv_heads = key_cache.shape[1:3]
    q_scale, k_scale, v_scale = (1 if each is None else each.reshape(-1, 1) for each in scales)
    queries = query.double().unflatten(1, (kv_heads, -1))
    total, total_lse = torch.zeros_like(queries), queries.new_full(queries.shape[:3], -torch.inf)
    if sinks is not None:
        total_lse[:] = sinks.reshape(kv_heads, -1)
    for item in items:
        start, stop = item.keys.start, item.keys.stop
        boundary = min(max(recents[1][item.request], start), stop) if recents else stop
        positions = torch.arange(start, boundary, device=query.device)
        blocks = block_table[item.request, positions // block_size]
        require_within("block_table", blocks, len(key_cache))
        if cache_format and not cache_format.vllm_can_read:
            slots = blocks.long() * block_size + positions % block_size
            keys, values = compact.read(cache_format, key_cache, slots, query.shape[2])
        else:
            keys, values = (
                each[blocks, positions % block_size] for each in (key_cache, value_cache)
            )
        if recents:
            latest = recents[0].read(item.request, range(boundary, stop))
            keys, values = torch.cat([keys, latest[0]]), torch.cat([values, latest[1]])
        keys, values = keys.double() * k_scale * q_scale * scale, values.double() * v_scale
        for token, visible in item.visible.items():
            if not visible:
                continue
            seen = slice(visible.start - item.keys.start, visible.stop - item.keys.start)
            scores = torch.einsum("hgd,khd->hgk", queries[token], keys[seen])
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            lse = torch.logaddexp(total_lse[token], scores.logsumexp(-1))
            total[token] *= torch.exp(total_lse[token] - lse)[..., None]
            total[token] += torch.einsum(
                "hgk,khd->hgd", (scores - lse[..., None]).exp(), values[seen]
            )
            total_lse[token] = lse
    out.copy_(total.flatten(1, 2))
    return total_lse.flatten(1)
