"""Calls our attention kernel, for decodes, verification, draft steps and short prefills."""

from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import log, metrics, ops
from vllm_kvslice.backends.cuda import private, totals
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.dispatch import most_decode_tokens
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.verdicts import SHARE, Support
from vllm_kvslice.limits import BLOCK_MULTIPLE

# Layers attend one after another, so all those of a device keep their partial results in one.
_workspaces: dict[torch.device, Tensor] = {}


def reserve(support: Support, device: torch.device) -> None:
    """Allocate what the largest step needs, while vLLM's memory profiling still counts it."""
    totals.on_device(device)
    zeros = torch.zeros(3, dtype=torch.int32, device=device)
    inputs = zeros[1:, None], zeros[1:], zeros
    tokens = most_decode_tokens(support.engine)
    floats = _plan(support, inputs, tokens, tokens, BLOCK_MULTIPLE).workspace_floats
    if floats >= len(_workspaces.get(zeros.device, ())):
        _workspaces.pop(zeros.device, None)
        _workspaces[zeros.device] = torch.empty(floats, dtype=torch.float32, device=device)


def _plan(
    support: Support,
    inputs: tuple[Tensor, Tensor, Tensor],  # the block table, the lengths and the query starts
    tokens: int,
    max_query_len: int,
    block_size: int,
    key_counts: Tensor | None = None,
) -> ops.AttentionPlan:
    kind = support.kind
    return ops.plan_attention(
        *inputs,
        tokens=tokens,
        max_query_len=max_query_len,
        query_heads=kind.query_heads,
        kv_heads=kind.kv_heads,
        head_size=kind.head_size,
        block_size=block_size,
        cache_dtype=kind.compact or getattr(torch, kind.cache_dtype),
        window=kind.window,
        share=support.allows(SHARE),
        key_counts=key_counts,
    )


class DecodeCall:
    """A step's leading rows. The first layer of each forward pass plans, for the others too.

    So a CUDA graph holds the planner, which reads vLLM's lengths and block table afresh in each
    replay. No draft step and no reuse of the metadata can leave a plan stale.
    """

    plan: ops.AttentionPlan | None = None
    first_layer: BoundLayer | None = None
    forward_pass: Any = None

    def __init__(self, step: Step, rows: range) -> None:
        common = step.common
        self.inputs = common.block_table_tensor, common.seq_lens, common.query_start_loc
        self.requests = rows.stop
        if rows == step.rows:
            self.tokens, self.max_query_len = step.tokens, max(step.max_query_len, 1)
        else:
            self.tokens = step.query_starts[rows.stop]
            self.max_query_len = max(1, *step.query_lens[: rows.stop])
        if metrics.counts():
            log.info_once("our decode attention is in use")
            totals.count_this_step(common.seq_lens.device)

    def make_plan(self, support: Support, block_size: int) -> None:
        # Cut only here, so that a step that replays a CUDA graph does not pay for the views.
        (table, seq_lens, starts), count = self.inputs, self.requests
        inputs = table[:count], seq_lens[:count], starts[: count + 1]
        counts = totals.on_device(table.device)
        self.plan = _plan(support, inputs, self.tokens, self.max_query_len, block_size, counts)
        self.plan.workspace = _workspaces[table.device]

    def attend(self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor) -> None:
        """`query` and `output` are the whole batch's, [T, H, D]."""
        forward_pass = private.forward_pass()
        if self.plan is None or self.first_layer is layer or self.forward_pass is not forward_pass:
            self.first_layer, self.forward_pass = layer, forward_pass
            self.make_plan(layer.support, kv_cache.shape[2])
        self.launch(layer, query, kv_cache, output)

    def launch(self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor) -> None:
        assert self.plan is not None
        if self.tokens < query.shape[0]:
            query, output = query[: self.tokens], output[: self.tokens]
        key_cache, value_cache = layer.halves(kv_cache)
        ops.paged_attention(
            output,
            query if query.stride(-1) == 1 else query.contiguous(),
            key_cache,
            value_cache,
            self.plan,
            scale=layer.scale,
            sinks=layer.sinks,
            softcap=layer.softcap,
            q_scale=layer.q_scale if query.itemsize == 1 else None,
            k_scale=layer.k_scale if layer.is_fp8 else None,
            v_scale=layer.v_scale if layer.is_fp8 else None,
        )
