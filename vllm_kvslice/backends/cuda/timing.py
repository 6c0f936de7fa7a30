"""This module times kernels by replaying a CUDA graph, which leaves out the launch overhead."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch


def capture(calls: Iterable[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would collect garbage and empty the allocator's cache for every capture.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def device_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # This keeps the device busy while the host queues the timed replay.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def replay_in_turns(
    calls: Mapping[str, Sequence[Callable[[], object]]],
    rounds: int,
    clock: Callable[[torch.cuda.CUDAGraph], float] = device_microseconds,
    summary: Callable[[Iterable[float]], float] = statistics.median,
) -> dict[str, float]:
    """Return each name's microseconds per call. All calls of one name are captured in one graph."""
    graphs = {name: capture(each) for name, each in calls.items()}
    times = [{name: clock(graph) for name, graph in graphs.items()} for _ in range(rounds)]
    return {name: summary(each[name] for each in times) / len(calls[name]) for name in graphs}
