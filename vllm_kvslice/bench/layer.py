"""This module times one layer's paged attention against the FlashAttention that vLLM picks."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE
from vllm_kvslice.backends.cuda.timing import replay_in_turns
from vllm_kvslice.bench.layer_inputs import CACHE_BYTES, Cache, Inputs
from vllm_kvslice.bench.layer_paths import Call, Layer
from vllm_kvslice.bench.layer_steps import ALTERNATIVE, PEER, ROUTED, Case, Figure, Options
from vllm_kvslice.metrics import STOCK
from vllm_kvslice.ops.tolerances import TOLERANCE, eight_bit_query

TENSOR_FLOPS = 650e12  # FlashAttention 3 reaches about this on a long prefill.
_DEVICE, _ROUNDS = "cuda", 7
_FP8_TOLERANCE = 0.08  # FlashAttention rounds its weights to fp8 too.


class _Checked(NamedTuple):
    """This is a kernel whose result was right, with one call for each block table."""

    figure: Figure
    layer: Layer
    path: str
    calls: list[Call]


def measure(case: Case, options: Options) -> list[Figure]:
    """Check each kernel against float64, and then time the correct ones in turns.

    The peers come first. Whatever goes wrong is recorded in the figures that it affects.
    """
    ours = options.caches_for(case.shape)
    figures = [Figure(each.name, "", PEER) for each in dict.fromkeys(map(options.peer_of, ours))]
    figures += [Figure(each.name, "", ROUTED) for each in ours]
    with _recording_failure(figures), torch.inference_mode():
        # Each CUDA graph has a memory pool of its own, which no later case could use.
        torch.cuda.empty_cache()
        checked = _check_all(case, options, figures)
        if options.is_timed:
            _time(checked, options)
    return figures


@contextmanager
def _recording_failure(figures: list[Figure]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        cause = "the step does not fit in the GPU's memory"
    except Exception as error:  # One case's failure must not end a long survey.
        traceback.print_exc()
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    else:
        return
    for figure in figures:
        figure.failure = figure.failure or cause


def _check_all(case: Case, options: Options, figures: list[Figure]) -> list[_Checked]:
    """Check the kernel of each figure, and append a figure for each alternative to it."""
    used = {figure.cache: formats.BY_NAME[figure.cache] for figure in figures}
    smallest = min(used.values(), key=lambda each: each.token_bytes(case.shape.head_size))
    inputs = Inputs(case.shape, case.batch, smallest if options.is_timed else None, _DEVICE)
    cache_in = cache(lambda name: Cache(inputs, used[name]))
    checked: list[_Checked] = []
    for figure in list(figures):
        with _recording_failure([figure]):
            layer = Layer(cache_in(figure.cache))
            path = STOCK if figure.role == PEER else layer.routed_path()
            checked += _check(figure, layer, path)
            for other, other_path in _alternatives(layer, path, options) * (figure.role != PEER):
                figures.append(Figure(figure.cache, "", ALTERNATIVE))
                checked += _check(figures[-1], other, other_path)
    return checked


def _alternatives(layer: Layer, routed: str, options: Options) -> list[tuple[Layer, str]]:
    paths = [path for path in layer.our_paths() if path != routed] if options.all_paths else []
    sizes = () if layer.inputs.step.is_decode else options.chunk_sizes
    return [(layer, path) for path in paths] + [(Layer(layer.cache, n), SLICE) for n in sizes]


def _check(figure: Figure, layer: Layer, path: str) -> list[_Checked]:
    """Record a kernel's error in its figure. Return the kernel if it is right, or else nothing."""
    with _recording_failure([figure]):
        figure.kernel, figure.bytes = layer.title(path), layer.cache.distinct_bytes()
        calls = layer.calls(path)
        layer.inputs.out.fill_(torch.nan)
        calls[0]()
        figure.error = layer.cache.error()
        ops.raise_if_faulted()
        if figure.error <= _tolerance(layer, path):
            return [_Checked(figure, layer, path, calls)]
        figure.failure = "the result is wrong"
    return []


def _tolerance(layer: Layer, path: str) -> float:
    if path == DECODE:
        return TOLERANCE[torch.bfloat16] + layer.rounds_query * eight_bit_query(1)
    return _FP8_TOLERANCE if layer.cache.format == formats.FP8_E4M3 else TOLERANCE[torch.bfloat16]


def _time(checked: list[_Checked], options: Options) -> None:
    times = replay_in_turns({str(i): each.calls for i, each in enumerate(checked)}, _ROUNDS)
    peers: dict[formats.CacheFormat, float] = {}
    for (figure, layer, path, _), time in zip(checked, times.values(), strict=True):
        assert figure.bytes is not None
        seconds = max(figure.bytes / copy_rate(), layer.inputs.flops() / TENSOR_FLOPS)
        figure.microseconds, figure.limit_microseconds = time, seconds * 1e6
        if figure.role == PEER:
            peers[layer.cache.format] = time
        elif peer := peers.get(options.peer_of(layer.cache.format)):
            figure.speed = peer / time
        if path == DECODE:
            figure.planner_microseconds = replay_in_turns({path: layer.planners}, _ROUNDS)[path]


@cache
def copy_rate() -> float:
    """Return the bytes that a large copy reads and writes in a second.

    Only the fastest copy counts, because a pause would make every kernel seem nearer its limit.
    The copies run outside a CUDA graph, because on an H200 a graph copies 1 GiB a third slower.
    """
    source, target = torch.randint(256, (2, CACHE_BYTES), dtype=torch.uint8, device=_DEVICE)
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for end in ends:
        target.copy_(source)
        end.record()
    ends[-1].synchronize()
    milliseconds = min(start.elapsed_time(end) for start, end in pairwise(ends))
    return 2 * CACHE_BYTES / milliseconds * 1e3
