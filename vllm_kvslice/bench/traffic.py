"""This module defines the heavier workloads of `kvslice bench serve`, such as shared prefixes."""

import heapq
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

from vllm_kvslice.bench.workloads import LONG, OUTPUT, SHORT, Workload, on_prefixes

MAX_CONCURRENCY = 2048
MAX_REQUESTS = 100_000

_K = 1024
_ARRIVAL_SECONDS = 10
_FEWEST_REQUESTS = 16


@dataclass(frozen=True)
class Traffic:
    """This builds the heavier workloads, whose lengths scale with `long`, `short` and `output`."""

    long: int = LONG
    short: int = SHORT
    output: int = OUTPUT

    def workloads(self) -> dict[str, Workload]:
        every = (
            self._busy(),
            self._long_contexts(),
            self._long_prompt(),
            self._system_prompt(),
            self._document(),
            self._rollouts(),
            self._long_turns(),
            self._reasoning(),
            self.arrivals("steady"),
        )
        return {workload.name: workload for workload in every}

    def arrivals(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        prefix_tokens: int | None = None,
        prefixes: int = 4,
        arrival_rate: float | None = None,
        requests: int | None = None,
    ) -> Workload:
        """Return chat requests on cached prefixes, sent at a rate or each as another ends."""
        generator = random.Random(0)
        outputs_range = self._output(100), self._output(200)
        partial: list[int] = []
        if arrival_rate is None:
            concurrency = concurrency or 160
            whole = requests or max(concurrency, _FEWEST_REQUESTS)
            outputs, partial = _steady_outputs(generator, outputs_range, concurrency, whole)
            pace = f"{concurrency} in flight"
        else:
            count = requests or min(math.ceil(arrival_rate * _ARRIVAL_SECONDS), MAX_REQUESTS)
            outputs = [generator.randint(*outputs_range) for _ in range(count)]
            pace = f"{count:,} requests at {arrival_rate:g} a second"
            pace += f", at most {concurrency} at once" if concurrency else ""
        length = self._long(6 * _K) if prefix_tokens is None else prefix_tokens
        shared = (length,) * min(prefixes, len(outputs)) if length else ()
        own = (generator.randint(self._short(30), self._short(300)) for _ in outputs)
        noun = "prefix" if len(shared) == 1 else "prefixes"
        return Workload(
            name,
            f"{pace}, " + (f"on {len(shared)} {noun} of {length:,}" if shared else "none shared"),
            "latency" if arrival_rate else "total",  # A rate fixes the total time.
            on_prefixes(shared, own),
            max(outputs),
            concurrency or MAX_CONCURRENCY,
            output_lengths=tuple(outputs),
            prefix_lengths=shared,
            warm=True,
            arrival_rate=arrival_rate,
            partial=tuple(partial),
        )

    def _busy(self) -> Workload:
        spread = NormalDist(math.log(600), 0.7)
        prompts = [self._short(math.exp(spread.inv_cdf((i + 0.5) / 320))) for i in range(320)]
        random.Random(0).shuffle(prompts)
        outputs = _spread(self._output(64), self._output(448), 320)
        about = f"320 prompts of about {self._short(600):,} tokens, 256 at once, none shared"
        return replace(_at_once("busy", about, prompts, outputs), concurrency=256)

    def _long_contexts(self) -> Workload:
        prompts = _spread(self._long(16 * _K), self._long(48 * _K), 16)
        about = f"16 prompts of {min(prompts):,} to {max(prompts):,} tokens"
        return _at_once("long-contexts", about, prompts, [self._output(1024)] * 16)

    def _long_prompt(self) -> Workload:
        length = self._long(128 * _K)
        about = f"one prompt of {length:,} tokens"
        return Workload("long-prompt", about, "first token", (length,), 1, 1)

    def _system_prompt(self) -> Workload:
        prefix = self._long(6 * _K)
        own = _spread(self._short(30), self._short(300), 160)
        outputs = _spread(self._output(100), self._output(200), 160)
        about = f"160 requests on one prefix of {prefix:,} tokens"
        return _at_once("system-prompt", about, own, outputs, (prefix,))

    def _document(self) -> Workload:
        prefix = self._long(30 * _K)
        own = _spread(self._short(20), self._short(80), 40)
        about = f"40 requests on one prefix of {prefix:,} tokens"
        return _at_once("document", about, own, [self._output(128)] * 40, (prefix,))

    def _rollouts(self) -> Workload:
        prompts = _spread(self._long(2 * _K), self._long(5 * _K), 12)
        about = f"16 samples each of 12 prompts of {min(prompts):,} to {max(prompts):,} tokens"
        return replace(_at_once("rollouts", about, prompts, [self._output(256)] * 12), samples=16)

    def _long_turns(self) -> Workload:
        prefix, own = self._long(12 * _K), _spread(self._short(500), self._short(1500), 128)
        about = f"128 long turns on one prefix of {prefix:,} tokens, 64 at once"
        work = _at_once("long-turns", about, own, [self._output(200)] * 128, (prefix,))
        return replace(work, concurrency=64)

    def _reasoning(self) -> Workload:
        prompt, outputs = self._short(500), _spread(self._output(_K), self._output(4 * _K), 128)
        about = f"128 prompts of {prompt:,} tokens, each with up to {max(outputs):,} of output"
        return _at_once("reasoning", about, [prompt] * 128, outputs)

    def _long(self, tokens: float) -> int:
        return math.ceil(tokens * self.long / LONG)

    def _short(self, tokens: float) -> int:
        return math.ceil(tokens * self.short / SHORT)

    def _output(self, tokens: float) -> int:
        return math.ceil(tokens * self.output / OUTPUT)


def _at_once(
    name: str, about: str, own: Sequence[int], outputs: Sequence[int], shared: tuple[int, ...] = ()
) -> Workload:
    prompts = on_prefixes(shared, own)
    return Workload(name, about, "total", prompts, max(outputs), len(own), tuple(outputs), shared)


def _spread(low: int, high: int, count: int) -> list[int]:
    """Return evenly spaced values from `low` to `high`, in a fixed random order."""
    values = [low + (high - low) * index // (count - 1) for index in range(count)]
    random.Random(f"{low} {high}").shuffle(values)
    return values


def _steady_outputs(
    generator: random.Random, lengths: tuple[int, int], concurrency: int, whole: int
) -> tuple[list[int], list[int]]:
    """Return output lengths that keep the batch full, and the indices of those that are cut short.

    The first requests are cut as if they had begun earlier, so that arrivals are even from the
    start. The last are cut to end together, so that the batch never drains.
    """
    outputs = [generator.randint(1, generator.randint(*lengths)) for _ in range(concurrency)]
    ends = sorted(outputs)  # a heap of the steps at which the running requests end
    for _ in range(whole):
        outputs.append(generator.randint(*lengths))
        heapq.heapreplace(ends, ends[0] + outputs[-1])
    last = max(ends)
    while ends[0] < last:
        outputs.append(min(generator.randint(*lengths), last - ends[0]))
        heapq.heapreplace(ends, ends[0] + outputs[-1])
    return outputs, [*range(concurrency), *range(concurrency + whole, len(outputs))]
