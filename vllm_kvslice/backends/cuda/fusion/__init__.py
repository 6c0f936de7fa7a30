"""This package replaces each layer's QK-norm, RoPE and cache write with one op in the FX graph."""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.fusion import match, op, rope
from vllm_kvslice.backends.cuda.fusion.nodes import Mismatch, calls, example
from vllm_kvslice.backends.cuda.support.verdicts import FUSION

_STOCK_WRITE = "vllm::unified_kv_cache_update"


@cache
def install() -> None:
    private.rope_op()  # If this hook is missing, fail before anything has been changed.
    private.before_graph_split(rewrite)
    private.trace_rope_as_one_op()
    # vLLM's compile-cache key covers its variables and the code that it traces, but not our pass.
    folders = (Path(private.__file__).parent, Path(ops.__file__).parent)
    sources = b"".join(path.read_bytes() for at in folders for path in sorted(at.rglob("*.py")))
    envs.environment_variables["VLLM_KVSLICE_FUSION_HASH"] = hashlib.sha256(sources).hexdigest


def rewrite(module: GraphModule, splitting_ops: list[str]) -> list[str]:
    """Fuse every layer that matches. The fused op runs where the stock write would."""
    layers = get_forward_context().no_compile_layers if is_forward_context_available() else {}
    tables: dict[Any, Node] = {}

    def as_table(angles: rope.Table | rope.PerToken, query: Node) -> Node:
        """Return the node for the angles. Layers with the same angles and tokens share one."""
        key = angles, str(example(query).shape[0])
        if key not in tables:
            tables[key] = _as_table(module.graph, angles, query)
        return tables[key]

    for attention in list(module.graph.nodes):
        if not calls(attention, torch.ops.vllm.unified_attention_with_output):
            continue
        write = attention.kwargs.get("kv_cache_dummy_dep")
        if write is None or write.args[:2] != attention.args[1:3] or len(write.users) != 1:
            continue
        name = private.layer_name(write.args[2])
        support = support_of(layers.get(name))
        if support and support.allows(FUSION):
            with suppress(Mismatch):
                found, with_keys = match.find(attention), support.kind.format.recent_tokens > 0
                _fuse(attention, write, name, found, as_table, with_keys)
    module.recompile()
    ours = op.NAME_WITH_KEYS, op.NAME
    return [*splitting_ops, *ours] if _STOCK_WRITE in splitting_ops else splitting_ops


def _add(graph: Graph, function: Callable[..., Any], *args: Any) -> Node:
    node = graph.call_function(function, args)
    node.meta["example_value"] = function(*map_arg(args, example))
    return node


def _as_table(graph: Graph, angles: rope.Table | rope.PerToken, query: Node) -> Node:
    """Add a node for each token's cosines and sines, so that no layer has to look them up."""
    if isinstance(angles, rope.Table):
        args = angles.cos_sin_cache, angles.positions, query
        return _add(graph, torch.ops.kvslice.rope_angles.default, *args)
    first_half = (0, slice(None), slice(example(angles.cos).shape[-1] // 2))
    halves = [_add(graph, operator.getitem, node, first_half) for node in angles]
    return _add(graph, torch.cat, halves, -1)


def _fuse(
    attention: Node,
    write: Node,
    name: str,
    found: match.Match,
    as_table: Callable[..., Any],
    with_keys: bool,
) -> None:
    """Insert the fused op. The replaced nodes become unused, and the compiler drops them."""
    graph = attention.graph
    for reader in found.rope.readers:
        # The `maybe_inplace` overload may overwrite the inputs that the fused op is to read.
        if isinstance(reader.target, torch._ops.OpOverload):
            reader.target = reader.target.overloadpacket.default
    with graph.inserting_before(write):
        query, key = (
            _add(graph, torch.reshape, side.rows, (-1, *example(like).shape[1:]))
            for side, like in zip((found.query, found.key), attention.all_input_nodes, strict=False)
        )
        args: tuple[Any, ...] = (
            *(query, key, write.args[1], as_table(found.rope.angles, query), found.rope.is_neox),
            *(found.query.weight, found.key.weight, found.query.epsilon),
            *(found.quantizes_query, name),
        )
        if with_keys:
            both = graph.call_function(torch.ops.kvslice.rope_and_update_with_keys.default, args)
            both.meta["example_value"] = op.results_like(*map_arg(args, example))
            fused, key = (_add(graph, operator.getitem, both, index) for index in range(2))
        else:  # Attention then ignores `key`, and reads the keys from the cache.
            fused = graph.call_function(torch.ops.kvslice.rope_and_update.default, args)
            fused.meta["example_value"] = op.result_like(*map_arg(args, example))
    attention.update_arg(0, fused)
    attention.update_arg(1, key)
    attention.update_kwarg("kv_cache_dummy_dep", None)
    graph.erase_node(write)
