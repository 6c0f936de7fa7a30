"""This module models the steps in which vLLM would serve a trace at a fixed concurrency.

Requests are served in order. Each step has a token for every decode, and prompts fill the rest. A
request waits until the cache has room for its prompt, and none is ever preempted. Consecutive steps
with the same requests are yielded as one run, so long outputs do not slow the replay down.
"""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from vllm_kvslice.traces.lines import Request
from vllm_kvslice.traces.trace import Trace


class Limits(NamedTuple):
    batched_tokens: int
    sequences: int
    cache_tokens: int
    caches_prefixes: bool
    # A long request's Mamba states and windows take as much cache as this many tokens.
    request_tokens: int = 0
    block_size: int = 1  # Requests share only whole blocks.
    hit_unit: int = 1  # A prefix-cache hit is a multiple of this many tokens.

    def extra_room(self, length: int, windows: Collection[int]) -> int:
        """Return the cache that a sequence takes besides its keys, in tokens."""
        # A short request does not fill its windows, and the last block is half empty on average.
        filled = min(length / max(windows, default=1), 1)
        return int(self.request_tokens * filled + self.block_size / 2)


class Steps(NamedTuple):
    """This is a run of `repeats` steps. The other fields describe the step in its middle."""

    repeats: int
    decodes: int
    # For each window size, this counts the keys that the decodes attend to.
    keys: dict[int | None, float]
    # In a layer without a window, another decode of the step also reads this many of those keys.
    shared_keys: float
    # This is the chance that the other decode is a neighbour in the batch, so that the read hits
    # L2.
    crowding: float
    longest: int  # the longest prompt among the decodes
    prefills: Sequence[tuple[int, int]]  # Each prefill has a query length and a context length.
    overflows: bool = False  # If true, the outputs have outgrown the cache by the run's last step.

    @property
    def tokens(self) -> int:
        return self.decodes + sum(query for query, _ in self.prefills)


class PrefixCache:
    """This models vLLM's prefix cache, which evicts the least recently released blocks first."""

    def __init__(self) -> None:
        self._holders: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._idle_tokens = 0
        # `held` counts each held token once. `shared` counts it for each holder after the first,
        # and `shared_squares` adds up the squares of those counts.
        self.held = self.shared = self.shared_squares = 0

    def lacks(self, blocks: Sequence[tuple[Hashable, int]]) -> int:
        """Return how many of these tokens no request holds yet."""
        return sum(size for block, size in blocks if block not in self._holders)

    def hold(self, blocks: Sequence[tuple[Hashable, int]], holders: int) -> int:
        """Add holders to the blocks, and return how many leading tokens were already cached."""
        hit, is_leading = 0, True
        for block, size in blocks:
            before = self._holders.get(block, 0)
            self._holders[block] = before + holders
            if not before:
                self.held += size
                was_idle = self._idle.pop(block, 0)
                self._idle_tokens -= was_idle
                is_leading = is_leading and was_idle > 0
            hit += size * is_leading
            if before + holders > 1:
                self._recount(size, before, before + holders)
        return hit

    def release(self, blocks: Sequence[tuple[Hashable, int]], holders: int) -> None:
        for block, size in reversed(blocks):  # vLLM evicts a prompt's end first.
            before = self._holders.pop(block)
            if before > holders:
                self._holders[block] = before - holders
            else:
                self.held -= size
                self._idle[block] = size
                self._idle_tokens += size
            if before > 1:
                self._recount(size, before, before - holders)

    def shrink_to(self, tokens: int) -> None:
        while self._idle and self.held + self._idle_tokens > tokens:
            self._idle_tokens -= self._idle.popitem(last=False)[1]

    def _recount(self, size: int, before: int, after: int) -> None:
        old, new = before and before - 1, after and after - 1
        self.shared += size * (new - old)
        self.shared_squares += size * (new * new - old * old)


@dataclass
class _Job:
    request: Request
    blocks: Sequence[tuple[Hashable, int]]
    later_turns: Iterator[int]
    # This many prompt tokens are computed so far. It is None while the request waits.
    computed: int | None = None
    # The job's decodes share this many keys with their neighbours in the batch.
    neighbours_keys: int = 0
    # This many cached keys end inside a block, so they are copied and not shared.
    copied_keys: int = 0
    extra_room: int = 0  # Besides its keys, the job takes as much cache as this many tokens.


class Scheduler:
    def __init__(self, trace: Trace, limits: Limits, windows: Collection[int]) -> None:
        self._requests, self._limits = trace.requests, limits
        self._sessions = map(iter, trace.sessions())
        self._cache = PrefixCache()
        self._prompts: deque[_Job] = deque()
        self._ending: list[tuple[int, int, _Job]] = []  # a heap of the decodes, by their last step
        self._step = self._decodes = self._decoded_jobs = 0
        # These are sums over the decodes.
        self._first_steps = self._prompt_keys = self._neighbours_keys = self._copied_keys = 0
        self._extra_room = 0  # This is the sum of `extra_room` over all running jobs.
        self._lengths: list[int] = []  # the decodes' prompt lengths, sorted
        self._newest: _Job | None = None  # the running job that was admitted last
        self._windowed_keys = dict.fromkeys(windows, 0.0)
        for session in islice(self._sessions, trace.options.concurrency):
            self._send(session)

    def steps(self) -> Iterator[Steps]:
        while self._prompts or self._ending:
            prefills, complete = self._prefills()
            repeats = 1 if prefills else self._ending[0][0] - self._step
            yield self._describe(repeats, prefills)
            self._step += repeats
            for job in complete:
                self._count_decodes(job, self._step, 1)
                self._decoded_jobs += 1
                insort(self._lengths, job.request.prompt_tokens)
                last_step = self._step + job.request.output_tokens - 1
                heapq.heappush(self._ending, (last_step, self._decoded_jobs, job))
            while self._ending and self._ending[0][0] <= self._step:
                job = heapq.heappop(self._ending)[2]
                self._count_decodes(job, self._step - job.request.output_tokens + 1, -1)
                self._cache.release(job.blocks, job.request.samples)
                self._extra_room -= job.extra_room
                del self._lengths[bisect_left(self._lengths, job.request.prompt_tokens)]
                if job is self._newest:
                    self._newest = None
                if not self._send(job.later_turns):
                    self._send(next(self._sessions, iter(())))

    def _send(self, turns: Iterator[int]) -> bool:
        if (index := next(turns, None)) is None:
            return False
        request = self._requests[index]
        blocks: list[tuple[Hashable, int]] = [((index,), request.prompt_tokens)]
        if self._limits.caches_prefixes:
            blocks = [(block, request.block_tokens) for block in request.block_ids]
            if rest := request.prompt_tokens % request.block_tokens:
                blocks[-1] = (blocks[-1][0], rest), rest
        self._prompts.append(_Job(request, blocks, turns))
        return True

    def _prefills(self) -> tuple[list[tuple[int, int]], list[_Job]]:
        """Return this step's prefills, and the jobs whose prompts they complete."""
        budget, sequences = self._limits.batched_tokens - self._decodes, self._decodes
        prefills, complete = [], []
        while self._prompts and budget > 0:
            job = self._prompts[0]
            if job.computed is None and not self._admit(job, sequences):
                break
            context, length = job.computed or 0, job.request.prompt_tokens
            query = min(length - context, budget)
            prefills.append((query, context))
            job.computed, budget = context + query, budget - query
            if job.computed == length:
                complete.append(self._prompts.popleft())
                sequences += job.request.samples
        return prefills, complete

    def _admit(self, job: _Job, sequences: int) -> bool:
        request, cache, limits = job.request, self._cache, self._limits
        job.extra_room = request.samples * limits.extra_room(request.length, self._windowed_keys)
        room = self._room_for_prompts() - job.extra_room
        if sequences and (
            sequences + request.samples > limits.sequences
            or (
                cache.held + request.prompt_tokens > room
                and cache.held + cache.lacks(job.blocks) > room
            )
        ):
            return False
        cache.shrink_to(room)
        cached = min(cache.hold(job.blocks, request.samples), request.prompt_tokens - 1)
        cache.shrink_to(room)
        job.computed = cached - cached % limits.hit_unit
        job.copied_keys = cached % limits.block_size
        self._extra_room += job.extra_room
        pairs = zip(job.blocks, self._newest.blocks if self._newest else (), strict=False)
        common = sum(size for (_, size), _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        job.neighbours_keys = common + (request.samples - 1) * request.prompt_tokens
        self._newest = job
        return True

    def _room_for_prompts(self) -> int:
        return self._limits.cache_tokens - self._generated() - self._extra_room

    def _generated(self) -> int:
        return self._decodes * self._step - self._first_steps

    def _count_decodes(self, job: _Job, first_step: int, sign: int) -> None:
        request, decodes = job.request, sign * job.request.samples
        self._decodes += decodes
        self._first_steps += decodes * first_step
        self._prompt_keys += decodes * request.prompt_tokens
        self._neighbours_keys += sign * job.neighbours_keys
        self._copied_keys += decodes * job.copied_keys
        for window in self._windowed_keys:
            halfway = request.prompt_tokens + request.output_tokens / 2
            self._windowed_keys[window] += decodes * min(halfway, window)

    def _describe(self, repeats: int, prefills: Sequence[tuple[int, int]]) -> Steps:
        decodes, cache = self._decodes, self._cache
        keys: dict[int | None, float] = {**self._windowed_keys}  # type: ignore[dict-item]
        keys[None] = self._prompt_keys + self._generated() + decodes * (repeats + 1) / 2
        shared = crowding = 0.0
        if decodes > 1 and cache.shared and self._limits.caches_prefixes:
            # Prompts that are still being computed hold blocks too, but do not decode yet.
            shared = min(cache.shared, self._prompt_keys * (1 - 1 / decodes))
            shared = max(shared - self._copied_keys, 0)
            by_chance = cache.shared_squares / (decodes - 1)
            crowding = min(max(by_chance, self._neighbours_keys) / cache.shared, 1)
        longest = self._lengths[-1] if decodes else 0
        overflows = cache.held + decodes * repeats > self._room_for_prompts()
        return Steps(repeats, decodes, keys, shared, crowding, longest, prefills, overflows)
