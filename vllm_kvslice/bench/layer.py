"""This module times one layer's paged attention against the FlashAttention that vLLM picks."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.backends.cuda.timing import replay_in_turns
from vllm_kvslice.bench import peers
from vllm_kvslice.bench.layer_steps import Batch, Shape
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.ops import attention_reference, compact, recent
from vllm_kvslice.ops.attention_reference import own_item
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import worst_head_error

OURS = "kvslice"
TENSOR_FLOPS = 650e12  # FlashAttention 3 reaches about this on a long prefill.
# The calls of one replay read this much, many times any L2 cache, so that each reads from memory.
_CACHE_BYTES = 2**30
_FEWEST_CALLS, _MOST_CALLS, _PREFILL_CALLS, _ROUNDS = 4, 96, 2, 7
_CHECKED_REQUESTS, _CHECKED_ROWS = 8, 16
_FP8_TOLERANCE = 0.08  # FlashAttention rounds its weights to fp8 too.


@dataclass(frozen=True)
class Figure:
    error: float  # This is the worst head's distance from float64.
    microseconds: float | None  # A wrong result is not timed.


class Inputs:
    """This holds a step's inputs. Each timed call has blocks of its own, in random order."""

    def __init__(self, shape: Shape, step: Batch) -> None:
        generator = random.Random(0)
        self.shape, self.step = shape, step
        own = [generator.randint(step.shortest, step.longest) for _ in range(step.requests)]
        self.lengths = [step.prefix_len + max(keys, step.query_len) for keys in own]
        dtype = torch.float8_e4m3fn if shape.fp8 else torch.bfloat16
        block = shape.block_size, shape.kv_heads, 2 * shape.head_size
        self.format = formats.BY_NAME[shape.compact or str(dtype).removeprefix("torch.")]
        # The 16-bit cache also serves as the cache of recent tokens, with the same table.
        self.has_recent = bool(self.format.recent_tokens)
        self.key_bytes = shape.kv_heads * self.format.token_bytes(shape.head_size)
        self.flash_version = peers.flash_attention_version(shape.head_size, shape.fp8)
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32)
            table = self._block_table()
            used = int(table.max()) + 1
            calls = _CACHE_BYTES // (used * shape.block_size * self.key_bytes)
            calls = (
                min(max(calls, _FEWEST_CALLS), _MOST_CALLS) if step.is_decode else _PREFILL_CALLS
            )
            # Block 0 is left out, because it means "not held" in a table of recent tokens.
            order = torch.randperm(calls * used).int() + 1
            self.tables = list(order.view(calls, used)[:, table])
            keys, values = (
                torch.randn(1 + len(order), *block, dtype=torch.bfloat16).to(dtype).chunk(2, -1)
            )
            self.caches = keys, values
            self.our_caches = self._compacted(shape.compact) if shape.compact else self.caches
            rows = step.requests * step.query_len, shape.heads, shape.head_size
            self.out = torch.empty(rows, dtype=torch.bfloat16)
            self.query = torch.randn(rows).to(dtype)
            self.query_starts = torch.arange(0, rows[0] + 1, step.query_len, dtype=torch.int32)

    def _compacted(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        cache = compact.zeros(name, *self.caches[0].shape)
        key, value = (each.flatten(0, 1) for each in self.caches)
        if self.has_recent:  # All the blocks are encoded as one sequence.
            table = torch.arange(len(cache), dtype=torch.int32)[None]
            starts = torch.tensor([0, len(key)], dtype=torch.int32)
            ops.encode_tiles(cache, *self.caches, table, table, starts[1:], starts, tokens=len(key))
        else:
            slots = torch.arange(len(key))
            ops.reshape_and_cache_flash(key, value, cache, cache, slots, name, key, key)
        return cache, cache

    def _block_table(self) -> torch.Tensor:
        """Return a table with blocks numbered from 0. The requests take the prefixes in turn."""
        step, size = self.step, self.shape.block_size
        rows, columns = torch.arange(step.requests), torch.arange(-(-max(self.lengths) // size))
        owners = torch.where(
            columns < step.prefix_len // size, rows[:, None] % step.prefixes, rows[:, None]
        )
        names = (owners * len(columns) + columns) * (columns * size < self.seq_lens[:, None])
        return names.unique(return_inverse=True)[1]

    def _boundaries(self) -> list[int]:
        """Return the first key that each request reads from the cache of recent tokens."""
        if not (self.has_recent and self.step.is_decode):  # A prefill here gathers only codes.
            return self.lengths
        rows = zip(self.lengths, self.tables[0].tolist(), strict=True)
        size, query_len = self.shape.block_size, self.step.query_len
        return [recent.boundary(length - query_len, blocks, size) for length, blocks in rows]

    def plan(self, table: torch.Tensor, share: bool = True) -> ops.AttentionPlan:
        shape = self.shape
        return ops.plan_attention(
            table,
            self.seq_lens,
            self.query_starts,
            tokens=len(self.query),
            max_query_len=self.step.query_len,
            query_heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            block_size=shape.block_size,
            cache_dtype=shape.compact or self.query.dtype,
            window=shape.window,
            share=share,
            recent_table=table if self.has_recent else None,
            recent_block_size=shape.block_size,
        )

    def stock(self, table: torch.Tensor) -> Callable[[], object]:
        inputs = self.out, self.query, *self.caches, table, self.seq_lens
        return peers.paged_attention(*inputs, self.shape.window, self.flash_version)

    def ours(self, table: torch.Tensor, chunk_size: int | None = None) -> Callable[[], object]:
        scale, query_len, length = self.query.shape[2] ** -0.5, self.step.query_len, self.lengths[0]
        if self.step.is_decode:
            inputs = self.out, self.query, *self.our_caches, self.plan(table)
            latest = self.caches if self.has_recent else None
            return partial(ops.paged_attention, *inputs, scale=scale, recent=latest)
        # These import vLLM.
        from vllm_kvslice.backends.cuda.prefill import PrefillCall
        from vllm_kvslice.backends.cuda.speedcheck import uniform_batch

        heads = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        settings, engine = Settings(prefill_chunk_size=chunk_size), Engine(query_len, length)
        support = Support(settings, engine, LayerKind(*heads, format=self.format))
        step = Step(uniform_batch(table, query_len, length))
        launch = PrefillCall(step, step.requests, support).launch
        call = partial(launch, self.out, self.query, *self.our_caches, scale=scale)
        call()  # The first call finds the slots, as a step's first layer does for the others.
        return call

    def errors(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Return each call's error on the first table, over a sample of requests and tokens."""
        query_len, items = self.step.query_len, []
        for request in _sample(self.step.requests, _CHECKED_REQUESTS):
            length, first = self.lengths[request], request * query_len
            tokens = range(first, first + query_len)
            item = own_item(
                request, range(length), tokens, length - query_len + 1, self.shape.window
            )
            sampled = [first + row for row in _sample(query_len, _CHECKED_ROWS)]
            items.append(item._replace(visible={token: item.visible[token] for token in sampled}))
        exact = torch.empty_like(self.out, dtype=torch.float64)
        scale, checked = self.query.shape[2] ** -0.5, [t for item in items for t in item.visible]

        def by_head(tokens: torch.Tensor) -> torch.Tensor:
            return tokens[checked].unflatten(0, (len(items), -1)).transpose(1, 2)

        errors = {}
        for index, (name, call) in enumerate(calls.items()):
            if index == 0 or self.shape.compact:  # FlashAttention comes first.
                inputs = self.query, *(self.our_caches if index else self.caches), self.tables[0]
                cache_format = COMPACT.get(self.shape.compact or "") if index else None
                latest = recent.RecentCache(*self.caches, self.tables[0]), self._boundaries()
                attention_reference.attend(
                    exact, *inputs, items, scale, [None] * 3, cache_format=cache_format,
                    recents=latest if index and self.has_recent else None,
                )  # fmt: skip
            self.out.fill_(torch.nan)
            call()
            is_complete = bool(self.out.isfinite().all())
            error = worst_head_error(by_head(self.out), by_head(exact))
            errors[name] = error if is_complete else torch.inf
        return errors

    def limit(self) -> dict[str, float]:
        """Return the distinct bytes that the step reads, and the least time that it can take."""
        step, shape = self.step, self.shape
        reach = shape.window or max(self.lengths)
        firsts = [max(length - step.query_len + 1 - reach, 0) for length in self.lengths]
        shared = step.prefix_len // shape.block_size * shape.block_size
        keys = sum(
            length - max(first, shared) for length, first in zip(self.lengths, firsts, strict=True)
        )
        for prefix in range(min(step.prefixes, step.requests)):
            keys += max(shared - min(firsts[prefix :: step.prefixes]), 0)
        pairs = sum(min(n - back, reach) for n in self.lengths for back in range(step.query_len))
        size, flops = keys * self.key_bytes, 4 * pairs * shape.heads * shape.head_size
        recent_keys = sum(self.lengths) - sum(map(min, self._boundaries(), self.lengths))
        size += recent_keys * (4 * shape.kv_heads * shape.head_size - self.key_bytes)
        return {"bytes": size, "microseconds": max(size / copy_rate(), flops / TENSOR_FLOPS) * 1e6}

    def planner_microseconds(self) -> float:
        calls = [partial(self.plan, table) for table in self.tables]
        return replay_in_turns({OURS: calls}, _ROUNDS)[OURS]

    def figures(self, chunk_sizes: list[int]) -> dict[str, Figure]:
        """Check each kernel against float64, and then time the correct ones in turns."""
        makers: dict[str, Callable[..., Callable[[], object]]] = {
            f"FlashAttention {self.flash_version}": self.stock,
            OURS: self.ours,
        }
        for size in () if self.step.is_decode else chunk_sizes:
            makers[f"chunk {size}"] = partial(self.ours, chunk_size=size)
        calls = {name: [make(table) for table in self.tables] for name, make in makers.items()}
        errors = self.errors({name: each[0] for name, each in calls.items()})

        def limit(name: str) -> float:
            rounds_to_fp8 = self.shape.fp8 and not (name == OURS and self.step.is_decode)
            return _FP8_TOLERANCE if rounds_to_fp8 else TOLERANCE[torch.bfloat16]

        right = {name: each for name, each in calls.items() if errors[name] <= limit(name)}
        times = replay_in_turns(right, _ROUNDS)
        return {name: Figure(error, times.get(name)) for name, error in errors.items()}


def _sample(count: int, most: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, most)).long().tolist()


@cache
def copy_rate() -> float:
    """Return the bytes that a large copy reads and writes in a second."""
    source, target = torch.randint(256, (2, _CACHE_BYTES), dtype=torch.uint8, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    target.copy_(source)
    start.record()
    for _ in range(_ROUNDS):
        target.copy_(source)
    end.record()
    end.synchronize()
    return 2 * _CACHE_BYTES * _ROUNDS / start.elapsed_time(end) * 1e3


@torch.inference_mode()
def measure(shape: Shape, step: Batch, chunk_sizes: list[int]) -> dict[str, Figure]:
    return Inputs(shape, step).figures(chunk_sizes)
