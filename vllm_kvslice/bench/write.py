"""This module checks each cache writer against the reference, and times the correct ones."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda.timing import replay_in_turns
from vllm_kvslice.bench.write_cases import CACHE_BYTES, Case
from vllm_kvslice.ops import compact, int4, recent, reference
from vllm_kvslice.ops.write import format_for

OURS, COPY = "kvslice", "copy"
_SENTINEL = 0xA5
_MAX_CALLS = 64
_OFFSET = 5
_SOURCE_BYTES = 2**30  # This is far more than any L2 cache, so every call reads from memory.
_REPLAYS = 7
_HOST_REPLAYS = 20

# A writer takes the arguments of `ops.reshape_and_cache_flash`, and returns the call to time. One
# that needs its inputs in another form prepares them here, outside the timing.
Writer = Callable[..., Callable[[], object]]


@dataclass(frozen=True)
class Timing:
    status: str  # This is "ok", "wrong", or "unsupported: " and a reason.
    microseconds: float | None = None


def plain(op: Callable[..., object]) -> Writer:
    return lambda *args: partial(op, *args)


class _Workload:
    """This holds a cache, and distinct inputs for each of the calls in one CUDA graph."""

    def __init__(self, case: Case) -> None:
        self.case, self.dtype = case, getattr(torch, case.dtype)
        self.stored = self.dtype if case.kv_cache_dtype == "auto" else torch.uint8
        row = case.heads * case.head_size
        self.is_compact = case.kv_cache_dtype in formats.COMPACT
        self.token_bytes = 2 * row * self.stored.itemsize
        if self.is_compact:
            self.token_bytes = case.heads * formats.COMPACT[case.kv_cache_dtype].token_bytes(
                case.head_size
            )
        block_bytes = case.block_size * self.token_bytes
        needed = case.tokens // case.block_size + 2
        self.blocks = case.blocks or max(min(CACHE_BYTES // block_bytes, 2**16), needed)
        self.memory = torch.empty(self.blocks * block_bytes, dtype=torch.uint8, device="cuda")
        self.scale = torch.tensor(0.037, device="cuda")

        calls = _SOURCE_BYTES // (2 * row * case.tokens * self.dtype.itemsize)
        self.calls = 1 if case.host_timed else min(max(calls, 2), _MAX_CALLS)
        query_heads = min(4 * case.heads, max(32, case.heads))
        shape = (self.calls, case.tokens, query_heads + 2 * case.heads, case.head_size)
        qkv = torch.randn(shape, dtype=self.dtype, device="cuda")
        _, keys, values = qkv.split([query_heads, case.heads, case.heads], dim=2)
        self.inputs = [(k, v, self._slots()) for k, v in zip(keys, values, strict=True)]

    def _slots(self) -> torch.Tensor:
        tokens, size = self.case.tokens, self.case.block_size
        if self.case.slots == "scatter":
            return torch.randperm(self.blocks * size, device="cuda")[:tokens].clone()
        places = torch.arange(tokens, device="cuda") + (
            _OFFSET if self.case.slots == "offset" else 0
        )
        return torch.randperm(self.blocks, device="cuda")[places // size] * size + places % size

    def arguments(self, call: int, memory: torch.Tensor) -> tuple[Any, ...]:
        case, cache = self.case, memory.view(self.stored)
        blocks, slots, heads, size = self.blocks, case.block_size, case.heads, case.head_size
        if self.is_compact:
            caches: tuple[torch.Tensor, ...] = (
                cache.view(blocks, heads, slots, -1).transpose(1, 2),
            ) * 2
        elif case.layout == "flash":
            caches = cache.view(blocks, slots, heads, 2 * size).chunk(2, dim=-1)
        elif case.layout == "flash-split":
            caches = cache.view(2, blocks, slots, heads, size).unbind()
        else:
            keys, values = cache.view(2, blocks, heads, size, slots)
            caches = keys.view(blocks, heads, -1, slots, 16 // cache.itemsize), values
        key, value, slot_mapping = self.inputs[call]
        return key, value, *caches, slot_mapping, case.kv_cache_dtype, self.scale, self.scale

    def cache(self, memory: torch.Tensor) -> torch.Tensor:
        return self.arguments(0, memory)[2]

    def write_reference(self, memory: torch.Tensor) -> None:
        paged = self.case.layout == "paged"
        oracle = reference.reshape_and_cache if paged else reference.reshape_and_cache_flash
        key, value, key_cache, value_cache, slots, kind, *scales = self.arguments(0, memory)
        oracle(key, value, key_cache, value_cache, slots, format_for(kind, key.dtype), *scales)

    def writer(self) -> Writer:
        paged = self.case.layout == "paged"
        return plain(ops.reshape_and_cache if paged else ops.reshape_and_cache_flash)

    def copies(self) -> list[Callable[[], object]]:
        """Return contiguous copies that read and write as many bytes in all as a write does."""
        size = self.inputs[0][0].nbytes + self.case.tokens * self.token_bytes // 2
        pairs = torch.randint(256, (self.calls, 2, size), dtype=torch.uint8, device="cuda")
        return [partial(target.copy_, source) for target, source in pairs]


class _Int4Workload(_Workload):
    """This holds steps for `ops.encode_tiles`. The recent tokens take the ordinary 16-bit write.

    Scattered tokens are decodes, of which every 64th completes a tile. Others are one prefill.
    """

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.is_prefill = case.slots != "scatter"
        requests = 1 if self.is_prefill else case.tokens
        shape = 1 + requests, int4.TILE, case.heads, 2 * case.head_size
        self.recent = torch.randn(shape, dtype=self.dtype, device="cuda").chunk(2, dim=-1)
        order = torch.arange(requests + 1, dtype=torch.int32, device="cuda")
        self.starts, self.lengths = order, int4.TILE - order[:-1] % int4.TILE
        if self.is_prefill:
            self.starts = order * case.tokens
            self.lengths = self.starts[1:] + (_OFFSET if case.slots == "offset" else 0)
        self.recent_table = order[1:, None].expand(-1, case.tokens // int4.TILE + 2)

    def arguments(self, call: int, memory: torch.Tensor) -> tuple[Any, ...]:
        key, value, cache, _, slots, *_ = super().arguments(call, memory)
        size, tokens = self.case.block_size, self.case.tokens
        if self.is_prefill:
            table = torch.cat([slots[::size], slots[-1:]])[None] // size
        else:  # No two requests may complete the same tile.
            table = (slots[0] // size + self.starts[:-1, None]) % self.blocks
        step = table.int(), self.recent_table, self.lengths, self.starts, tokens
        return cache, *self.recent, *step, *((key, value) if self.is_prefill else (None, None))

    def cache(self, memory: torch.Tensor) -> torch.Tensor:
        return self.arguments(0, memory)[0]

    def write_reference(self, memory: torch.Tensor) -> None:
        recent.encode_tiles(*self.arguments(0, memory))

    def writer(self) -> Writer:
        return lambda *x: partial(ops.encode_tiles, *x[:-3], tokens=x[-3], key=x[-2], value=x[-1])


def _host_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def _verdicts(work: _Workload, writers: Mapping[str, Writer]) -> dict[str, str]:
    expected = torch.full_like(work.memory, _SENTINEL)
    work.write_reference(expected)
    verdicts = {}
    for name, writer in writers.items():
        work.memory.fill_(_SENTINEL)
        try:
            writer(*work.arguments(0, work.memory))()
        except Exception as error:
            if name == OURS:
                raise
            verdicts[name] = f"unsupported: {(str(error) or repr(error)).splitlines()[0]}"
            continue
        same = torch.equal(work.memory.view(torch.int64), expected.view(torch.int64))
        if work.is_compact and not same:
            cache_format = formats.COMPACT[work.case.kv_cache_dtype]
            caches = work.cache(work.memory), work.cache(expected)
            distance = compact.code_distance(cache_format, *caches, work.case.head_size)
            same = distance <= compact.ONE_CODE
        verdicts[name] = "ok" if same else "wrong"
    return verdicts


def measure(case: Case, peers: Mapping[str, Writer]) -> dict[str, Timing]:
    """Time each writer as the median over replays of a CUDA graph. The writers take turns."""
    torch.manual_seed(0)
    work = (_Int4Workload if case.kv_cache_dtype == formats.INT4.name else _Workload)(case)
    writers = {OURS: work.writer(), **({} if work.is_compact else peers)}
    verdicts = _verdicts(work, writers)

    calls = {
        name: [writer(*work.arguments(call, work.memory)) for call in range(work.calls)]
        for name, writer in writers.items()
        if verdicts[name] == "ok"
    } | {COPY: work.copies()}
    if case.host_timed:
        times = replay_in_turns(calls, _HOST_REPLAYS, _host_microseconds)
    else:
        times = replay_in_turns(calls, _REPLAYS)
    return {name: Timing(verdict) for name, verdict in verdicts.items()} | {
        name: Timing("ok", microseconds) for name, microseconds in times.items()
    }
