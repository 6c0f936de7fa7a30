"""Our attention kernel, for steps in which every request has one new token."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from vllm_kvslice import log, metrics, settings
from vllm_kvslice.backends.cuda import route
from vllm_kvslice.backends.cuda.batch import Part
from vllm_kvslice.backends.cuda.route import Engine, Layer, Path, Reason, Verdict
from vllm_kvslice.backends.cuda.step import Planner, Step
from vllm_kvslice.ops.decode import decode_attention, decode_fits
from vllm_kvslice.settings import Settings

MAX_QUERY_LEN = 1
# In a larger batch of uneven lengths, FlashAttention 3 catches up with our kernel.
MAX_REQUESTS = 64

_MIXED = Reason("mixed_step", "their step also has a prefill")
_LARGE = Reason("large_batch", f"their step has more than {MAX_REQUESTS} requests")


class Plan(NamedTuple):
    tokens: slice
    block_table: torch.Tensor
    seq_lens: torch.Tensor


class DecodePlanner(Planner):
    def claim(self, step: Step, rows: range) -> Iterable[range]:
        fits = step.whole.max_query_len <= MAX_QUERY_LEN and len(rows) <= MAX_REQUESTS
        return (rows,) if fits else ()

    def why_not(self, step: Step, row: int) -> Reason:
        return _MIXED if step.whole.max_query_len > MAX_QUERY_LEN else _LARGE

    def plan(self, step: Step, part: Part) -> Plan:
        if metrics.counts():
            log.info_once("our decode attention is in use")
        block_table, seq_lens, _ = step.tensors(part)
        # vLLM may pad the tokens, the requests or both.
        rows = slice(min(part.tokens.stop, part.requests.stop))
        return Plan(rows, block_table[rows], seq_lens[rows])

    def refresh(self, plan: Plan) -> None:
        """The kernel reads the lengths themselves, so nothing has gone stale."""

    def attend(
        self,
        plan: Plan,
        layer: Any,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        impl, query = layer.impl, query[plan.tokens]
        q_scale, k_scale, v_scale = impl.scales(layer) if query.itemsize == 1 else (None,) * 3
        key_cache, value_cache = impl.halves(kv_cache.view(query.dtype))
        decode_attention(
            output[plan.tokens],
            query if query.stride(-1) == 1 else query.contiguous(),
            key_cache,
            value_cache,
            plan.block_table,
            plan.seq_lens,
            scale=impl.scale,
            window=self.route.layer.window,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
        )


class Decode(Path):
    name, title, variable = "decode", "decode attention", settings.DECODE
    supports = frozenset({route.WINDOW, route.FP8_CACHE, route.SHARED_CACHE})
    planner = DecodePlanner

    def is_on(self, chosen: Settings) -> bool:
        return chosen.decode

    def obstacle(self, engine: Engine, layer: Layer) -> Reason | None:
        size, group = layer.head_size, layer.query_heads // layer.kv_heads
        if decode_fits(size, group):
            return None
        shape = f"heads of size {size} in groups of {group}"
        return Reason("head_shape", f"it does not support {shape}")

    def approve(self, chosen: Settings, engine: Engine) -> Verdict:
        return Verdict(True, f"it is on in steps that only decode, up to {MAX_REQUESTS} requests")


DECODE = Decode()
