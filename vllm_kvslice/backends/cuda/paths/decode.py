"""Our attention kernel, for requests with a few new tokens: decodes, verifications and drafts."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import torch

from vllm_kvslice import log, metrics, ops, settings
from vllm_kvslice.backends.cuda import route, selfcheck, totals
from vllm_kvslice.backends.cuda.batch import Part
from vllm_kvslice.backends.cuda.route import Engine, Layer, Path, Reason, Route, Verdict
from vllm_kvslice.backends.cuda.step import Planner, Step, cache_dtype
from vllm_kvslice.limits import decode_fits
from vllm_kvslice.limits import BLOCK_MULTIPLE, MAX_QUERY_LEN, MAX_REQUESTS, MAX_TOKENS
from vllm_kvslice.settings import Settings

# In a step with prefills, a call of our own must save more than it costs the host.
_MIN_MIXED_BYTES = 32 * 2**20
# Prefills up to this size in all join that call, which spares the host FlashAttention's. Beyond it,
# FlashAttention's faster products matter more.
_MAX_JOINING_TOKENS, _MAX_JOINING_FLOPS = 512, 48e9

_FEW_KEYS = Reason(
    "mixed_step",
    f"their step has a prefill, and its decodes read under {_MIN_MIXED_BYTES >> 20} MiB a layer",
)
_LARGE = Reason("large_batch", f"their step has more than {MAX_REQUESTS} requests")
_BEHIND = Reason("behind_prefill", "they come after a prefill in their batch")


def _plan_attention(
    route: Route, inputs: Iterable[torch.Tensor], **sizes: Any
) -> ops.AttentionPlan:
    layer = route.layer
    return ops.plan_attention(
        *inputs,
        query_heads=layer.query_heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        cache_dtype=cache_dtype(layer),
        window=layer.window,
        share=route.allows("share"),
        **sizes,
    )


@dataclass
class Plan:
    """The first layer of each forward pass runs the planner, and the others reuse its work.

    So a CUDA graph holds the planner too, which reads the lengths and the block table afresh in
    each replay. No draft step and no reuse of the metadata can leave a plan stale.
    """

    tokens: slice
    requests: int  # vLLM's tensors may be longer.
    inputs: tuple[torch.Tensor, ...]  # the block table, the lengths and the query starts
    max_query_len: int
    work: ops.AttentionPlan | None = None
    first_layer: Any = None
    forward_pass: Any = None

    def trimmed_inputs(self) -> tuple[torch.Tensor, ...]:
        """Cut on use, so that a step that replays a CUDA graph does not pay for the views."""
        table, seq_lens, starts = self.inputs
        return table[: self.requests], seq_lens[: self.requests], starts[: self.requests + 1]


class DecodePlanner(Planner):
    leading_query_len = MAX_QUERY_LEN

    @classmethod
    def claim_memory(cls, route: Route, query: torch.Tensor, output: torch.Tensor) -> None:
        """Run the largest step that there can be, with no keys."""
        totals.on_device(query.device)  # Allocate it now: sleep mode frees later allocations.
        requests = min(route.engine.max_requests, MAX_REQUESTS)
        tokens = min(requests * MAX_QUERY_LEN + _MAX_JOINING_TOKENS, MAX_TOKENS, len(query))
        zeros = query.new_zeros(requests + 1, dtype=torch.int32)
        inputs = zeros[1:, None], zeros[1:], zeros
        sizes = {"tokens": tokens, "max_query_len": MAX_QUERY_LEN, "block_size": BLOCK_MULTIPLE}
        try:
            work = _plan_attention(route, inputs, **sizes)
            shape = 1, BLOCK_MULTIPLE, work.kv_heads, work.head_size
            cache = query.new_empty(shape, dtype=work.cache_dtype)
            rows = output[:tokens], _dense(query[:tokens])
            ops.paged_attention(*rows, cache, cache, work, scale=1)
        except RuntimeError:
            # If the kernel cannot run here at all, `self_check` will say so and switch it off.
            if not selfcheck.failure(route.layer, query.device):
                raise

    def self_check(self) -> Reason | None:
        if self.block_size % BLOCK_MULTIPLE:
            return Reason("block_size", f"it does not support blocks of {self.block_size} tokens")
        if self.device.type != "cuda":
            return None  # The op is then the reference itself.
        failure = selfcheck.failure(self.route.layer, self.device)
        return Reason("self_check", f"it failed its self-check: {failure}") if failure else None

    def claim(self, step: Step, rows: range) -> Iterable[range]:
        whole = step.whole
        if whole.max_query_len <= MAX_QUERY_LEN:
            fits = len(rows) <= MAX_REQUESTS and whole.tokens.stop <= MAX_TOKENS
            return (rows,) if fits else ()
        decodes = _leading_decodes(step)
        if len(decodes) > MAX_REQUESTS or not self._have_enough_keys(step, decodes):
            return ()
        return (rows if self._may_join(step, range(decodes.stop, rows.stop)) else decodes,)

    def _keys(self, step: Step, rows: range) -> list[int]:
        """At most how many keys each of these requests attends to."""
        longest = step.whole.max_seq_len
        lengths = step.seq_lens[rows.start : rows.stop] if step.seq_lens else [longest] * len(rows)
        window = self.route.layer.window
        return [min(length, window) for length in lengths] if window else lengths

    def _have_enough_keys(self, step: Step, decodes: range) -> bool:
        layer = self.route.layer
        key_bytes = 2 * layer.kv_heads * layer.head_size * self.cache_dtype.itemsize
        return sum(self._keys(step, decodes)) * key_bytes >= _MIN_MIXED_BYTES

    def _may_join(self, step: Step, prefills: range) -> bool:
        """A prefill is cut into requests of 8 tokens, which is cheap only if they share keys."""
        layer, tokens = self.route.layer, step.real_tokens(prefills)
        lengths = zip(step.query_lens[prefills.start :], self._keys(step, prefills), strict=True)
        pairs = sum(query_len * keys for query_len, keys in lengths)
        return (
            self.route.allows("share")
            and tokens <= _MAX_JOINING_TOKENS
            and 4 * pairs * layer.query_heads * layer.head_size <= _MAX_JOINING_FLOPS
            and prefills.stop + tokens // MAX_QUERY_LEN <= MAX_REQUESTS
        )

    def why_not(self, step: Step, row: int) -> Reason:
        decodes = _leading_decodes(step)
        if row not in decodes:
            return _BEHIND
        return _LARGE if len(decodes) > MAX_REQUESTS or decodes == step.rows else _FEW_KEYS

    def plan(self, step: Step, part: Part) -> Plan:
        if metrics.counts():
            log.info_once("our decode attention is in use")
            totals.count_this_step(self.device)
        if part.max_query_len > MAX_QUERY_LEN:
            inputs = _in_short_rows(step)
            return Plan(slice(0, step.query_starts[-1]), len(inputs[0]), inputs, MAX_QUERY_LEN)
        return Plan(part.tokens, part.requests.stop, step.tensors(part), max(part.max_query_len, 1))

    def refresh(self, plan: Plan) -> None:
        plan.work = None

    def attend(
        self,
        plan: Plan,
        layer: Any,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        impl, tokens = layer.impl, plan.tokens.stop
        forward_pass = impl.forward_pass()
        if plan.work is None or plan.first_layer is layer or plan.forward_pass is not forward_pass:
            plan.first_layer, plan.forward_pass = layer, forward_pass
            plan.work = _plan_attention(
                self.route,
                plan.trimmed_inputs(),
                tokens=tokens,
                max_query_len=plan.max_query_len,
                block_size=self.block_size,
                key_counts=totals.on_device(query.device),
            )
        q_scale = k_scale = v_scale = None
        if self.cache_dtype.itemsize == 1:
            q_scale, k_scale, v_scale = impl.scales(layer)
        if tokens < len(query):
            query, output = query[:tokens], output[:tokens]
        key_cache, value_cache = impl.halves(kv_cache)
        ops.paged_attention(
            output,
            _dense(query),
            key_cache,
            value_cache,
            plan.work,
            scale=impl.scale,
            sinks=impl.sinks,
            softcap=impl.logits_soft_cap,
            q_scale=q_scale if query.itemsize == 1 else None,
            k_scale=k_scale,
            v_scale=v_scale,
        )


def _leading_decodes(step: Step) -> range:
    return range(len([*takewhile(lambda tokens: tokens <= MAX_QUERY_LEN, step.query_lens)]))


def _in_short_rows(step: Step) -> tuple[torch.Tensor, ...]:
    """The block table, lengths and query starts, with each request cut into rows of 8 tokens.

    No CUDA graph holds a step that mixes decodes with longer queries, so these may be new tensors.
    """
    requests, later_tokens, starts = [], [], []
    for request, (first, stop) in enumerate(pairwise(step.query_starts)):
        for start in range(first, stop, MAX_QUERY_LEN):
            requests.append(request)
            later_tokens.append(max(stop - start - MAX_QUERY_LEN, 0))
            starts.append(start)
    table, seq_lens, _ = step.tensors(step.whole)
    numbers = [*requests, *later_tokens, *starts, step.query_starts[-1]]
    on_host = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=table.is_cuda)
    sizes = [len(requests), len(requests), len(requests) + 1]
    rows, later, query_starts = on_host.to(table.device, non_blocking=True).split(sizes)
    return table.index_select(0, rows), seq_lens.index_select(0, rows) - later, query_starts


def _dense(query: torch.Tensor) -> torch.Tensor:
    return query if query.stride(-1) == 1 else query.contiguous()


class Decode(Path):
    name, title, variable = "decode", "decode attention", settings.DECODE
    supports = frozenset(
        {
            route.SPECULATION,
            route.WINDOW,
            route.SINKS,
            route.SOFT_CAP,
            route.FP8_CACHE,
            route.SHARED_CACHE,
            route.FLASH_2,
            route.FLASH_4,
        }
    )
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
        return Verdict(True, f"it is on for requests with up to {MAX_QUERY_LEN} new tokens")


DECODE = Decode()
