"""What attention should give on kvslice_int4, in terms that owe nothing to the engine's code."""

from collections import defaultdict
from itertools import count

import torch

from vllm_kvslice.formats import INT4
from vllm_kvslice.ops import compact, int4

TILE = INT4.tile_tokens


def record_steps():
    """Return a dict that gains each scheduled request, with its steps for `boundaries`."""
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule, numbers, steps = Scheduler.schedule, count(), defaultdict(list)

    def recorded(scheduler, *args, **kwargs):
        admitted = {*scheduler.requests} - {request.request_id for request in scheduler.running}
        step, number = schedule(scheduler, *args, **kwargs), next(numbers)
        for name, tokens in step.num_scheduled_tokens.items():
            end = (request := scheduler.requests[name]).num_computed_tokens
            steps[request].append((number, end - tokens, end, name in admitted))
        return step

    Scheduler.schedule = recorded
    return steps


def boundaries(steps):
    """Map each position to the first key that it reads unencoded, and to its step's first token.

    `steps` has one request's (number, first token, end, is admitted). A position that is computed
    again after a preemption keeps its first entry, since that step sampled the next token.
    """
    found = {}
    for _, start, end, is_admitted in steps:
        if is_admitted:
            hit = -(-start // TILE) * TILE
        boundary = max(hit, -(-(start - INT4.recent_tokens + 1) // TILE) * TILE)
        found = dict.fromkeys(range(start, end), (boundary, start)) | found
    return found


def decoded(key, value):
    """Return keys and values [H, T, D] as their codes give them. The last tile may have none."""
    heads, tokens, size = key.shape
    slots = torch.arange(tokens // TILE * TILE, device=key.device)
    cache = compact.zeros(INT4.name, tokens // TILE, TILE, heads, size, device=key.device)
    rows = [x.bfloat16().transpose(0, 1) for x in (key, value)]
    if len(slots):
        int4.write(*(x[slots] for x in rows), cache, slots)
        coded = int4.read(cache, slots, size)
        rows = [torch.cat([a, b[len(slots) :]]) for a, b in zip(coded, rows, strict=True)]
    return [x.transpose(0, 1).float() for x in rows]


def attention(query, key, value, scale, edges, softcap=None, sinks=None, window=None):
    """Attend over [H, T, D] by `edges`, from `boundaries`. Other positions read no codes."""
    positions = torch.arange(key.shape[1], device=key.device)
    rows = [edges.get(position, (0, 0)) for position in range(len(positions))]
    boundary, start = torch.tensor(rows, device=key.device).T[..., None]
    sources = [
        (positions < boundary, *decoded(key, value)),
        ((boundary <= positions) & (positions < start), *(x.bfloat16() for x in (key, value))),
        (boundary.maximum(start) <= positions, key, value),
    ]
    group = len(query) // len(key)
    sources = [(at, *(x.float().repeat_interleave(group, 0) for x in kv)) for at, *kv in sources]
    scores = sum(query @ keys.mT * scale * at for at, keys, _ in sources)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    behind = positions[:, None] - positions
    scores.masked_fill_((behind < 0) | (behind >= (window or len(positions))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    weights = (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp()
    return sum(weights * at @ values for at, _, values in sources)
