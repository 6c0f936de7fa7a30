"""Versions, settings, and the paths that a server in this environment would take."""

import platform
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from typing import Any

from vllm_kvslice import __version__, backends, ops, settings
from vllm_kvslice.backends.cuda.batch import DEFAULT_CHUNK_SIZE
from vllm_kvslice.check.outcome import without_home
from vllm_kvslice.settings import Settings, SliceSettings
from vllm_kvslice.slicing.buckets import pad_ladder
from vllm_kvslice.slicing.policy import resolve

_PACKAGES = ("torch", "vllm", "vllm-gaudi", "habana-torch-plugin", "neural-compressor-pt")
_ENTRY_POINT = "kvslice"
_ON_HOPPER = ", for layers on FlashAttention 3 (Hopper)"


@dataclass(frozen=True)
class Engine:
    """The limits that defaults depend on, as given to `vllm serve`."""

    block_size: int
    max_num_batched_tokens: int
    max_model_len: int


@dataclass(frozen=True)
class Path:
    name: str
    active: bool
    why: str


def versions() -> dict[str, str | None]:
    found = {"vllm-kvslice": __version__, "python": platform.python_version()}
    return found | {package: _version(package) for package in _PACKAGES}


def setting_rows(chosen: Settings, device: str, engine: Engine) -> list[dict[str, Any]]:
    """Each variable's value in effect and its source. No other variable is ever reported."""
    slicing, _ = _slicing(chosen, device, engine)
    ladder = pad_ladder(chosen, **asdict(engine))
    values = {
        settings.ENABLED: chosen.enabled,
        settings.LAYOUT: chosen.layout,
        settings.FUSE: chosen.fuse,
        settings.DECODE: chosen.decode,
        settings.CAUSAL_TILES: chosen.causal_tiles,
        settings.FINE_DIAGONAL: chosen.fine_diagonal,
        settings.CPU: chosen.cpu,
        settings.SLICE_ENABLED: slicing.enabled,
        settings.SLICE_THRESHOLD: slicing.threshold,
        settings.SLICE_CHUNK_SIZE: slicing.chunk_size,
        settings.SLICE_GRAPH_BREAKS: slicing.graph_breaks,
        settings.STRATEGY: chosen.strategy,
    }
    for dimension, bucket_range in (("query", ladder.query_range), ("ctx", ladder.context_range)):
        for field, value in asdict(bucket_range).items():
            values[settings.bucket_variable(dimension, field)] = value
    rows = []
    for name, value in values.items():
        judged = chosen.enabled or name == settings.ENABLED
        given = settings.read(name) if judged else None
        if given is None and judged and "_QUERY_" in name:
            given = settings.read(name.replace("_QUERY_", "_SEQ_"))
        source = "default" if given is None else "environment"
        if given is not None and given != value:
            source = f"environment, which gave {given}"
        rows.append({"name": name, "value": value, "source": source if judged else "not read"})
    return rows


def paths(chosen: Settings, device: str, engine: Engine) -> list[Path]:
    obstacle = _obstacle(chosen, device)
    if obstacle is not None:
        return [Path("plugin", False, obstacle)]
    tested = backends.is_supported()
    found = [
        Path("plugin", True, f"this vLLM is {'inside' if tested else 'OUTSIDE'} the tested range")
    ]
    if chosen.cpu:
        device = "cpu"
        found.append(Path("CPU platform", True, f"{settings.CPU} is on"))
    elif device == "cuda":
        loaded, reason = ops.extension_status()
        why = f"the {chosen.layout} layout, wherever vLLM would pick FlashAttention"
        found.append(Path("cache write", loaded, why if loaded else without_home(reason)))
        if not loaded:
            return found
        decode = settings.FUSE if settings.read(settings.DECODE) is None else settings.DECODE
        for name, variable, is_on, where in (
            ("fused write", settings.FUSE, chosen.fuse, ""),
            ("decode attention", decode, chosen.decode, _ON_HOPPER),
        ):
            why = f"{variable} is on{where}" if is_on else f"{variable} is off"
            if is_on and chosen.layout != "flash":
                why = "it needs the flash layout"
            found.append(Path(name, is_on and chosen.layout == "flash", why))
    else:
        found.append(Path("cache write", False, "on Gaudi, vllm-gaudi writes the cache"))
    slicing, reason_off = _slicing(chosen, device, engine)
    why = f"from {slicing.threshold} tokens, in chunks of {slicing.chunk_size}"
    if device == "cuda":
        why += _ON_HOPPER
    return [*found, Path("sliced prefill", slicing.enabled, reason_off or why)]


def _slicing(chosen: Settings, device: str, engine: Engine) -> tuple[SliceSettings, str | None]:
    mode = settings.gaudi_mode() if device == "hpu" else settings.GaudiMode()
    slicing, reason = resolve(chosen, mode, engine.max_num_batched_tokens)
    if device == "cuda" and not chosen.cpu:
        slicing = chosen.slicing(
            engine.max_num_batched_tokens, default_chunk_size=DEFAULT_CHUNK_SIZE
        )
        if reason is None and chosen.layout != "flash":
            return replace(slicing, enabled=False), "it needs the flash layout"
    return slicing, reason


def _obstacle(chosen: Settings, device: str) -> str | None:
    allowed = settings.allowed_plugins()
    if not chosen.enabled:
        return f"{settings.ENABLED} is off"
    if _version("vllm") is None:
        return "vLLM is not installed"
    if not metadata.entry_points(group="vllm.general_plugins", name=_ENTRY_POINT):
        return "the package is importable but not installed, so vLLM cannot find it"
    if allowed is not None and _ENTRY_POINT not in allowed:
        return f"VLLM_PLUGINS does not name {_ENTRY_POINT}"
    if device == "cpu" and not chosen.cpu:
        return f"there is no accelerator, and {settings.CPU}=1 is not set"
    if device == "hpu" and not chosen.cpu and _version("vllm-gaudi") is None:
        return "vllm-gaudi is not installed"
    return None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
