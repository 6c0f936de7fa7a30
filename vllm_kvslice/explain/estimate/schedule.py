"""The steps in which vLLM would serve a trace at a fixed concurrency.

First come, first served: each step has a token for every decode, and prompts fill the rest. A
request waits until the cache has room for its prompt, and none is ever preempted. Steps between
which no request starts or ends come as one run, so the work grows with the requests alone.
"""

import heapq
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


class Steps(NamedTuple):
    """A run of steps. The rest is for one of them, and for the middle one where they differ."""

    repeats: int
    decodes: int
    keys: dict[int | None, float]  # that the decodes attend to, under each window
    shared_keys: float  # of those under no window, the ones that an earlier decode has read
    crowding: float  # the chance that the decode next to it in the batch holds such a key
    prefills: Sequence[tuple[int, int]]  # each one's query and context

    @property
    def tokens(self) -> int:
        return self.decodes + sum(query for query, _ in self.prefills)


class PrefixCache:
    """Prompts' blocks. One that no request holds stays until its room is needed, oldest first."""

    def __init__(self) -> None:
        self._holders: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._idle_tokens = 0
        # Sums over the held blocks' tokens: of 1, of the holders but one, and of that squared.
        self.held = self.shared = self.shared_squares = 0

    def lacks(self, blocks: Sequence[tuple[Hashable, int]]) -> int:
        """How many of these tokens are not held yet."""
        return sum(size for block, size in blocks if block not in self._holders)

    def hold(self, blocks: Sequence[tuple[Hashable, int]], holders: int) -> int:
        """Returns how many leading tokens were there."""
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
        for block, size in reversed(blocks):  # A prompt's end is the first to go.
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
    computed: int | None = None  # prompt tokens; None while it waits
    neighbours_keys: int = 0  # those that each of its decodes has in common with the one before


class Scheduler:
    def __init__(self, trace: Trace, limits: Limits, windows: Collection[int]) -> None:
        self._requests, self._limits = trace.requests, limits
        self._sessions = map(iter, trace.sessions())
        self._cache = PrefixCache()
        self._prompts: deque[_Job] = deque()
        self._ending: list[tuple[int, int, _Job]] = []  # a heap of the decodes, by their last step
        self._step = self._decodes = self._decoded_jobs = 0
        self._first_steps = self._prompt_keys = self._neighbours_keys = 0  # sums over the decodes
        self._newest: _Job | None = None  # of those that run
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
                last_step = self._step + job.request.output_tokens - 1
                heapq.heappush(self._ending, (last_step, self._decoded_jobs, job))
            while self._ending and self._ending[0][0] <= self._step:
                job = heapq.heappop(self._ending)[2]
                self._count_decodes(job, self._step - job.request.output_tokens + 1, -1)
                self._cache.release(job.blocks, job.request.samples)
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
        """This step's prefills, and the jobs whose prompts they complete."""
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
        request, cache = job.request, self._cache
        room = self._limits.cache_tokens - self._generated()
        if sequences and (
            sequences + request.samples > self._limits.sequences
            or (
                cache.held + request.prompt_tokens > room
                and cache.held + cache.lacks(job.blocks) > room
            )
        ):
            return False
        cache.shrink_to(room)
        job.computed = min(cache.hold(job.blocks, request.samples), request.prompt_tokens - 1)
        cache.shrink_to(room)
        pairs = zip(job.blocks, self._newest.blocks if self._newest else (), strict=False)
        common = sum(size for (_, size), _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        job.neighbours_keys = common + (request.samples - 1) * request.prompt_tokens
        self._newest = job
        return True

    def _generated(self) -> int:
        return self._decodes * self._step - self._first_steps

    def _count_decodes(self, job: _Job, first_step: int, sign: int) -> None:
        request, decodes = job.request, sign * job.request.samples
        self._decodes += decodes
        self._first_steps += decodes * first_step
        self._prompt_keys += decodes * request.prompt_tokens
        self._neighbours_keys += sign * job.neighbours_keys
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
            by_chance = cache.shared_squares / (decodes - 1)
            crowding = min(max(by_chance, self._neighbours_keys) / cache.shared, 1)
        return Steps(repeats, decodes, keys, shared, crowding, prefills)
