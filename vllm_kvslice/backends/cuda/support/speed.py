"""This module keeps decode attention off on a GPU where it is slower than the backend's own."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.support.features import Reason
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, Support

SLOWER = "slower"
_MAX_SLOWDOWN = 1.05


class DecodeTimes(NamedTuple):
    """These are one layer's times in microseconds, on a step that shares no prefix."""

    backend: str
    ours: float
    stock: float

    @classmethod
    def mean(cls, ranks: Sequence["DecodeTimes"]) -> "DecodeTimes":
        return cls(ranks[0].backend, fmean(r.ours for r in ranks), fmean(r.stock for r in ranks))

    @property
    def speed(self) -> str:
        return f"{self.stock / self.ours:.2f}x as fast as {self.backend}"

    def __str__(self) -> str:
        return (
            f"on a step that shares nothing, decode attention is {self.speed}: "
            f"{self.ours:.1f} us against {self.stock:.1f}"
        )

    def judge(self, support: Support) -> Support:
        """Return the verdicts with decode attention off, if it is too slow and not forced on."""
        if self.ours <= _MAX_SLOWDOWN * self.stock or support.settings.forces_decode:
            return support
        remedy = f"{settings.DECODE}=1 forces it on, which can still pay on shared prefixes"
        return support.without(DECODE, Reason(SLOWER, f"it is only {self.speed} here. {remedy}"))
