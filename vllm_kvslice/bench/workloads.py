"""This module defines the requests that `kvslice bench serve` sends to a server."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vllm_kvslice.traces.lines import Request
from vllm_kvslice.traces.trace import Options, Trace

# Every vocabulary has these ids. The choice of tokens does not change a dense model's speed.
TOKEN_IDS = range(10, 250)
WARM_UP_PROMPT_TOKENS = 32768
WARM_UP_OUTPUT_TOKENS = 16

LONG, SHORT, OUTPUT = 32768, 256, 128


class Call(NamedTuple):
    """The client sends one completion request for each of these."""

    prompt: list[int]
    output_tokens: int
    samples: int = 1
    # The call is due this many seconds after the start. With None, it is sent as soon as the
    # concurrency limit allows.
    arrival: float | None = None
    # With an `arrival`, at least this many seconds must pass after the session's previous turn.
    delay: float = 0
    session: str | None = None
    salt: str = ""
    source: str = ""  # the file and line, for error messages


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    # A speed-up compares this time.
    metric: Literal["first token", "per token", "total", "latency"]
    prompt_lengths: tuple[int, ...]  # These include the shared prefix.
    output_tokens: int  # No request generates more tokens than this.
    concurrency: int
    # If the requests' output lengths differ, this has one for each request.
    output_lengths: tuple[int, ...] = ()
    prefix_lengths: tuple[int, ...] = ()  # The requests use these shared prefixes in turn.
    warm: bool = False  # If set, the prefixes are cached before the clock starts.
    samples: int = 1  # Each prompt gets this many completions.
    # This is in requests per second. With None, only `concurrency` holds a request back.
    arrival_rate: float | None = None
    # These are the indices of the requests that are cut short. The latencies leave them out.
    partial: tuple[int, ...] = ()

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.output_lengths or (self.output_tokens,) * len(self.prompt_lengths)

    @property
    def sample_counts(self) -> tuple[int, ...]:
        return (self.samples,) * len(self.prompt_lengths)

    @property
    def longest(self) -> int:
        return max(map(sum, zip(self.prompt_lengths, self.outputs, strict=True)))

    @property
    def own_lengths(self) -> list[int]:
        """Return each prompt's length without its shared prefix."""
        shared = self.prefix_lengths or (0,)
        return [length - shared[i % len(shared)] for i, length in enumerate(self.prompt_lengths)]

    @property
    def hit_rate(self) -> float:
        """Return the share of the prompt tokens that the prefix cache should supply."""
        computed = sum(self.own_lengths) + (0 if self.warm else sum(self.prefix_lengths))
        return 1 - computed / (sum(self.prompt_lengths) * self.samples)

    @property
    def cache_tokens(self) -> int:
        """Estimate the KV cache's peak use: the prefixes, and what the requests add to them."""
        own = [
            Request(line, None, None, size, output, "recorded", self.samples, [line], size)
            for line, (size, output) in enumerate(zip(self.own_lengths, self.outputs, strict=True))
        ]
        peak = Trace(Path(self.name), Options(), own).cache_tokens(self.concurrency)
        return sum(self.prefix_lengths) + peak

    def prefixes(self, round_number: int) -> list[list[int]]:
        return _random_tokens(f"{self.name} {round_number} shared", self.prefix_lengths)

    def prompts(self, round_number: int) -> list[list[int]]:
        """Return prompts that are new in each round, so that no round finds them in the cache."""
        shared = self.prefixes(round_number) or [[]]
        own = _random_tokens(f"{self.name} {round_number}", self.own_lengths)
        return [shared[index % len(shared)] + tokens for index, tokens in enumerate(own)]

    def arrivals(self) -> list[float] | None:
        """Return each request's due time in seconds, from a Poisson process with a fixed seed."""
        if self.arrival_rate is None:
            return None
        generator = random.Random(self.name)
        gaps = (generator.expovariate(self.arrival_rate) for _ in self.prompt_lengths[1:])
        return list(accumulate(gaps, initial=0.0))

    def calls(self, round_number: int) -> list[Call]:
        arrivals: Iterable[float | None] = self.arrivals() or repeat(None)
        return list(
            map(Call, self.prompts(round_number), self.outputs, self.sample_counts, arrivals)
        )

    def describe(self) -> dict[str, Any]:
        """Return the workload's entry in a report."""
        entry = {field.name: getattr(self, field.name) for field in fields(Workload)}
        return entry | {"cache_tokens": self.cache_tokens}

    def warm_up(self) -> "Workload":
        """Return one full batch with fewer tokens, which still takes the same code paths."""
        own = self.own_lengths[: self.concurrency]
        scale = min(1, WARM_UP_PROMPT_TOKENS / (sum(own) + sum(self.prefix_lengths)))
        prefixes = tuple(math.ceil(length * scale) for length in self.prefix_lengths)
        return replace(
            self,
            prompt_lengths=on_prefixes(prefixes, (math.ceil(length * scale) for length in own)),
            prefix_lengths=prefixes,
            output_tokens=min(self.output_tokens, WARM_UP_OUTPUT_TOKENS),
            output_lengths=tuple(min(n, WARM_UP_OUTPUT_TOKENS) for n in self.outputs[: len(own)]),
            arrival_rate=None,
            partial=(),
        )


def workloads(long: int = LONG, short: int = SHORT, output: int = OUTPUT) -> dict[str, Workload]:
    """Return the light workloads by name, for the given prompt and output lengths in tokens."""
    brief = max(output // 8, 1)
    # Two long prompts and two of a middle length arrive while short ones are decoding.
    half, eighth = max(long // 2, 1), max(long // 8, 1)
    mixed = (*[short] * 7, half, *[short] * 7, eighth) * 2
    every = (
        Workload("ttft", f"one prompt of {long:,} tokens", "first token", (long,), 1, 1),
        Workload("decode1", "decode, batch 1", "per token", (short,), output, 1),
        Workload("decode32", "decode, batch 32", "per token", (short,) * 32, output, 32),
        Workload("short", f"64 prompts of {short:,} tokens", "total", (short,) * 64, brief, 16),
        Workload("mixed", f"32 prompts of up to {max(mixed):,}", "total", mixed, 2 * brief, 8),
    )
    return {workload.name: workload for workload in every}


def _random_tokens(seed: str, lengths: Iterable[int]) -> list[list[int]]:
    generator = random.Random(seed)
    return [generator.choices(TOKEN_IDS, k=length) for length in lengths]


def on_prefixes(prefixes: tuple[int, ...], own: Iterable[int]) -> tuple[int, ...]:
    """Return the lengths of prompts that use these prefixes in turn, then their own tokens."""
    shared = prefixes or (0,)
    return tuple(shared[index % len(shared)] + length for index, length in enumerate(own))
