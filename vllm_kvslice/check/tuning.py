"""This module times chunk sizes and diagonal tilings on Gaudi, and recommends the fastest."""

from dataclasses import dataclass
from functools import partial

import torch

from vllm_kvslice.settings import (
    CAUSAL_TILES,
    FINE_DIAGONAL,
    SLICE_CHUNK_SIZE,
    SLICE_ENABLED,
    STRATEGY,
    Settings,
)
from vllm_kvslice.slicing.reference import BF16_LIMIT
from vllm_kvslice.tools import device as devices
from vllm_kvslice.tools.padded import Case, PaddedRequest

_CHUNK_SIZES = (1024, 2048, 4096, 8192)
_REPEATS = 5


@dataclass(frozen=True)
class Timing:
    chunk_size: int
    causal_tiles: bool
    ms: float | None  # This is None if the result was wrong.
    fine_diagonal: bool = True  # False is tried only where the default cuts the diagonal.


@torch.inference_mode()
def time_candidates(case: Case, settings: Settings, *, try_causal: bool) -> list[Timing]:
    """Time each candidate whose full-size result agrees with float64."""
    request = PaddedRequest(case, settings, "hpu")
    longest = max(request.query_len, request.context_len, _CHUNK_SIZES[0])
    candidates = []  # (chunk size, causal tiles, fine diagonal)
    for chunk in (size for size in _CHUNK_SIZES if size <= longest):
        plan = request.plan(chunk, causal_tiles=False)
        candidates.append((chunk, False, True))
        if len(plan.calls) > len(plan.tiles):
            candidates.append((chunk, False, False))
        if try_causal:
            candidates.append((chunk, True, True))
    runs = {candidate: partial(request.padded, *candidate) for candidate in candidates}
    correct = {key: run for key, run in runs.items() if request.error(run()) <= BF16_LIMIT}
    times = devices.time_in_turns(correct, "hpu", _REPEATS)
    return [Timing(*key[:2], times.get(key), key[2]) for key in candidates]


def exports(timings: list[Timing], *, passed: bool) -> dict[str, str]:
    """Return the variables to set for this card. A card that failed a check should not slice."""
    if not passed:
        return {SLICE_ENABLED: "0"}
    found = {STRATEGY: "pad"}
    if timings:
        best = min(timings, key=lambda timing: timing.ms or torch.inf)
        found[SLICE_CHUNK_SIZE] = str(best.chunk_size)
        found[CAUSAL_TILES] = str(int(best.causal_tiles))
        if not all(timing.fine_diagonal for timing in timings):
            found[FINE_DIAGONAL] = str(int(best.fine_diagonal))
    return found
