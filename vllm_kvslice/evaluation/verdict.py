"""Decides whether the plugin's answers differ from the baseline's by more than rounding."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from vllm_kvslice.evaluation.compare import Outcome, side_by_side
from vllm_kvslice.evaluation.logprobs import drift
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.servers.server import Server

IDENTICAL, ROUNDING, UNKNOWN, DIFFERENT = "identical", "rounding", "unknown", "different"
PASSING = (IDENTICAL, ROUNDING)

# A change of rounding anywhere spreads through the layers, until it is as large as the number
# format allows. So another kernel moves the logprobs about as far as another batch does.
_NOISE_FACTOR = 3
# The limit is never lower than this, because other batching may move little or nothing. Each is
# about three times the mean difference that rounding in that format makes.
_LEAST_LIMITS = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.15, "fp8": 0.5}
_TIE_FACTOR = 5  # a near tie's gap, as a multiple of the limit on the mean
_CLEAR_PARTINGS = 0.01  # of the questions: rounding has rare large effects, most of all in fp8
_SIGNIFICANCE = 0.005  # for one score; a run tests up to eight
_DTYPE = re.compile(r"Initializing .*? dtype=torch\.(float32|float16|bfloat16)\b")


def precision_of(server: Server) -> str:
    """The coarsest number format that the server's attention works in."""
    cache = server.counters().info("vllm:cache_config_info") or {}
    if cache.get("cache_dtype", "").startswith("fp8"):
        return "fp8"
    dtype = _DTYPE.search("\n".join(server.log_lines()))
    return dtype[1] if dtype else "bfloat16"


def judge_task(
    baseline: Outcome, again: Outcome, plugin: Outcome, precision: str
) -> dict[str, Any]:
    """`again` is the baseline under other batching, on some of the questions."""
    noise, change = drift(baseline.tokens, again.tokens), drift(baseline.tokens, plugin.tokens)
    # Other batching may reach only some tokens, where another kernel reaches them all.
    moved = [difference for difference in noise.differences if difference]
    noise_mean = fmean(moved or [0.0])
    limit = max(_NOISE_FACTOR * noise_mean, _LEAST_LIMITS[precision])
    tie_limit = max(2 * noise.largest, _TIE_FACTOR * limit)  # a gap is the move of two candidates
    clear = [parting for parting in change.partings if parting.gap > tie_limit]
    paired = {
        name: paired_test(right, plugin.correct[name]) for name, right in baseline.correct.items()
    }

    faults = []
    if change.mean > limit:
        faults.append(f"logprobs differ by {change.mean:.2g}, where the limit is {limit:.2g}")
    if len(clear) > _CLEAR_PARTINGS * len(baseline.texts):
        faults.append(
            f"{len(clear)} of {len(baseline.texts)} texts diverge where there is no near tie"
        )
    faults += (
        f"the {name} score is lower than chance explains (p = {test['p']:.1g})"
        for name, test in paired.items()
        if test["p"] < _SIGNIFICANCE
    )
    if faults:
        result = DIFFERENT
    elif not change.differences:
        result = UNKNOWN
    else:
        result = ROUNDING if change.largest or baseline.texts != plugin.texts else IDENTICAL
    rerun = side_by_side({"baseline": baseline, "again": again})
    return {
        "noise": {
            **{key: rerun[key] for key in ("questions", "different_answers", "different_texts")},
            "tokens": len(noise.differences),
            "tokens_moved": len(moved),
            "mean_difference": noise_mean,
            "kl_divergence": fmean(noise.divergences or [0.0]),
        },
        "logprobs": {
            "tokens": len(change.differences),
            "mean_difference": change.mean,
            "kl_divergence": fmean(change.divergences or [0.0]),
            "limit": limit,
            "precision": precision,
            "near_tie_limit": tie_limit,
            "partings": [
                {**asdict(each), "near_tie": each.gap <= tie_limit} for each in change.partings
            ],
        },
        "paired": paired,
        "result": result,
        "faults": faults,
    }


def paired_test(baseline: Mapping[int, bool], plugin: Mapping[int, bool]) -> dict[str, float]:
    """McNemar's exact test, one-sided: the chance of losing so many, were both equally good."""
    lost = sum(right and not plugin[question] for question, right in baseline.items())
    won = sum(plugin[question] and not right for question, right in baseline.items())
    p = sum(math.comb(lost + won, wins) for wins in range(won + 1)) / 2 ** (lost + won)
    return {"lost": lost, "won": won, "p": p}


def overall(tasks: Mapping[str, Mapping[str, Any]], paths: Paths) -> dict[str, Any]:
    """The worst task's result, and the paths that it speaks for."""
    order: Sequence[str] = (IDENTICAL, ROUNDING, UNKNOWN, DIFFERENT)
    result = max((task["result"] for task in tasks.values()), key=order.index)
    logprobs = [task["logprobs"] for task in tasks.values()]
    tokens = sum(each["tokens"] for each in logprobs)
    divergence = sum(each["tokens"] * each["kl_divergence"] for each in logprobs)
    return {
        "result": result,
        "passed": result in PASSING,
        "faults": [f"{name}: {fault}" for name, task in tasks.items() for fault in task["faults"]],
        "kl_divergence": divergence / tokens if tokens else None,
        "covers": list(paths.ran),
        "never_ran": paths.idle,
    }
