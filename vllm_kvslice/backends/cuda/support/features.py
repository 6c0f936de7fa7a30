"""An engine and its layers as plain facts. `cuda/facts.py` reads them off vLLM's objects."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvslice import formats
from vllm_kvslice.limits import SHORT_QUERY


class Reason(NamedTuple):
    """Why work is left to vLLM."""

    label: str  # for the metrics, from a fixed set
    text: str  # a clause that can follow "because"


class Feature(NamedTuple):
    """Anything beyond plain causal attention with FlashAttention 3 on a 16-bit cache."""

    label: str
    name: str

    @property
    def unsupported(self) -> Reason:
        return Reason(self.label, f"it does not support {self.name}")


# Of an engine.
SPECULATION = Feature("speculative_decoding", "speculative decoding")
# The GPU trims each request's draft, so the host does not know the query lengths.
ADAPTIVE_VERIFICATION = Feature("adaptive_verification", "adaptive verification")
CONTEXT_PARALLELISM = Feature("context_parallelism", "context parallelism")
MICRO_BATCHING = Feature("micro_batching", "micro-batching")
BATCH_INVARIANCE = Feature("batch_invariance", "batch invariance")
FAST_PREFILL = Feature("kv_sharing_fast_prefill", "--kv-sharing-fast-prefill")
OWN_MASK = Feature("own_mask", "a mask other than the causal one")
# Of a layer.
WINDOW = Feature("sliding_window", "a sliding window")
SINKS = Feature("sinks", "attention sinks")
SOFT_CAP = Feature("soft_cap", "capped logits")
LARGE_CAP = Feature("large_cap", "so large a cap on the logits")
ALIBI = Feature("alibi", "ALiBi")
FP8_CACHE = Feature("fp8_cache", "an fp8 cache")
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
# Of a layer's backend.
FLASH_2 = Feature("flash_attention_2", "FlashAttention 2")
FLASH_4 = Feature("flash_attention_4", "FlashAttention 4")
FLASH_4_FP8 = Feature("flash_attention_4_fp8", "FlashAttention 4 on Hopper's fp8 cache")
TRITON = Feature("triton", "the Triton backend")
TRITON_FP8_WRITE = Feature("triton_fp8_write", "Triton's fp8 write")
FLASHINFER = Feature("flashinfer", "the FlashInfer backend")
# Of a step.
CASCADE = Feature("cascade", "cascade attention")
NOT_CAUSAL = Feature("not_causal", "attention that is not causal")
MIXED_GRAPH = Feature("mixed_graph", "full CUDA graphs for steps with prefills")


def unknown(name: str) -> Feature:
    """A feature that no path can have on its list."""
    return Feature("unknown_feature", name)


@dataclass(frozen=True)
class Engine:
    max_batched_tokens: int
    max_model_len: int
    max_requests: int = 1
    graph_tokens: int = 0  # of its largest CUDA graph
    features: tuple[Feature, ...] = ()
    not_compiled: Reason | None = None  # None where torch.compile traces the model
    decode_len: int = 1  # the longest query that a CUDA graph of decodes may hold
    caches_prefixes: bool = True
    generates: bool = True  # A pooling model does not.

    @property
    def longest_decode(self) -> int:
        """A request with more new tokens than this is a prefill."""
        return max(self.decode_len, SHORT_QUERY)


@dataclass(frozen=True)
class LayerKind:
    """Attention layers that are alike, with one rank's head counts."""

    query_heads: int
    kv_heads: int
    head_size: int
    window: int | None = None  # keys that a query sees, its own included
    dtype: str = "bfloat16"
    features: tuple[Feature, ...] = ()
    compact: str | None = None  # its cache's format, if that is one of ours

    @property
    def cache_dtype(self) -> str:
        """A compact format's name or, like `dtype`, a name in torch."""
        return self.compact or ("float8_e4m3fn" if FP8_CACHE in self.features else self.dtype)

    @property
    def key_bytes(self) -> int:
        """Of one token's keys and values in the cache."""
        if self.compact:
            return self.kv_heads * formats.COMPACT[self.compact].token_bytes(self.head_size)
        return 2 * self.kv_heads * self.head_size * (1 if FP8_CACHE in self.features else 2)

    def __str__(self) -> str:
        details = [f"{self.query_heads}/{self.kv_heads} heads of {self.head_size}"]
        details += ["fp8"] * (FP8_CACHE in self.features)
        details += [self.compact] if self.compact else []
        details += [f"window {self.window}"] * bool(self.window)
        return ", ".join(details + ["draft model"] * (DRAFT in self.features))
