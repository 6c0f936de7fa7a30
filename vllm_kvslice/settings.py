"""This module reads the environment into one frozen, validated value.

No other module reads `os.environ`.
"""

import difflib
import os
import re
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from vllm_kvslice import log

ENABLED = "VLLM_KVSLICE_ENABLED"
LAYOUT = "VLLM_KVSLICE_LAYOUT"
FAST = "VLLM_KVSLICE_FAST"
FUSE = "VLLM_KVSLICE_FUSE"
DECODE = "VLLM_KVSLICE_DECODE"
SHARE = "VLLM_KVSLICE_SHARE"
PREFILL = "VLLM_KVSLICE_PREFILL"
PREFILL_THRESHOLD = "VLLM_KVSLICE_PREFILL_THRESHOLD"
PREFILL_CHUNK_SIZE = "VLLM_KVSLICE_PREFILL_CHUNK_SIZE"
CAUSAL_TILES = "VLLM_KVSLICE_CAUSAL_TILES"
FINE_DIAGONAL = "VLLM_KVSLICE_FINE_DIAGONAL"
CPU = "VLLM_KVSLICE_CPU"
SLICE_ENABLED = "VLLM_HPU_FSDPA_SLICE_ENABLED"
SLICE_THRESHOLD = "VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD"
SLICE_CHUNK_SIZE = "VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE"
SLICE_GRAPH_BREAKS = "VLLM_HPU_FSDPA_SLICE_WITH_GRAPH_BREAKS"
STRATEGY = "VLLM_BUCKETING_STRATEGY"

# This is not a setting. Its value differs in each run, so with the prefix `VLLM_` it would change
# vLLM's compile-cache key every time.
_METRICS_FOLDER = "KVSLICE_METRICS_FOLDER"
_OUR_PREFIXES = ("VLLM_KVSLICE_", "VLLM_HPU_FSDPA_SLICE_")
_CHUNK_MULTIPLE = 1024
_MAX_DEFAULT_THRESHOLD = 8192

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")
_NUMBER = re.compile(r"([+-]?[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?)([kKmM]?)")
_LONGEST_NUMBER = 24
_SUFFIXES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class SettingsError(ValueError):
    """A variable holds a value that it cannot take."""


@dataclass(frozen=True)
class _Kind:
    allowed: str
    parse: Callable[[str], Any]  # This returns None for a value that is not allowed.


def _parse_flag(text: str) -> bool | None:
    if text.lower() in _TRUE + _FALSE:
        return text.lower() in _TRUE
    return {1: True, 0: False, None: None}.get(parse_number(text))


def _choice(*names: str) -> _Kind:
    return _Kind(" or ".join(names), lambda text: text.lower() if text.lower() in names else None)


def parse_number(text: str) -> int | None:
    """Parse a whole number as vLLM's flags do (`8_192`, `4096.0`, `8K`, `8k`), or return None."""
    match = _NUMBER.fullmatch(text)
    if not match or len(text) > _LONGEST_NUMBER:
        return None
    value = Fraction(match[1].replace("_", "")) * _SUFFIXES[match[2]]
    return int(value) if value.denominator == 1 else None


def _integer(low: int | None = None, high: int | None = None) -> _Kind:
    def parse(text: str) -> int | None:
        value = parse_number(text)
        if value is None or (low is not None and value < low):
            return None
        return None if high is not None and value > high else value

    if high is not None:
        return _Kind(f"a whole number from {low} to {high}", parse)
    bound = "" if low is None else f" of {low} or more"
    return _Kind(f"a whole number{bound}, such as 4096, 8K (8192) or 8k (8000)", parse)


_FLAG = _Kind("1, true, yes or on; 0, false, no or off", _parse_flag)
_BUCKET_FIELDS = {
    "min": _integer(0),
    "step": _integer(1),
    "max": _integer(0),
    "pad_max": _integer(0),
    "pad_percent": _integer(0, 50),
}


def bucket_variable(dimension: str, name: str) -> str:
    return f"VLLM_PROMPT_{dimension}_BUCKET_{name}".upper()


_KINDS = {
    ENABLED: _FLAG,
    LAYOUT: _choice("flash", "paged"),
    FAST: _FLAG,
    FUSE: _FLAG,
    DECODE: _FLAG,
    SHARE: _FLAG,
    PREFILL: _FLAG,
    PREFILL_THRESHOLD: _integer(),
    PREFILL_CHUNK_SIZE: _integer(1),
    CAUSAL_TILES: _FLAG,
    FINE_DIAGONAL: _FLAG,
    CPU: _FLAG,
    SLICE_ENABLED: _FLAG,
    SLICE_THRESHOLD: _integer(),
    SLICE_CHUNK_SIZE: _integer(1),
    SLICE_GRAPH_BREAKS: _FLAG,
    STRATEGY: _choice("exp", "lin", "pad"),
    **{
        bucket_variable(dimension, name): kind
        # `seq` is vllm-gaudi's older name for `query`.
        for dimension in ("query", "seq", "ctx", "bs")
        for name, kind in _BUCKET_FIELDS.items()
    },
}
VARIABLES = tuple(_KINDS)


@dataclass(frozen=True)
class SliceSettings:
    """These are the four slice variables, with their defaults filled in."""

    enabled: bool
    threshold: int
    chunk_size: int
    graph_breaks: bool


@dataclass(frozen=True)
class CudaPrefill:
    """These are the settings of sliced prefill on CUDA, from whichever variables gave them."""

    threshold: int
    chunk_size: int | None  # The default depends on the layer.
    off_because: str | None


@dataclass(frozen=True)
class BucketOverrides:
    """These are one dimension's `VLLM_PROMPT_*_BUCKET_*` values. An unset one is None."""

    min: int | None = None
    step: int | None = None
    max: int | None = None
    pad_max: int | None = None
    pad_percent: int | None = None


@dataclass(frozen=True)
class GaudiMode:
    """These settings of vllm-gaudi and of its PyTorch bridge affect slicing."""

    lazy: bool = False
    bucketing: bool = True
    merged_prefill: bool = False
    fused_sdpa: bool = True
    bucket_file: bool = False
    full_warmup: bool = False  # After a full warm-up, torch.compile skips most of its guards.
    strategy_override: str | None = None  # VLLM_EXPONENTIAL_BUCKETING overrides the strategy.
    window_kernel: bool = False  # With it, vllm-gaudi drops some buckets that have no context.


@dataclass(frozen=True)
class Settings:
    """These are the user's settings. None stands for a default that depends on the engine."""

    enabled: bool = True
    layout: str = "flash"
    fuse: bool = False
    causal_tiles: bool = False
    cpu: bool = False
    strategy: str | None = None
    slice_enabled: bool | None = None
    slice_threshold: int | None = None
    slice_chunk_size: int | None = None
    slice_graph_breaks: bool | None = None
    query_buckets: BucketOverrides = field(default_factory=BucketOverrides)
    context_buckets: BucketOverrides = field(default_factory=BucketOverrides)
    decode: bool = False
    fine_diagonal: bool = True
    batch_buckets: BucketOverrides = field(default_factory=BucketOverrides)
    fast: bool = False  # `fuse`, `decode` and `share` already include its effect.
    share: bool = False
    # This is true if decode attention's own variable is on, which keeps it on even where it is
    # slower.
    forces_decode: bool = False
    # These three apply only to CUDA, where they override the slice variables.
    prefill: bool | None = None
    prefill_threshold: int | None = None
    prefill_chunk_size: int | None = None

    def slicing(self, max_num_batched_tokens: int, *, lazy_mode: bool = False) -> SliceSettings:
        """Return the slice variables for an engine on Gaudi or the CPU, with their defaults."""
        threshold = _first_set(
            self.slice_threshold, min(max_num_batched_tokens, _MAX_DEFAULT_THRESHOLD)
        )
        if self.slice_graph_breaks and not lazy_mode:
            log.warning_once(f"{SLICE_GRAPH_BREAKS} is ignored: it needs Gaudi's lazy mode")
        wanted = _first_set(self.slice_enabled, self.strategy == "pad")
        return SliceSettings(
            enabled=self.enabled and wanted and threshold > 0,
            threshold=threshold,
            chunk_size=_whole_chunks(self.slice_chunk_size or max(threshold // 2, 1)),
            graph_breaks=lazy_mode and self.slice_graph_breaks is not False,
        )

    def cuda_prefill(self, max_num_batched_tokens: int) -> CudaPrefill:
        """Return CUDA's settings. Where one of its own variables is unset, Gaudi's applies."""
        inherited = self.slicing(max_num_batched_tokens).threshold
        threshold = _first_set(self.prefill_threshold, inherited)
        chunk_size = self.prefill_chunk_size or self.slice_chunk_size
        off_because = None
        if threshold <= 0:
            variable = SLICE_THRESHOLD if self.prefill_threshold is None else PREFILL_THRESHOLD
            off_because = f"{variable} is {threshold}"
        elif not _first_set(self.prefill, self.slice_enabled, self.fast or self.strategy == "pad"):
            is_inherited = self.prefill is None and self.slice_enabled is False
            off_because = f"{SLICE_ENABLED if is_inherited else PREFILL} is off"
        return CudaPrefill(threshold, chunk_size and _whole_chunks(chunk_size), off_because)


def _first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _whole_chunks(tokens: int) -> int:
    return -(-tokens // _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE


def read(name: str, environ: Mapping[str, str] = os.environ) -> Any:
    """Return the parsed value of one of `VARIABLES`, or None if it is unset or empty."""
    raw = environ.get(name, "")
    text = raw.strip()
    while len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    if not text:
        return None
    kind = _KINDS[name]
    value = kind.parse(text)
    if value is None:
        raise SettingsError(f"{name}={raw!r} is not valid. Allowed: {kind.allowed}.")
    return value


def for_compact_cache() -> Settings:
    """Return the settings for compact layers, whose options default to on.

    Such a cache changes rounding anyway. Only our attention can read it, so that is always on.
    """
    fast = "0" if read(FAST) is False else "1"
    return load({**os.environ, FAST: fast, DECODE: "1", PREFILL: "1", PREFILL_THRESHOLD: "1"})


def load(environ: Mapping[str, str] = os.environ) -> Settings:
    """Read every variable. If the plugin is switched off, no other value is even validated."""
    if read(ENABLED, environ) is False:
        return Settings(enabled=False)
    _warn_of_misspellings(environ)

    def buckets(dimension: str) -> dict[str, int]:
        values = {name: read(bucket_variable(dimension, name), environ) for name in _BUCKET_FIELDS}
        return {name: value for name, value in values.items() if value is not None}

    def flag(name: str, default: bool) -> bool:
        value = read(name, environ)
        return default if value is None else value

    fast = flag(FAST, False)
    fuse = flag(FUSE, fast)
    decode = flag(DECODE, fast or fuse)
    return Settings(
        layout=read(LAYOUT, environ) or "flash",
        fuse=fuse,
        decode=decode,
        fast=fast,
        share=flag(SHARE, decode),
        forces_decode=flag(DECODE, False),
        prefill=read(PREFILL, environ),
        prefill_threshold=read(PREFILL_THRESHOLD, environ),
        prefill_chunk_size=read(PREFILL_CHUNK_SIZE, environ),
        causal_tiles=bool(read(CAUSAL_TILES, environ)),
        cpu=bool(read(CPU, environ)),
        strategy=read(STRATEGY, environ),
        slice_enabled=read(SLICE_ENABLED, environ),
        slice_threshold=read(SLICE_THRESHOLD, environ),
        slice_chunk_size=read(SLICE_CHUNK_SIZE, environ),
        slice_graph_breaks=read(SLICE_GRAPH_BREAKS, environ),
        query_buckets=BucketOverrides(**buckets("seq") | buckets("query")),
        context_buckets=BucketOverrides(**buckets("ctx")),
        fine_diagonal=read(FINE_DIAGONAL, environ) is not False,
        batch_buckets=BucketOverrides(**buckets("bs")),
    )


def gaudi_mode(environ: Mapping[str, str] = os.environ) -> GaudiMode:
    """Predict vllm-gaudi's settings from the environment. In a server, ask vllm-gaudi instead."""

    def flag(name: str, default: bool) -> bool:
        # vllm-gaudi reads anything but a word for true as false.
        return environ[name].lower() in _TRUE if name in environ else default

    exponential = "VLLM_EXPONENTIAL_BUCKETING"
    override = "exp" if flag(exponential, False) else "lin"
    return GaudiMode(
        lazy=environ.get("PT_HPU_LAZY_MODE", "0").strip() in ("1", "2"),
        bucketing=flag("VLLM_ENABLE_BUCKETING", True),
        merged_prefill=flag("VLLM_MERGED_PREFILL", False),
        fused_sdpa=flag("VLLM_PROMPT_USE_FUSEDSDPA", True)
        and not flag("VLLM_PROMPT_USE_FLEX_ATTENTION", False),
        bucket_file=bool(environ.get("VLLM_BUCKETING_FROM_FILE")),
        full_warmup=environ.get("VLLM_FULL_WARMUP", "").strip().lower() in ("1", "true"),
        strategy_override=override if exponential in environ else None,
        window_kernel=flag("PT_HPU_SDPA_QKV_SLICE_MODE_FWD", False),
    )


def allowed_plugins(environ: Mapping[str, str] = os.environ) -> list[str] | None:
    """Return the entry points that `VLLM_PLUGINS` allows, or None if vLLM loads them all."""
    return environ["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in environ else None


def metrics_folder(environ: Mapping[str, str] = os.environ, ours_only: bool = False) -> str | None:
    """Return the folder for the metrics' files. If Prometheus's is set, vLLM serves only that."""
    shared = None if ours_only else environ.get("PROMETHEUS_MULTIPROC_DIR")
    return shared or environ.get(_METRICS_FOLDER) or None


def set_metrics_folder(folder: str | None) -> None:
    """Pass a folder on to the processes that this one starts."""
    os.environ[_METRICS_FOLDER] = folder or ""


def given(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Return those of `VARIABLES` that are set."""
    return [name for name in VARIABLES if name in environ]


def normalize_environment(
    environ: MutableMapping[str, str] = os.environ, strict: bool = True
) -> None:
    """Rewrite each variable in its plainest form, for the other programs that read it.

    Unless `strict` is set, a value that we cannot parse is left unchanged for them.
    """
    for name in VARIABLES:
        try:
            value = read(name, environ)
        except SettingsError:
            if strict:
                raise
            continue
        if value is None:
            environ.pop(name, None)
        else:
            environ[name] = str(int(value) if isinstance(value, bool) else value)


def child_environment(overrides: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment with `overrides` applied, for a program that we start."""
    return {**os.environ, **overrides}


def _warn_of_misspellings(environ: Mapping[str, str]) -> None:
    for name in environ:
        if name.upper().startswith(_OUR_PREFIXES) and name not in _KINDS:
            (nearest,) = difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0)
            log.warning_once(f"{name} is not a setting and is ignored. Did you mean {nearest}?")
