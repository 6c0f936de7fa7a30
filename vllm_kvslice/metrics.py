"""The plugin's Prometheus metrics. Workers count, and the front end serves `/metrics`.

They meet in prometheus_client's multiprocess files: in vLLM's folder where it has one, as with
several API servers, or else in a folder of ours that the front end adds to its registry.
"""

import multiprocessing
import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from vllm_kvslice import __version__, log, settings, temporary_folders

INFO = "kvslice_info"
ACTIVE = "kvslice_active"
LAYERS = "kvslice_layers"
DECODE_STEP = "kvslice_decode_step_seconds"
ATTENTION_TOKENS = "kvslice_attention_tokens_total"
KV_TOKENS = "kvslice_kv_tokens_total"
DECODE, SLICE, STOCK = "decode", "slice", "stock"

_HELP = {
    INFO: "The plugin's version, its device, and the options that are switched on.",
    ACTIVE: "Present once some of the plugin's code serves the model. It says which.",
    LAYERS: "Attention layers on CUDA, by path and by why it is off there. No reason means on.",
    DECODE_STEP: "One layer's time on a step that shares nothing, as measured at start-up.",
    ATTENTION_TOKENS: "Query tokens of real requests, by the path that attended for them.",
    KV_TOKENS: "Keys that our decode attention attended to, and keys that it read.",
}

_Report = tuple[Hashable, str, str, int]  # layers, path, reason and tokens
_Tally = Counter[tuple[str, str]]  # tokens by path and reason
_info: dict[str, str] = {}
_step: list[_Report] | None = None
_after_step: list[Callable[[], None]] = []
_on_flush: list[Callable[[], None]] = []


def start(device: str, options: Sequence[str]) -> None:
    """Publish `kvslice_info`, and each counter at zero. Every process of a server calls this."""
    is_first = not _info
    _info.update(version=__version__, device=device, options=",".join(options))
    if is_first:
        _serve_a_folder()
    _files(os.getpid())


def announce(device: str, setup: str) -> None:
    """Say that a backend of ours serves the model, in its one start-up line and in the metrics."""
    log.info_once(f"active on {device}: {setup}")
    _files(os.getpid()).set(ACTIVE, 1, device=device, setup=setup)


def publish_layers(path: str, by_reason: Mapping[str, int]) -> None:
    for reason, count in by_reason.items():
        _files(os.getpid()).set(LAYERS, count, path=path, reason=reason)


def publish_decode_times(layers: str, microseconds: Mapping[str, float]) -> None:
    for kernel, time in microseconds.items():
        _files(os.getpid()).set(DECODE_STEP, time / 1e6, layers=layers, kernel=kernel)


def counts() -> bool:
    """Whether a step of real requests is running, and this rank is the one that counts it."""
    return _step is not None


def count(path: str, tokens: int, reason: str = "", *, layers: Hashable = None) -> None:
    """Say which path takes some of this step's query tokens. It does nothing unless `counts()`.

    Tokens that no path reports count as `stock`. Where groups of layers differ, each reports
    all the tokens under its own `layers`, and a token counts once: as ours if any group took it.
    """
    if _step is not None:
        _step.append((layers, path, reason, tokens))


def count_kv_tokens(attended: int, read: int) -> None:
    files = _files(os.getpid())
    files.add(KV_TOKENS, attended, kind="attended")
    files.add(KV_TOKENS, read, kind="read")


def after_each_step(callback: Callable[[], None]) -> None:
    """Call it after each step on the counting rank, also the empty one after the last request."""
    _after_step.append(callback)


def on_flush(callback: Callable[[], None]) -> None:
    _on_flush.append(callback)


def flush() -> None:
    """Publish what is still on the device. This waits for the work that is queued there."""
    for callback in _on_flush:
        callback()


@contextmanager
def step(tokens: int, other_reason: str) -> Iterator[None]:
    """Count one step of the scheduler's, which has `tokens` query tokens."""
    global _step
    reports: list[_Report] = []
    _step = reports if tokens else None
    try:
        yield
    finally:
        _step = None
    files = _files(os.getpid())
    for (path, reason), amount in _merged(reports, tokens, other_reason):
        files.add(ATTENTION_TOKENS, amount, path=path, reason=reason)
    for callback in _after_step:
        callback()


def _merged(
    reports: list[_Report], tokens: int, other_reason: str
) -> Iterator[tuple[tuple[str, str], int]]:
    """Exactly `tokens`: the most that any group gave each path, then the best group's reasons."""
    if len(reports) == 1:  # as in most steps, where the host's time matters most
        _, path, reason, amount = reports[0]
        if amount >= tokens:
            yield (path, reason), tokens
            return
    tallies: defaultdict[Hashable, _Tally] = defaultdict(Counter)
    for layers, path, reason, amount in reports:
        tallies[layers][path, reason] += amount
    ours: _Tally = Counter()
    for tally in tallies.values():
        ours |= Counter({key: amount for key, amount in tally.items() if key[0] != STOCK})
    stocks = ([(key, n) for key, n in each.items() if key[0] == STOCK] for each in tallies.values())
    stock = min(stocks, key=lambda entries: sum(n for _, n in entries), default=[])
    for key, amount in (*ours.items(), *stock, ((STOCK, other_reason), tokens)):
        if amount := min(amount, tokens):
            tokens -= amount
            yield key, amount


def read() -> dict[str, list[tuple[dict[str, str], float]]]:
    """Each metric's labels and values so far, for an engine with no server, such as `vllm.LLM`."""
    from prometheus_client.multiprocess import MultiProcessCollector

    flush()  # An engine in this process may run no step after its last request.
    folder = settings.metrics_folder()
    files = [str(path) for path in Path(folder).glob("*_kvslice-*.db")] if folder else []
    found: dict[str, list[tuple[dict[str, str], float]]] = {name: [] for name in _HELP}
    for family in MultiProcessCollector.merge(files):
        for sample in family.samples:
            found[sample.name].append((sample.labels, sample.value))
    return found


def _serve_a_folder() -> None:
    """vLLM starts its own processes with multiprocessing, and those share their parent's folder.

    Any other process is a new server, even if a program that has a folder has started it.
    """
    from prometheus_client import REGISTRY
    from prometheus_client.multiprocess import MultiProcessCollector

    folder = settings.metrics_folder(ours_only=True)
    if not (multiprocessing.parent_process() and folder and temporary_folders.join(folder)):
        try:
            folder = temporary_folders.make("kvslice-metrics-")
        except OSError as error:
            settings.set_metrics_folder(None)
            log.warning_once(f"the metrics are off, because there is no temporary folder: {error}")
            return
        settings.set_metrics_folder(folder)
    MultiProcessCollector(REGISTRY, folder)


class _Files:
    """One process's values. A write is a store to mapped memory, so it never waits."""

    def __init__(self) -> None:
        self.totals: Counter[tuple[str, ...]] = Counter()
        self.gauges = self.counters = None
        if not _info or (folder := settings.metrics_folder()) is None:
            return
        try:
            self.gauges, self.counters = _open(folder, "gauge_max"), _open(folder, "counter")
        except OSError as error:
            log.warning_once(f"the metrics are off, because {folder} cannot be written: {error}")
            return
        self.set(INFO, 1, **_info)
        for path in (DECODE, SLICE):
            self.add(ATTENTION_TOKENS, 0, path=path, reason="")
        for kind in ("attended", "read"):
            self.add(KV_TOKENS, 0, kind=kind)

    def set(self, name: str, value: float, **labels: str) -> None:
        """Where processes differ, a scrape gets the largest value."""
        if self.gauges is not None:
            self.gauges.write_value(_key(name, **labels), value, 0)

    def add(self, name: str, amount: int, **labels: str) -> None:
        if self.counters is not None:
            series = (name, *labels.values())
            self.totals[series] += amount
            self.counters.write_value(_key(name, **labels), self.totals[series], 0)


@cache
def _files(pid: int) -> _Files:
    """A forked worker must not write to its parent's."""
    return _Files()


def _open(folder: str, kind: str) -> Any:
    from prometheus_client.mmap_dict import MmapedDict

    path = Path(folder, f"{kind}_kvslice-{uuid.uuid4().hex}.new")
    values = MmapedDict(str(path))
    path.rename(path.with_suffix(".db"))  # Only now may a scrape find it: it was empty before.
    return values


@cache
def _key(name: str, **labels: str) -> str:
    from prometheus_client.mmap_dict import mmap_key

    family = name.removesuffix("_total")
    return mmap_key(family, name, list(labels), list(labels.values()), _HELP[name])
