"""The runner executes a plan and merges each tile's result, without waiting for the device."""

from collections.abc import Callable
from functools import partial

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.masks import Masks
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Kind, Plan, Span, Tile

_Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # a prepared query, key and value


def rows(tensor: torch.Tensor, span: Span) -> torch.Tensor:
    return tensor[:, :, span.start : span.stop]


def run_plan(
    plan: Plan,
    kernel: TileKernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    scale: float,
    context_lens: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    skipped: int = 0,
) -> torch.Tensor:
    """Attend with `query` [B, H, Q, D] over `key` and `value` [B, Hkv, C + Q, D or Dv].

    `context_lens` [B] is needed when the plan allows for padding. `sinks` holds [H] logits. The
    `skipped` positions between the plan's context and the query's own keys are never read.
    """
    masks = Masks(plan, context_lens, query)
    last_kv = {tile.query.start: tile.kv for tile in plan.tiles}
    if sinks is not None:
        sinks = kernel.sink_logits(sinks, query)
    queries: dict[int, torch.Tensor] = {}
    totals: dict[int, Partial] = {}
    results: dict[int, torch.Tensor] = {}
    fetched = None
    attend = partial(_attend, kernel, masks, scale)
    out = None
    if kernel.merges_in_place and len(plan.tiles) > 1:
        out = query.new_empty(*query.shape[:3], value.shape[-1])

    for tile in plan.tiles:
        if tile.kv != fetched:
            fetched = tile.kv
            shift = skipped if tile.kv.start >= plan.context_len else 0
            span = Span(tile.kv.start + shift, tile.kv.stop + shift)
            kv = rows(key, span), rows(value, span)
            if plan.may_hold_padding(tile.kv):
                padding = masks.padding(tile.kv).transpose(2, 3)
                kv = _zeroed(kv[0], padding), _zeroed(kv[1], padding)
            kv = kernel.prepare_kv(*kv)
        row = tile.query.start
        if row not in queries:
            queries[row] = kernel.prepare_query(rows(query, tile.query))
        is_last = last_kv[row] == tile.kv
        target = rows(out, tile.query) if out is not None and is_last else None
        into = target if sinks is None else None  # With sinks, one more merge follows.

        kernel.boundary()
        inputs, subtiles = (queries[row], *kv), plan.subtiles(tile)
        if len(subtiles) > 1:
            totals[row] = _merge_subtiles(attend, kernel, subtiles, inputs, totals.get(row), into)
        elif row in totals:
            totals[row] = kernel.merge(totals[row], attend(tile, inputs), into)
        else:
            totals[row] = attend(tile, inputs)
        if is_last:
            del queries[row]
            total = totals.pop(row)
            if sinks is not None:
                total = kernel.merge(total, _sink_partial(sinks, total), target)
            # Copying a tensor onto itself costs nothing.
            results[row] = total.out.to(query.dtype) if target is None else target.copy_(total.out)
        kernel.boundary()

    if out is not None:
        return out
    parts = [results[row] for row in sorted(results)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _attend(kernel: TileKernel, masks: Masks, scale: float, tile: Tile, inputs: _Inputs) -> Partial:
    mask = masks.take(tile) if tile.masked else None
    bias = None if mask is None else mask.bias
    part = kernel.attend(*inputs, scale=scale, mask=bias, causal=tile.kind is Kind.CAUSAL)
    if mask is None or mask.empty is None:
        return part
    # Kernels disagree on what an empty row returns, so the mask decides which rows are empty.
    return Partial(part.out, part.lse.masked_fill(mask.empty, -torch.inf))


def _merge_subtiles(
    attend: Callable[[Tile, _Inputs], Partial],
    kernel: TileKernel,
    subtiles: list[Tile],
    inputs: _Inputs,
    total: Partial | None,
    out: torch.Tensor | None,
) -> Partial:
    """Merge a diagonal tile's subtiles into `total`, one strip of query rows at a time.

    If `out` is given, the result is written there.
    """
    query, key, value = inputs
    top, left = subtiles[0].query.start, subtiles[0].kv.start
    strips = []
    for span in dict.fromkeys(subtile.query for subtile in subtiles):
        q_span = Span(span.start - top, span.stop - top)
        strip = None if total is None else Partial(rows(total.out, q_span), rows(total.lse, q_span))
        target = None if out is None else rows(out, q_span)
        in_row = [subtile for subtile in subtiles if subtile.query == span]
        for subtile in in_row:
            kv_span = Span(subtile.kv.start - left, subtile.kv.stop - left)
            part = attend(subtile, (rows(query, q_span), rows(key, kv_span), rows(value, kv_span)))
            into = target if subtile == in_row[-1] else None
            strip = part if strip is None else kernel.merge(strip, part, into)
        assert strip is not None
        if target is not None:
            target.copy_(strip.out)
        strips.append(strip)
    if out is None:
        out = torch.cat([strip.out.to(strip.lse.dtype) for strip in strips], dim=2)
    return Partial(out, torch.cat([strip.lse for strip in strips], dim=2))


def _zeroed(tensor: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    """Zero the padding, since a recycled cache block may hold NaN, which no additive mask hides.

    The copy is contiguous, so a kernel that needs contiguous tiles does not copy it again.
    """
    return tensor.clone(memory_format=torch.contiguous_format).masked_fill_(padding, 0)


def _sink_partial(sinks: torch.Tensor, like: Partial) -> Partial:
    """Return the sinks as a partial result: one more key, with a fixed score and a zero value."""
    zero = like.out.new_zeros(()).expand(like.out.shape)
    return Partial(zero, sinks.to(like.lse.dtype).view(1, -1, 1).expand(like.lse.shape))
