"""Decode steps on `kvslice_int4`, in whose two caches every byte that must not be read is NaN."""

from dataclasses import dataclass, field
from itertools import count

import pytest
import torch

from tests.ops.steps import NULL_BLOCK, STALE_BLOCK, Step
from vllm_kvslice import ops
from vllm_kvslice.formats import INT4
from vllm_kvslice.ops import compact, int4
from vllm_kvslice.ops.tolerances import eight_bit_query

TILE, RECENT = INT4.tile_tokens, INT4.recent_tokens
# Each size and dtype has kernels of its own, while one of each is enough for the reference.
each_kernel = pytest.mark.parametrize(
    ("device", "size", "dtype"),
    [
        ("cpu", 64, torch.bfloat16),
        *(
            pytest.param("cuda", size, dtype, marks=pytest.mark.gpu)
            for size in INT4.head_sizes
            for dtype in (torch.bfloat16, torch.float16)
        ),
    ],
)


@dataclass
class Int4Step(Step):
    dtype: str = INT4.name
    block: int = TILE
    recent_block: int = 16
    hits: dict = field(default_factory=dict)  # A request's first tokens have no recent blocks.

    def __post_init__(self):
        super().__post_init__()
        width, fresh, table = (
            self.table.shape[1] * self.block // self.recent_block + 1,
            count(2),
            [],
        )
        for request, row in enumerate(self.rows):
            first = self.boundary(request) // self.recent_block
            stop = -(-row.length // self.recent_block)
            never_held = self.hits.get(request, 0) // self.recent_block
            blocks = [NULL_BLOCK] * never_held + [STALE_BLOCK] * (width - never_held)
            blocks[first:stop] = [next(fresh) for _ in range(first, stop)]
            table.append(blocks)
        self.recent_table = torch.tensor(table, dtype=torch.int32, device=self.device)
        self.recent_blocks = next(fresh)

    def context(self, request):
        return max(self.rows[request].length - self.rows[request].tokens, 0)

    def boundary(self, request):
        """The first token sees as many whole tiles of recent keys as `RECENT` allows."""
        edges = count(self.hits.get(request, 0), TILE)
        return next(edge for edge in edges if self.context(request) + 1 - edge <= RECENT)

    def recent_slots(self, request, keys):
        places = torch.arange(keys.start, keys.start + len(keys), device=self.device)
        blocks = self.recent_table[request, places // self.recent_block].long()
        return blocks * self.recent_block + places % self.recent_block

    def encode(self, dense, used):
        self.dense = dense.to(self.query_dtype)
        recent = self.dense.new_empty(self.recent_blocks * self.recent_block, *dense.shape[1:])
        self.recent = self.held = recent.fill_(torch.nan)
        for request, row in enumerate(self.rows):
            if row.tokens and row.length:
                self.store(request)
        blocks = self.recent.unflatten(0, (-1, self.recent_block))
        self.options["recent"] = blocks.chunk(2, -1)

    def store(self, request):
        """Fill both caches with a request's part of `dense`."""
        slots = self.slots(request, range(self.boundary(request)))
        int4.write(*self.dense[slots].chunk(2, -1), self.cache, slots)
        held = range(self.boundary(request), self.rows[request].length)
        if held:
            self.recent[self.recent_slots(request, held)] = self.dense[self.slots(request, held)]

    def cached(self, request, keys):
        edge = min(self.boundary(request), keys.stop)
        latest = self.held[self.recent_slots(request, range(edge, keys.stop))]
        return torch.cat([super().cached(request, range(edge)), latest])

    def plan(self, **changes):
        recent = {"recent_table": self.recent_table, "recent_block_size": self.recent_block}
        return super().plan(**recent | changes)

    def rounding(self):
        rounding = super().rounding()
        for item in self.plan().work_items():
            if item.is_wide and item.keys.start < self.boundary(item.request):
                rounding[list(item.visible)] = eight_bit_query(self.sharpness)
        return rounding

    def give_own_rows(self):
        """Pass the step's keys and values to attention, and spoil long queries' in the cache."""
        own = self.dense.new_full((self.tokens, *self.dense.shape[1:]), torch.nan)
        self.held = self.recent.clone()
        for request, row in enumerate(self.rows):
            keys, stop = range(self.context(request), row.length), self.starts[request + 1]
            if len(keys) > RECENT:
                own[stop - len(keys) : stop] = self.dense[self.slots(request, keys)]
                self.recent[self.recent_slots(request, keys)] = torch.nan
        self.options["key"], self.options["value"] = own.chunk(2, -1)
        return self

    def encode_tiles(self, cache, **own):
        tables = self.table, self.recent_table, self.seq_lens, self.query_starts
        ops.encode_tiles(cache, *self.options["recent"], *tables, tokens=self.tokens, **own)


def check_encoder(step, rows, is_dense):
    """Encode the tiles that these rows complete, and compare the whole cache with the format's."""
    found, expected = (torch.full_like(step.cache, 0xFF) for _ in range(2))
    own = [step.dense[:0]]
    for request, row in enumerate(rows):
        context = max(row.length - row.tokens, 0)
        first = max(context // TILE * TILE, step.hits.get(request, 0))
        stop = max(row.length // TILE * TILE, first)
        slots = step.slots(request, range(first, stop))
        int4.write(*step.dense[slots].chunk(2, -1), expected, slots, first)
        own += [step.dense.new_zeros(row.tokens - row.length + context, *step.dense.shape[1:])]
        own += [step.dense[step.slots(request, range(context, row.length))]]
        if is_dense:
            step.recent[step.recent_slots(request, range(context, row.length))] = torch.nan
    key, value = torch.cat(own).chunk(2, -1)
    step.tokens = len(key)
    step.query_starts[1:] = torch.tensor([row.tokens for row in rows]).cumsum(0)
    step.encode_tiles(found, **({"key": key, "value": value} if is_dense else {}))
    assert compact.code_distance(INT4, found, expected, step.size) <= compact.ONE_CODE
    assert (found != expected).sum() <= 0.03 * (expected != 0xFF).sum()
    ops.raise_if_faulted()
    return found
