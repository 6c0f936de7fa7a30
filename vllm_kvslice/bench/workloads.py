"""What `kvslice bench serve` sends to a server."""

import heapq
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Literal

# Ids that every vocabulary has. What the tokens say does not change a dense model's time.
TOKEN_IDS = range(10, 250)
WARM_UP_PROMPT_TOKENS = 32768
WARM_UP_OUTPUT_TOKENS = 16

LONG, SHORT, OUTPUT = 32768, 256, 128


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    metric: Literal["first token", "per token", "total", "latency"]  # what a speed-up compares
    prompt_lengths: tuple[int, ...]  # with the shared prefix
    output_tokens: int  # the most that a request generates
    concurrency: int
    output_lengths: tuple[int, ...] = ()  # for each request, where they differ
    prefix_lengths: tuple[int, ...] = ()  # the requests take these shared prefixes in turn
    warm: bool = False  # the prefixes are in the cache before the clock starts
    samples: int = 1  # completions of each prompt
    arrival_rate: float | None = None  # requests a second; None sends each as soon as it may
    partial: tuple[int, ...] = ()  # requests that are cut short, and left out of the latencies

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
        """Each prompt's tokens after its shared prefix."""
        shared = self.prefix_lengths or (0,)
        return [length - shared[i % len(shared)] for i, length in enumerate(self.prompt_lengths)]

    @property
    def hit_rate(self) -> float:
        """The share of the prompt tokens that the prefix cache should supply."""
        computed = sum(self.own_lengths) + (0 if self.warm else sum(self.prefix_lengths))
        return 1 - computed / (sum(self.prompt_lengths) * self.samples)

    @property
    def cache_tokens(self) -> int:
        """About the most that the KV cache holds at once, if all requests decode at one pace."""
        running: list[tuple[int, int, int]] = []  # last step, first step, own prompt tokens
        held = peak = 0  # `held` is what they would hold at step 0

        def finish() -> int:
            nonlocal held, peak
            peak = max(peak, held + running[0][0] * len(running) * self.samples)
            last, first, own = heapq.heappop(running)
            held -= own - first * self.samples
            return last

        for own, output in zip(self.own_lengths, self.outputs, strict=True):
            step = finish() if len(running) == self.concurrency else 0
            heapq.heappush(running, (step + output, step, own))
            held += own - step * self.samples
        while running:
            finish()
        return sum(self.prefix_lengths) + peak

    def prefixes(self, round_number: int) -> list[list[int]]:
        return _random_tokens(f"{self.name} {round_number} shared", self.prefix_lengths)

    def prompts(self, round_number: int) -> list[list[int]]:
        """The same for every variant, and new in each round, so no round gains from another."""
        shared = self.prefixes(round_number) or [[]]
        own = _random_tokens(f"{self.name} {round_number}", self.own_lengths)
        return [shared[index % len(shared)] + tokens for index, tokens in enumerate(own)]

    def arrivals(self) -> list[float] | None:
        """When each request is due, in seconds: a Poisson process, the same in every run."""
        if self.arrival_rate is None:
            return None
        generator = random.Random(self.name)
        gaps = (generator.expovariate(self.arrival_rate) for _ in self.prompt_lengths[1:])
        return list(accumulate(gaps, initial=0.0))

    def sessions(self) -> list[list[int]] | None:
        """The requests that wait for each other, if any do."""
        return None

    def salts(self, round_number: int) -> list[str] | None:
        """Each request's `cache_salt`, if new tokens do not suffice to keep the rounds apart."""
        return None

    def sources(self) -> list[str] | None:
        """Where each request comes from, if an error can point there."""
        return None

    def describe(self) -> dict[str, Any]:
        """Its entry in a report."""
        entry = {field.name: getattr(self, field.name) for field in fields(Workload)}
        return entry | {"cache_tokens": self.cache_tokens}

    def warm_up(self) -> "Workload":
        """A short version that takes the same paths: one full batch, with fewer tokens."""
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
    """The light workloads by name, for the given prompt and output lengths in tokens."""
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
    """The lengths of prompts that take these prefixes in turn, and go on with their own tokens."""
    shared = prefixes or (0,)
    return tuple(shared[index % len(shared)] + length for index, length in enumerate(own))
