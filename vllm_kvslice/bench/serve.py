"""This module times `vllm serve` with and without the plugin, in alternating runs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from vllm_kvslice import __version__
from vllm_kvslice.bench import serve_results, serve_setup
from vllm_kvslice.bench.client import RequestError, time_requests
from vllm_kvslice.bench.replay import Replay
from vllm_kvslice.bench.serve_results import Run
from vllm_kvslice.bench.workloads import Call, Workload
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.servers.server import Server, serve
from vllm_kvslice.servers.server_arguments import values
from vllm_kvslice.servers.variants import Variant
from vllm_kvslice.tools import secrets

_WARM_UP = -1  # the round that is not timed
_Servers = Sequence[tuple[Variant, Server]]


@dataclass
class Comparison:
    """This runs the benchmark once. The first variant is the baseline."""

    model: str
    device: str
    variants: Sequence[Variant]
    workloads: Sequence[Workload]
    rounds: int
    restart: bool  # If set, one server runs at a time, and starts anew for each round.
    vllm_arguments: Sequence[str]
    show: Callable[[str], object]  # This receives each line of progress.
    record: Callable[[str], object]  # This receives each finished measurement, warning or failure.
    # This overrides `rounds` for the workloads that it names.
    rounds_of: Mapping[str, int] = field(default_factory=dict)
    # A variant that is named here runs only the listed workloads.
    only: Mapping[str, Collection[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Runs are kept by workload and variant. A failure ends a list, so index i is round i.
        self._runs: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
        self._failures: dict[tuple[str, str], UserError] = {}
        self._paths: dict[str, Paths] = {}
        self._capacities: dict[str, int | None] = {}
        self._warnings: list[str] = []
        # These are set before any text is tokenized, so that later servers get the same flags.
        self._workload_arguments = serve_setup.for_workloads(self.workloads)
        self._cache_arguments: list[str] = []

    def run(self) -> dict[str, Any]:
        """Measure all that can be measured. If a workload failed, raise its error at the end."""
        serve_setup.check(self.variants, self.vllm_arguments, self._traces())
        if any(variant.arguments for variant in self.variants):
            self._fix_cache_size()
        rounds = range(max(map(self._rounds, self.workloads)))
        if self.restart:
            for number in rounds:
                for variant in rotated(self.variants, number):
                    if any(self._is_due(each, variant, number) for each in self.workloads):
                        with self._running([variant]) as servers:
                            self._round(servers, number)
        else:
            with self._running(self.variants) as servers:
                for number in rounds:
                    self._round(servers, number)
        if self._failures:
            raise next(iter(self._failures.values()))
        return self.report()

    @property
    def has_results(self) -> bool:
        return any(map(self._comparable_runs, self.workloads))

    def report(self) -> dict[str, Any]:
        """Return what has been measured so far, also after `run` has failed or was interrupted."""
        measured = [
            workload.describe() | {"results": serve_results.results(workload, runs)}
            for workload in self.workloads
            if (runs := self._comparable_runs(workload))
        ]
        return {
            "model": secrets.scrub(self.model),
            "device": _device_name(self.device),
            "versions": {"kvslice": __version__, **{n: version(n) for n in ("vllm", "torch")}},
            "rounds": self.rounds,
            "variants": [
                variant.describe(self._paths[variant.name])
                | {"cache_tokens": self._capacities[variant.name]}
                for variant in self.variants
                if variant.name in self._paths
            ],
            "workloads": measured,
            "warnings": self._warnings + serve_results.uneven_speculation(measured),
            "failures": [str(error) for error in self._failures.values()],
        }

    def _comparable_runs(self, workload: Workload) -> dict[str, list[Run]]:
        runs = self._runs[workload.name]
        if not runs[self.variants[0].name]:
            return {}
        return {variant.name: runs[variant.name] for variant in self.variants if runs[variant.name]}

    def _traces(self) -> list[Replay]:
        return [each for each in self.workloads if isinstance(each, Replay)]

    def _fix_cache_size(self) -> None:
        """Give all servers the same bytes of cache, which their flags would otherwise change."""
        flag = serve_setup.CACHE_BYTES
        if self.device == "hpu":
            self._warn("cache", ["on Gaudi each server sizes its own, so their bytes may differ"])
        elif not values(self._arguments(), flag):
            self.record(f"Starting the baseline once to size the cache, which --vllm {flag} avoids")
            with self._started(self.variants[:1]) as ((_, server),):
                size = serve_setup.cache_bytes(server)
            self._cache_arguments = [flag, str(size)]
            self.record(f"Every server gets {flag} {size}")

    @contextmanager
    def _started(self, variants: Sequence[Variant]) -> Iterator[_Servers]:
        shared = self._arguments()
        with ExitStack() as stack:
            servers = []
            for variant in variants:
                starting = serve(self.model, [*shared, *variant.arguments], variant.environment)
                servers.append((variant, stack.enter_context(starting)))
            for _, server in servers:
                stack.callback(server.process.terminate)  # This lets them stop in parallel.

            def waiting(line: str) -> None:
                self.show(line)
                for _, each in servers:  # A failure of any of them is reported at once.
                    each.check_start()

            for variant, server in servers:
                try:
                    server.wait_until_ready(waiting)
                except UserError as error:
                    raise serve_setup.blame_trace(error, shared, self._traces()) from None
                variant.check(server.paths())
            yield servers

    @contextmanager
    def _running(self, variants: Sequence[Variant]) -> Iterator[_Servers]:
        with self._started(variants) as servers:
            self.workloads = [
                each.tokenized(servers[0][1], self.show)
                if isinstance(each, Replay) and each.has_text
                else each
                for each in self.workloads
            ]
            for variant, server in servers:
                self._inspect(variant, server)
            self._round(servers, _WARM_UP)
            yield servers

    def _inspect(self, variant: Variant, server: Server) -> None:
        """Report the problems that are known before the long run starts."""
        counters = server.counters()
        self._capacities[variant.name] = serve_results.cache_capacity(counters)
        for workload in self.workloads:
            if not self._is_due(workload, variant, _WARM_UP):
                continue
            if isinstance(workload, Replay):
                if server.max_model_len:
                    workload.check_length(server.max_model_len)
                self._warn(workload.name, workload.trace.doubts())
            doubts = serve_results.doubts_at_start(workload, counters)
            self._warn(f"{workload.name}, {variant.name}", doubts)

    def _arguments(self) -> list[str]:
        """Return the flags for all servers. The user's come last, so that they override ours."""
        ours = self._workload_arguments + self._cache_arguments
        if self.device == "cuda" and not self.restart:
            ours += serve_setup.for_one_gpu(len(self.variants))
        return [*ours, *self.vllm_arguments]

    def _rounds(self, workload: Workload) -> int:
        return self.rounds_of.get(workload.name, self.rounds)

    def _is_due(self, workload: Workload, variant: Variant, number: int) -> bool:
        def may_run(each: Variant) -> bool:
            wanted = workload.name in self.only.get(each.name, [workload.name])
            return wanted and (workload.name, each.name) not in self._failures

        baseline, *others = self.variants
        has_pair = may_run(baseline) and any(map(may_run, others or [baseline]))
        return number < self._rounds(workload) and may_run(variant) and has_pair

    def _round(self, servers: _Servers, number: int) -> None:
        for workload in self.workloads:
            due = [each for each in servers if self._is_due(workload, each[0], number)]
            if not due:
                continue
            # Gaudi compiles each shape when it first meets it, so it warms up at full size.
            if number == _WARM_UP and self.device != "hpu":
                workload = workload.warm_up()
            calls = workload.calls(number)
            for variant, server in rotated(due, max(number, 0)):
                try:
                    self._turn(workload, calls, variant, server, number)
                except UserError as error:
                    failure = UserError(f"{workload.name}, {variant.name}: {error}")
                    self._failures[workload.name, variant.name] = failure
                    self.record(str(failure))

    def _turn(
        self,
        workload: Workload,
        calls: Sequence[Call],
        variant: Variant,
        server: Server,
        number: int,
    ) -> None:
        label = "warm-up" if number == _WARM_UP else f"round {number + 1}/{self._rounds(workload)}"
        label += f": {workload.name}, {variant.name}"
        self.show(label)
        run = _measure(server, workload, calls, number)
        self._paths[variant.name] = server.paths()
        if number != _WARM_UP:
            self._runs[workload.name][variant.name].append(run)
            self.record(f"{label}: {serve_results.one_line(workload, run)}")
            self._warn(f"{workload.name}, {variant.name}", serve_results.doubts(workload, run))

    def _warn(self, subject: str, doubts: Sequence[str]) -> None:
        for doubt in doubts:
            warning = f"{subject}: {doubt}"
            if warning not in self._warnings:
                self._warnings.append(warning)
                self.record(f"Warning: {warning}")


def rotated(items: Sequence[Any], number: int) -> list[Any]:
    """Let another variant go first in each round, so that a drift in speed favours none."""
    first = number % len(items)
    return [*items[first:], *items[:first]]


def _measure(server: Server, workload: Workload, calls: Sequence[Call], number: int) -> Run:
    try:
        if workload.warm and workload.prefix_lengths:
            prefixes = [Call(prefix, 1) for prefix in workload.prefixes(number)]
            time_requests(server, prefixes, workload.concurrency)
        before = server.counters()
        timing = time_requests(server, calls, workload.concurrency)
    except RequestError as error:
        raise server.failure("a request to vllm serve failed", str(error)) from None
    return Run.of(workload, timing, server.counters().since(before))


def _device_name(device: str) -> str:
    if device != "cuda":
        return device
    import torch

    return torch.cuda.get_device_name(0)
