"""Calls our attention kernel, for decodes, verification, draft steps and short prefills."""

from typing import Any

import torch
from torch import Tensor

from vllm_kvslice import log, metrics, ops
from vllm_kvslice.backends.cuda import private, totals
from vllm_kvslice.backends.cuda.bound import BoundLayer, KeysAndValues
from vllm_kvslice.backends.cuda.router import most_decode_tokens
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.verdicts import SHARE, Support
from vllm_kvslice.backends.cuda.tiles import own_rows
from vllm_kvslice.limits import BLOCK_MULTIPLE

# Layers attend one after another, so all layers on a device share a buffer for partial results.
_workspaces: dict[torch.device, Tensor] = {}


def reserve(support: Support, device: torch.device) -> None:
    """Allocate what the largest step needs, while vLLM's memory profiling still counts it."""
    totals.on_device(device)
    zeros = torch.zeros(3, dtype=torch.int32, device=device)
    inputs = zeros[1:, None], zeros[1:], zeros
    tokens = most_decode_tokens(support.engine)
    cache_format = support.kind.format
    recent = {"recent_table": inputs[0], "recent_block_size": BLOCK_MULTIPLE}
    options = recent if cache_format.recent_tokens else {}
    plan = _plan(support, inputs, tokens, tokens, cache_format.tile_tokens, **options)
    floats = plan.workspace_floats
    # A buffer that is large enough must stay, because CUDA graphs may hold its address.
    if zeros.device not in _workspaces or floats > len(_workspaces[zeros.device]):
        _workspaces.pop(zeros.device, None)
        _workspaces[zeros.device] = torch.empty(floats, dtype=torch.float32, device=device)


def _plan(
    support: Support,
    inputs: tuple[Tensor, Tensor, Tensor],  # the block table, the lengths and the query starts
    tokens: int,
    max_query_len: int,
    block_size: int,
    **options: Any,
) -> ops.AttentionPlan:
    kind, name = support.kind, support.kind.format.name
    return ops.plan_attention(
        *inputs,
        tokens=tokens,
        max_query_len=max_query_len,
        query_heads=kind.query_heads,
        kv_heads=kind.kv_heads,
        head_size=kind.head_size,
        block_size=block_size,
        cache_dtype=getattr(torch, name) if kind.format.vllm_can_read else name,
        window=kind.window,
        share=support.allows(SHARE),
        **options,
    )


class DecodeCall:
    """This call attends for the leading requests of one step, in every layer of one kind.

    The first layer of each forward pass makes the plan, and the others reuse it. A CUDA graph
    therefore holds the planner, which reads vLLM's lengths and block table again in each replay.
    So neither a draft step nor any reuse of the metadata can leave a plan stale.
    """

    plan: ops.AttentionPlan | None = None
    first_layer: BoundLayer | None = None
    forward_pass: Any = None
    recent_table: Tensor | None = None  # vLLM may put the layers' recent tokens in several groups.

    def __init__(self, step: Step, requests: range, support: Support) -> None:
        common = step.common
        self.inputs = common.block_table_tensor, common.seq_lens, common.query_start_loc
        self.requests, self.support = requests.stop, support
        if requests == step.requests:
            self.tokens, self.max_query_len = step.tokens, max(step.max_query_len, 1)
        else:
            self.tokens = step.query_starts[requests.stop]
            self.max_query_len = max(1, *step.query_lens[: requests.stop])
        if metrics.counts():
            log.info_once("our decode attention is in use")
            totals.count_this_step(common.seq_lens.device)

    def make_plan(self, block_size: int, recent_block_size: int = 0) -> None:
        # The inputs are cut only now, so that a step that replays a CUDA graph makes no views.
        (table, seq_lens, starts), count = self.inputs, self.requests
        inputs = table[:count], seq_lens[:count], starts[: count + 1]
        self.plan = _plan(
            *(self.support, inputs, self.tokens, self.max_query_len, block_size),
            key_counts=totals.on_device(table.device),
            recent_table=None if self.recent_table is None else self.recent_table[:count],
            recent_block_size=recent_block_size,
        )
        self.plan.workspace = _workspaces[table.device]

    def attend(
        self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor, own: KeysAndValues
    ) -> None:
        """Fill this call's tokens of `output`. Both it and `query` are the batch's [T, H, D]."""
        forward_pass, recent = private.forward_pass(), layer.recent
        table = recent and recent.table()
        is_new_pass = self.first_layer is layer or self.forward_pass is not forward_pass
        if self.plan is None or is_new_pass or self.recent_table is not table:
            self.first_layer, self.forward_pass, self.recent_table = layer, forward_pass, table
            self.make_plan(kv_cache.shape[2], recent.kv_cache.shape[2] if recent else 0)
        rows = own_rows(layer, self.max_query_len, own, self.tokens)
        self.launch(layer, query, kv_cache, output, **rows)

    def launch(
        self, layer: BoundLayer, query: Tensor, kv_cache: Tensor, output: Tensor, **rows: Any
    ) -> None:
        assert self.plan is not None
        if self.tokens < query.shape[0]:
            query, output = query[: self.tokens], output[: self.tokens]
        key_cache, value_cache = layer.views(kv_cache)
        ops.paged_attention(
            output,
            query if query.stride(-1) == 1 else query.contiguous(),
            key_cache,
            value_cache,
            self.plan,
            q_scale=layer.q_scale if query.itemsize == 1 else None,
            recent=layer.recent and layer.recent_views(),
            **layer.options,
            **rows,
        )
