"""This module defines the op that a fused layer calls.

Like vLLM's cache write, the op looks the layer up by its name.
"""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import private, tiles
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.support.verdicts import FUSION
from vllm_kvslice.ops.reference import norm_and_rotate

NAME = "kvslice::rope_and_update"
NAME_WITH_KEYS = f"{NAME}_with_keys"


def _rope_and_update(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cos_sin: torch.Tensor,
    is_neox: bool,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    epsilon: float,
    quantizes_query: bool,
    layer_name: str,
) -> torch.Tensor:
    """Return the rotated query. Attention depends on it, and therefore runs after the write."""
    rope = cos_sin, is_neox, q_weight, k_weight, epsilon
    return _update(query, key, value, rope, quantizes_query, layer_name, rotated_keys=None)


def _rope_and_update_with_keys(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cos_sin: torch.Tensor,
    is_neox: bool,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    epsilon: float,
    quantizes_query: bool,
    layer_name: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also return the rotated keys. They are filled in only if attention may need them."""
    rope, keys = (cos_sin, is_neox, q_weight, k_weight, epsilon), key.new_empty(key.shape)
    return _update(query, key, value, rope, quantizes_query, layer_name, keys), keys


def _update(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rope: tuple[Any, ...],
    quantizes_query: bool,
    layer_name: str,
    rotated_keys: torch.Tensor | None,
) -> torch.Tensor:
    cos_sin, is_neox, q_weight, k_weight, epsilon = rope
    context = get_forward_context()
    layer, slots = context.no_compile_layers[layer_name], context.slot_mapping.get(layer_name)
    impl = private.impls(layer)[0]
    impl.is_fused, bound = True, impl.bound or impl.bind(layer, query.device)
    assert rotated_keys is not None or not bound.recent, "The graph is for another cache type."
    if not bound.support.allows(FUSION):  # The self-check failed after the model was compiled.
        query, key = (
            norm_and_rotate(rows.float(), weight, epsilon, cos_sin, is_neox).to(rows.dtype)
            for rows, weight in ((query, q_weight), (key, k_weight))
        )
        if rotated_keys is not None:
            rotated_keys.copy_(key)
        if slots is not None:
            impl.do_kv_cache_update(layer, key, value, layer.kv_cache, slots)
        if quantizes_query:
            return layer.query_quant(query.flatten(1), bound.q_scale)[0].view(query.shape)
        return query.contiguous()
    if rotated_keys is not None and _may_need_keys(context, bound, layer_name):
        # The kernel can put keys only into a cache, so the result stands in for one.
        in_order = torch.arange(len(key), device=key.device)
        destination = rotated_keys[None], torch.empty_like(rotated_keys)[None], in_order, "auto"
    elif slots is None:  # A profiling run has no cache yet.
        destination = key[None, :0], value[None, :0], key.new_empty(0, dtype=torch.int64), "auto"
    else:
        destination, rotated_keys = bound.destination(layer.kv_cache, slots), None
    query = ops.rope_and_cache(
        query,
        key,
        value,
        *destination,
        bound.k_scale,
        bound.v_scale,
        positions=None,
        cos_sin_cache=cos_sin,
        is_neox=is_neox,
        q_weight=q_weight,
        k_weight=k_weight,
        epsilon=epsilon,
        q_scale=bound.q_scale if quantizes_query else None,
    )
    if rotated_keys is not None and slots is not None:
        impl.do_kv_cache_update(layer, rotated_keys, value, layer.kv_cache, slots)
    return query


def _may_need_keys(context: Any, layer: BoundLayer, name: str) -> bool:
    """Return True for a long query, and for a piecewise graph, which may be replayed for one."""
    if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE or not context.attn_metadata:
        return True
    return tiles.needs_own_rows(layer, context.attn_metadata[name].max_query_len)


def _angles(
    cos_sin_cache: torch.Tensor, positions: torch.Tensor, query: torch.Tensor
) -> torch.Tensor:
    """Return a row for each query token. Like vLLM's RoPE, this ignores any further positions."""
    return cos_sin_cache.index_select(0, positions[: query.shape[0]])


def angles_like(
    cos_sin_cache: torch.Tensor, positions: torch.Tensor, query: torch.Tensor
) -> torch.Tensor:
    return cos_sin_cache.new_empty(query.shape[0], cos_sin_cache.shape[1])


def result_like(query: torch.Tensor, *args: Any) -> torch.Tensor:
    *_, quantizes_query, _ = args
    return query.new_empty(query.shape, dtype=torch.float8_e4m3fn if quantizes_query else None)


def results_like(query: torch.Tensor, key: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    return result_like(query, key, *args), key.new_empty(key.shape)


_library = torch.library.Library("kvslice", "FRAGMENT")
for _name, _real, _fake in (
    ("rope_and_update", _rope_and_update, result_like),
    ("rope_and_update_with_keys", _rope_and_update_with_keys, results_like),
    ("rope_angles", _angles, angles_like),
):
    _library.define(torch.library.infer_schema(_real, mutates_args=(), op_name=_name))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvslice::{_name}", _fake, lib=_library)
