"""Times kernels by replaying them from a CUDA graph, which leaves the host's work out."""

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
    """Return the microseconds of one call for each name. A name's calls share one graph."""
    graphs = {name: capture(each) for name, each in calls.items()}
    times = [{name: clock(graph) for name, graph in graphs.items()} for _ in range(rounds)]
    return {name: summary(each[name] for each in times) / len(calls[name]) for name in graphs}
