"""This module describes an engine and its layers as plain data, which `facts.py` fills in."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvslice import formats
from vllm_kvslice.formats import CacheFormat
from vllm_kvslice.limits import SHORT_QUERY


class Reason(NamedTuple):
    """A reason says why one of our paths does not take some work."""

    label: str  # The metrics show this, so it comes from a fixed set.
    text: str  # This clause follows the word "because" in the log.


class Feature(NamedTuple):
    """A feature is anything beyond plain causal attention with FlashAttention 3."""

    label: str
    name: str

    @property
    def unsupported(self) -> Reason:
        return Reason(self.label, f"it does not support {self.name}")


# These are features of an engine.
SPECULATION = Feature("speculative_decoding", "speculative decoding")
# The GPU trims each request's draft, so the host does not know the query lengths.
ADAPTIVE_VERIFICATION = Feature("adaptive_verification", "adaptive verification")
CONTEXT_PARALLELISM = Feature("context_parallelism", "context parallelism")
MICRO_BATCHING = Feature("micro_batching", "micro-batching")
BATCH_INVARIANCE = Feature("batch_invariance", "batch invariance")
FAST_PREFILL = Feature("kv_sharing_fast_prefill", "--kv-sharing-fast-prefill")
OWN_MASK = Feature("own_mask", "a mask other than the causal one")
# These are features of a layer.
WINDOW = Feature("sliding_window", "a sliding window")
SINKS = Feature("sinks", "attention sinks")
SOFT_CAP = Feature("soft_cap", "capped logits")
LARGE_CAP = Feature("large_cap", "so large a cap on the logits")
ALIBI = Feature("alibi", "ALiBi")
FLOAT32 = Feature("float32", "float32")
SHARED_CACHE = Feature("shared_cache", "a cache that layers share")
ENCODER = Feature("encoder", "encoder attention")
CROSS_ATTENTION = Feature("cross_attention", "cross attention")
DRAFT = Feature("draft_model", "a draft model's layers")
# An image's tokens see each other. Steps that hold none are causal.
MULTIMODAL_MASK = Feature("multimodal_mask", "a multimodal mask")
CHUNK_LOOKBACK = Feature("chunk_lookback", "chunked attention")
OUTPUT_QUANTIZATION = Feature("output_quantization", "fuse_attn_quant on this backend")
DERIVED_BUILDER = Feature("derived_builder", "a custom metadata builder, as chunked attention has")
DERIVED_IMPL = Feature("derived_impl", "a model's own variant of the backend")
# These are features of a layer's backend.
FLASH_2 = Feature("flash_attention_2", "FlashAttention 2")
FLASH_4 = Feature("flash_attention_4", "FlashAttention 4")
FLASH_4_FP8 = Feature("flash_attention_4_fp8", "FlashAttention 4 on Hopper's fp8 cache")
TRITON = Feature("triton", "the Triton backend")
TRITON_FP8_WRITE = Feature("triton_fp8_write", "Triton's fp8 write")
FLASHINFER = Feature("flashinfer", "the FlashInfer backend")
# These are features of a step.
CASCADE = Feature("cascade", "cascade attention")
NOT_CAUSAL = Feature("not_causal", "attention that is not causal")
MIXED_GRAPH = Feature("mixed_graph", "full CUDA graphs for steps with prefills")


def unknown(name: str) -> Feature:
    """Return a feature that no path supports."""
    return Feature("unknown_feature", name)


@dataclass(frozen=True)
class Engine:
    max_batched_tokens: int
    max_model_len: int
    max_requests: int = 1
    graph_tokens: int = 0  # The engine's largest CUDA graph holds this many tokens.
    features: tuple[Feature, ...] = ()
    not_compiled: Reason | None = None  # This is None if torch.compile traces the model.
    decode_len: int = 1  # A CUDA graph of decodes holds queries up to this long.
    caches_prefixes: bool = True
    generates: bool = True  # This is False for a pooling model.
    has_wide_items: bool = False  # Decode attention has those only on Hopper.

    @property
    def longest_decode(self) -> int:
        """Return the most new tokens that a decode may have. A request with more is a prefill."""
        return max(self.decode_len, SHORT_QUERY)


@dataclass(frozen=True)
class LayerKind:
    """Layers are of one kind if all these fields agree. The head counts are for one rank."""

    query_heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # A query sees this many keys, its own included.
    dtype: str = "bfloat16"  # This is the model's type, by its name in torch.
    features: tuple[Feature, ...] = ()
    format: CacheFormat = formats.BFLOAT16

    @property
    def token_bytes(self) -> int:
        """Return the bytes that one token takes in the layer's cache."""
        return self.kv_heads * self.format.token_bytes(self.head_size)

    def __str__(self) -> str:
        details = [f"{self.query_heads}/{self.kv_heads} heads of {self.head_size}"]
        if self.format.codec != formats.Codec.COPY:
            details.append("fp8" if self.format.vllm_can_read else self.format.name)
        details += [f"window {self.window}"] * bool(self.window)
        return ", ".join(details + ["draft model"] * (DRAFT in self.features))
