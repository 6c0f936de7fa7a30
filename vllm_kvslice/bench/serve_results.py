"""This module turns the timings and counters of `kvslice bench serve` into figures and warnings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import mul
from statistics import median
from typing import Any

from vllm_kvslice import metrics
from vllm_kvslice.bench.client import Timing
from vllm_kvslice.bench.workloads import Workload
from vllm_kvslice.servers.counters import Counters

_CONFIDENCE = 0.95
# The hit rate may be this far from the expected one, since the cache matches only whole blocks.
_HIT_RATE_SLACK = 0.1
# Two servers' draft acceptance rates may differ by this much without a warning.
_ACCEPTANCE_SLACK = 0.02
_SATURATED = 0.9  # An API server that uses this share of one CPU core is the bottleneck.
_CPU_CLOCK_SECONDS = 0.5  # Over a shorter run, a process's CPU time is too coarse to judge.
_PREEMPTIONS = "vllm:num_preemptions_total"


@dataclass(frozen=True)
class Run:
    """This holds one round of one workload on one server. Times are in seconds."""

    seconds: float  # This is the time that the workload's `metric` names.
    total: float
    # Each kind of latency has a value for each completion that was not cut short.
    latencies: Mapping[str, Sequence[float]]
    counters: Counters  # These hold each counter's increase during the run.

    @classmethod
    def of(cls, workload: Workload, timing: Timing, counters: Counters) -> "Run":
        partial, outputs = set(workload.partial), workload.outputs
        requests = (i for i, count in enumerate(workload.sample_counts) for _ in range(count))
        times = zip(requests, timing.to_first_token, timing.to_last_token, strict=True)
        whole = [(first, last, outputs[i]) for i, first, last in times if i not in partial]
        latencies = {
            "first token": [first for first, _, _ in whole],
            "per token": [(last - first) / (n - 1) for first, last, n in whole if n > 1],
            "latency": [last for _, last, _ in whole],
        }
        seconds = timing.total if workload.metric == "total" else median(latencies[workload.metric])
        return cls(seconds, timing.total, latencies, counters)


def results(workload: Workload, runs: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    """Return each variant's figures. The first variant is the baseline.

    `speedup` compares a variant with the baseline. `speedup_over` compares it with each of the
    other variants that come before it.
    """
    seconds = {name: [run.seconds for run in each] for name, each in runs.items()}
    baseline, *others = runs
    return {
        name: {
            **summarise(seconds[name], seconds[baseline]),
            "speedup_over": {
                other: summarise(seconds[name], seconds[other])["speedup"]
                for other in others[: max(index - 1, 0)]
            },
            **_throughput_and_latency(workload, each),
            "counters": _counts(Counters.sum(run.counters for run in each)),
        }
        for index, (name, each) in enumerate(runs.items())
    }


def summarise(seconds: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """Return the spread of the times, and of the speed-ups over `baseline`.

    Each speed-up pairs two runs of the same round, because they found the machine in the same
    state.
    """
    ratios = [base / value for base, value in zip(baseline, seconds, strict=False)]
    return {
        "ms": _spread([value * 1e3 for value in seconds]),
        "speedup": {**_spread(ratios), "interval": median_interval(ratios)},
    }


def median_interval(values: Sequence[float]) -> dict[str, float]:
    """Return a 95% confidence interval for the median, from the distribution-free sign test.

    Fewer than six values cannot reach 95%. The interval is then their whole range, and is returned
    with its actual confidence.
    """
    count, ordered = len(values), sorted(values)

    def confidence(dropped: int) -> float:
        return 1 - 2 * sum(math.comb(count, below) for below in range(dropped + 1)) / 2**count

    dropped = max(takewhile(lambda n: confidence(n) >= _CONFIDENCE, range(count)), default=0)
    return {
        "low": ordered[dropped],
        "high": ordered[-1 - dropped],
        "confidence": confidence(dropped),
    }


def one_line(workload: Workload, run: Run) -> str:
    line = f"{run.seconds * 1e3:.3f} ms"
    if workload.metric in ("total", "latency"):
        figures = _throughput_and_latency(workload, [run])
        line += f", {figures['tokens_per_second']:.0f} tokens/s; median and p99 in ms:"
        line += ",".join(
            f" {kind.replace('_', ' ')} {each['median']:.1f} {each['p99']:.1f}"
            for kind, each in figures["latency_ms"].items()
        )
    return line


def cache_capacity(counters: Counters) -> int | None:
    """Return how many tokens the KV cache holds, if the server says so."""
    capacity = counters.cache_config("kv_cache_size_tokens")
    return int(capacity) if capacity.isdigit() else None


def doubts_at_start(workload: Workload, counters: Counters) -> list[str]:
    """Return the reasons why a server that has just started does not suit this workload."""
    if counters.total(_PREEMPTIONS) is None:
        return ["vLLM's statistics are off, so preemptions and cache misses would go unnoticed"]
    capacity = cache_capacity(counters)
    # With an arrival rate, the number of concurrent requests depends on the server's speed, so the
    # cache that the workload needs is not known in advance.
    if capacity and not workload.arrivals() and capacity < workload.cache_tokens:
        return [
            f"the KV cache holds {capacity:,} tokens, but the workload needs about "
            f"{workload.cache_tokens:,}. Raise --kv-cache-memory-bytes, or use --restart"
        ]
    return []


def doubts(workload: Workload, run: Run) -> list[str]:
    """Return the reasons why this run may not have measured the intended workload."""
    counts, found = _counts(run.counters), []
    if counts["preemptions"]:
        found.append("vLLM preempted requests, because its KV cache is too small for this workload")
    hit_rate = counts["prefix_hit_rate"]
    if hit_rate is not None and abs(hit_rate - workload.hit_rate) > _HIT_RATE_SLACK:
        found.append(
            f"the prefix cache supplied {hit_rate:.0%} of the prompt tokens, "
            f"where {workload.hit_rate:.0%} was expected"
        )
    if counts["draft_tokens"] == 0 and workload.output_tokens > 2:
        found.append("speculation is on, but no token was drafted")
    api_seconds = run.counters.total("process_cpu_seconds_total") or 0
    if api_seconds > _SATURATED * run.total and run.total > _CPU_CLOCK_SECONDS:
        found.append("the API server was busy throughout. Try --vllm --api-server-count 2")
    return found


def uneven_speculation(workloads: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a warning for each workload on which the servers' draft acceptance rates differ.

    Such servers do unequal work, so their times are not comparable.
    """
    found = []
    for workload in workloads:
        rates = {
            name: result["counters"]["accepted_tokens"] / result["counters"]["draft_tokens"]
            for name, result in workload["results"].items()
            if result["counters"]["draft_tokens"]
        }
        if rates and max(rates.values()) - min(rates.values()) > _ACCEPTANCE_SLACK:
            shares = ", ".join(f"{name} {rate:.0%}" for name, rate in rates.items())
            found.append(f"{workload['name']}: the draft acceptance rates differ: {shares}")
    return found


def _spread(values: Sequence[float]) -> dict[str, Any]:
    return {"median": median(values), "min": min(values), "max": max(values), "rounds": values}


def _throughput_and_latency(workload: Workload, runs: Sequence[Run]) -> dict[str, Any]:
    """Return the median round's throughput, and the latencies over the requests of all rounds."""
    latencies = {}
    for kind in runs[0].latencies:
        if ms := sorted(value * 1e3 for run in runs for value in run.latencies[kind]):
            key = "request" if kind == "latency" else kind.replace(" ", "_")
            latencies[key] = {"median": median(ms), "p99": ms[math.ceil(0.99 * len(ms)) - 1]}
    tokens = sum(map(mul, workload.outputs, workload.sample_counts))
    return {
        "tokens_per_second": median(tokens / run.total for run in runs),
        "latency_ms": latencies,
    }


def _counts(counters: Counters) -> dict[str, Any]:
    """Return the report's counters. A value is None if the server does not publish that counter."""
    hits = counters.total("vllm:prefix_cache_hits_total")
    queries = counters.total("vllm:prefix_cache_queries_total")
    keys = counters.by(metrics.KV_TOKENS, "kind")
    return {
        "preemptions": counters.total(_PREEMPTIONS),
        "prefix_hit_rate": None if hits is None else hits / (queries or 1),
        "draft_tokens": counters.total("vllm:spec_decode_num_draft_tokens_total"),
        "accepted_tokens": counters.total("vllm:spec_decode_num_accepted_tokens_total"),
        "attention_tokens": counters.by(metrics.ATTENTION_TOKENS, "path"),
        "kv_tokens": keys,
        "attended_over_read": keys.get("attended", 0) / keys["read"] if "read" in keys else None,
    }
