"""This module defines the op that a fused layer calls.

Like vLLM's cache write, the op looks the layer up by its name.
"""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.support.verdicts import FUSION
from vllm_kvslice.ops.reference import norm_and_rotate

NAME = "kvslice::rope_and_update"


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
    context = get_forward_context()
    layer, slots = context.no_compile_layers[layer_name], context.slot_mapping.get(layer_name)
    impl = private.impls(layer)[0]
    impl.is_fused, bound = True, impl.bound or impl.bind(layer, query.device)
    if not bound.support.allows(FUSION):  # The self-check failed after the model was compiled.
        query, key = (
            norm_and_rotate(rows.float(), weight, epsilon, cos_sin, is_neox).to(rows.dtype)
            for rows, weight in ((query, q_weight), (key, k_weight))
        )
        if slots is not None:
            impl.do_kv_cache_update(layer, key, value, layer.kv_cache, slots)
        if quantizes_query:
            return layer.query_quant(query.flatten(1), bound.q_scale)[0].view(query.shape)
        return query.contiguous()
    if slots is None:  # A profiling run has no cache yet.
        key_cache, value_cache, cache_type = key[None, :0], value[None, :0], "auto"
        slots = key.new_empty(0, dtype=torch.int64)
    else:
        (key_cache, value_cache), cache_type = bound.views(layer.kv_cache), bound.kv_cache_dtype
    return ops.rope_and_cache(
        query,
        key,
        value,
        key_cache,
        value_cache,
        slots,
        cache_type,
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


_library = torch.library.Library("kvslice", "FRAGMENT")
for _name, _real, _fake in (
    ("rope_and_update", _rope_and_update, result_like),
    ("rope_angles", _angles, angles_like),
):
    _library.define(torch.library.infer_schema(_real, mutates_args=(), op_name=_name))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvslice::{_name}", _fake, lib=_library)
