"""Prices a step: the GPU's time for its bytes and flops, or the host's time if that is longer.

Attention's efficiencies come from `kvslice bench layer`. The host's times come from steps that are
too small to keep the GPU busy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.explain import memory
from vllm_kvslice.explain.estimate.schedule import Steps


class Rates(NamedTuple):
    memory: float  # bytes a second in a large copy
    tensor: float  # flops a second in a large matrix product
    l2: float  # bytes a second at which FlashAttention reads a prefix that all requests share
    fp8: float = 2  # how many times as fast a product with fp8 weights is, by the data sheet


# The unmeasured GPUs are assumed to reach the same share of their data sheets' rates as Hopper.
RATES = {
    "A100": Rates(1.8e12, 205e12, 3.5e12, fp8=1),
    "L40S": Rates(0.78e12, 240e12, 3.5e12),
    "H100": Rates(3.0e12, 650e12, 7.2e12),
    "H200": Rates(4.27e12, 650e12, 7.2e12),
    "B200": Rates(7.2e12, 1480e12, 12e12),
}
MEASURED = ("H100", "H200")


class Kernel(NamedTuple):
    """An attention kernel reaches these shares of the GPU's rates."""

    memory: float
    tensor: float
    latency: float  # the seconds that it takes on very few keys
    is_balanced: bool = True  # It splits uneven requests evenly over the GPU.


_STOCK = Kernel(0.91, 0.95, 10e-6)
_FLASH_4_FP8 = Kernel(0.85, 1.2, 10e-6, is_balanced=False)
_GATHERED = Kernel(0.91, 1.05, 10e-6)
_OURS = Kernel(0.97, 1, 5e-6)
_OURS_COMPACT = {"kvslice_int8": Kernel(0.93, 0.6, 5e-6), "kvslice_k8v4": Kernel(0.85, 0.6, 5e-6)}

_HOPPER_MULTIPROCESSORS = 132
_KERNEL = 3e-6  # the shortest time of any kernel in a CUDA graph
_KERNELS_A_LAYER, _KERNELS_FUSED_AWAY = 11, 2  # Attention's own are not among them.
# Each column of a weight matrix reads or writes an activation, as does the kernel next to it.
_BYTES_AN_ACTIVATION = 4
_BYTES_A_LOGIT = 16  # A logit is written, converted to float32 and sampled.
_HOST_STEP, _HOST_REQUEST = 2e-3, 30e-6
# No full CUDA graph holds a step with a prefill, so the host launches each layer. Our calls cost
# it less than vLLM's, and piecewise graphs halve the time.
_STOCK_HOST_LAYER, _OUR_HOST_LAYER, _IN_PIECEWISE_GRAPHS = 0.6e-3, 0.5e-3, 0.5


class Kind:
    """Prices attention in layers that are alike, on one rank."""

    def __init__(
        self, layer: Mapping[str, Any], engine: Mapping[str, Any], rates: Rates, is_stock: bool
    ) -> None:
        self.count, self.window, self.rates = layer["count"], layer["window"], rates
        self.paths = {n for n, path in layer["paths"].items() if path["available"] is not False}
        if is_stock:
            self.paths.clear()
        self.key_bytes, self.kv_heads = memory.key_bytes(layer), layer["kv_heads"] or 1
        self.pair_flops = 4 * (layer["query_heads"] or 0) * (layer["head_size"] or 0)
        # A gather reads each key from the cache, and writes it in 16 bits.
        self.gather_bytes = self.key_bytes + memory.key_bytes({**layer, "cache_dtype": "auto"})
        is_fp8 = layer["cache_dtype"].startswith("fp8")
        self.stock = _FLASH_4_FP8 if is_fp8 and layer.get("flash_attention") == 4 else _STOCK
        self.ours = _OURS_COMPACT.get(layer["cache_dtype"], _OURS)
        self.compact = layer["cache_dtype"] in _OURS_COMPACT
        sizes = Engine(engine["max_num_batched_tokens"], engine["max_model_len"])
        self.slicing = Slicing.of(settings.load(), sizes, LayerKind(1, 1, 128))

    def seconds(self, steps: Steps) -> float:
        """Return one layer's time in one step."""
        seconds = 0.0
        if steps.decodes:
            seconds = self._decodes(steps, self.ours if "decode" in self.paths else self.stock)
        gathered = [
            (query, context)
            for query, context in steps.prefills
            if self.compact
            or (
                "slice" in self.paths
                and query >= self.slicing.min_query
                and self.slicing.threshold <= context + query <= self.slicing.chunk_size
            )
        ]
        rest = [each for each in steps.prefills if each not in gathered]
        return seconds + self._prefills(gathered, _GATHERED) + self._prefills(rest, self.stock)

    def _decodes(self, steps: Steps, kernel: Kernel) -> float:
        rates, keys = self.rates, steps.keys[self.window]
        shared = 0 if self.window else steps.shared_keys
        rate = rates.memory * kernel.memory
        if kernel is self.ours and "share" in self.paths:
            products = shared * self.pair_flops / (rates.tensor * kernel.tensor)
            return kernel.latency + (keys - shared) * self.key_bytes / rate + products
        in_l2 = shared * steps.crowding  # A request that runs beside it has just read these.
        reading = (keys - in_l2) / rate + in_l2 / rates.l2
        if not kernel.is_balanced:
            # The longest request ends last. It draws twice its even share of the memory's rate,
            # or else the share of one multiprocessor for each KV head.
            share = max(2 / steps.decodes, self.kv_heads / _HOPPER_MULTIPROCESSORS)
            longest = min(steps.longest, self.window or steps.longest)
            reading = max(reading, longest / (share * rates.memory))
        return kernel.latency + self.key_bytes * reading

    def _prefills(self, prefills: Sequence[tuple[int, int]], kernel: Kernel) -> float:
        seconds, rates = 0.0, self.rates
        for query, context in prefills:
            keys = min(context + query / 2, self.window or context + query)
            products = query * keys * self.pair_flops / (rates.tensor * kernel.tensor)
            seconds += max(products, keys * self.key_bytes / rates.memory)
        if kernel is _GATHERED and prefills:
            # A context that the prefills share is gathered once. The longest stands for it.
            context = max(context for _, context in prefills)
            keys = min(context, self.window or context) + sum(query for query, _ in prefills)
            seconds += keys * self.gather_bytes / rates.memory
        return seconds


@dataclass(frozen=True)
class Server:
    """Prices whole steps for one server."""

    engine: Mapping[str, Any]  # as in `kvslice explain --json`
    kinds: Sequence[Kind]
    rates: Rates

    @classmethod
    def of(cls, answer: memory.Answer, rates: Rates, is_stock: bool) -> "Server":
        engine, layers = answer["engine"], [x for x in answer["layers"] if not x["draft"]]
        return cls(engine, [Kind(layer, engine, rates, is_stock) for layer in layers], rates)

    def seconds(self, steps: Steps) -> tuple[float, float, float]:
        """Return the GPU's time in attention, in its other work, and waiting for the host."""
        attention = sum(kind.count * kind.seconds(steps) for kind in self.kinds)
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
        # Each request's logits are sampled, and its Mamba states are read and written.
        for_request = engine["vocabulary"] * _BYTES_A_LOGIT + 2 * engine["state_bytes"]
        flops = 2 * weights * tokens * (1 - engine["fp8_share"] * (1 - 1 / rates.fp8))
        fused = sum(kind.count for kind in self.kinds if "fusion" in kind.paths)
        return (
            max(read / rates.memory, flops / rates.tensor)
            + max(2 * head / rates.memory, 2 * head * sampled / rates.tensor)
            + (activations + sampled * for_request) / rates.memory
            + (engine["layers"] * _KERNELS_A_LAYER - fused * _KERNELS_FUSED_AWAY) * _KERNEL
        )
