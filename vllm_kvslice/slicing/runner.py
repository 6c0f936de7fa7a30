"""Runs a plan: one kernel call a tile, merged as it goes. It never syncs with the host."""

from collections.abc import Callable

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.masks import Masks
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Kind, Plan, Span

# Returns the keys [B, Hkv, n, D] and values [B, Hkv, n, Dv] of one KV range. Each range is asked
# for once, and is no longer read when the next is asked for, so a source may reuse its memory.
KVSource = Callable[[Span], tuple[torch.Tensor, torch.Tensor]]


def tensor_source(key: torch.Tensor, value: torch.Tensor) -> KVSource:
    """Views of whole tensors [B, Hkv, C + Q, D]."""
    return lambda kv: (rows(key, kv), rows(value, kv))


def unpadded_source(
    key: torch.Tensor, value: torch.Tensor, real: int, context_len: int
) -> KVSource:
    """The same with the context cut to `real`. Not for bottom-right plans, which span the cut."""
    source, gap = tensor_source(key, value), context_len - real
    return lambda kv: source(kv if kv.start < real else Span(kv.start + gap, kv.stop + gap))


def rows(tensor: torch.Tensor, span: Span) -> torch.Tensor:
    return tensor[:, :, span.start : span.stop]


def run_plan(
    plan: Plan,
    kernel: TileKernel,
    query: torch.Tensor,
    source: KVSource,
    *,
    scale: float,
    context_lens: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of `query` [B, H, Q, D] as [B, H, Q, Dv], written into `out` if that is given.

    `context_lens` [B] is needed when the plan allows for padding. `sinks` is [H] logits.
    """
    masks = Masks(plan, context_lens, query)
    last_kv = {tile.query.start: tile.kv for tile in plan.tiles}
    if sinks is not None:
        sinks = kernel.sink_logits(sinks, query)
    queries: dict[int, torch.Tensor] = {}
    totals: dict[int, Partial] = {}
    results: dict[int, torch.Tensor] = {}
    fetched = None

    for tile in plan.tiles:
        if tile.kv != fetched:
            fetched = tile.kv
            key, value = source(tile.kv)
            if plan.may_hold_padding(tile.kv):
                padding = masks.padding(tile.kv).transpose(2, 3)
                key, value = _zeroed(key, padding), _zeroed(value, padding)
            key, value = kernel.prepare_kv(key, value)
        row = tile.query.start
        if row not in queries:
            queries[row] = kernel.prepare_query(rows(query, tile.query))
        mask = masks.take(tile) if tile.masked else None
        is_last = last_kv[row] == tile.kv
        target = rows(out, tile.query) if out is not None and is_last else None
        target_now = target if sinks is None else None

        kernel.boundary()
        part = kernel.attend(
            queries[row],
            key,
            value,
            scale=scale,
            mask=None if mask is None else mask.bias,
            causal=tile.kind is Kind.CAUSAL,
            out=None if row in totals else target_now,
        )
        if mask is not None and mask.empty is not None:
            # Kernels disagree on what an empty row returns, so the mask decides which are.
            part = Partial(part.out, part.lse.masked_fill(mask.empty, -torch.inf))
        totals[row] = kernel.merge(totals[row], part, target_now) if row in totals else part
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
    pieces = [results[row] for row in sorted(results)]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=2)


def _zeroed(tensor: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    """A recycled cache block may hold NaN, which no additive mask hides.

    The copy is contiguous, so a kernel that needs that makes no second one.
    """
    return tensor.clone(memory_format=torch.contiguous_format).masked_fill_(padding, 0)


def _sink_partial(sinks: torch.Tensor, like: Partial) -> Partial:
    """A sink is one more key, with a fixed score and a value of zero."""
    zero = like.out.new_zeros(()).expand(like.out.shape)
    return Partial(zero, sinks.to(like.lse.dtype).view(1, -1, 1).expand(like.lse.shape))
