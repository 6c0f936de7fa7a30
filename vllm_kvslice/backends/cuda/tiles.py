"""Adds to a step what a format with recent tokens needs: encoding tiles, and finding each key.

The cache for recent tokens holds only the end of a long query. So in a step that has one, the
step's own keys and values come from attention's arguments.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda.bound import BoundLayer, KeysAndValues
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.ops.recent import NOT_HELD
from vllm_kvslice.ops.slices import SKIPPED, ZEROS, gather_slots


def needs_own_rows(layer: BoundLayer, max_query_len: int) -> bool:
    return 0 < layer.support.kind.format.recent_tokens < max_query_len


def own_rows(
    layer: BoundLayer, max_query_len: int, own: KeysAndValues, tokens: int
) -> dict[str, Tensor]:
    """Return the ops' arguments for the step's own keys and values, if they need them."""
    if not needs_own_rows(layer, max_query_len):
        return {}
    return {"key": own[0][:tokens], "value": own[1][:tokens]}


class EncodeCall:
    """This call encodes the tiles that a step completes, for all its requests.

    It must precede all attention, because a prefix hit may read another request's new tiles.
    """

    def __init__(self, step: Step, tile_tokens: int) -> None:
        self.step, self.real_lengths = step, None
        if step.max_query_len >= tile_tokens:  # No CUDA graph holds so long a query.
            # vLLM's dummy requests lie in the null block. Layers in 16 bits read that block with a
            # weight of 0, and codes could look like NaN to them.
            table, seq_lens, _ = step.on_device
            self.real_lengths = seq_lens * (table[:, 0] != 0)

    def attend(
        self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor, own: KeysAndValues
    ) -> None:
        (table, seq_lens, starts), tokens = self.step.on_device, self.step.tokens
        ops.encode_tiles(
            layer.views(kv_cache)[0],
            *layer.recent_views(),
            table,
            layer.recent.table()[: len(table)],
            seq_lens if self.real_lengths is None else self.real_lengths,
            starts,
            tokens=tokens,
            **own_rows(layer, self.step.max_query_len, own, tokens),
        )


class Unencoded:
    """These are the places besides the tiles from which one layer's prefills gather keys."""

    def __init__(self, step: Step, layer: BoundLayer, own: KeysAndValues) -> None:
        self.step, self.kind, self.table = step, layer.support.kind, layer.recent.table()
        self.caches: list[Any] = [layer.recent_views()]
        if needs_own_rows(layer, step.max_query_len):
            self.caches.append([rows[None] for rows in own])  # They are like one long block.

    def redirect(self, requests: Tensor, keys: Tensor, slots: Tensor) -> Tensor:
        """Return the slots of `keys` [pages, page size] in the tiles and in each of `caches`.

        `requests` has each page's row in the batch, and `slots` the keys' slots in the tiles. The
        results lie side by side, and each key is skipped in all but one of them.
        """
        (_, seq_lens, starts), cache_format = self.step.on_device, self.kind.format
        size, tile = self.caches[0][0].shape[1], cache_format.tile_tokens
        context = (seq_lens - starts.diff())[requests, None]
        boundary = (context + (tile - cache_format.recent_tokens)) // tile * tile
        blocks = self.table[requests[:, None], (keys // size).clamp_(max=self.table.shape[1] - 1)]
        sources = ((keys >= boundary) & (blocks != NOT_HELD)).int()
        candidates = [slots, blocks * size + keys % size]
        if len(self.caches) > 1:
            sources.masked_fill_(keys >= context, 2)
            candidates.append(keys - context + starts[requests, None])
        sources.masked_fill_(slots == ZEROS, 0)
        return torch.cat(
            [x.int().where(sources == i, SKIPPED) for i, x in enumerate(candidates)], 1
        )

    def gather(self, key: Tensor, value: Tensor, slots: list[Tensor]) -> None:
        for (keys, values), own in zip(self.caches, slots, strict=True):
            gather_slots(key, value, keys, values, own, formats.BY_NAME[self.kind.dtype])
