"""Times chunk sizes and diagonals on a Gaudi card, and turns the result into variables."""

from dataclasses import dataclass
from functools import partial

import torch

from vllm_kvslice import settings
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.plan import Causal
from vllm_kvslice.slicing.reference import BF16_LIMIT
from vllm_kvslice.tools import device as devices
from vllm_kvslice.tools.padded import Case, PaddedRequest

_CHUNK_SIZES = (1024, 2048, 4096, 8192)
_REPEATS = 5


@dataclass(frozen=True)
class Timing:
    chunk_size: int
    causal_tiles: bool
    ms: float | None  # None for a wrong result
    fine_diagonal: bool = True  # False only beside a candidate whose diagonal is cut


@torch.inference_mode()
def time_candidates(case: Case, chosen: Settings, *, try_causal: bool) -> list[Timing]:
    """Each is checked against float64 at full size before it is timed."""
    request = PaddedRequest(case, chosen, "hpu")
    longest = max(request.query_len, request.context_len, _CHUNK_SIZES[0])
    works = {}
    for chunk in (size for size in _CHUNK_SIZES if size <= longest):
        works[chunk, False, True] = partial(request.padded, chunk, Causal.NONE)
        plan = request.plan(chunk, Causal.NONE)
        if len(plan.calls) > len(plan.tiles):
            works[chunk, False, False] = partial(request.padded, chunk, Causal.NONE, False)
        if try_causal:
            works[chunk, True, True] = partial(request.padded, chunk, Causal.TOP_LEFT)
    right = {key: work for key, work in works.items() if request.error(work()) <= BF16_LIMIT}
    times = devices.time_in_turns(right, "hpu", _REPEATS)
    return [Timing(*key[:2], times.get(key), key[2]) for key in works]


def exports(timings: list[Timing], *, sound: bool) -> dict[str, str]:
    """The variables for this card. If it failed a check, slicing is switched off."""
    if not sound:
        return {settings.SLICE_ENABLED: "0"}
    found = {settings.STRATEGY: "pad"}
    if timings:
        best = min(timings, key=lambda timing: timing.ms or torch.inf)
        found[settings.SLICE_CHUNK_SIZE] = str(best.chunk_size)
        found[settings.CAUSAL_TILES] = str(int(best.causal_tiles))
        if not all(timing.fine_diagonal for timing in timings):
            found[settings.FINE_DIAGONAL] = str(int(best.fine_diagonal))
    return found
