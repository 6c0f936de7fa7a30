"""`kvslice_int4` keeps a request's recent tokens in a 16-bit cache, and encodes whole tiles.

This module has the references for the boundary between the two caches, and for the encoder.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kvslice.formats import INT4
from vllm_kvslice.limits import BLOCK_MULTIPLE
from vllm_kvslice.ops import compact, int4
from vllm_kvslice.ops._checks import HALF_TYPES, Shapes, require, require_starts, require_within
from vllm_kvslice.ops.int4 import TILE

NOT_HELD = 0  # This block in the table of recent tokens stands for no block.


def boundary(context: int, blocks: list[int], block_size: int) -> int:
    """Return the first key that a request reads from the recent cache, and not from codes.

    The request has `context` tokens before this step, and `blocks` is its row of the recent table.
    """
    key = -(-max(context - INT4.recent_tokens + 1, 0) // TILE) * TILE
    while key < context and blocks[key // block_size] == NOT_HELD:
        key += TILE
    return key


class RecentCache(NamedTuple):
    keys: Tensor  # [B', N', H, D]
    values: Tensor  # [B', N', H, D]
    table: Tensor  # [R, blocks], int32
    # For some requests, this has the context's length, and the keys and values that follow it.
    own_rows: Mapping[int, tuple[int, Tensor, Tensor]] = {}

    def with_own_rows(
        self, key: Tensor, value: Tensor, lengths: list[int], starts: list[int], longer_than: int
    ) -> "RecentCache":
        """Let each query of over `longer_than` tokens read its own rows from `key` and `value`."""
        own = {}
        for request, (length, (start, stop)) in enumerate(
            zip(lengths, pairwise(starts), strict=True)
        ):
            if (tokens := min(stop - start, length)) > longer_than:
                rows = slice(stop - tokens, stop)
                own[request] = length - tokens, key[rows], value[rows]
        return self._replace(own_rows=own)

    def check(self, shapes: Shapes, dtypes: tuple[torch.dtype, ...]) -> None:
        dims = "recent_blocks recent_block_size kv_heads head_size"
        shapes.check(dims, dtypes, recent_keys=self.keys)
        shapes.check(dims, [self.keys.dtype], recent_values=self.values)
        check_table(shapes, self.table, self.keys.shape[1])

    def read(self, request: int, tokens: range) -> tuple[Tensor, Tensor]:
        if request not in self.own_rows:
            return self._read_cached(request, tokens)
        context, key, value = self.own_rows[request]
        cached = self._read_cached(request, range(tokens.start, min(tokens.stop, context)))
        own = slice(max(tokens.start - context, 0), max(tokens.stop - context, 0))
        return torch.cat([cached[0], key[own]]), torch.cat([cached[1], value[own]])

    def _read_cached(self, request: int, tokens: range) -> tuple[Tensor, Tensor]:
        positions = torch.arange(tokens.start, tokens.start + len(tokens), device=self.table.device)
        blocks = self.table[request, positions // self.keys.shape[1]]
        require_within("recent_table", blocks, len(self.keys))
        index = blocks, positions % self.keys.shape[1]
        return self.keys[index], self.values[index]


def check_table(shapes: Shapes, recent_table: Tensor, block_size: int) -> None:
    shapes.check("requests _", [torch.int32], recent_table=recent_table)
    rule = f"recent_block_size must be a multiple of {BLOCK_MULTIPLE}, not {block_size}"
    require(block_size > 0 and block_size % BLOCK_MULTIPLE == 0, rule)


def encode_tiles(
    kv_cache: Tensor,
    recent_keys: Tensor,
    recent_values: Tensor,
    block_table: Tensor,
    recent_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    tokens: int,
    key: Tensor | None,
    value: Tensor | None,
) -> None:
    shapes, recent = Shapes(tokens=tokens), RecentCache(recent_keys, recent_values, recent_table)
    shapes.check_step(block_table, seq_lens, query_starts)
    recent.check(shapes, HALF_TYPES)
    compact.check_cache(INT4, shapes, kv_cache, kv_cache, "kv_cache")
    require((key is None) == (value is None), "key and value must be given together")
    shapes.check("tokens kv_heads head_size", [recent_keys.dtype], key=key, value=value)
    block_size, recent_size = kv_cache.shape[1], recent_keys.shape[1]
    starts = query_starts.tolist()
    require_starts(starts, tokens, tokens)
    longest = min(block_table.shape[1] * block_size, recent_table.shape[1] * recent_size)
    require_within("seq_lens", seq_lens, longest + 1)
    lengths = seq_lens.tolist()
    if key is not None and value is not None:
        recent = recent.with_own_rows(key, value, lengths, starts, longer_than=0)
    for row, (length, (start, stop)) in enumerate(zip(lengths, pairwise(starts), strict=True)):
        context = max(length - (stop - start), 0)
        first, end = context // TILE * TILE, length // TILE * TILE
        if first < context and recent_table[row, first // recent_size] == NOT_HELD:
            first += TILE
        if first >= end:
            continue
        keys, values = recent.read(row, range(first, end))
        positions = torch.arange(first, end, device=kv_cache.device)
        blocks = block_table[row, positions // block_size].long()
        require_within("block_table", blocks, len(kv_cache))
        int4.write(keys, values, kv_cache, blocks * block_size + positions % block_size, first)
