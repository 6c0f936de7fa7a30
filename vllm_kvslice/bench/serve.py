"""`vllm serve` with and without the plugin, in alternating runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.metadata import version
from statistics import median
from typing import Any

from vllm_kvslice import __version__
from vllm_kvslice.bench.workloads import Workload
from vllm_kvslice.tools.server import Paths, Server, serve
from vllm_kvslice.tools.variants import Variant

_WARM_UP = -1  # the round that is not timed


@dataclass
class Comparison:
    """One run of the benchmark. The first variant is the baseline."""

    model: str
    device: str
    variants: Sequence[Variant]
    workloads: Sequence[Workload]
    rounds: int
    restart: bool  # one server at a time, started anew for each round
    vllm_arguments: Sequence[str]
    show: Callable[[str], object]  # what is happening now
    record: Callable[[str], object]  # a finished measurement
    _seconds: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    _paths: dict[str, Paths] = field(default_factory=dict)

    def run(self) -> dict[str, Any]:
        if self.restart:
            for number in range(self.rounds):
                for variant in rotated(self.variants, number):
                    with self._running([variant]) as servers:
                        self._round(servers, number)
        else:
            with self._running(self.variants) as servers:
                for number in range(self.rounds):
                    self._round(rotated(servers, number), number)
        return self._report()

    @contextmanager
    def _running(self, variants: Sequence[Variant]) -> Iterator[list[tuple[Variant, Server]]]:
        arguments = self._arguments()
        with ExitStack() as stack:
            servers = [
                (variant, stack.enter_context(serve(self.model, arguments, variant.environment)))
                for variant in variants
            ]
            import_module("vllm_kvslice.bench.client")  # slow, so while they start
            for variant, server in servers:
                server.wait_until_ready(self.show)
                variant.check(server.paths())
            self._round(servers, _WARM_UP)
            yield servers
            self._paths.update({variant.name: server.paths() for variant, server in servers})

    def _arguments(self) -> list[str]:
        """Ours come first, so that the user's override them."""
        ours = ["--max-model-len", str(max(workload.longest for workload in self.workloads))]
        if self.device == "cuda" and not self.restart:
            import torch

            # A cache of fixed size: vLLM's own sizing would count its neighbours' memory.
            count = len(self.variants)
            share = torch.cuda.get_device_properties(0).total_memory // count
            ours += ["--gpu-memory-utilization", f"{0.8 / count:.3f}"]
            ours += ["--kv-cache-memory-bytes", str(share // 3)]
        return [*ours, *self.vllm_arguments]

    def _round(self, servers: Sequence[tuple[Variant, Server]], number: int) -> None:
        label = "warm-up" if number == _WARM_UP else f"round {number + 1}/{self.rounds}"
        for workload in self.workloads:
            prompts = workload.prompts(number)
            for variant, server in servers:
                self.show(f"{label}: {workload.name}, {variant.name}")
                seconds = _measure(server, workload, prompts)
                if number != _WARM_UP:
                    self._seconds[workload.name, variant.name].append(seconds)
                    self.record(f"{label}: {workload.name}, {variant.name}: {seconds * 1e3:.3f} ms")

    def _report(self) -> dict[str, Any]:
        def results(workload: Workload) -> dict[str, Any]:
            times = {each.name: self._seconds[workload.name, each.name] for each in self.variants}
            base = times[self.variants[0].name]
            return {name: summarise(seconds, base) for name, seconds in times.items()}

        return {
            "model": self.model,
            "device": _device_name(self.device),
            "versions": {"kvslice": __version__, **{n: version(n) for n in ("vllm", "torch")}},
            "rounds": self.rounds,
            "variants": [
                {**asdict(variant), "paths": asdict(self._paths[variant.name])}
                for variant in self.variants
            ],
            "workloads": [{**asdict(each), "results": results(each)} for each in self.workloads],
        }


def rotated(items: Sequence[Any], number: int) -> list[Any]:
    """Each round another variant goes first, so that drift favours none."""
    first = number % len(items)
    return [*items[first:], *items[:first]]


def summarise(seconds: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """A speed-up compares two runs of one round, which met the machine in the same state."""

    def spread(values: Sequence[float]) -> dict[str, Any]:
        return {"median": median(values), "min": min(values), "max": max(values), "rounds": values}

    return {
        "ms": spread([value * 1e3 for value in seconds]),
        "speedup": spread([base / value for base, value in zip(baseline, seconds, strict=True)]),
    }


def _measure(server: Server, workload: Workload, prompts: Sequence[list[int]]) -> float:
    from vllm_kvslice.bench.client import RequestError, time_requests

    try:
        timing = time_requests(
            server.url, server.model_name, prompts, workload.output_tokens, workload.concurrency
        )
    except RequestError as error:
        raise server.failure(f"workload {workload.name} failed", str(error)) from None
    if workload.metric == "first token":
        return median(timing.to_first_token)
    if workload.metric == "per token":
        spans = zip(timing.to_first_token, timing.to_last_token, strict=True)
        return median(last - first for first, last in spans) / (workload.output_tokens - 1)
    return timing.total


def _device_name(device: str) -> str:
    if device != "cuda":
        return device
    import torch

    return torch.cuda.get_device_name(0)
