"""This module decides whether the plugin's answers differ from the baseline's beyond rounding."""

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

# Any change of rounding spreads through the layers, until it reaches the number format's own
# error. So a different kernel moves the logprobs about as far as different batching does.
_NOISE_FACTOR = 3
# These are floors for the limit, because different batching may move the logprobs little or not at
# all. Each is about three times the mean difference that rounding in that format causes.
_LEAST_LIMITS = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.15, "fp8": 0.5}
# A fork is a near tie if its gap is within this multiple of the limit on the mean difference.
_TIE_FACTOR = 5
_CLEAR_FORKS = 0.01  # This share of texts may diverge without a near tie, as happens in fp8.
_SIGNIFICANCE = 0.005  # This level applies to each score, and a run tests up to eight scores.
_DTYPE = re.compile(r"Initializing .*? dtype=torch\.(float32|float16|bfloat16)\b")


def precision_of(server: Server) -> str:
    """Return the coarsest number format that the server's attention works in."""
    if server.counters().cache_config("cache_dtype").startswith("fp8"):
        return "fp8"
    dtype = _DTYPE.search("\n".join(server.log_lines()))
    return dtype[1] if dtype else "bfloat16"


def judge_task(
    baseline: Outcome, again: Outcome, plugin: Outcome, precision: str
) -> dict[str, Any]:
    """Judge one task. `again` is the baseline with different batching, on some questions."""
    noise, change = drift(baseline.tokens, again.tokens), drift(baseline.tokens, plugin.tokens)
    # Different batching may affect only some tokens, while a different kernel affects them all.
    moved = [difference for difference in noise.differences if difference]
    noise_mean = fmean(moved or [0.0])
    limit = max(_NOISE_FACTOR * noise_mean, _LEAST_LIMITS[precision])
    # Noise moves both tokens of a near tie, so their gap may be twice the noise's largest
    # difference.
    tie_limit = max(2 * noise.largest, _TIE_FACTOR * limit)
    clear = [fork for fork in change.forks if fork.gap > tie_limit]
    paired = {
        name: paired_test(right, plugin.correct[name]) for name, right in baseline.correct.items()
    }

    faults = []
    if change.mean > limit:
        faults.append(f"logprobs differ by {change.mean:.2g}, where the limit is {limit:.2g}")
    if len(clear) > _CLEAR_FORKS * len(baseline.texts):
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
                {**asdict(each), "near_tie": each.gap <= tie_limit} for each in change.forks
            ],
        },
        "paired": paired,
        "result": result,
        "faults": faults,
    }


def paired_test(baseline: Mapping[int, bool], plugin: Mapping[int, bool]) -> dict[str, float]:
    """Run McNemar's one-sided exact test: how likely are these losses if both are as good?"""
    lost = sum(right and not plugin[question] for question, right in baseline.items())
    won = sum(plugin[question] and not right for question, right in baseline.items())
    p = sum(math.comb(lost + won, wins) for wins in range(won + 1)) / 2 ** (lost + won)
    return {"lost": lost, "won": won, "p": p}


def overall(tasks: Mapping[str, Mapping[str, Any]], paths: Paths) -> dict[str, Any]:
    """Return the worst task's result, and the paths that the verdict covers."""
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
