"""This module inspects the nodes of a graph that Dynamo has traced."""

import operator
from typing import Any

import torch
from torch.fx import Node

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "contiguous")
_IN_PLACE = (
    *(operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv),
    *(operator.ipow, operator.imod, operator.ifloordiv, operator.imatmul),
)


class Mismatch(Exception):
    """The graph does not have the form that was looked for."""


def expect(holds: object) -> None:
    if not holds:
        raise Mismatch


def example(node: Node) -> Any:
    return node.meta["example_value"]


def calls(node: object, op: Any) -> bool:
    """Return whether `node` calls `op`, which is a method's name, a function or a torch op."""
    kind = "call_method" if isinstance(op, str) else "call_function"
    if not isinstance(node, Node) or node.op != kind:
        return False
    return getattr(node.target, "overloadpacket", node.target) == op


def arguments(node: Any, op: Any) -> Any:
    """Return the arguments of `node`, which must call `op` with only positional arguments."""
    expect(calls(node, op) and not node.kwargs)
    return node.args


def before_reshapes(node: Node) -> Node:
    """Follow `node` back through reshapes, but not through a view that changes the dtype."""
    while any(calls(node, method) for method in _RESHAPES):
        source = node.all_input_nodes[0]
        if example(source).dtype != example(node).dtype:
            break
        node = source
    return node


def may_mutate(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return node.op == "call_module"
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(getattr(target, name)._schema.is_mutable for name in target.overloads())
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.is_mutable
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    return (
        isinstance(target, torch._ops.HigherOrderOperator)  # These include Triton kernels.
        or target in _IN_PLACE
        or name.endswith("_")
        or bool({"out", "inplace"} & node.kwargs.keys())
    )
