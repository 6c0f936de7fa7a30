"""Which of our paths serve a layer, and why the others do not. Pure Python.

The log, the metrics, `kvslice check` and `kvslice explain` all read these verdicts. Each path lists
the features that it supports, so any other feature sends the work to vLLM, even one that is new.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from vllm_kvslice import settings
from vllm_kvslice.settings import Settings


class Reason(NamedTuple):
    """Why a path leaves work to vLLM."""

    label: str  # for the metrics, from a fixed set
    text: str  # a clause that can follow "because"


class Feature(NamedTuple):
    """Anything beyond plain causal attention with FlashAttention 3 on a 16-bit cache."""

    label: str
    name: str


# Of an engine.
SPECULATION = Feature("speculative_decoding", "speculative decoding")
# The GPU trims each request's draft, so the host does not know the query lengths.
ADAPTIVE_VERIFICATION = Feature("adaptive_verification", "adaptive verification")
CONTEXT_PARALLELISM = Feature("context_parallelism", "context parallelism")
MICRO_BATCHING = Feature("micro_batching", "micro-batching")
BATCH_INVARIANCE = Feature("batch_invariance", "batch invariance")
OWN_MASK = Feature("own_mask", "a mask other than the causal one")
# Of a layer.
WINDOW = Feature("sliding_window", "a sliding window")
SINKS = Feature("sinks", "attention sinks")
SOFT_CAP = Feature("soft_cap", "capped logits")
ALIBI = Feature("alibi", "ALiBi")
FP8_CACHE = Feature("fp8_cache", "an fp8 cache")
SHARED_CACHE = Feature("shared_cache", "a cache that layers share")
ENCODER = Feature("encoder", "encoder attention")
CROSS_ATTENTION = Feature("cross_attention", "cross attention")
FLASH_2 = Feature("flash_attention_2", "FlashAttention 2")
FLASH_4 = Feature("flash_attention_4", "FlashAttention 4")
DERIVED_BUILDER = Feature("derived_builder", "a custom metadata builder, as chunked attention has")
DERIVED_IMPL = Feature("derived_impl", "a model's own variant of FlashAttention")
# Of a step.
CASCADE = Feature("cascade", "cascade attention")
NOT_CAUSAL = Feature("not_causal", "attention that is not causal")
MIXED_GRAPH = Feature("mixed_graph", "full CUDA graphs for steps with prefills")

PAGED_LAYOUT = Reason("paged_layout", "it needs the flash layout")


def unknown(name: str) -> Feature:
    """A feature that no path can have on its list."""
    return Feature("unknown_feature", name)


@dataclass(frozen=True)
class Engine:
    max_batched_tokens: int
    max_model_len: int
    max_requests: int = 1  # rows of a batch, with those that pad it for a CUDA graph
    features: tuple[Feature, ...] = ()
    not_compiled: Reason | None = None  # None where torch.compile traces the model
    decode_len: int = 1  # a request's tokens in a step of decodes: one, and any drafts


@dataclass(frozen=True)
class Layer:
    """One kind of attention layer, with one rank's head counts."""

    query_heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # keys that a query sees, its own included
    dtype: str = "bfloat16"
    features: tuple[Feature, ...] = ()


class Verdict(NamedTuple):
    active: bool | None  # None where only a start can tell
    reason: str
    label: str = ""


class Path:
    """A row of the routing table. Each file in `paths/` defines one."""

    name: ClassVar[str]
    title: ClassVar[str]  # as a sentence names it
    variable: ClassVar[str]
    supports: ClassVar[frozenset[Feature]]
    needs: ClassVar["Path | None"] = None  # an earlier path that must be active too
    layouts: ClassVar[tuple[str, ...]] = ("flash",)
    planner: ClassVar[Any] = None  # the `step.Planner` class of a path that attends

    def is_on(self, chosen: Settings) -> bool:
        raise NotImplementedError

    def switched_off(self, chosen: Settings) -> str:
        return f"{self.variable} is off"

    def obstacle(self, engine: Engine, layer: Layer) -> Reason | None:
        """What rules the path out besides a feature, such as a size that its kernel lacks."""
        return None

    def approve(self, chosen: Settings, engine: Engine) -> Verdict:
        """The verdict where nothing stands in the way."""
        raise NotImplementedError

    def unsupported(self, features: Iterable[Feature]) -> Reason | None:
        for feature in features:
            if feature not in self.supports:
                return Reason(feature.label, f"it does not support {feature.name}")
        return None

    def refusal(self, chosen: Settings, engine: Engine, layer: Layer) -> Reason | None:
        if not chosen.enabled:
            return Reason("off", f"{settings.ENABLED} is off")
        if not self.is_on(chosen):
            return Reason("off", self.switched_off(chosen))
        if chosen.layout not in self.layouts:
            return PAGED_LAYOUT
        if self.needs and (reason := self.needs.refusal(chosen, engine, layer)):
            return Reason(reason.label, f"it needs {self.needs.title}, which is inactive")
        return self.unsupported(engine.features + layer.features) or self.obstacle(engine, layer)

    def verdict(self, chosen: Settings, engine: Engine, layer: Layer) -> Verdict:
        reason = self.refusal(chosen, engine, layer)
        return Verdict(False, reason.text, reason.label) if reason else self.approve(chosen, engine)


@dataclass(frozen=True, eq=False)
class Route:
    """The verdicts on one kind of layer. Layers of one kind share the object, so it is a key."""

    chosen: Settings
    engine: Engine
    layer: Layer
    verdicts: dict[str, Verdict]

    def allows(self, name: str) -> bool:
        return self.verdicts[name].active is not False
