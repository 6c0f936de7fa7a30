"""This module estimates a step's time from its bytes and flops, or from the host's overhead.

The step takes the longer of the GPU's time and the host's. Attention's efficiencies come from
`kvslice bench layer`. The host's times are fitted to servers whose GPU had to wait for the host.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_kvslice import formats, settings
from vllm_kvslice.backends.cuda.router import Router, calls
from vllm_kvslice.backends.cuda.step import Batch
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind, Reason
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, FUSION, OFF, SHARE, SLICE, Support
from vllm_kvslice.explain import memory
from vllm_kvslice.explain.estimate.schedule import Limits, Steps
from vllm_kvslice.metrics import STOCK


class Rates(NamedTuple):
    memory: float  # bytes a second in a large copy
    tensor: float  # flops a second in a large matrix product
    l2: float  # bytes a second at which FlashAttention reads a prefix that all requests share
    # By the data sheet, a matrix product with fp8 weights is this many times as fast.
    fp8: float = 2
    has_wide_items: bool = False


# The unmeasured GPUs are assumed to reach the same share of their data sheets' rates as Hopper.
RATES = {
    "A100": Rates(1.8e12, 205e12, 3.5e12, fp8=1),
    "L40S": Rates(0.78e12, 240e12, 3.5e12),
    "H100": Rates(3.0e12, 650e12, 7.2e12, has_wide_items=True),
    "H200": Rates(4.27e12, 650e12, 7.2e12, has_wide_items=True),
    "B200": Rates(7.2e12, 1480e12, 12e12),
}
MEASURED = ("H100", "H200")


class Kernel(NamedTuple):
    """An attention kernel reaches these shares of the GPU's rates."""

    memory: float
    prefill: float  # A prefill reaches this share of the tensor cores' rate.
    # Decodes reach this share of the tensor cores' rate on a shared prefix. It is 0 if the kernel
    # reads the prefix again for each request.
    shared: float = 0
    latency: float = 10e-6  # A call on very few keys takes this many seconds.
    # If true, the kernel spreads requests of uneven lengths evenly over the GPU.
    is_balanced: bool = True
    l2: float = 1  # The kernel reaches this share of the L2 rate when it reads a prefix again.
    host: float = 0  # Outside a CUDA graph, a call takes the host this many extra seconds.


_STOCK = Kernel(0.91, 0.95)
_FLASH_4_FP8 = Kernel(0.85, 1.2, is_balanced=False, l2=0.75, host=0.4e-3)
_GATHERED = Kernel(0.91, 1.05, host=0.4e-3)
_OURS = Kernel(0.97, 0.84, shared=1, latency=5e-6)
_OURS_COMPACT = {
    "kvslice_int8": Kernel(0.93, 0.64, shared=0.6, latency=5e-6),
    "kvslice_k8v4": Kernel(0.85, 0.65, shared=0.6, latency=5e-6),
    # The latency is fitted to a server's short steps, so it includes the launch that encodes tiles.
    "kvslice_int4": Kernel(0.92, 0.85, shared=0.7, latency=20e-6),
}

_HOPPER_MULTIPROCESSORS = 132
_KERNEL = 3e-6  # the shortest time of any kernel in a CUDA graph
_KERNELS_A_LAYER, _KERNELS_FUSED_AWAY = 11, 2  # These counts leave out the attention kernels.
# Each column of a weight matrix reads or writes an activation, as does the kernel next to it.
_BYTES_AN_ACTIVATION = 4
_BYTES_A_LOGIT = 16  # A logit is written, converted to float32 and sampled.
_HOST_STEP, _HOST_REQUEST = 2e-3, 30e-6
# No full CUDA graph holds a step with a prefill, so the host launches each layer. Our calls cost
# it less than vLLM's, and piecewise graphs halve the time.
_STOCK_HOST_LAYER, _OUR_HOST_LAYER, _IN_PIECEWISE_GRAPHS = 0.6e-3, 0.5e-3, 0.5
# A cache of recent tokens adds to these times. vLLM manages its blocks too, for each request in
# each step, and a gather from both caches takes more launches.
_RECENT_HOST_STEP, _RECENT_HOST_REQUEST, _RECENT_HOST_GATHER = 0.7e-3, 10e-6, 0.4e-3


def _router(
    layer: Mapping[str, Any], engine: Mapping[str, Any], paths: set[str], rates: Rates
) -> Router:
    """Return the router that a server would have for these layers, with every option on."""
    limits = "max_num_batched_tokens", "max_model_len", "max_num_seqs", "max_cudagraph_capture_size"
    shape = layer["query_heads"], layer["kv_heads"], layer["head_size"], layer["window"]
    return Router(
        Support(
            replace(settings.load(), decode=True, prefill=True),
            replace(Engine(*(engine[n] for n in limits)), has_wide_items=rates.has_wide_items),
            LayerKind(*shape, format=memory.cache_format(layer)),
            # The layers' features have already decided which paths are available.
            tuple((path, Reason(OFF, "")) for path in (DECODE, SLICE) if path not in paths),
        )
    )


class Kind:
    """This estimates the time of attention in the layers of one kind, on one rank."""

    def __init__(
        self, layer: Mapping[str, Any], engine: Mapping[str, Any], rates: Rates, is_stock: bool
    ) -> None:
        self.count, self.window, self.rates = layer["count"], layer["window"], rates
        available = {n for n, path in layer["paths"].items() if path["available"] is not False}
        self.paths = set() if is_stock else available
        is_routed = self.paths & {DECODE, SLICE}
        self.router = _router(layer, engine, self.paths, rates) if is_routed else None
        self.key_bytes, self.kv_heads = memory.key_bytes(layer), layer["kv_heads"] or 1
        self.pair_flops = 4 * (layer["query_heads"] or 0) * (layer["head_size"] or 0)
        # A gather reads each key from the cache, and writes it in 16 bits.
        self.gather_bytes = self.key_bytes + memory.key_bytes({**layer, "cache_dtype": "auto"})
        # A decode reads its recent tokens in 16 bits. On average, half a tile of them is coded.
        stored = memory.cache_format(layer)
        recent = max(stored.recent_tokens - stored.tile_tokens / 2, 0)
        self.recent_bytes = recent * (self.gather_bytes - 2 * self.key_bytes)
        self.has_recent = stored.recent_tokens > 0
        is_fp8 = stored == formats.FP8_E4M3
        ours = _OURS_COMPACT.get(layer["cache_dtype"], _OURS)
        self.kernels = {
            STOCK: _FLASH_4_FP8 if is_fp8 and layer.get("flash_attention") == 4 else _STOCK,
            DECODE: ours if SHARE in self.paths else ours._replace(shared=0),
            SLICE: _GATHERED._replace(host=_GATHERED.host + self.has_recent * _RECENT_HOST_GATHER),
        }

    def route(self, steps: Steps) -> list[tuple[str, range]]:
        """Return each call's path and requests. The decodes come first, as in vLLM's batch."""
        if not self.router:
            return [(STOCK, range(steps.decodes + len(steps.prefills)))]
        length = int(steps.keys[self.window] / (steps.decodes or 1))
        batch = Batch(
            [1] * steps.decodes + [query for query, _ in steps.prefills],
            [length] * steps.decodes + [query + context for query, context in steps.prefills],
        )
        return list(calls(batch, self.router.route(batch)))

    def price(self, steps: Steps, path: str, requests: range) -> tuple[float, float]:
        """Return one call's seconds in one layer, and how many key reads prefix sharing saves."""
        kernel, rates, decodes = self.kernels[path], self.rates, steps.decodes
        prefills = steps.prefills[
            max(requests.start - decodes, 0) : max(requests.stop - decodes, 0)
        ]
        seconds = spared = gathered = 0.0
        if requests.start < decodes:
            part = (min(requests.stop, decodes) - requests.start) / decodes
            seconds, spared = (part * each for each in self._decodes(steps, kernel))
            gathered = part * steps.keys[self.window]
        for query, context in prefills:
            keys = min(context + query / 2, self.window or context + query)
            products = query * keys * self.pair_flops / (rates.tensor * kernel.prefill)
            seconds += max(products, keys * self.key_bytes / rates.memory)
        if path == SLICE:
            # A context that the prefills share is gathered once, so only the longest context is
            # counted.
            context = max((context for _, context in prefills), default=0)
            gathered += min(context, self.window or context) + sum(query for query, _ in prefills)
            seconds += gathered * self.gather_bytes / rates.memory
        return seconds, spared

    def _decodes(self, steps: Steps, kernel: Kernel) -> tuple[float, float]:
        rates, keys = self.rates, steps.keys[self.window]
        shared = 0 if self.window else steps.shared_keys
        rate = rates.memory * kernel.memory
        if kernel.shared:
            products = shared * self.pair_flops / (rates.tensor * kernel.shared)
            read = (keys - shared) * self.key_bytes + steps.decodes * self.recent_bytes
            return kernel.latency + read / rate + products, shared
        # A neighbouring request has just read these keys, so they are still in L2.
        in_l2 = shared * steps.crowding
        reading = (keys - in_l2) / rate + in_l2 / (rates.l2 * kernel.l2)
        if not kernel.is_balanced:
            # The longest request ends last. It gets twice its even share of the memory bandwidth
            # or, if that is more, the share of one SM for each KV head.
            share = max(2 / steps.decodes, self.kv_heads / _HOPPER_MULTIPROCESSORS)
            longest = min(steps.longest, self.window or steps.longest)
            reading = max(reading, longest / (share * rates.memory))
        return kernel.latency + self.key_bytes * reading, 0


class Server:
    """This adds up one server's seconds and keys over a trace's steps."""

    def __init__(self, answer: memory.Answer, rates: Rates, limits: Limits, is_stock: bool) -> None:
        self.engine, self.rates, self.limits = answer["engine"], rates, limits
        layers = [layer for layer in answer["layers"] if not layer["draft"]]
        self.kinds = [Kind(layer, self.engine, self.rates, is_stock) for layer in layers]
        self.has_recent = any(kind.has_recent for kind in self.kinds)
        self.seconds = self.attention = self.waiting = self.attended = self.read = 0.0
        self.overflows = False

    def add(self, steps: Steps) -> None:
        attention, host_for_calls, layer = 0.0, 0.0, _STOCK_HOST_LAYER
        for kind in self.kinds:
            keys = steps.repeats * kind.count * steps.keys[kind.window]
            self.attended, self.read = self.attended + keys, self.read + keys
            for path, requests in kind.route(steps):
                seconds, spared = kind.price(steps, path, requests)
                attention += kind.count * seconds
                host_for_calls += kind.count * kind.kernels[path].host
                self.read -= steps.repeats * kind.count * spared
                layer = layer if path == STOCK else _OUR_HOST_LAYER
        if steps.tokens <= self.engine["max_cudagraph_capture_size"]:
            layer *= _IN_PIECEWISE_GRAPHS
        host = _HOST_STEP + _HOST_REQUEST * steps.decodes
        if self.has_recent:
            host += _RECENT_HOST_STEP + _RECENT_HOST_REQUEST * steps.decodes
        if steps.prefills:
            host += layer * self.engine["layers"] + host_for_calls
        gpu = attention + self._rest(steps)
        self.seconds += steps.repeats * max(gpu, host)
        self.attention += steps.repeats * attention
        self.waiting += steps.repeats * max(host - gpu, 0)
        self.overflows |= steps.overflows

    def _rest(self, steps: Steps) -> float:
        """Return the GPU's time in one step for everything but attention."""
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
        fused = sum(kind.count for kind in self.kinds if FUSION in kind.paths)
        return (
            max(read / rates.memory, flops / rates.tensor)
            + max(2 * head / rates.memory, 2 * head * sampled / rates.tensor)
            + (activations + sampled * for_request) / rates.memory
            + (engine["layers"] * _KERNELS_A_LAYER - fused * _KERNELS_FUSED_AWAY) * _KERNEL
        )
