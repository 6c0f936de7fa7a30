"""Sliced prefill gathers the keys and values of any format, and calls FlashAttention on them.

FlashAttention cannot read a compact cache. On vLLM's formats it is faster on gathered keys than on
small blocks, by more than the gather costs. A sequence that does not fit the workspace is cut into
slices, whose results are merged by their log-sum-exps.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backends import fa_utils

from vllm_kvslice import formats, log, metrics
from vllm_kvslice.backends.cuda.bound import BoundLayer, KeysAndValues
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.features import LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.backends.cuda.tiles import Unencoded
from vllm_kvslice.ops.slices import SKIPPED, ZEROS, gather_slots, merge_attention

_FLASH_TILE_ROWS = 128
_FLASH_MAX_SPLITS = 128
_MAX_SPLIT_WAVES = 4  # Splits that fill the GPU more often than this gain nothing.
# The first layer of a step finds each slice's slots and keeps them for the others, at 4 bytes a
# key. If the step has more slices than this, every layer finds them again instead.
_MAX_KEPT_SLICES = 32


class _Layout(NamedTuple):
    """A layout says where a slice's keys lie in the cache, and where they go in the workspace."""

    slots: Tensor  # Each row of the workspace gets the key in this slot of the cache.
    unencoded_slots: list[Tensor]  # A format with recent tokens has further caches.
    recent_table: Tensor | None  # Layers with another such table need another layout.
    flash_arguments: dict[str, Any]  # These tell FlashAttention which rows each request has.


class _Slice:
    """A slice holds the keys [first, stop) of each of some requests, and fits the workspace."""

    def __init__(self, table: Tensor, first: Tensor, stop: Tensor, pages: Sequence[int]) -> None:
        self.table, self.first, self.stop = table, first, stop
        self.pages = pages  # The host knows only an upper bound of each request's pages.
        self.kept_layout: _Layout | None = None

    def layout(
        self, page_size: int, block_size: int, first_row: int, unencoded: Unencoded | None
    ) -> _Layout:
        device, total = self.table.device, sum(self.pages)
        on_host = torch.tensor(self.pages, device="cpu", pin_memory=self.table.is_cuda)
        counts = on_host.to(device, non_blocking=True)
        index = torch.arange(max(total, page_size), device=device)
        pages, first_pages = index[:total], counts.cumsum(0) - counts
        requests = torch.repeat_interleave(counts, output_size=total)  # Each page has one.
        first_keys = self.first[requests] + (pages - first_pages[requests]) * page_size
        keys = first_keys[:, None] + index[:page_size]
        columns = (keys // block_size).clamp_(max=self.table.shape[1] - 1)
        slots = self.table[requests[:, None], columns] * block_size + (keys % block_size).int()
        # FlashAttention reads whole pages, and a weight of 0 would not hide a stale NaN.
        slots.masked_fill_(keys >= self.stop[requests, None], ZEROS)
        if unencoded:
            slots = unencoded.redirect(requests + first_row, keys, slots)
        lengths = self.stop - self.first
        arguments: dict[str, Any] = {"max_seqlen_k": max(self.pages) * page_size}
        if len(self.pages) == 1:  # The keys are contiguous, which is fastest for every head size.
            arguments["cu_seqlens_k"] = torch.nn.functional.pad(lengths, (1, 0))
        else:
            # Requests with a common prefix have equal pages. Only the first of those is gathered.
            sorted_slots, order = slots[:, 0].sort(stable=True)
            candidates = order[torch.searchsorted(sorted_slots, slots[:, 0].contiguous())]
            sources = candidates.where((slots[candidates] == slots).all(1), pages)
            slots.masked_fill_((sources != pages)[:, None], SKIPPED)
            table = (first_pages[:, None] + index[: max(self.pages)]).clamp_(max=total - 1)
            arguments |= {"block_table": sources[table].int(), "seqused_k": lengths}
        cached, *others = (each.flatten() for each in slots.split(page_size, dim=1))
        return _Layout(cached, others, unencoded.table if unencoded else None, arguments)


class _Group(NamedTuple):
    """Adjacent requests form a group if they attend in the same calls of FlashAttention."""

    first_row: int
    tokens: slice
    query_starts: Tensor
    max_query_len: int
    # The first slice ends with the queries' own keys and is causal. Any others hold earlier keys.
    slices: list[_Slice]


class PrefillCall:
    """This call attends for adjacent requests of one step, in every layer of one kind."""

    def __init__(self, step: Step, requests: range, support: Support) -> None:
        self.step, self.rules, self.kind = step, support.slicing, support.kind
        self.groups = list(self._groups(step, requests, support.engine.decode_len))
        slices = sum(len(group.slices) for group in self.groups)
        self.keeps_layouts = slices <= _MAX_KEPT_SLICES
        if metrics.counts():
            log.first_slice(f"{step.count_tokens(requests)} new tokens, in {slices} slice(s)")

    def _groups(self, step: Step, requests: range, draft_tokens: int) -> Iterator[_Group]:
        rules, window, common, query_lens = (
            self.rules,
            self.kind.window,
            step.common,
            step.query_lens,
        )
        while not query_lens[requests[-1]]:  # Drop a CUDA graph's padding.
            requests = requests[:-1]
        bounds = step.seq_lens or [step.max_seq_len + draft_tokens] * requests.stop
        keys = {i: min(bounds[i], query_lens[i] - 1 + (window or bounds[i])) for i in requests}
        for run in rules.batches(keys):
            tokens, own = step.tokens_of(run), slice(run.start, run.stop)
            table, stop = common.block_table_tensor[own], common.seq_lens[own]
            starts = common.query_start_loc[run.start : run.stop + 1] - tokens.start
            pages, longest = [rules.pages_for(keys[i]) for i in run], max(query_lens[own])
            if window:
                first = (stop - starts.diff() - (window - 1)).clamp_(min=0)
                slices = [_Slice(table, first, stop, pages)]
            elif pages[0] <= rules.pages:
                slices = [_Slice(table, torch.zeros_like(stop), stop, pages)]
            else:  # This is a single request, whose context needs slices of its own.
                context, bound = stop - longest, keys[run.start] - longest
                slices = [_Slice(table, context, stop, [rules.pages_for(longest)])]
                for start in range(0, bound, rules.workspace_tokens):
                    end = min(start + rules.workspace_tokens, bound)
                    ends = context.clamp(max=start), context.clamp(max=end)
                    slices.append(_Slice(table, *ends, [rules.pages_for(end - start)]))
            yield _Group(run.start, tokens, starts, longest, slices)

    def attend(
        self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor, own: KeysAndValues
    ) -> None:
        """Fill this call's tokens of `output`. Both it and `query` are the batch's [T, H, D]."""
        unencoded = layer.recent and Unencoded(self.step, layer, own)
        options = {"q_scale": layer.q_scale, "unencoded": unencoded, **layer.options}
        self.launch(output, query, *layer.views(kv_cache), **options)

    def launch(
        self,
        output: Tensor,
        query: Tensor,  # It is fp8 if the cache is.
        key_cache: Tensor,
        value_cache: Tensor,
        *,
        scale: float,
        softcap: float = 0,
        sinks: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        unencoded: Unencoded | None = None,
    ) -> None:
        """Attend as `ops.paged_attention` would. Only an fp8 query is multiplied by `q_scale`."""
        kind, stays_fp8 = self.kind, self.rules.stays_fp8
        options: dict[str, Any] = {"softmax_scale": scale, "softcap": softcap}
        gather = partial(gather_slots, key_cache=key_cache, value_cache=value_cache)
        if stays_fp8:
            scales = {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
            options |= {n: s.expand(1, kind.kv_heads) for n, s in scales.items() if s is not None}
        else:
            gather = partial(gather, k_scale=k_scale, v_scale=v_scale)
        workspace = _workspace(
            self.rules.workspace_tokens, kind.kv_heads, query if stays_fp8 else output
        )

        def attend_to(group: _Group, queries: Tensor, part: _Slice, out: Any = None) -> _Result:
            layout = part.kept_layout
            if layout is None or (unencoded and unencoded.table is not layout.recent_table):
                sizes = self.rules.page_size, key_cache.shape[1]
                layout = part.layout(*sizes, group.first_row, unencoded)
            part.kept_layout = layout if self.keeps_layouts else None
            gathered = workspace.narrow(1, 0, len(layout.slots))
            gather(*gathered.unbind(), slots=layout.slots, cache_format=kind.format)
            if unencoded:
                unencoded.gather(gathered[0], gathered[1], layout.unencoded_slots)
            if "block_table" in layout.flash_arguments:
                gathered = gathered.unflatten(1, (-1, self.rules.page_size))
            keys, values = gathered.unbind()
            result, lse = fa_utils.flash_attn_varlen_func(
                q=queries,
                k=keys,
                v=values,
                out=out,
                cu_seqlens_q=group.query_starts,
                max_seqlen_q=group.max_query_len,
                causal=part is group.slices[0],
                window_size=[kind.window - 1, 0] if kind.window else [-1, -1],
                return_softmax_lse=True,
                # On vLLM's formats only long queries come here, and those fill the GPU unsplit.
                num_splits=1 if kind.format.vllm_can_read else _splits(queries, len(part.pages)),
                fa_version=_flash_version(),
                **layout.flash_arguments,
                **options,
            )
            if part is not group.slices[0]:
                # The host's bound may be too high, which leaves a slice empty. FlashAttention's
                # versions differ in the log-sum-exp that they give such a row.
                lse.masked_fill_(part.first == part.stop, -torch.inf)
            return _Result(result if out is None else out, lse)

        for group in self.groups:
            queries, (own, *earlier) = query[group.tokens], group.slices
            if queries.itemsize == 1 and not stays_fp8:
                queries = queries.to(output.dtype, memory_format=torch.contiguous_format)
                if q_scale is not None:
                    queries.view(len(queries), kind.kv_heads, -1).mul_(q_scale.view(-1, 1))
            total = attend_to(group, queries, own, output[group.tokens])
            parts = (attend_to(group, queries, part) for part in earlier)
            sunk = [] if sinks is None else [_sinks_as_result(sinks, total.out)]
            if earlier or sunk:
                _merge_into(total, chain(parts, sunk), len(earlier) + len(sunk))


class _Result(NamedTuple):
    out: Tensor  # [T, H, D]
    lse: Tensor  # [H, T]


def _merge_into(result: _Result, parts: Iterable[_Result], count: int) -> None:
    """Merge `count` more results into `result.out`. The sums between them are kept in float32."""
    total = final = result.out.transpose(0, 1)[None]
    scratch = torch.empty_like(final, dtype=torch.float32) if count > 1 else final
    lse = result.lse[None]
    for number, part in enumerate(parts, 1):
        merged = final if number == count else scratch
        lse = merge_attention(merged, total, lse, part.out.transpose(0, 1)[None], part.lse[None])
        total = merged


def _sinks_as_result(sinks: Tensor, like: Tensor) -> _Result:
    """Treat a sink as one more key, whose value is zero."""
    tokens, heads, size = like.shape
    zeros = like.new_zeros(size).expand_as(like)
    return _Result(zeros, sinks.float()[:, None].expand(heads, tokens))


@cache
def _flash_version() -> int:
    """Pick version 3 or 2, which runs on every GPU. Version 4 would compile during traffic."""
    return 3 if fa_utils.is_fa_version_supported(3) else 2


@cache
def _multiprocessors(device: torch.device) -> int:
    """Return how many SMs splits should fill. That is 0 for version 2, which takes no splits."""
    can_split = device.type == "cuda" and _flash_version() == 3
    return torch.cuda.get_device_properties(device).multi_processor_count if can_split else 0


def _splits(queries: Tensor, requests: int) -> int:
    """Return enough splits to fill the GPU. Their results then take under two tiles for each SM.

    One request's splits are equally long, so a few more than the SMs would double its time. Several
    requests may have one more, which FlashAttention gives only to those with the most keys.
    """
    tiles = -(-queries.shape[0] * queries.shape[1] // _FLASH_TILE_ROWS)
    fitting = _multiprocessors(queries.device) // tiles
    return min(max(fitting + (requests > 1), 1), _FLASH_MAX_SPLITS)


def capped_splits(kind: LayerKind, metadata: Any) -> int:
    """Return a limit for FlashAttention 3's splits on vLLM's metadata, or 0 if it needs none.

    FlashAttention picks enough splits for the longest query alone to fill the GPU, but allocates
    them for every token. With many short queries that takes hundreds of MB, which vLLM's profiling
    has not seen, and the allocator keeps a segment for each new largest size.
    """
    multiprocessors = _multiprocessors(metadata.seq_lens.device)
    longest, every = (
        -(-tokens * kind.query_heads // _FLASH_TILE_ROWS)
        for tokens in (metadata.max_query_len, metadata.num_actual_tokens)
    )
    if not longest or not multiprocessors:
        return 0
    wanted = min(-(-multiprocessors // longest), -(-metadata.max_seq_len // _FLASH_TILE_ROWS))
    allowed = max(_MAX_SPLIT_WAVES * multiprocessors // every, 1)
    return allowed if wanted > allowed else 0


def _workspace(tokens: int, kv_heads: int, like: Tensor) -> Tensor:
    """Allocate keys and values [2, S, H, D]. The size is fixed, so the allocator reuses a block."""
    return like.new_empty(2, tokens, kv_heads, like.shape[2])


def claim_memory(support: Support, query: Tensor, out: Tensor) -> None:
    """Briefly hold the most memory that a call can, so that vLLM's profiling run counts it."""
    rules, kind, tokens = support.slicing, support.kind, support.slicing.workspace_tokens
    split_rows = 2 * _multiprocessors(out.device) * _FLASH_TILE_ROWS
    # These are the kept slots, the int64 tensors from which they are made, and the splits' results.
    caches = 3 if kind.format.recent_tokens else 1
    words = (_MAX_KEPT_SLICES + 8) * caches * tokens + split_rows * (kind.head_size + 1)
    words += 4 * out.shape[0] * out.shape[1]  # Each row has up to four log-sum-exps.
    held = [_workspace(tokens, kind.kv_heads, query if rules.stays_fp8 else out)]
    held.append(out.new_empty(words, dtype=torch.float32))
    if kind.format == formats.FP8_E4M3 and not rules.stays_fp8:
        held.append(torch.empty_like(out))  # This is the query in 16 bits.
    if rules.may_merge and support.engine.max_model_len > tokens:
        # These are two slices' results, and their sum.
        held += [torch.empty_like(out, dtype=t) for t in (out.dtype, out.dtype, torch.float32)]
