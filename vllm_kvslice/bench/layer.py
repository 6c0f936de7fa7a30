"""One layer's attention from the paged cache: ours beside FlashAttention 3, on Hopper."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from vllm_kvslice.backends.cuda.batch import Part, Slicing
from vllm_kvslice.bench import peers
from vllm_kvslice.bench.graphs import replay_in_turns
from vllm_kvslice.ops.decode import decode_attention
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import TOLERANCE, reference_attention, worst_head_error

STOCK, OURS = "FlashAttention 3", "kvslice"
_CACHE_BYTES = 2**30  # Many times any L2 cache, so that every call reads from memory.
_DECODE_CALLS, _PREFILL_CALLS, _ROUNDS = 16, 2, 7
_CHECKED_REQUESTS, _CHECKED_ROWS = 64, 16
_FP8_TOLERANCE = 0.08  # FlashAttention rounds its weights to fp8 too.


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    fp8: bool


@dataclass(frozen=True)
class Step:
    """Requests of one query length, with sequence lengths drawn evenly from a range."""

    requests: int
    query_len: int
    shortest: int
    longest: int


@dataclass(frozen=True)
class Figure:
    error: float  # against float64, for the worst head
    microseconds: float | None  # None for a wrong result, which is no rival


class Layer:
    """A step's inputs. Each call that is timed has a block table of its own, in random order."""

    def __init__(self, shape: Shape, step: Step) -> None:
        generator = random.Random(0)
        self.step = step
        self.lengths = [
            generator.randint(step.shortest, step.longest) for _ in range(step.requests)
        ]
        dtype = torch.float8_e4m3fn if shape.fp8 else torch.bfloat16
        block = shape.block_size, shape.kv_heads, 2 * shape.head_size
        pages = -(-step.longest // shape.block_size)
        used = step.requests * pages
        blocks = max(used, _CACHE_BYTES // (torch.Size(block).numel() * dtype.itemsize))
        calls = _DECODE_CALLS if step.query_len == 1 else _PREFILL_CALLS
        torch.manual_seed(0)
        with torch.device("cuda"):
            rows = step.requests * step.query_len, shape.heads, shape.head_size
            self.out = torch.empty(rows, dtype=torch.bfloat16)
            self.query = torch.randn(rows).to(dtype)
            keys, values = torch.randn(blocks, *block, dtype=torch.bfloat16).to(dtype).chunk(2, -1)
            self.caches = keys, values
            self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32)
            self.tables = [
                torch.randperm(blocks)[:used].int().view(-1, pages) for _ in range(calls)
            ]

    def stock(self, table: torch.Tensor) -> Callable[[], object]:
        return peers.paged_attention(self.out, self.query, *self.caches, table, self.seq_lens)

    def ours(self, table: torch.Tensor, chunk_size: int | None = None) -> Callable[[], object]:
        from vllm_kvslice.backends.cuda.sliced import Prefill

        scale, query_len, length = self.query.shape[2] ** -0.5, self.step.query_len, self.lengths[0]
        if query_len == 1:
            inputs = self.out, self.query, *self.caches, table, self.seq_lens
            return partial(decode_attention, *inputs, scale=scale)
        chosen = Settings(slice_enabled=True, slice_chunk_size=chunk_size)
        slicing = Slicing.of(chosen, query_len, length)
        assert slicing is not None
        prefill = Prefill(Part(slice(0, 1), slice(0, query_len), query_len, length), slicing, table)
        return partial(prefill.attend, self.query, *self.caches, self.out, scale=scale)

    def errors(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Of calls on the first table, over a sample of the requests and of their rows."""
        requests, rows = (
            torch.linspace(0, count - 1, min(count, most)).long()
            for count, most in (
                (self.step.requests, _CHECKED_REQUESTS),
                (self.step.query_len, _CHECKED_ROWS),
            )
        )

        def batch(tokens: torch.Tensor) -> torch.Tensor:
            return tokens.bfloat16().unflatten(0, (self.step.requests, -1)).transpose(1, 2)

        def exact(request: int) -> torch.Tensor:
            table, length = self.tables[0][request], self.lengths[request]
            key, value = (
                cache[table].bfloat16().flatten(0, 1)[None, :length].transpose(1, 2)
                for cache in self.caches
            )
            return reference_attention(batch(self.query)[request, None], key, value, rows=rows)

        expected, errors = torch.cat([exact(request) for request in requests.tolist()]), {}
        for name, call in calls.items():
            self.out.fill_(torch.nan)
            call()
            errors[name] = worst_head_error(batch(self.out)[requests][:, :, rows], expected)
        return errors


@torch.inference_mode()
def measure(shape: Shape, step: Step, chunk_sizes: list[int]) -> dict[str, Figure]:
    """Check each against float64, then time the right ones in turns."""
    layer = Layer(shape, step)
    makers: dict[str, Callable[..., Callable[[], object]]] = {STOCK: layer.stock, OURS: layer.ours}
    for size in chunk_sizes if step.query_len > 1 else ():
        makers[f"chunk {size}"] = partial(layer.ours, chunk_size=size)
    calls = {name: [make(table) for table in layer.tables] for name, make in makers.items()}
    errors = layer.errors({name: each[0] for name, each in calls.items()})
    limit = _FP8_TOLERANCE if shape.fp8 else TOLERANCE[torch.bfloat16]
    right = {name: each for name, each in calls.items() if errors[name] <= limit}
    times = replay_in_turns(right, _ROUNDS)
    return {name: Figure(error, times.get(name)) for name, error in errors.items()}
