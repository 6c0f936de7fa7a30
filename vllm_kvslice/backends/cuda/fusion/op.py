"""The op that a fused layer calls. Like vLLM's write, it finds the cache by the layer's name."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import private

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
    """Returns the query. Attention takes that, which orders it after the write."""
    context = get_forward_context()
    layer, slots = context.no_compile_layers[layer_name], context.slot_mapping.get(layer_name)
    layer.impl.is_fused = True
    if slots is None:  # A profiling run has no cache yet.
        caches, slots, kind = (
            (key[None, :0], value[None, :0]),
            key.new_empty(0, dtype=torch.int64),
            "auto",
        )
    else:
        caches, kind = layer.impl.halves(layer.kv_cache), layer.impl.kv_cache_dtype
    q_scale, k_scale, v_scale = private.scales(layer)
    return ops.rope_and_cache(
        query,
        key,
        value,
        *caches,
        slots,
        kind,
        k_scale,
        v_scale,
        positions=None,
        cos_sin_cache=cos_sin,
        is_neox=is_neox,
        q_weight=q_weight,
        k_weight=k_weight,
        epsilon=epsilon,
        q_scale=q_scale if quantizes_query else None,
    )


def result_like(query: torch.Tensor, *args: Any) -> torch.Tensor:
    *_, quantizes_query, _ = args
    return query.new_empty(query.shape, dtype=torch.float8_e4m3fn if quantizes_query else None)


_library = torch.library.Library("kvslice", "FRAGMENT")
_library.define(
    torch.library.infer_schema(_rope_and_update, mutates_args=(), op_name="rope_and_update")
)
_library.impl(NAME, _rope_and_update, "CompositeExplicitAutograd")
torch.library.register_fake(NAME, result_like, lib=_library)
