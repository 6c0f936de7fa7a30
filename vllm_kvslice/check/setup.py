"""This module reports the versions, the settings, and the paths that a server here would take."""

import platform
from dataclasses import asdict, dataclass
from typing import Any

from vllm_kvslice import __version__, backends, ops
from vllm_kvslice import settings as env
from vllm_kvslice.backends.cuda.support.slicing import DEFAULT_CHUNK_SIZE
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, TITLES, Verdict
from vllm_kvslice.backends.hpu import known
from vllm_kvslice.check import model, plain_layer
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.check.outcome import without_home
from vllm_kvslice.settings import Settings, SliceSettings
from vllm_kvslice.slicing.buckets import pad_ladder
from vllm_kvslice.slicing.policy import resolve
from vllm_kvslice.tools import attachment

_PREFIX = "VLLM_KVSLICE_"
_PACKAGES = ("torch", "vllm", "vllm-gaudi", "habana-torch-plugin", "neural-compressor-pt")


@dataclass(frozen=True)
class Path:
    name: str
    active: bool
    why: str
    key: str = ""  # `--require` and `kvslice explain` call the path by this name.
    # For decode attention, this holds its `DecodeTimes`.
    microseconds: dict[str, Any] | None = None


def versions() -> dict[str, str | None]:
    found = {"vllm-kvslice": __version__, "python": platform.python_version()}
    return found | {package: attachment.version(package) for package in _PACKAGES}


def setting_rows(settings: Settings, device: str, flags: Flags) -> list[dict[str, Any]]:
    """Return each of our variables' effective value and source. No other variable is reported."""
    slicing, _ = _slicing(settings, device, flags)
    ladder = pad_ladder(
        settings, flags.block_size, flags.max_num_batched_tokens, flags.max_model_len
    )
    ours = (name for name in env.VARIABLES if name.startswith(_PREFIX))
    values = {
        **{name: getattr(settings, name.removeprefix(_PREFIX).lower()) for name in ours},
        env.SLICE_ENABLED: slicing.enabled,
        env.SLICE_THRESHOLD: slicing.threshold,
        env.SLICE_CHUNK_SIZE: slicing.chunk_size,
        env.SLICE_GRAPH_BREAKS: slicing.graph_breaks,
        env.STRATEGY: settings.strategy,
    }
    for dimension, bucket_range in (("query", ladder.query_range), ("ctx", ladder.context_range)):
        for field, value in asdict(bucket_range).items():
            values[env.bucket_variable(dimension, field)] = value
    rows = []
    for name, value in values.items():
        is_read = settings.enabled or name == env.ENABLED
        given = env.read(name) if is_read else None
        if given is None and is_read and "_QUERY_" in name:
            given = env.read(name.replace("_QUERY_", "_SEQ_"))
        source = "default" if given is None else "environment"
        if given is not None and given != value:
            source = f"environment, which gave {given}"
        rows.append({"name": name, "value": value, "source": source if is_read else "not read"})
    return rows


def kernels() -> dict[str, Any]:
    """Report whether the CUDA kernels load. This needs no GPU."""
    loaded, reason = ops.extension_status()
    return {
        "loaded": loaded,
        "why": without_home(reason),
        "architectures": ops.built_architectures(),
    }


def paths(
    settings: Settings,
    device: str,
    flags: Flags,
    is_timed: bool = False,
    layers: model.Layers | None = None,  # None stands for a plain layer with the flags' heads
) -> list[Path]:
    if obstacle := attachment.obstacle(settings, device):
        return [Path("plugin", False, without_home(obstacle), "plugin")]
    where = "inside" if backends.is_supported() else "OUTSIDE"
    release = f"this vLLM is {where} the tested range"
    if device == "hpu" and not settings.cpu and (warning := known.release_warning()):
        release += f". {warning}"
    found = [Path("plugin", True, release, "plugin")]
    if settings.cpu:
        device = "cpu"
        found.append(Path("CPU platform", True, f"{env.CPU} is on"))
    elif device == "cuda":
        try:
            return found + _cuda_paths(settings, flags, is_timed, layers)
        except (ImportError, AttributeError) as error:  # An untested release may lack a hook.
            why = without_home(f"this vLLM lacks a hook that the plugin needs ({error})")
            return [Path("plugin", False, why, "plugin")]
    else:
        found.append(Path("cache write", False, "on Gaudi, vllm-gaudi writes the cache", "write"))
    slicing, reason_off = _slicing(settings, device, flags)
    if layers is not None:
        verdicts, _ = model.judge(settings, flags, layers, is_timed=False)
        if not verdicts[SLICE].active:
            return [*found, Path("sliced prefill", False, verdicts[SLICE].reason, SLICE)]
    why = f"from {slicing.threshold} tokens, in chunks of {slicing.chunk_size}"
    return [*found, Path("sliced prefill", slicing.enabled, reason_off or why, "slice")]


def _cuda_paths(
    settings: Settings, flags: Flags, is_timed: bool, layers: model.Layers | None
) -> list[Path]:
    """Return a server's verdicts. A path counts as on if only a real start can tell."""
    try:
        if layers is None:
            verdicts, times = plain_layer.judge(settings, flags, is_timed)
        else:
            verdicts, times = model.judge(settings, flags, layers, is_timed)
    except ValueError as error:
        refused = Verdict(False, f"vLLM refuses such a layer: {' '.join(str(error).split())}")
        verdicts, times = dict.fromkeys(TITLES, refused), None
    return [
        Path(
            TITLES[name].removeprefix("the "),
            verdict.active is not False,
            without_home(verdict.reason),
            name,
            times._asdict() if times and name == DECODE else None,
        )
        for name, verdict in verdicts.items()
    ]


def _slicing(settings: Settings, device: str, flags: Flags) -> tuple[SliceSettings, str | None]:
    if device == "cuda" and not settings.cpu:
        asked = settings.cuda_prefill(flags.max_num_batched_tokens)
        is_on = not asked.off_because and settings.layout == "flash"
        chunk_size = asked.chunk_size or DEFAULT_CHUNK_SIZE
        return SliceSettings(is_on, asked.threshold, chunk_size, graph_breaks=False), None
    mode = env.gaudi_mode() if device == "hpu" else env.GaudiMode()
    return resolve(settings, mode, flags.max_num_batched_tokens)
