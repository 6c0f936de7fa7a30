"""This module reads a file of recorded traffic, and picks the requests to replay."""

import heapq
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import jsonl
from vllm_kvslice.traces.fields import LineError
from vllm_kvslice.traces.lines import ASSUMED_OUTPUT_TOKENS, Request, parse
from vllm_kvslice.traces.turns import Histories, linked

MAX_BYTES = 2**28
MAX_LINES = 250_000

_MAX_BLOCKS = 2**27  # Turns that hold only their new tokens can expand a small file a great deal.
_NEEDS = (
    "A trace must show which prefixes its requests share, so lengths alone are not enough: "
    "each line needs 'hash_ids', or the request's 'messages' or 'prompt'"
)


@dataclass(frozen=True)
class Options:
    """These say how to read a file and what to take from it. None sets no limit."""

    # This many sessions are in flight at once. With None, the replay follows the timestamps.
    concurrency: int | None = None
    requests: int | None = None
    sessions: int | None = None
    turns: int | None = None
    max_output: int | None = None
    max_length: int | None = None
    speed: float | None = None
    time_unit: str | None = None
    block_tokens: int | None = None  # With None, the usual block size of the file's format applies.


@dataclass(frozen=True)
class Trace:
    path: Path
    options: Options
    # These are in the order of their timestamps or, without those, of their lines.
    requests: Sequence[Request]
    too_long: int = 0  # This many requests were left out for exceeding `max_length`.

    @property
    def unrecorded_outputs(self) -> int:
        """Count the requests whose output length is a guess, because the file does not give it."""
        return sum(each.output_source != "recorded" for each in self.requests)

    def doubts(self) -> list[str]:
        """Return a sentence for each way in which a replay departs from the recorded traffic."""
        capped = sum(each.output_source == "max_tokens" for each in self.requests)
        assumed = self.unrecorded_outputs - capped
        length = min(ASSUMED_OUTPUT_TOKENS, self.options.max_output or ASSUMED_OUTPUT_TOKENS)
        counts = {
            "have no recorded usage, so they generate up to their max_tokens": capped,
            f"have neither usage nor max_tokens, so they generate {length}": assumed,
            "differ from their logged prompt length, so the log's text may be incomplete": sum(
                map(_differs_from_log, self.requests)
            ),
            "are left out for --max-length": self.too_long,
        }
        total = len(self.requests) + self.too_long
        return [f"{n:,} of {total:,} requests {what}" for what, n in counts.items() if n]

    def where(self, request: Request) -> str:
        return f"{self.path}, line {request.line}"

    def with_requests(self, requests: Sequence[Request]) -> "Trace":
        """Replace the requests, as after tokenizing, and leave out those over `max_length`."""
        limit = self.options.max_length
        kept = [each for each in requests if limit is None or each.length <= limit]
        if not kept:
            raise UserError(f"{self.path}: every request is longer than --max-length {limit}")
        return replace(self, requests=kept, too_long=self.too_long + len(requests) - len(kept))

    def sessions(self) -> list[list[int]]:
        return sessions_of(self.requests)

    def arrivals(self) -> list[float] | None:
        """Return each request's seconds after the first, or None at a fixed concurrency."""
        if self.options.concurrency:
            return None
        times = [each.time or 0.0 for each in self.requests]
        return [(time - times[0]) / (self.options.speed or 1) for time in times]

    def hit_rate(self) -> float:
        """Return the share of the prompt tokens that an unlimited prefix cache would supply."""
        longest: dict[int, int] = {}
        for request in self.requests:
            for block, size in request.blocks():
                longest[block] = max(size, longest.get(block, 0))
        every = sum(each.prompt_tokens * each.samples for each in self.requests)
        return 1 - sum(longest.values()) / every

    def cache_tokens(self, concurrency: int) -> int:
        """Estimate the KV cache's peak use, assuming that all requests decode at one pace."""
        waiting = (iter(turns) for turns in self.sessions())
        # Each entry is a request's last step, its index, and its session's later turns.
        running: list[tuple[int, int, Iterator[int]]] = []
        users: Counter[tuple[int, int]] = Counter()
        held = samples = peak = 0  # At any step, the cache holds `held + step * samples` tokens.

        def account(request: Request, first_step: int, sign: int) -> None:
            nonlocal held, samples
            for block in request.blocks():
                was_held = users[block] > 0
                users[block] += sign
                held += block[1] * ((users[block] > 0) - was_held)
            held -= sign * first_step * request.samples
            samples += sign * request.samples

        def start(turns: Iterator[int], step: int) -> bool:
            if (index := next(turns, None)) is not None:
                heapq.heappush(running, (step + self.requests[index].output_tokens, index, turns))
                account(self.requests[index], step, 1)
            return index is not None

        while len(running) < concurrency and start(next(waiting, iter(())), 0):
            pass
        while running:
            step, index, turns = heapq.heappop(running)
            peak = max(peak, held + step * samples)
            account(self.requests[index], step - self.requests[index].output_tokens, -1)
            if not start(turns, step):
                start(next(waiting, iter(())), step)
        return peak


def load(path: Path, options: Options) -> Trace:
    """Read a trace. Every line is checked, also those that the options leave out."""
    if options.concurrency and options.speed:
        raise UserError(f"{path}: --speed scales the timestamps, which --concurrency does not use")
    requests = list(linked(_in_order(list(_read(path, options)))))
    if not requests:
        raise UserError(f"{path} holds no requests")
    sessions = [[requests[index] for index in turns] for turns in sessions_of(requests)]
    sessions.sort(key=lambda turns: min(each.line for each in turns))
    requests = [each for turns in sessions[: options.sessions] for each in turns[: options.turns]]
    requests = sorted(requests, key=lambda each: each.line)[: options.requests]
    untimed = next((each for each in requests if each.time is None), None)
    if untimed and not options.concurrency:
        raise UserError(
            f"{path}, line {untimed.line}: 'timestamp' is missing, so the trace cannot be "
            "replayed at its own pace. Give --concurrency N to keep N requests in flight"
        )
    if most := options.max_output:
        requests = [replace(r, output_tokens=min(r.output_tokens, most)) for r in requests]
    return Trace(path, options, ()).with_requests(_in_order(requests))


def _read(path: Path, options: Options) -> Iterator[Request]:
    # At a fixed concurrency the timestamps only give the order, which any unit keeps.
    unit = options.time_unit or ("s" if options.concurrency else None)
    histories, blocks = Histories(), 0
    for number, record in jsonl.objects(path, _bytes(path), _NEEDS):
        try:
            for request in parse(number, record, options.block_tokens, unit):
                yield (request := histories.complete(request))
                blocks += len(request.block_ids)
        except LineError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if blocks > _MAX_BLOCKS:
            raise UserError(
                f"{path} has over {_MAX_BLOCKS:,} blocks by line {number}. Cut it there"
            )


def _bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > MAX_BYTES else file.read(size or MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the trace {path}: {error.strerror}") from None
    if max(size, len(data)) > MAX_BYTES or max(map(data.count, b"\r\n")) > MAX_LINES:
        raise UserError(
            f"{path} is over the limit of {MAX_BYTES >> 20} MiB or {MAX_LINES:,} lines. "
            "Replay a part of it, cut for example with head"
        )
    return data


def _differs_from_log(request: Request) -> bool:
    """Compare a tokenized prompt with its logged length, allowing for a different tokenizer."""
    low, high = sorted((request.prompt_tokens, request.logged_prompt_tokens))
    return low > 0 and high > 1.5 * low + 64


def _in_order(requests: Sequence[Request]) -> Sequence[Request]:
    """Sort by time, because a log is often written as requests end, not as they arrive."""
    if any(each.time is None for each in requests):
        return requests
    return sorted(requests, key=lambda each: each.time or 0.0)


def sessions_of(requests: Iterable[Any]) -> list[list[int]]:
    """Return each session's turns as indices. A request whose `session` is None stands alone."""
    turns: dict[str | int, list[int]] = {}
    for index, request in enumerate(requests):
        turns.setdefault(index if request.session is None else request.session, []).append(index)
    return list(turns.values())
