"""Workers record the plugin's Prometheus metrics here, and the front end serves them.

The processes share the values through prometheus_client's multiprocess files. These go in vLLM's
folder if it has one, as with several API servers. Otherwise they go in a folder of ours, which the
front end adds to its registry.

The files are written with the library's private `mmap_dict` module, because no public API fits.
`Counter` and `Gauge` write such files only if PROMETHEUS_MULTIPROC_DIR is set when the library is
first imported. vLLM can import it before plugins load, and setting the variable would also switch
vLLM's own metrics to multiprocess mode. A custom collector would not be served with several API
servers, where vLLM builds a new registry that reads only these files.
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
    ACTIVE: "Present once the plugin serves the model. The setup label says which parts run.",
    LAYERS: "CUDA attention layers, by path and why it is off. An empty reason means it is on.",
    DECODE_STEP: "One layer's decode time with no shared prefix, as measured at start-up.",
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
        _register_folder()
    _files(os.getpid())


def announce(device: str, setup: str) -> None:
    """Report in the log and in the metrics that one of our backends serves the model."""
    log.info_once(f"active on {device}: {setup}")
    _files(os.getpid()).set(ACTIVE, 1, device=device, setup=setup)


def publish_layers(path: str, by_reason: Mapping[str, int]) -> None:
    for reason, count in by_reason.items():
        _files(os.getpid()).set(LAYERS, count, path=path, reason=reason)


def publish_decode_times(layers: str, microseconds: Mapping[str, float]) -> None:
    for kernel, time in microseconds.items():
        _files(os.getpid()).set(DECODE_STEP, time / 1e6, layers=layers, kernel=kernel)


def counts() -> bool:
    """Return whether a step of real requests is running, and this rank counts its tokens."""
    return _step is not None


def count(path: str, tokens: int, reason: str = "", *, layers: Hashable = None) -> None:
    """Record which path serves some of this step's query tokens, if the step is being counted.

    Tokens that no path reports count as `stock`. If groups of layers take different paths, each
    group reports all the tokens under its own `layers`. A token still counts once, and counts as
    ours if any group took one of our paths.
    """
    if _step is not None:
        _step.append((layers, path, reason, tokens))


def count_kv_tokens(attended: int, read: int) -> None:
    files = _files(os.getpid())
    files.add(KV_TOKENS, attended, kind="attended")
    files.add(KV_TOKENS, read, kind="read")


def after_each_step(callback: Callable[[], None]) -> None:
    """Call `callback` after each step on the counting rank, including empty steps."""
    _after_step.append(callback)


def on_flush(callback: Callable[[], None]) -> None:
    _on_flush.append(callback)


def flush() -> None:
    """Publish the counts that are still on the device. This waits for the device's queued work."""
    for callback in _on_flush:
        callback()


@contextmanager
def step(tokens: int, other_reason: str) -> Iterator[None]:
    """Count one scheduler step that has `tokens` query tokens."""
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
    """Divide exactly `tokens` tokens among the paths and reasons that the groups reported.

    Each of our paths gets the largest count that any group gave it. The remaining tokens take their
    reasons from the group that left the fewest to stock vLLM.
    """
    if len(reports) == 1:  # Most steps have one report, and this shortcut saves host time.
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
    """Return each metric's labels and values, for an engine with no server, such as `vllm.LLM`."""
    from prometheus_client.multiprocess import MultiProcessCollector

    flush()  # An engine in this process may run no step after its last request.
    folder = settings.metrics_folder()
    files = [str(path) for path in Path(folder).glob("*_kvslice-*.db")] if folder else []
    found: dict[str, list[tuple[dict[str, str], float]]] = {name: [] for name in _HELP}
    for family in MultiProcessCollector.merge(files):
        for sample in family.samples:
            found[sample.name].append((sample.labels, sample.value))
    return found


def _register_folder() -> None:
    """Create or join the server's metrics folder, and add it to Prometheus's registry.

    vLLM starts its workers with multiprocessing, and they join their parent's folder. Any other
    process is a new server and gets a new folder, even if it inherited one in its environment.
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
    """These files hold one process's values. They are memory-mapped, so a write never blocks."""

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
        """Set a gauge. If processes disagree, a scrape returns the largest value."""
        if self.gauges is not None:
            self.gauges.write_value(_key(name, **labels), value, 0)

    def add(self, name: str, amount: int, **labels: str) -> None:
        if self.counters is not None:
            series = (name, *labels.values())
            self.totals[series] += amount
            self.counters.write_value(_key(name, **labels), self.totals[series], 0)


@cache
def _files(pid: int) -> _Files:
    """Return this process's files. Caching by pid keeps a forked worker out of its parent's."""
    return _Files()


def _open(folder: str, kind: str) -> Any:
    from prometheus_client.mmap_dict import MmapedDict

    path = Path(folder, f"{kind}_kvslice-{uuid.uuid4().hex}.new")
    values = MmapedDict(str(path))
    # A scrape fails on an empty .db file, so the file gets that suffix only now.
    path.rename(path.with_suffix(".db"))
    return values


@cache
def _key(name: str, **labels: str) -> str:
    from prometheus_client.mmap_dict import mmap_key

    family = name.removesuffix("_total")
    return mmap_key(family, name, list(labels), list(labels.values()), _HELP[name])
