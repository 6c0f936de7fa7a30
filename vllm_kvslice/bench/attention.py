"""This benchmark compares sliced attention with its alternatives on one padded request."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from vllm_kvslice.bench.attention_peers import gaudi_schedule, gaudi_tiles
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.slicing.masks import Masks
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import MAX_MASK_BYTES, Kind, Span, plan_tiles
from vllm_kvslice.slicing.reference import BF16_LIMIT
from vllm_kvslice.slicing.runner import rows, run_plan
from vllm_kvslice.slicing.unsliced import full_mask, unsliced_attention
from vllm_kvslice.tools import device as devices
from vllm_kvslice.tools.padded import PaddedRequest

ONE_CALL = "one call, full mask"
GAUDI = "vllm-gaudi's schedule"
GAUDI_OUR_MERGE = "vllm-gaudi's schedule, our merge"
PADDED = "sliced, padded"
PADDED_WHOLE = "sliced, padded, whole diagonal"
PADDED_CAUSAL = "sliced, padded, causal tiles"
TRUE_LENGTHS = "sliced, true lengths"

_TILE_CALLS = 8


@dataclass(frozen=True)
class Figure:
    schedule: str
    error: float  # the worst head's error against float64
    ms: float | None  # This is None for a wrong result, which is not timed.
    peak_bytes: int | None


class Request(PaddedRequest):
    """This is a padded request with a callable for each schedule."""

    def sliced(self, chunk_size: int) -> dict[str, Callable[[], torch.Tensor]]:
        """Return our schedules. The uncut diagonal is included only if the default cuts it."""
        plan = self.plan(chunk_size, causal_tiles=False)
        whole = partial(self.padded, chunk_size, causal_tiles=False, fine_diagonal=False)
        return {
            **({PADDED_WHOLE: whole} if len(plan.calls) > len(plan.tiles) else {}),
            PADDED: partial(self.padded, chunk_size, causal_tiles=False),
            PADDED_CAUSAL: partial(self.padded, chunk_size, causal_tiles=True),
            TRUE_LENGTHS: partial(self._true_lengths, chunk_size),
        }

    def peers(self, chunk_size: int) -> dict[str, Callable[[], torch.Tensor]]:
        """Return the baselines, or none if the full mask is too large for FusedSDPA.

        The time to build that mask is not counted.
        """
        if self.full_mask_bytes >= MAX_MASK_BYTES:
            return {}
        tokens = self.case.max_num_batched_tokens
        tiles = gaudi_tiles(self.query_len, self.context_len, chunk_size, tokens)
        mask = full_mask(self.query, self.context_len, self.context_lens)
        inputs = self.kernel, self.query, self.key, self.value, mask
        return {
            ONE_CALL: partial(unsliced_attention, *inputs, scale=self.scale),
            GAUDI: partial(gaudi_schedule, tiles, *inputs, scale=self.scale, our_merge=False),
            GAUDI_OUR_MERGE: partial(
                gaudi_schedule, tiles, *inputs, scale=self.scale, our_merge=True
            ),
        }

    @property
    def full_mask_bytes(self) -> int:
        return self.query_len * self.key.shape[2] * self.query.element_size()

    def _true_lengths(self, chunk_size: int) -> torch.Tensor:
        case, kernel = self.case, self.kernel
        sizes = case.query_len, case.context_len, chunk_size
        plan = plan_tiles(*sizes, causal_tiles=kernel.causal_tiles)
        inputs = rows(self.query, Span(0, case.query_len)), self.key, self.value
        skipped = self.context_len - case.context_len
        return run_plan(plan, kernel, *inputs, scale=self.scale, skipped=skipped)


@torch.inference_mode()
def measure(
    request: Request, schedules: dict[str, Callable[[], torch.Tensor]], repeats: int
) -> list[Figure]:
    """Check each schedule against float64, and then time the correct ones."""
    errors = {label: request.error(work()) for label, work in schedules.items()}
    limit = BF16_LIMIT if request.device == "hpu" else TOLERANCE[request.query.dtype]
    correct = {label: work for label, work in schedules.items() if errors[label] <= limit}
    times = devices.time_in_turns(correct, request.device, repeats)
    figures = []
    for label, work in schedules.items():
        peak = devices.peak_bytes(work, request.device)
        if peak is not None and label in (ONE_CALL, GAUDI, GAUDI_OUR_MERGE):
            peak += request.full_mask_bytes
        figures.append(Figure(label, errors[label], times.get(label), peak))
    return figures


@torch.inference_mode()
def measure_tiles(request: Request, chunk_size: int, repeats: int) -> tuple[int, dict[str, float]]:
    """Return the side of a square tile, and the milliseconds for each kind of tile and a merge."""
    kernel, side = request.kernel, min(chunk_size, request.query_len)
    span = Span(0, side)
    query = kernel.prepare_query(rows(request.query, span))
    key, value = kernel.prepare_kv(rows(request.key, span), rows(request.value, span))
    plan = plan_tiles(side, side, side, causal_tiles=False, min_context=0)
    masks = Masks(plan, request.context_lens, request.query)
    attend = partial(kernel.attend, query, key, value, scale=request.scale)
    part = attend()
    total = Partial(part.out.float().clone(), part.lse.clone())
    calls: dict[str, Callable[[], object]] = {
        Kind.FULL.value: attend,
        Kind.CAUSAL.value: partial(attend, causal=True),
        **{
            tile.kind.value: partial(attend, mask=masks.take(tile).bias)
            for tile in (plan.tiles[0], plan.tiles[-1])
        },
        "merge": partial(kernel.merge, total, part, None),
    }
    batches = {label: partial(_repeat, call) for label, call in calls.items()}
    times = devices.time_in_turns(batches, request.device, repeats)
    return side, {label: ms / _TILE_CALLS for label, ms in times.items()}


def _repeat(call: Callable[[], object]) -> list[object]:
    """Make several calls back to back, so that each launch overlaps the previous call."""
    return [call() for _ in range(_TILE_CALLS)]
