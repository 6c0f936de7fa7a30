"""This module makes the tables and the plot of `kvslice bench serve` from its JSON report."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_kvslice.cli._output import plain_console, table
from vllm_kvslice.cli._plot import save_bars
from vllm_kvslice.cli._serving import describe

_LABELS = "Workload", "Variant"


def print_report(report: dict[str, Any]) -> None:
    speed = table(_LABELS, ["Rounds", "ms", "Speed-up", "Interval"])
    latency = table(_LABELS, ["Tokens/s", "First token", "Per token", "Request"])
    cache = table(_LABELS, ["Cache, tokens", "Hit rate", "Attended / read"])
    capacities = {variant["name"]: variant["cache_tokens"] for variant in report["variants"]}
    notes = []
    for workload in report["workloads"]:
        notes.append(f"{workload['name']}: {workload['description']}")
        labels = [workload["name"], f"({workload['metric']})"]
        for index, (name, result) in enumerate(workload["results"].items()):
            cells = [str(len(result["ms"]["rounds"])), _ms(result["ms"]["median"])]
            cells += _speedup(result["speedup"]) if index else []
            speed.add_row(labels[index] if index < len(labels) else "", name, *cells)
            latency.add_row("" if index else workload["name"], name, *_latency(result))
            reuse = _reuse(capacities[name], result["counters"])
            cache.add_row("" if index else workload["name"], name, *reuse)
            notes += (f"  {name}: {note}" for note in _notes(result))
    for variant in report["variants"]:
        notes += describe(variant)
    notes += (f"Warning: {warning}" for warning in report["warnings"])
    notes += (f"Failed: {failure}" for failure in report["failures"])

    console = plain_console()
    title = f"{_title(report)}: medians, and the speed-up's confidence interval"
    console.print(title, soft_wrap=True)
    console.print(speed)
    console.print("Output tokens a second, and latencies in ms as median / p99")
    console.print(latency)
    console.print("The prefix cache's hit rate, and keys attended over keys read in our decodes")
    console.print(cache)
    console.print("\n".join(notes), soft_wrap=True)


def save_plot(report: dict[str, Any], path: Path) -> None:
    baseline, rows = report["variants"][0]["name"], []
    for workload in report["workloads"]:
        speeds = {name: each["speedup"]["median"] for name, each in workload["results"].items()}
        del speeds[baseline]
        rows.append((workload["description"], speeds))
    save_bars(path, _title(report), "Speed-up", baseline, rows)


def _title(report: dict[str, Any]) -> str:
    return f"{report['model']} on {report['device']}, vLLM {report['versions']['vllm']}"


def _ms(value: float) -> str:
    return f"{value:.{3 if value < 100 else 0}f}"


def _speedup(speedup: Mapping[str, Any]) -> list[str]:
    low, high, confidence = (speedup["interval"][key] for key in ("low", "high", "confidence"))
    interval = f"{low:.3f}-{high:.3f} ({math.floor(confidence * 100)}%)" if confidence else ""
    return [f"{speedup['median']:.3f}x", interval]


def _latency(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"{result['tokens_per_second']:.0f}"
    for kind, digits in (("first_token", 0), ("per_token", 1), ("request", 0)):
        ms = result["latency_ms"].get(kind)
        yield f"{ms['median']:.{digits}f} / {ms['p99']:.{digits}f}" if ms else ""


def _reuse(capacity: int | None, counters: Mapping[str, Any]) -> Iterator[str]:
    figures = capacity, counters["prefix_hit_rate"], counters["attended_over_read"]
    for figure, form in zip(figures, (",", ".1%", ".2f"), strict=True):
        yield "-" if figure is None else format(figure, form)


def _notes(result: Mapping[str, Any]) -> Iterator[str]:
    for other, speedup in result["speedup_over"].items():
        yield f"against {other}: {' '.join(_speedup(speedup))}"
    counters = result["counters"]
    if counters["preemptions"]:
        yield f"{counters['preemptions']:,.0f} preemptions"
    if drafted := counters["draft_tokens"]:
        yield f"{counters['accepted_tokens']:,.0f} of {drafted:,.0f} draft tokens were accepted"
