"""This module finds `[RMSNorm] -> RoPE -> [fp8 query] -> write, attention` in a traced model.

The search follows the data instead of the model's classes. If a model does anything else between
these operations, the search sees it, and that layer is not fused.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import Node

from vllm_kvslice.backends.cuda.fusion import rope
from vllm_kvslice.backends.cuda.fusion.nodes import (
    Mismatch,
    arguments,
    before_reshapes,
    example,
    expect,
    may_mutate,
)
from vllm_kvslice.limits import rope_fits


class Input(NamedTuple):
    """An input is the query or the key before RoPE, and before its norm if that is fused too."""

    rows: Node
    norm: Node | None = None
    weight: Node | None = None
    epsilon: float = 0.0


class Match(NamedTuple):
    rope: rope.Rope
    query: Input
    key: Input
    quantizes_query: bool


def find(attention: Node) -> Match:
    """Return what can be fused ahead of one call of vLLM's attention op, or raise `Mismatch`."""
    query, key, value = attention.all_input_nodes[:3]
    size, dtype = example(key).shape[-1], example(key).dtype
    query = before_reshapes(query)
    quantizer = _quantizer(query)
    if quantizer:
        inputs = {n for node in quantizer for n in node.all_input_nodes if n not in quantizer}
        tensors = [n for n in inputs if n.op != "placeholder" and torch.is_tensor(example(n))]
        expect(len(tensors) == 1)
        query = before_reshapes(tensors[0])

    rotation = rope.find(query, before_reshapes(key))
    angles = rotation.angles[1]
    expect(dtype in (torch.float16, torch.bfloat16))
    expect(all(example(n).dtype == dtype for n in (rotation.query, rotation.key, value, angles)))
    expect(rotation.head_size == size == example(value).shape[-1])
    expect(rope_fits(size, example(angles).shape[-1]))

    sides = Input(rotation.query), Input(rotation.key)
    with suppress(Mismatch):  # Any other norm stays where it is.
        normed = _before_norm(rotation.query, size), _before_norm(rotation.key, size)
        expect(normed[0].epsilon == normed[1].epsilon)
        sides = normed
    expect(all(example(n).stride(-1) == 1 for n in (sides[0].rows, sides[1].rows, value)))

    # The fused op reads its inputs later than the replaced ones did, so nothing may change them.
    node, readers = attention, {*rotation.readers, *(side.norm for side in sides if side.norm)}
    while readers:
        node = node.prev
        expect(node in readers or node in quantizer or not may_mutate(node))
        readers.discard(node)
    return Match(rotation, *sides, bool(quantizer))


def _quantizer(node: Node) -> set[Node]:
    """Return the nodes that quantised the query to fp8, if `node` is their result."""
    stack = node.meta.get("nn_module_stack", {})
    call = next(reversed(stack), None)
    if call is None or "query_quant" not in stack[call][0].rpartition(".")[2]:
        return set()
    return {
        other
        for other in node.graph.nodes
        if other.op != "placeholder" and call in other.meta.get("nn_module_stack", ())
    }


def _before_norm(node: Node, size: int) -> Input:
    """Match a weighted RMSNorm over whole heads."""
    norm = before_reshapes(node)
    rows, weight, epsilon, *variance_size = arguments(norm, torch.ops.vllm_ir.rms_norm)
    expect(weight is not None and not any(variance_size) and isinstance(epsilon, float))
    if getattr(weight.target, "__name__", "") == "_get_data_attr":  # `parameter.data`
        weight = weight.args[0]
    gain = example(weight)
    expect(example(rows).shape[-1] == size and gain.shape == (size,))
    expect(gain.dtype == example(rows).dtype and gain.is_contiguous())
    return Input(rows, norm, weight, epsilon)
