"""A step's time: the GPU's, from its bytes and flops, or else the host's if that is longer.

Attention's rates and shares are those of `kvslice bench layer`. The host's times are those of
steps that are too small to keep the GPU busy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_kvslice import formats
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.explain.estimate.schedule import Steps


class Rates(NamedTuple):
    memory: float  # bytes a second in a large copy
    tensor: float  # flops a second in a large product
    l2: float  # bytes a second that FlashAttention reads of a prefix that all requests share


# Those that are not measured have the same share of their data sheet's rates as Hopper has.
RATES = {
    "A100": Rates(1.8e12, 205e12, 3.5e12),
    "L40S": Rates(0.78e12, 240e12, 3.5e12),
    "H100": Rates(3.0e12, 650e12, 7.2e12),
    "H200": Rates(4.27e12, 650e12, 7.2e12),
    "B200": Rates(7.2e12, 1480e12, 12e12),
}
MEASURED = ("H100", "H200")
PLAIN_CACHES = ("auto", "float16", "bfloat16")

_KERNEL = 3e-6  # the least that one takes in a CUDA graph
_KERNELS_A_LAYER, _KERNELS_FUSED_AWAY = 11, 2  # besides attention's
# Shares of the memory's rate in a decode, and of the tensor cores' in a prefill.
_STOCK_DECODE, _OUR_DECODE, _STOCK_PREFILL, _SLICED_PREFILL = 0.91, 0.97, 0.95, 1.05
# On a compact cache: the decodes' share, and that of the tensor cores' rate on a shared prefix.
_COMPACT_DECODE, _COMPACT_SHARED = {"kvslice_int8": 0.93, "kvslice_k8v4": 0.85}, 0.6
_STOCK_LATENCY, _OUR_LATENCY = 10e-6, 5e-6  # of a decode with few keys
# Each column of a weight matrix reads or writes an activation, as does the kernel next to it.
_BYTES_AN_ACTIVATION = 4
_BYTES_A_LOGIT = 16  # written, widened and sampled
_HOST_STEP, _HOST_REQUEST = 2e-3, 30e-6
# In a step with a prefill, which no one CUDA graph holds. Our calls cost the host less.
_STOCK_HOST_LAYER, _OUR_HOST_LAYER = 0.6e-3, 0.5e-3
_IN_PIECEWISE_GRAPHS = 0.5  # of that


@dataclass(frozen=True)
class Kind:
    """Attention layers that are alike, on one rank."""

    count: int
    key_bytes: int  # a token's key and value
    pair_flops: int  # for one query token and one key
    window: int | None
    paths: frozenset[str]  # ours that serve them
    compact: str | None
    widened_bytes: int  # what a prefill on a compact cache reads and writes for each key

    @classmethod
    def of(cls, layer: Mapping[str, Any], cache_dtype: str, with_plugin: bool) -> "Kind":
        """From an entry of `kvslice explain`'s layers."""
        heads, size = layer["query_heads"] or 0, layer["head_size"] or 0
        kv_heads = layer["kv_heads"] or heads
        paths = {name for name, path in layer["paths"].items() if path["available"] is not False}
        in_16_bits, compact = 4 * kv_heads * size, cache_dtype in formats.COMPACT
        key_bytes = in_16_bits if cache_dtype in PLAIN_CACHES else in_16_bits // 2
        if compact:
            key_bytes = kv_heads * formats.COMPACT[cache_dtype].token_bytes(size)
        return cls(
            layer["count"],
            key_bytes,
            4 * heads * size,
            layer["window"],
            frozenset(paths if with_plugin else ()),
            cache_dtype if compact else None,
            key_bytes + in_16_bits if compact else 0,
        )


@dataclass(frozen=True)
class Server:
    engine: Mapping[str, Any]  # as in `kvslice explain --json`
    kinds: Sequence[Kind]
    rates: Rates
    slicing: Slicing

    def seconds(self, steps: Steps) -> tuple[float, float, float]:
        """For attention, for the GPU's other work, and for the GPU to wait for the host."""
        attention = sum(
            kind.count * (self._decodes(kind, steps) + self._prefills(kind, steps))
            for kind in self.kinds
        )
        host = _HOST_STEP + _HOST_REQUEST * steps.decodes
        is_ours = any("decode" in kind.paths for kind in self.kinds)
        layer = _OUR_HOST_LAYER if is_ours else _STOCK_HOST_LAYER
        if steps.tokens <= self.engine["max_cudagraph_capture_size"]:
            layer *= _IN_PIECEWISE_GRAPHS
        host += layer * self.engine["layers"] * bool(steps.prefills)
        rest, repeats = self._rest(steps), steps.repeats
        return repeats * attention, repeats * rest, repeats * max(host - attention - rest, 0)

    def _rest(self, steps: Steps) -> float:
        engine, rates, tokens = self.engine, self.rates, steps.tokens
        sampled = steps.decodes + len(steps.prefills)
        experts, used = engine["expert_share"], engine["experts_used"]
        weights = engine["layer_weights"] * (1 - experts * (1 - used))
        read = engine["layer_weight_bytes"] * (1 - experts * (1 - used) ** tokens)
        head = engine["vocabulary"] * engine["hidden_size"]
        activations = tokens * weights / engine["hidden_size"] * _BYTES_AN_ACTIVATION
        fused = sum(kind.count for kind in self.kinds if "fusion" in kind.paths)
        return (
            max(read / rates.memory, 2 * weights * tokens / rates.tensor)
            + max(2 * head / rates.memory, 2 * head * sampled / rates.tensor)
            + (activations + sampled * engine["vocabulary"] * _BYTES_A_LOGIT) / rates.memory
            + (engine["layers"] * _KERNELS_A_LAYER - fused * _KERNELS_FUSED_AWAY) * _KERNEL
        )

    def _decodes(self, kind: Kind, steps: Steps) -> float:
        if not steps.decodes:
            return 0
        rates, keys = self.rates, steps.keys[kind.window]
        shared = 0 if kind.window else steps.shared_keys
        is_ours = "decode" in kind.paths
        ours = _COMPACT_DECODE[kind.compact] if kind.compact else _OUR_DECODE
        rate = rates.memory * (ours if is_ours else _STOCK_DECODE)
        if "share" in kind.paths:
            tensor = rates.tensor * (_COMPACT_SHARED if kind.compact else 1)
            reading = (keys - shared) * kind.key_bytes / rate
            return _OUR_LATENCY + reading + shared * kind.pair_flops / tensor
        cached = shared * steps.crowding  # A request that runs beside it has just read them.
        reading = kind.key_bytes * ((keys - cached) / rate + cached / rates.l2)
        return (_OUR_LATENCY if is_ours else _STOCK_LATENCY) + reading

    def _prefills(self, kind: Kind, steps: Steps) -> float:
        # A context that a step's prefills share is widened once. The longest stands for it.
        context = max((context for _, context in steps.prefills), default=0)
        widened = min(context, kind.window or context) + sum(query for query, _ in steps.prefills)
        seconds = widened * kind.widened_bytes / self.rates.memory
        for query, context in steps.prefills:
            keys = min(context + query / 2, kind.window or context + query)
            is_sliced = "slice" in kind.paths and self.slicing.takes(query, context + query)
            rate = self.rates.tensor * (
                _SLICED_PREFILL if is_sliced or kind.compact else _STOCK_PREFILL
            )
            reading = keys * kind.key_bytes / self.rates.memory
            seconds += max(query * keys * kind.pair_flops / rate, reading)
        return seconds
