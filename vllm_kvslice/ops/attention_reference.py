"""What the planner and the attention kernel compute, in plain Python and float64."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kvslice.ops import _checks, compact
from vllm_kvslice.ops.plan import WorkItem, own_item

_WINDOW_STEPS = 8


class _Request(NamedTuple):
    row: int
    tokens: range
    keys: range  # those that any of its tokens sees
    columns: range  # of the block table: blocks that all of its tokens see whole


def _requests(
    lengths: list[int], starts: list[int], block_size: int, window: int | None
) -> Iterable[_Request]:
    for row, (length, (start, stop)) in enumerate(zip(lengths, pairwise(starts), strict=True)):
        count, reach = min(stop - start, length), window or length
        # Under a window, requests of similar lengths must begin to compare at the same column.
        step = max(reach // _WINDOW_STEPS // block_size, 1)
        first_column = -(-max(length - reach, 0) // (step * block_size)) * step
        columns = range(first_column, (length - count) // block_size)
        keys = range(max(length - count + 1 - reach, 0), length)
        if count:
            yield _Request(row, range(stop - count, stop), keys, columns)


def _shared_runs(
    table: list[list[int]], requests: list[_Request]
) -> Iterable[tuple[list[_Request], range]]:
    """Each group of requests with the columns in which they all agree, parents first."""
    by_start = defaultdict(list)
    for request in requests:
        by_start[request.columns.start].append(request)
    pending = list(by_start.items())
    while pending:
        column, parent = pending.pop()
        groups = defaultdict(list)
        for request in parent:
            if column in request.columns:
                groups[table[request.row][column]].append(request)
        for group in (group for group in groups.values() if len(group) > 1):
            end, stop = column + 1, min(request.columns.stop for request in group)
            while end < stop and len({table[request.row][end] for request in group}) == 1:
                end += 1
            yield group, range(column, end)
            pending.append((end, group))


def plan(
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: list[int],
    block_size: int,
    window: int | None,
    share: bool,
) -> tuple[WorkItem, ...]:
    """Unlike the kernel, this shares every run that it finds, and splits nothing for balance."""
    _checks.require_within("seq_lens", seq_lens, block_table.shape[1] * block_size + 1)
    requests = list(_requests(seq_lens.tolist(), query_starts, block_size, window))
    items, shared_until = [], {}
    for group, columns in _shared_runs(block_table.tolist(), requests) if share else ():
        keys = range(columns.start * block_size, columns.stop * block_size)
        visible = {token: keys for request in group for token in request.tokens}
        items.append(WorkItem(group[0].row, keys, visible))
        shared_until.update({request.row: keys.stop for request in group})
    for row, tokens, keys, columns in requests:
        own = [keys]
        if row in shared_until:
            own = [range(keys.start, columns.start * block_size)]
            own.append(range(shared_until[row], keys.stop))
        limit = keys.stop - len(tokens) + 1
        items += [own_item(row, part, tokens, limit, window) for part in own if part]
    return tuple(items)


def count_keys(items: Iterable[WorkItem], query_starts: list[int]) -> tuple[int, int]:
    """The keys that the requests attend to, and the keys that are read for that."""
    last_tokens, attended, read = {stop - 1 for stop in query_starts}, 0, 0
    for item in items:
        attended += len(item.keys) * len(last_tokens.intersection(item.visible))
        read += len(item.keys)
    return attended, read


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
) -> Tensor:
    """Attends to each item's keys, and merges each token's results. Returns the log-sum-exps."""
    block_size, kv_heads = key_cache.shape[1:3]
    q_scale, k_scale, v_scale = (1 if each is None else each.reshape(-1, 1) for each in scales)
    queries = query.double().unflatten(1, (kv_heads, -1))
    total, total_lse = torch.zeros_like(queries), queries.new_full(queries.shape[:3], -torch.inf)
    if sinks is not None:
        total_lse[:] = sinks.reshape(kv_heads, -1)
    for item in items:
        places = torch.arange(item.keys.start, item.keys.stop, device=query.device)
        blocks = block_table[item.request, places // block_size]
        _checks.require_within("block_table", blocks, len(key_cache))
        if key_cache.dtype == torch.uint8:
            slots = blocks.long() * block_size + places % block_size
            keys, values = compact.read(key_cache, slots, query.shape[2])
        else:
            keys, values = (each[blocks, places % block_size] for each in (key_cache, value_cache))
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
