"""This module compares two servers' logprobs, up to the token at which their texts diverge."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

TOP = 5  # The server reports this many candidates for each token.
_IMPOSSIBLE = -9999.0  # vLLM's own stand-in for minus infinity
_LEAST_CHANCE = 1e-7  # Logprobs in float32 cannot resolve a smaller remaining probability.


@dataclass(frozen=True)
class Token:
    """This holds a generated token and the logprobs of the likeliest ones, itself included."""

    name: str
    top: Mapping[str, float]

    def lead(self, other: str) -> float:
        """Return this token's logprob minus that of `other`.

        If `other` is not among the candidates, the result is a lower bound.
        """
        return self.top[self.name] - self.top.get(other, min(self.top.values()))


@dataclass(frozen=True)
class Fork:
    """A fork is the first token at which two runs' texts differ.

    `gap` adds up how far, in logprob, each run preferred its own token to the other run's.
    """

    question: int
    token: int
    gap: float


@dataclass
class Drift:
    """This compares two runs on the tokens for which both had the same context."""

    # Each entry is one token's mean absolute logprob difference over its candidates.
    differences: list[float] = field(default_factory=list)
    # Each entry is a lower bound on one token's KL(first run || second run).
    divergences: list[float] = field(default_factory=list)
    largest: float = 0.0  # the largest difference for any one candidate
    forks: list[Fork] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.differences or [0.0])


def tokens_of(logprobs: Mapping[str, Any] | None) -> list[Token]:
    """Read the tokens from the `logprobs` of a completion."""
    pairs = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True) if logprobs else []
    return [
        Token(token, {name: p if math.isfinite(p) else _IMPOSSIBLE for name, p in top.items()})
        for token, top in pairs
    ]


def drift(one: Mapping[int, Sequence[Token]], other: Mapping[int, Sequence[Token]]) -> Drift:
    """Compare two runs' generated tokens, on the questions that both have answered."""
    result = Drift()
    for question in sorted(one.keys() & other.keys()):
        for index, (a, b) in enumerate(zip(one[question], other[question], strict=False)):
            differences = _differences(a.top, b.top)
            result.differences.append(fmean(differences))
            result.divergences.append(_divergence(a.top, b.top))
            result.largest = max(result.largest, *differences)
            if a.name != b.name:
                gap = abs(a.lead(b.name) + b.lead(a.name))
                result.forks.append(Fork(question, index, gap))
                break
    return result


def _divergence(exact: Mapping[str, float], other: Mapping[str, float]) -> float:
    """Return a lower bound on the KL divergence between two distributions.

    The tokens that are not candidates in both are merged into a single outcome.
    """
    pairs = [(math.exp(exact[name]), math.exp(other[name])) for name in exact if name in other]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    floored = ((max(p, _LEAST_CHANCE), max(q, _LEAST_CHANCE)) for p, q in pairs)
    return max(sum(p * math.log(p / q) for p, q in floored), 0)


def _differences(one: Mapping[str, float], other: Mapping[str, float]) -> list[float]:
    """Return each candidate's difference. One that a run omits gets that run's lowest logprob."""
    differences = [abs(one[name] - other[name]) for name in one if name in other]
    for listed, unlisted in ((one, other), (other, one)):
        last = min(unlisted.values())
        differences += [max(p - last, 0) for name, p in listed.items() if name not in unlisted]
    return differences
