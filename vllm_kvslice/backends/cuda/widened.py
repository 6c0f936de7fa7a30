"""Prefills on a compact cache: widen their keys and values into pages, and call FlashAttention."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.backends.cuda.support.widening import Widening
from vllm_kvslice.backends.cuda.views import as_batch
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.ops.slices import SKIPPED, ZEROS, gather_slots, merge_attention

_FLASH_TILE_ROWS = 128
# All layers share a piece's slots, at 4 bytes a key. Past this many pieces, each makes its own.
_MOST_KEPT = 32


class _Pages(NamedTuple):
    """Where some requests' keys lie in the cache, and where they go in the workspace."""

    slots: Tensor
    table: Tensor
    lengths: Tensor


class _Piece:
    """Adjacent requests, each with the keys [first, stop), which fit the workspace together."""

    def __init__(self, table: Tensor, first: Tensor, stop: Tensor, counts: Sequence[int]) -> None:
        self.table, self.first, self.stop = table, first, stop
        self.counts = counts  # at least each request's pages
        self.kept: _Pages | None = None

    def pages(self, page: int, block_size: int) -> _Pages:
        device, total = self.table.device, sum(self.counts)
        on_host = torch.tensor(self.counts, device="cpu", pin_memory=self.table.is_cuda)
        counts = on_host.to(device, non_blocking=True)
        order = torch.arange(max(total, page), device=device)
        rows, starts = torch.repeat_interleave(counts, output_size=total), counts.cumsum(0) - counts
        keys = (self.first[rows] + (order[:total] - starts[rows]) * page)[:, None] + order[:page]
        columns = (keys // block_size).clamp_(max=self.table.shape[1] - 1)
        slots = self.table[rows[:, None], columns] * block_size + (keys % block_size).int()
        # FlashAttention reads whole pages, and a weight of 0 would not hide a stale NaN.
        slots.masked_fill_(keys >= self.stop[rows, None], ZEROS)
        table = (starts[:, None] + order[: max(self.counts)]).clamp_(max=total - 1)
        if len(self.counts) > 1:  # A prefix that several share is widened once.
            leading, pages = slots[:, 0].sort(stable=True)
            twins = pages[torch.searchsorted(leading, slots[:, 0].contiguous())]
            owners = twins.where((slots[twins] == slots).all(1), order[:total])
            slots.masked_fill_((owners != order[:total])[:, None], SKIPPED)
            table = owners[table]
        return _Pages(slots.flatten(), table.int(), self.stop - self.first)


class _Batch(NamedTuple):
    """Adjacent requests. The first piece holds their own tokens, and any other earlier keys."""

    tokens: slice
    query_starts: Tensor
    max_query_len: int
    pieces: list[_Piece]


class WidenedCall:
    """Adjacent requests of one step. The host has only bounds of their lengths."""

    def __init__(self, step: Step, rows: range, support: Support) -> None:
        self.sizes, self.window = support.widening, support.kind.window
        self.cache_format = COMPACT[support.kind.compact or ""]
        self.batches = list(self._batches(step, rows, support.engine.decode_len))
        self.keeps_pages = sum(len(batch.pieces) for batch in self.batches) <= _MOST_KEPT

    def _batches(self, step: Step, rows: range, slack: int) -> Iterator[_Batch]:
        sizes, common, query_lens = self.sizes, step.common, step.query_lens
        while not query_lens[rows[-1]]:  # padding
            rows = rows[:-1]
        bounds = step.seq_lens or [step.max_seq_len + slack] * rows.stop
        keys = {r: min(bounds[r], query_lens[r] - 1 + (self.window or bounds[r])) for r in rows}
        for run in sizes.batches(keys):
            tokens, own = step.tokens_of(run), slice(run.start, run.stop)
            table, stop = common.block_table_tensor[own], common.seq_lens[own]
            starts = common.query_start_loc[run.start : run.stop + 1] - tokens.start
            counts, longest = [sizes.count(keys[row]) for row in run], max(query_lens[own])
            if self.window:
                first = (stop - starts.diff() - (self.window - 1)).clamp_(min=0)
                pieces = [_Piece(table, first, stop, counts)]
            elif counts[0] <= sizes.pages:
                pieces = [_Piece(table, torch.zeros_like(stop), stop, counts)]
            else:
                context, bound = stop - longest, keys[run.start] - longest
                pieces = [_Piece(table, context, stop, [sizes.count(longest)])]
                for start in range(0, bound, sizes.tokens):
                    end = min(start + sizes.tokens, bound)
                    ends = context.clamp(max=start), context.clamp(max=end)
                    pieces.append(_Piece(table, *ends, [sizes.count(end - start)]))
            yield _Batch(tokens, starts, longest, pieces)

    def attend(self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor) -> None:
        """`query` and `output` are the whole batch's, [T, H, D]."""
        cache, _ = layer.halves(kv_cache)
        self.launch(query, cache, output, layer.scale, layer.softcap, layer.sinks)

    def launch(
        self,
        query: Tensor,
        cache: Tensor,
        output: Tensor,
        scale: float,
        softcap: float = 0,
        sinks: Tensor | None = None,
    ) -> None:
        workspace = _workspace(self.sizes, cache.shape[2], query)
        for batch in self.batches:
            queries, (own, *earlier) = query[batch.tokens], batch.pieces
            attend = partial(self._attend, batch, queries, cache, workspace, scale, softcap)
            out, lse = attend(own, output[batch.tokens])
            sunk = [] if sinks is None else [_as_result(sinks, out)]
            if earlier or sunk:
                _merge_into(out, lse, chain(map(attend, earlier), sunk), len(earlier) + len(sunk))

    def _attend(
        self,
        batch: _Batch,
        queries: Tensor,
        cache: Tensor,
        workspace: Tensor,
        scale: float,
        softcap: float,
        piece: _Piece,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The result [T, H, D] and its log-sum-exps [H, T]."""
        page = self.sizes.page
        pages = piece.kept or piece.pages(page, cache.shape[1])
        piece.kept = pages if self.keeps_pages else None
        keys, values = workspace.narrow(1, 0, pages.slots.shape[0]).unbind()
        gather_slots(keys, values, cache, cache, pages.slots, self.cache_format)
        paged = -1, page, *keys.shape[1:]
        result, lse = fa_utils.flash_attn_varlen_func(
            q=queries,
            k=keys.view(paged),
            v=values.view(paged),
            out=out,
            cu_seqlens_q=batch.query_starts,
            max_seqlen_q=batch.max_query_len,
            seqused_k=pages.lengths,
            max_seqlen_k=pages.table.shape[1] * page,
            block_table=pages.table,
            softmax_scale=scale,
            causal=piece is batch.pieces[0],
            window_size=[self.window - 1, 0] if self.window else [-1, -1],
            softcap=softcap,
            return_softmax_lse=True,
            num_splits=_splits(queries),
            fa_version=_flash_version(),
        )
        if piece is not batch.pieces[0]:
            # A bound may overshoot, and FlashAttention's versions differ on a row without keys.
            lse.masked_fill_(piece.first == piece.stop, -torch.inf)
        return result if out is None else out, lse


def _merge_into(
    out: Tensor, lse: Tensor, parts: Iterable[tuple[Tensor, Tensor]], count: int
) -> None:
    """Join `count` more results into `out`. Between the first and the last, the sum is float32."""
    result = final = as_batch(out)
    total, lse = torch.empty_like(final, dtype=torch.float32) if count > 1 else final, lse[None]
    for number, (part, part_lse) in enumerate(parts, 1):
        merged = final if number == count else total
        result, lse = merged, merge_attention(merged, result, lse, as_batch(part), part_lse[None])


def _as_result(sinks: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more key, whose value is zero."""
    tokens, heads, size = like.shape
    return like.new_zeros(size).expand_as(like), sinks.float()[:, None].expand(heads, tokens)


@cache
def _flash_version() -> int:
    """Version 2 runs on every GPU, and neither of the two compiles in traffic."""
    return 3 if fa_utils.is_fa_version_supported(3) else 2


@cache
def _multiprocessors(device: torch.device) -> int:
    is_gpu = device.type == "cuda" and _flash_version() == 3  # Version 2 takes no splits.
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 0


def _splits(queries: Tensor) -> int:
    """Enough to fill the GPU. Their partial results then have under two tiles a multiprocessor."""
    tiles = -(-queries.shape[0] * queries.shape[1] // _FLASH_TILE_ROWS)
    return min(_multiprocessors(queries.device) // tiles + 1, _FLASH_TILE_ROWS)


def _workspace(sizes: Widening, kv_heads: int, like: Tensor) -> Tensor:
    """Keys and values [2, S, H, D]. Always of one size, so the allocator reuses one block."""
    return like.new_empty(2, sizes.tokens, kv_heads, like.shape[2])


def claim_memory(support: Support, out: Tensor) -> None:
    """Hold for a moment all that a step's call may, so that vLLM's profiling run counts it."""
    sizes, kind = support.widening, support.kind
    split_rows = 2 * _multiprocessors(out.device) * _FLASH_TILE_ROWS
    # The kept slots, and the int64 tensors from which one piece's are made.
    words = (_MOST_KEPT + 8) * sizes.tokens + split_rows * (kind.head_size + 1)
    held = [_workspace(sizes, kind.kv_heads, out), out.new_empty(words, dtype=torch.float32)]
    held.append(out.new_empty((4, *out.shape[:2]), dtype=torch.float32))
    if support.engine.max_model_len > sizes.tokens:  # Two pieces' results, and the sum in float32.
        held += [torch.empty_like(out, dtype=t) for t in (out.dtype, out.dtype, torch.float32)]
