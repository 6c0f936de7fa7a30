"""This module re-creates vllm-gaudi's slicing on our tile kernels, as a baseline."""

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Span
from vllm_kvslice.slicing.runner import rows


def gaudi_tiles(
    query_len: int, context_len: int, chunk_size: int, max_num_batched_tokens: int
) -> dict[Span, list[tuple[Span, bool]]]:
    """Return vllm-gaudi 0.26.0's KV ranges for each query tile, and whether each is masked.

    vllm-gaudi cuts from the end. It masks every range that could hold padding under the defaults of
    its two `PAD_MAX` variables.
    """

    def ranges(start: int, stop: int, padding: int) -> list[tuple[Span, bool]]:
        return [
            (Span(max(start, end - chunk_size), end), stop - end < padding)
            for end in range(stop, start, -chunk_size)
        ]

    context = ranges(0, context_len, max_num_batched_tokens)
    query_padding = -(-max_num_batched_tokens // 4)
    return {
        query: ranges(context_len, context_len + query.stop, query_padding) + context
        for query, _ in reversed(ranges(0, query_len, 0))
    }


def gaudi_schedule(
    tiles: dict[Span, list[tuple[Span, bool]]],
    kernel: TileKernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    *,
    scale: float,
    our_merge: bool,
) -> torch.Tensor:
    """Run `gaudi_tiles` as vllm-gaudi does, copying the keys, values and mask for each call.

    vllm-gaudi's merge casts each tile's output to float32, rescales both sides and adds them.
    Gaudi's graph compiler may fuse those operations, which `our_merge` imitates.
    """
    outputs = []
    for span, ranges in tiles.items():
        tile_query = kernel.prepare_query(rows(query, span).contiguous())
        total = None
        for kv, masked in ranges:
            part = kernel.attend(
                tile_query,
                *kernel.prepare_kv(rows(key, kv).contiguous(), rows(value, kv).contiguous()),
                scale=scale,
                mask=rows(mask, span)[..., kv.start : kv.stop].contiguous() if masked else None,
            )
            if our_merge:
                total = part if total is None else kernel.merge(total, part, None)
            else:
                part = Partial(part.out.float(), part.lse)
                total = part if total is None else _stepwise_merge(total, part)
        assert total is not None
        outputs.append(total.out)
    return torch.cat(outputs, dim=2).to(query.dtype)


def _stepwise_merge(total: Partial, part: Partial) -> Partial:
    share = torch.sigmoid(part.lse - total.lse).unsqueeze(-1)
    return Partial((1 - share) * total.out + share * part.out, total.lse.logaddexp(part.lse))
