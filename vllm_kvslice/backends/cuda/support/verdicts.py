"""Which of our paths serve a kind of layer, and why the others do not.

There are three paths: the write, decode attention and sliced prefill. Fusion is a flag of the
first and sharing of the second, and users get a verdict on all five. The log, the metrics,
`kvslice check` and `kvslice explain` read these verdicts. Each path lists the features that it
supports, so any other feature sends the work to vLLM, even one that is new.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from vllm_kvslice import limits, settings
from vllm_kvslice.backends.cuda.support import features as has
from vllm_kvslice.backends.cuda.support import slicing
from vllm_kvslice.backends.cuda.support.features import Engine, Feature, LayerKind, Reason
from vllm_kvslice.backends.cuda.support.widening import Widening
from vllm_kvslice.settings import Settings

WRITE, FUSION, DECODE, SHARE, SLICE = "write", "fusion", "decode", "share", "slice"
TITLES = {
    WRITE: "the cache write",
    FUSION: "the fused write",
    DECODE: "decode attention",
    SHARE: "prefix sharing",
    SLICE: "sliced prefill",
}
# The options. Each changes rounding, so it needs a variable.
VARIABLES = {
    FUSION: settings.FUSE,
    DECODE: settings.DECODE,
    SHARE: settings.SHARE,
    SLICE: settings.PREFILL,
}
_FLAG_OF = {FUSION: WRITE, SHARE: DECODE}
OFF, NO_WRITE = "off", "no_write"  # Labels that are no cause for a warning.
PAGED_LAYOUT = Reason("paged_layout", "it needs the flash layout")

_EVERYWHERE = {
    *(has.SPECULATION, has.MULTIMODAL_MASK, has.SOFT_CAP, has.FAST_PREFILL),
    *(has.FP8_CACHE, has.FLASH_4_FP8, has.TRITON_FP8_WRITE),
}
_BESIDE_PREFILL = {
    *(has.FLASH_2, has.FLASH_4, has.TRITON, has.FLASHINFER),
    *(has.DRAFT, has.WINDOW, has.SINKS),
}
# The rotated keys exist only in the cache, so attention must not read its `key` argument, as it
# does under context parallelism. The order of the norm's sum depends on the batch's size.
_FUSIBLE = {
    *(has.ADAPTIVE_VERIFICATION, has.MICRO_BATCHING, has.OWN_MASK, has.ALIBI),
    *(has.CHUNK_LOOKBACK, has.OUTPUT_QUANTIZATION, has.DERIVED_BUILDER, has.LARGE_CAP),
}
_WRITABLE = {
    *(has.CONTEXT_PARALLELISM, has.BATCH_INVARIANCE, has.CROSS_ATTENTION),
    *(has.FLOAT32, has.DERIVED_IMPL),
}
_SUPPORTED = {
    WRITE: _EVERYWHERE | _BESIDE_PREFILL | _FUSIBLE | _WRITABLE,
    FUSION: _EVERYWHERE | _BESIDE_PREFILL | _FUSIBLE,
    DECODE: _EVERYWHERE | _BESIDE_PREFILL | {has.SHARED_CACHE},
    SLICE: _EVERYWHERE | {has.SHARED_CACHE},
}
_SUPPORTED[SHARE] = _SUPPORTED[DECODE]
# On a compact cache there is no backend to leave an image to, and the prefill is a wider one.
_ON_COMPACT = dict.fromkeys(
    (DECODE, SLICE), _SUPPORTED[DECODE] - {has.MULTIMODAL_MASK, has.FAST_PREFILL}
)


class Verdict(NamedTuple):
    active: bool | None  # None where only a start can tell
    reason: str
    label: str = ""
    caveat: str | None = None  # what an active path still leaves out


def options(chosen: Settings) -> list[str]:
    """The options that these settings switch on."""
    is_on = chosen.fuse, chosen.decode, chosen.share, slicing.resolve(chosen, 1).enabled
    return [name for name, wanted in zip(VARIABLES, is_on, strict=True) if wanted]


@dataclass(eq=False)
class Support:
    """The verdicts on one kind of layer. Start-up may still turn one from on to off."""

    chosen: Settings
    engine: Engine
    kind: LayerKind
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.slicing = slicing.Slicing.of(self.chosen, self.engine)
        for name in TITLES:
            reason = self._refusal(name)
            self.verdicts[name] = _off(reason) if reason else self._approval(name)

    def allows(self, name: str) -> bool:
        return self.verdicts[name].active is not False

    @cached_property
    def widening(self) -> Widening:
        """For a compact cache."""
        return Widening.of(self.engine, self.kind, self.chosen.prefill_chunk_size)

    def missing_path(self) -> str | None:
        """Why these layers cannot do without vLLM's kernels, as they must on a compact cache."""
        needed = (self.verdicts[name] for name in (WRITE, DECODE, SLICE))
        return next((v.reason for v in needed if not v.active and v.label != NO_WRITE), None)

    def _supports(self, name: str, feature: Feature) -> bool:
        return feature in (_SUPPORTED | _ON_COMPACT if self.kind.compact else _SUPPORTED)[name]

    def refuse(self, name: str, reason: Reason) -> None:
        """Switch a path off, and its flag with it. An earlier reason stands."""
        if self.allows(name):
            self.verdicts[name] = _off(reason)
            for flag in (flag for flag, path in _FLAG_OF.items() if path == name):
                self.refuse(flag, _needs(name, reason.label))

    def meet(self, features: Iterable[Feature]) -> None:
        """Take in features that only show once vLLM's metadata builders exist."""
        for feature in features:
            for name in (DECODE, SLICE):
                if not self._supports(name, feature):
                    self.refuse(name, feature.unsupported)

    def meet_mixed_graphs(self, cause: str) -> None:
        """Any step may replay a CUDA graph that has prefills, so all that fit one are vLLM's."""
        engine = self.engine
        text = f"under {cause}, vLLM attends in every step of up to {engine.graph_tokens} tokens"
        decodes = engine.max_requests * engine.decode_len
        for name, most_tokens in ((DECODE, decodes), (SLICE, engine.max_batched_tokens)):
            verdict = self.verdicts[name]
            if most_tokens <= engine.graph_tokens:
                self.refuse(name, Reason(has.MIXED_GRAPH.label, text))
            elif verdict.active and (
                name == DECODE or self.slicing.min_query <= engine.graph_tokens
            ):
                caveat = "; ".join(filter(None, (verdict.caveat, text)))
                self.verdicts[name] = verdict._replace(caveat=caveat)

    def _refusal(self, name: str) -> Reason | None:
        chosen, features = self.chosen, self.engine.features + self.kind.features
        if name == WRITE and {has.ENCODER, has.SHARED_CACHE} & set(features):
            return Reason(NO_WRITE, "the layer writes no cache")
        if not chosen.enabled:
            return Reason(OFF, f"{settings.ENABLED} is off")
        if name != WRITE and name not in options(chosen):
            return Reason(OFF, _switched_off(name, chosen))
        if name != WRITE and chosen.layout != "flash":
            return PAGED_LAYOUT
        if (path := _FLAG_OF.get(name)) and not self.allows(path):
            return _needs(path, self.verdicts[path].label)
        for feature in features:
            if not self._supports(name, feature):
                return feature.unsupported
        return _OBSTACLES[name](self)

    def _approval(self, name: str) -> Verdict:
        rules = self.slicing
        reasons = {
            WRITE: f"our kernel writes the cache in the {self.chosen.layout} layout",
            FUSION: "it runs if the traced model has RoPE right before attention",
            DECODE: f"it is on for requests with up to {self.engine.longest_decode} new tokens",
            SHARE: "decode attention reads a prefix that requests share only once",
            SLICE: f"it is on from {rules.threshold} tokens, in chunks of {rules.chunk_size}",
        }
        caveat = None
        if self.kind.compact:
            reasons[WRITE] = f"our kernel writes the cache as {self.kind.compact}"
            reasons[SLICE] = f"it widens up to {self.widening.tokens} keys at a time"
        elif name == SLICE:
            caveat = rules.caveat(self.engine.max_model_len)
        return Verdict(None if name == FUSION else True, reasons[name], caveat=caveat)


def _off(reason: Reason) -> Verdict:
    return Verdict(False, reason.text, reason.label)


def _needs(path: str, label: str) -> Reason:
    return Reason(label, f"it needs {TITLES[path]}, which is inactive")


def _switched_off(name: str, chosen: Settings) -> str:
    if name != SLICE:
        return f"{VARIABLES[name]} is off"
    threshold = slicing.resolve(chosen, 1).threshold
    if threshold <= 0:
        is_cudas = chosen.prefill_threshold is not None
        return (
            f"{settings.PREFILL_THRESHOLD if is_cudas else settings.SLICE_THRESHOLD} is {threshold}"
        )
    is_inherited = chosen.prefill is None and chosen.slice_enabled is False
    return f"{settings.SLICE_ENABLED if is_inherited else settings.PREFILL} is off"


# What rules each out besides a feature: a size that its kernel lacks, or work that never comes.


def _to_write(support: Support) -> Reason | None:
    if has.TRITON_FP8_WRITE in support.kind.features and not options(support.chosen):
        return Reason(
            OFF, f"it rounds fp8 more exactly than Triton's, and so needs {settings.FAST}=1"
        )
    return None


def _to_fusion(support: Support) -> Reason | None:
    size = support.kind.head_size
    if not limits.rope_fits(size, size):
        return Reason("head_shape", f"it does not support heads of size {size}")
    return support.engine.not_compiled


def _to_decode(support: Support) -> Reason | None:
    engine, kind = support.engine, support.kind
    size, group = kind.head_size, kind.query_heads // kind.kv_heads
    if not limits.decode_fits(size, group):
        return Reason(
            "head_shape", f"it does not support heads of size {size} in groups of {group}"
        )
    if size > limits.LONGEST_WIDE_HEAD and not limits.decode_fits(size, group * engine.decode_len):
        return Reason("long_drafts", f"it is slow for so many drafts on heads of size {size}")
    if kind.compact:  # It takes whatever it can of each step, and a CUDA graph's must all fit.
        if engine.max_requests > limits.MAX_REQUESTS:
            return Reason(
                "large_batch", f"it needs a --max-num-seqs of {limits.MAX_REQUESTS} or less"
            )
        return None
    return None if engine.generates else Reason("pooling", "a pooling model has no decodes")


def _to_sharing(support: Support) -> Reason | None:
    if support.engine.caches_prefixes:
        return None
    return Reason("no_prefix_caching", "prefix caching is off, so requests share no blocks")


def _to_slicing(support: Support) -> Reason | None:
    engine, kind, rules = support.engine, support.kind, support.slicing
    if kind.compact:
        return None
    if has.FLASH_4_FP8 in kind.features and kind.head_size < slicing.MIN_HEAD_BESIDE_FLASH_4:
        return Reason(has.FLASH_4.label, f"FlashAttention 4 is faster on heads of {kind.head_size}")
    if rules.threshold > engine.max_model_len:
        return Reason("short_prefill", f"no sequence can reach {rules.threshold} tokens")
    if rules.min_query > engine.max_batched_tokens:
        return Reason("short_prefill", f"no step can hold a query of {rules.min_query} tokens")
    if rules.threshold > rules.chunk_size and not rules.may_merge:
        return Reason("long_sequence", f"its threshold is above its chunk of {rules.chunk_size}")
    return None


_OBSTACLES = {
    WRITE: _to_write,
    FUSION: _to_fusion,
    DECODE: _to_decode,
    SHARE: _to_sharing,
    SLICE: _to_slicing,
}
