"""How far two servers' logprobs are apart, on the tokens before their texts part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

TOP = 5  # candidates that the server reports for each token
_IMPOSSIBLE = -9999.0  # vLLM's own stand-in for minus infinity
_LEAST_CHANCE = 1e-7  # float32 logprobs cannot tell how much less is left for the unlisted tokens


@dataclass(frozen=True)
class Token:
    """One generated token, and the logprobs of the likeliest candidates, itself included."""

    chosen: str
    top: Mapping[str, float]

    def lead(self, other: str) -> float:
        """By how much the chosen token beat `other`: at least this, if `other` is not listed."""
        return self.top[self.chosen] - self.top.get(other, min(self.top.values()))


@dataclass(frozen=True)
class Parting:
    """Where two texts first differ. Each run preferred its own token, by `gap` in all."""

    question: int
    token: int
    gap: float


@dataclass
class Drift:
    """Two runs, on the tokens for which both had the same context."""

    differences: list[float] = field(default_factory=list)  # the mean over a token's candidates
    divergences: list[float] = field(default_factory=list)  # of the second run from the first
    largest: float = 0.0  # for any one candidate
    partings: list[Parting] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.differences or [0.0])


def tokens_of(logprobs: Mapping[str, Any] | None) -> list[Token]:
    """From the `logprobs` of a completion."""
    pairs = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True) if logprobs else []
    return [
        Token(chosen, {name: p if math.isfinite(p) else _IMPOSSIBLE for name, p in top.items()})
        for chosen, top in pairs
    ]


def drift(one: Mapping[int, Sequence[Token]], other: Mapping[int, Sequence[Token]]) -> Drift:
    """Each maps a question to its generated tokens. Only questions in both count."""
    result = Drift()
    for question in sorted(one.keys() & other.keys()):
        for index, (a, b) in enumerate(zip(one[question], other[question], strict=False)):
            differences = _differences(a.top, b.top)
            result.differences.append(fmean(differences))
            result.divergences.append(_divergence(a.top, b.top))
            result.largest = max(result.largest, *differences)
            if a.chosen != b.chosen:
                gap = abs(a.lead(b.chosen) + b.lead(a.chosen))
                result.partings.append(Parting(question, index, gap))
                break
    return result


def _divergence(exact: Mapping[str, float], other: Mapping[str, float]) -> float:
    """KL over the candidates that both list, with all others as one. The full one is no lower."""
    pairs = [(math.exp(exact[name]), math.exp(other[name])) for name in exact if name in other]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    floored = ((max(p, _LEAST_CHANCE), max(q, _LEAST_CHANCE)) for p, q in pairs)
    return max(sum(p * math.log(p / q) for p, q in floored), 0)


def _differences(one: Mapping[str, float], other: Mapping[str, float]) -> list[float]:
    """A candidate that only one run lists has moved at least from the other's last place."""
    differences = [abs(one[name] - other[name]) for name in one if name in other]
    for listed, unlisted in ((one, other), (other, one)):
        last = min(unlisted.values())
        differences += [max(p - last, 0) for name, p in listed.items() if name not in unlisted]
    return differences
