"""This module makes one step's tensors in each cache format, and their result in float64."""

import random
from functools import cached_property

import torch
from torch import Tensor

from vllm_kvslice import formats, ops
from vllm_kvslice.bench.layer_steps import Batch, Shape
from vllm_kvslice.formats import CacheFormat
from vllm_kvslice.ops import attention_reference, compact, recent
from vllm_kvslice.ops.attention_reference import WorkItem, own_item
from vllm_kvslice.slicing.reference import worst_head_error

# The calls of one replay read this much, many times any L2 cache, so that each reads from memory.
CACHE_BYTES = 2**30
_FEWEST_CALLS, _MOST_CALLS, _PREFILL_CALLS = 4, 96, 2
_CHECKED_REQUESTS, _CHECKED_ROWS = 8, 16
_WRITTEN_TOKENS = 2**16  # One write stores this many, like a large step of a server.


class Inputs:
    """This holds a step in 16 bits. Each timed call has blocks of its own, in random order.

    The calls read `CACHE_BYTES` even in the format `smallest`. Without one, there is a single call.
    """

    def __init__(
        self, shape: Shape, step: Batch, smallest: CacheFormat | None, device: str
    ) -> None:
        generator = random.Random(0)
        self.shape, self.step = shape, step
        own = [generator.randint(step.shortest, step.longest) for _ in range(step.requests)]
        self.lengths = [step.prefix_len + max(keys, step.query_len) for keys in own]
        self.reach = shape.window or max(self.lengths)
        # No token of a request sees a key before its entry here.
        self.firsts = [max(n - step.query_len + 1 - self.reach, 0) for n in self.lengths]
        torch.manual_seed(0)
        with torch.device(device):
            self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32)
            self.tables, blocks = self._block_tables(smallest)
            block = shape.block_size, shape.kv_heads, 2 * shape.head_size
            self.blocks = torch.randn(blocks, *block, dtype=torch.bfloat16)
            rows = step.requests * step.query_len, shape.heads, shape.head_size
            self.out = torch.empty(rows, dtype=torch.bfloat16)
            self.query = torch.randn(rows).bfloat16()

    def _block_tables(self, smallest: CacheFormat | None) -> tuple[list[Tensor], int]:
        """Return each call's table, and the cache's blocks. Requests take the prefixes in turn.

        As in vLLM, the columns before a window and past a length hold the null block 0.
        """
        step, size = self.step, self.shape.block_size
        rows = torch.arange(step.requests)[:, None]
        columns = torch.arange(-(-max(self.lengths) // size))
        owners = torch.where(columns < step.prefix_len // size, rows % step.prefixes, rows)
        is_held = columns * size < self.seq_lens[:, None]
        is_held &= columns >= torch.tensor(self.firsts)[:, None] // size
        names, numbers = (owners * len(columns) + columns)[is_held].unique(return_inverse=True)
        calls = _PREFILL_CALLS if smallest else 1
        if smallest and step.is_decode:
            calls = CACHE_BYTES // (len(names) * size * self.token_bytes(smallest))
            calls = min(max(calls, _FEWEST_CALLS), _MOST_CALLS)
        order = torch.randperm(calls * len(names)).int() + 1
        tables = [torch.zeros_like(is_held, dtype=torch.int32) for _ in range(calls)]
        for table, blocks in zip(tables, order.view(calls, -1), strict=True):
            table.masked_scatter_(is_held, blocks[numbers])
        return tables, 1 + len(order)

    def token_bytes(self, cache_format: CacheFormat) -> int:
        return self.shape.kv_heads * cache_format.token_bytes(self.shape.head_size)

    def own_rows(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of the step's own tokens, as attention's arguments."""
        size = self.shape.block_size
        back = torch.arange(-self.step.query_len, 0, device=table.device)
        positions = self.seq_lens[:, None] + back
        rows = self.blocks[table.gather(1, positions // size), positions % size]
        key, value = (each.contiguous() for each in rows.flatten(0, 1).chunk(2, -1))
        return key, value

    @cached_property
    def sample(self) -> list[WorkItem]:
        """These are the requests and the tokens whose results are checked."""
        query_len, items = self.step.query_len, []
        for request in _spread(self.step.requests, _CHECKED_REQUESTS):
            length, first = self.lengths[request], request * query_len
            keys, tokens = range(self.firsts[request], length), range(first, first + query_len)
            item = own_item(request, keys, tokens, length - query_len + 1, self.shape.window)
            sampled = [first + row for row in _spread(query_len, _CHECKED_ROWS)]
            items.append(item._replace(visible={token: item.visible[token] for token in sampled}))
        return items

    def flops(self) -> int:
        backs = range(self.step.query_len)
        pairs = sum(min(length - back, self.reach) for length in self.lengths for back in backs)
        return 4 * pairs * self.shape.heads * self.shape.head_size

    def distinct_keys(self) -> int:
        step, size = self.step, self.shape.block_size
        shared = step.prefix_len // size * size
        keys = sum(self.lengths) - sum(max(first, shared) for first in self.firsts)
        for prefix in range(min(step.prefixes, step.requests)):
            keys += max(shared - min(self.firsts[prefix :: step.prefixes]), 0)
        return keys


class Cache:
    """This holds the step's keys and values in one format, and the query that goes with them.

    The 16-bit blocks also serve as the cache of recent tokens, with the same tables.
    """

    def __init__(self, inputs: Inputs, cache_format: CacheFormat) -> None:
        self.inputs, self.format, self.query = inputs, cache_format, inputs.query
        if cache_format.vllm_can_read:
            dtype = getattr(torch, cache_format.name)
            blocks, self.query = inputs.blocks.to(dtype), inputs.query.to(dtype)
            self.keys, self.values = blocks.chunk(2, -1)
        else:
            self.keys = self.values = blocks = self._encoded()
        self.kv_cache = blocks.transpose(1, 2)  # vLLM binds this view to a layer.

    def _encoded(self) -> Tensor:
        key_blocks, value_blocks = self.inputs.blocks.chunk(2, -1)
        dense, name = (key_blocks, value_blocks), self.format.name
        key, value = (each.flatten(0, 1) for each in dense)
        cache = compact.zeros(name, *key_blocks.shape, device=key.device)
        if self.format.recent_tokens:  # All the blocks are encoded as one sequence.
            table = torch.arange(len(cache), dtype=torch.int32, device=key.device)[None]
            starts = table.new_tensor([0, len(key)])
            ops.encode_tiles(cache, *dense, table, table, starts[1:], starts, tokens=len(key))
            return cache
        rows = key, value, torch.arange(len(key), device=key.device)
        for keys, values, slots in zip(*(x.split(_WRITTEN_TOKENS) for x in rows), strict=True):
            ops.reshape_and_cache_flash(keys, values, cache, cache, slots, name, keys, keys)
        return cache

    @cached_property
    def _boundaries(self) -> list[int]:
        """These are the first keys that the requests read from the cache of recent tokens."""
        inputs = self.inputs
        if not self.format.recent_tokens:
            return inputs.lengths
        rows = zip(inputs.lengths, inputs.tables[0].tolist(), strict=True)
        size, query_len = inputs.shape.block_size, inputs.step.query_len
        return [recent.boundary(length - query_len, blocks, size) for length, blocks in rows]

    @cached_property
    def _exact(self) -> Tensor:
        inputs, table, recents = self.inputs, self.inputs.tables[0], None
        if self.format.recent_tokens:
            keys, values = inputs.blocks.chunk(2, -1)
            recents = recent.RecentCache(keys, values, table), self._boundaries
        exact = torch.empty_like(inputs.out, dtype=torch.float64)
        attention_reference.attend(
            *(exact, self.query, self.keys, self.values, table, inputs.sample),
            *(inputs.shape.head_size**-0.5, [None] * 3),
            cache_format=self.format,
            recents=recents,
        )
        return self._by_head(exact)

    def _by_head(self, out: Tensor) -> Tensor:
        items = self.inputs.sample
        tokens = [token for item in items for token in item.visible]
        return out[tokens].unflatten(0, (len(items), -1)).transpose(1, 2)

    def error(self) -> float:
        """Return the worst head's error in `inputs.out`, after a call on the first table."""
        out = self.inputs.out
        is_complete = bool(out.isfinite().all())
        return worst_head_error(self._by_head(out), self._exact) if is_complete else torch.inf

    def distinct_bytes(self) -> int:
        inputs = self.inputs
        recents = sum(inputs.lengths) - sum(map(min, self._boundaries, inputs.lengths))
        encoded = (inputs.distinct_keys() - recents) * inputs.token_bytes(self.format)
        return encoded + recents * inputs.token_bytes(formats.BFLOAT16)


def _spread(count: int, most: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, most)).long().tolist()
