"""This module finds RoPE in a traced model, as vLLM's op or as Transformers' plain arithmetic."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.fusion.nodes import arguments, calls, example, expect, may_mutate

_ELEMENTWISE = ("cos", "sin", "to", "float")


class Table(NamedTuple):
    """vLLM keeps its angles in a table, with a row of cosines and sines for each position."""

    positions: Node
    cos_sin_cache: Node


class PerToken(NamedTuple):
    """Transformers passes its angles as two tensors [1, T, rotary dim], each with equal halves."""

    cos: Node
    sin: Node


class Rope(NamedTuple):
    query: Node  # This and `key` are the inputs, with their elements in the order [T, H, D].
    key: Node
    angles: Table | PerToken
    head_size: int
    is_neox: bool
    readers: frozenset[Node]  # These are the first nodes that read the inputs.


def find(query: Node, key: Node) -> Rope:
    """Return the RoPE that produced this query and key, or raise `Mismatch`."""
    return (
        _match_vllm(query, key)
        if calls(query, operator.getitem)
        else _match_transformers(query, key)
    )


def _match_vllm(query: Node, key: Node) -> Rope:
    call, index = arguments(query, operator.getitem)
    expect(index == 0 and arguments(key, operator.getitem) == (call, 1))
    positions, query, key, head_size, table, is_neox = arguments(call, private.rope_op())
    expect(example(positions).ndim == 1 and example(table).is_contiguous())
    return Rope(query, key, Table(positions, table), head_size, is_neox, frozenset([call]))


def _match_transformers(query: Node, key: Node) -> Rope:
    (query, angles, q_reader), (key, k_angles, k_reader) = _rotation(query), _rotation(key)
    expect(angles == k_angles and all(map(_has_equal_halves, angles)))
    size, readers = example(query).shape[-1], frozenset([q_reader, k_reader])
    expect(
        example(key).shape[-1] == size and example(angles.cos).shape == example(angles.sin).shape
    )
    return Rope(query, key, angles, size, True, readers)


def _rotation(node: Node) -> tuple[Node, PerToken, Node]:
    """Match x * cos + cat(-x[half:], x[:half]) * sin on [1, H, T, D], or on its first columns."""
    result, kept = _before_transpose(node), None
    if calls(result, torch.cat):
        result, kept = _halves(result)
    straight, crossed = arguments(result, operator.add)
    (x, cos), (swapped, sin) = arguments(straight, operator.mul), arguments(crossed, operator.mul)
    negated, front = _halves(swapped)
    (back,) = arguments(negated, operator.neg)
    width = example(x).shape[-1]
    expect(_columns(front, None, width // 2) is x and _columns(back, width // 2, None) is x)
    if kept is not None:
        x = _columns(x, None, width)
        expect(_columns(kept, width, None) is x)
    source, angles = _before_transpose(x), []
    for factor in (cos, sin):
        per_token, axis = arguments(factor, "unsqueeze")
        shape = example(per_token).shape
        expect(axis == 1 and len(shape) == 3 and shape[2] == width)
        expect(str(shape[:2]) == str(example(source).shape[:2]))  # `==` would add a guard.
        angles.append(per_token)
    return source, PerToken(*angles), straight


def _before_transpose(node: Node) -> Node:
    source, *axes = arguments(node, "transpose")
    expect(
        sorted(axes) == [1, 2]
        and example(source).ndim == 4
        and str(example(source).shape[0]) == "1"
    )
    return source


def _halves(node: Any) -> Any:
    """Return the two tensors that `node` joins along the last axis."""
    expect(calls(node, torch.cat))
    values = [*node.args, *node.kwargs.values()]
    expect(values[1:] == [-1] and len(values[0]) == 2)
    return values[0]


def _columns(node: Node, start: int | None, stop: int | None) -> Node:
    source, index = arguments(node, operator.getitem)
    expect(index == (..., slice(start, stop)))
    return source


def _has_equal_halves(node: Any) -> bool:
    """Return whether `node` is an elementwise function of cat(f, f) that nothing mutates."""
    while not any(map(may_mutate, node.users)):
        scales = calls(node, operator.mul) and isinstance(node.args[1], int | float)
        if not (scales or any(calls(node, method) for method in _ELEMENTWISE)):
            first, second = _halves(node)
            return first is second
        node = node.args[0]
    return False
