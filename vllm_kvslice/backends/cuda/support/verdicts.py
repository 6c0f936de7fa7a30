"""This module decides which of our paths serve a kind of layer, and says why the others do not.

There are three paths: the cache write, decode attention and sliced prefill. Fusion builds on the
write, and prefix sharing on decode attention, so users get five verdicts. The router, the log, the
metrics, `kvslice check` and `kvslice explain` all read these verdicts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from vllm_kvslice import limits
from vllm_kvslice import settings as env
from vllm_kvslice.backends.cuda.support import features as has
from vllm_kvslice.backends.cuda.support.features import Engine, Feature, LayerKind, Reason
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.settings import Settings

WRITE, FUSION, DECODE, SHARE, SLICE = "write", "fusion", "decode", "share", "slice"
TITLES = {
    WRITE: "the cache write",
    FUSION: "the fused write",
    DECODE: "decode attention",
    SHARE: "prefix sharing",
    SLICE: "sliced prefill",
}
# These four paths are opt-in, each by its own variable, because they change rounding.
VARIABLES = {FUSION: env.FUSE, DECODE: env.DECODE, SHARE: env.SHARE, SLICE: env.PREFILL}
_DEPENDS_ON = {FUSION: WRITE, SHARE: DECODE}
OFF, NO_WRITE = "off", "no_write"  # Start-up does not warn of verdicts with these labels.
PAGED_LAYOUT = Reason("paged_layout", "it needs the flash layout")
_MIN_HEAD_BESIDE_FLASH_4 = 256  # On smaller fp8 heads, FlashAttention 4 beats the sliced prefill.

# Each row gives some paths, and the features that those paths support. Any other feature sends the
# work to vLLM, even one that a later release adds.
_TABLE = {
    (WRITE, FUSION, DECODE, SLICE): (
        *(has.SPECULATION, has.SOFT_CAP, has.MULTIMODAL_MASK, has.FAST_PREFILL),
        *(has.FLASH_4_FP8, has.TRITON_FP8_WRITE),
    ),
    (WRITE, FUSION, DECODE): (
        *(has.FLASH_2, has.FLASH_4, has.TRITON, has.FLASHINFER),
        *(has.DRAFT, has.WINDOW, has.SINKS),
    ),
    (WRITE, FUSION): (
        *(has.ADAPTIVE_VERIFICATION, has.MICRO_BATCHING, has.OWN_MASK, has.ALIBI),
        *(has.CHUNK_LOOKBACK, has.OUTPUT_QUANTIZATION, has.DERIVED_BUILDER, has.LARGE_CAP),
    ),
    # After a fused write the rotated keys exist only in the cache, but context parallelism reads
    # attention's `key` argument. And the order of the fused norm's sum depends on the batch's size.
    (WRITE,): (
        *(has.CONTEXT_PARALLELISM, has.BATCH_INVARIANCE, has.CROSS_ATTENTION),
        *(has.FLOAT32, has.DERIVED_IMPL),
    ),
    (DECODE, SLICE): (has.SHARED_CACHE,),
}
_PATHS_WITH = {feature: paths for paths, features in _TABLE.items() for feature in features}
# With these features, our paths leave some steps to vLLM, which cannot read a compact cache.
_NEED_VLLM = (has.MULTIMODAL_MASK, has.FAST_PREFILL)


class Verdict(NamedTuple):
    active: bool | None  # This is None if the answer is known only once a server starts.
    reason: str
    label: str = ""
    caveat: str | None = None  # This says what an active path still leaves out.


def options(settings: Settings) -> list[str]:
    """Return the options that these settings switch on."""
    is_on = settings.fuse, settings.decode, settings.share, not settings.cuda_prefill(1).off_because
    return [name for name, wanted in zip(VARIABLES, is_on, strict=True) if wanted]


@dataclass(frozen=True)
class Support:
    """This value holds the verdicts on one kind of layer. A start-up check derives a new one."""

    settings: Settings
    engine: Engine
    kind: LayerKind
    refusals: tuple[tuple[str, Reason], ...] = ()  # Start-up switched these paths off.
    mixed_graphs: str | None = None  # This setting puts steps with prefills into full CUDA graphs.

    @cached_property
    def slicing(self) -> Slicing:
        return Slicing.of(self.settings, self.engine, self.kind)

    @cached_property
    def verdicts(self) -> Mapping[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        for path in TITLES:
            reason = self._refusal(path, verdicts)
            verdicts[path] = Verdict(False, reason.text, reason.label) if reason else self._on(path)
        return MappingProxyType(verdicts)

    def allows(self, path: str) -> bool:
        return self.verdicts[path].active is not False

    def without(self, path: str, reason: Reason) -> "Support":
        """Return these verdicts with a path switched off. An earlier reason takes precedence."""
        return replace(self, refusals=(*self.refusals, (path, reason)))

    def with_features(self, features: Iterable[Feature]) -> "Support":
        """Return these verdicts for attention, given features that only a metadata builder sees."""
        refusals = (
            (path, feature.unsupported)
            for feature in features
            for path in (DECODE, SLICE)
            if not self._supports(path, feature)
        )
        return replace(self, refusals=(*self.refusals, *refusals))

    def unserved(self) -> str | None:
        """Return why nothing could serve these layers: vLLM cannot read them, and a path is off."""
        needed = () if self.kind.format.vllm_can_read else (WRITE, DECODE, SLICE)
        verdicts = (self.verdicts[path] for path in needed)
        return next((v.reason for v in verdicts if not v.active and v.label != NO_WRITE), None)

    def _supports(self, path: str, feature: Feature) -> bool:
        is_compact = not self.kind.format.vllm_can_read
        if is_compact and path in (DECODE, SLICE) and feature in _NEED_VLLM:
            return False
        # Sliced prefill can do all that decode attention can. It leaves windows, sinks and drafts
        # to vLLM only because it would gain nothing there.
        is_like_decode = path == SHARE or (path == SLICE and is_compact)
        return (DECODE if is_like_decode else path) in _PATHS_WITH.get(feature, ())

    def _refusal(self, path: str, earlier: Mapping[str, Verdict]) -> Reason | None:
        settings, features = self.settings, self.engine.features + self.kind.features
        if path == WRITE and {has.ENCODER, has.SHARED_CACHE} & set(features):
            return Reason(NO_WRITE, "the layer writes no cache")
        if not settings.enabled:
            return Reason(OFF, f"{env.ENABLED} is off")
        if path != WRITE and path not in options(settings):
            cause = settings.cuda_prefill(1).off_because if path == SLICE else None
            return Reason(OFF, cause or f"{VARIABLES[path]} is off")
        if path != WRITE and settings.layout != "flash":
            return PAGED_LAYOUT
        if (base := _DEPENDS_ON.get(path)) and earlier[base].active is False:
            return Reason(earlier[base].label, f"it needs {TITLES[base]}, which is inactive")
        reasons = [
            *(feature.unsupported for feature in features if not self._supports(path, feature)),
            _OBSTACLES[path](self),
            *(reason for refused, reason in self.refusals if refused == path),
        ]
        # vLLM may replay a mixed graph for any step that fits it, so vLLM's backend must serve all
        # of those steps.
        if self.mixed_graphs and path in (DECODE, SLICE):
            engine = self.engine
            decodes = engine.max_requests * engine.decode_len
            if (decodes if path == DECODE else engine.max_batched_tokens) <= engine.graph_tokens:
                reasons.append(Reason(has.MIXED_GRAPH.label, self._mixed_graphs_text))
        return next(filter(None, reasons), None)

    @property
    def _mixed_graphs_text(self) -> str:
        tokens = self.engine.graph_tokens
        return f"under {self.mixed_graphs}, vLLM attends in every step of up to {tokens} tokens"

    def _on(self, path: str) -> Verdict:
        engine, rules, caveats = self.engine, self.slicing, []
        reasons = {
            WRITE: f"our kernel writes the cache in the {self.settings.layout} layout",
            FUSION: "it runs if the traced model has RoPE right before attention",
            DECODE: f"it is on for requests with up to {engine.longest_decode} new tokens",
            SHARE: "decode attention reads a prefix that requests share only once",
            SLICE: f"it is on from {rules.threshold} tokens, in chunks of {rules.chunk_size}",
        }
        if not self.kind.format.vllm_can_read:
            reasons[WRITE] = f"our kernel writes the cache as {self.kind.format.name}"
            reasons[SLICE] = f"it dequantises up to {rules.workspace_tokens} keys at a time"
        elif path == SLICE:
            caveats.append(rules.caveat(engine.max_model_len))
        fits_a_graph = path == DECODE or (path == SLICE and rules.min_query <= engine.graph_tokens)
        if self.mixed_graphs and fits_a_graph:
            caveats.append(self._mixed_graphs_text)
        caveat = "; ".join(filter(None, caveats)) or None
        return Verdict(None if path == FUSION else True, reasons[path], caveat=caveat)


# Besides an unsupported feature, two things rule a path out: its kernel does not support one of the
# sizes, or no step would ever reach it.


def _write_obstacle(support: Support) -> Reason | None:
    if has.TRITON_FP8_WRITE in support.kind.features and not options(support.settings):
        return Reason(OFF, f"it rounds fp8 more exactly than Triton's, and so needs {env.FAST}=1")
    return None


def _fusion_obstacle(support: Support) -> Reason | None:
    size = support.kind.head_size
    if not limits.rope_fits(size, size):
        return Reason("head_shape", f"it does not support heads of size {size}")
    return support.engine.not_compiled


def _decode_obstacle(support: Support) -> Reason | None:
    engine, kind = support.engine, support.kind
    size, group = kind.head_size, kind.query_heads // kind.kv_heads
    if not limits.decode_fits(size, group) or size not in kind.format.head_sizes:
        return Reason(
            "head_shape", f"it does not support heads of size {size} in groups of {group}"
        )
    if size > limits.LONGEST_WIDE_HEAD and not limits.decode_fits(size, group * engine.decode_len):
        return Reason("long_drafts", f"it is slow for so many drafts on heads of size {size}")
    if kind.format.vllm_can_read:
        return None if engine.generates else Reason("pooling", "a pooling model has no decodes")
    if kind.format.recent_tokens and engine.decode_len >= (tile := kind.format.tile_tokens):
        excess = engine.decode_len - tile + 1
        return Reason("long_drafts", f"num_speculative_tokens must be at least {excess} lower")
    # A CUDA graph cannot hold a gather, so on a compact cache all of its decodes must fit one call.
    if engine.max_requests > limits.MAX_REQUESTS:
        return Reason("large_batch", f"it needs a --max-num-seqs of {limits.MAX_REQUESTS} or less")
    return None


def _share_obstacle(support: Support) -> Reason | None:
    if support.engine.caches_prefixes:
        return None
    return Reason("no_prefix_caching", "prefix caching is off, so requests share no blocks")


def _slice_obstacle(support: Support) -> Reason | None:
    engine, kind, rules = support.engine, support.kind, support.slicing
    if not kind.format.vllm_can_read:
        return None
    if has.FLASH_4_FP8 in kind.features and kind.head_size < _MIN_HEAD_BESIDE_FLASH_4:
        return Reason(has.FLASH_4.label, f"FlashAttention 4 is faster on heads of {kind.head_size}")
    if rules.threshold > engine.max_model_len:
        return Reason("short_prefill", f"no sequence can reach {rules.threshold} tokens")
    if rules.min_query > engine.max_batched_tokens:
        return Reason("short_prefill", f"no step can hold a query of {rules.min_query} tokens")
    if rules.threshold > rules.chunk_size and not rules.may_merge:
        return Reason("long_sequence", f"its threshold is above its chunk of {rules.chunk_size}")
    return None


_OBSTACLES = {
    WRITE: _write_obstacle,
    FUSION: _fusion_obstacle,
    DECODE: _decode_obstacle,
    SHARE: _share_obstacle,
    SLICE: _slice_obstacle,
}
