"""Presents a layer's recent tokens to vLLM as one more layer, which has a cache but never runs."""

from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_kvslice import formats
from vllm_kvslice.backends.recent.manager import RecentManager
from vllm_kvslice.limits import BLOCK_MULTIPLE


class Companion(torch.nn.Module, AttentionLayerBase):
    def __init__(self, owner: Any) -> None:
        super().__init__()
        self.layer_name = f"{owner.layer_name}.recent"
        self.format = formats.COMPACT[owner.kv_cache_dtype]
        self.shape = {"num_kv_heads": owner.num_kv_heads, "head_size": owner.head_size}
        self.dtype = torch.bfloat16 if owner.dtype == torch.float32 else owner.dtype
        self.kv_cache = torch.tensor([])  # vLLM binds [blocks, heads, block size, 2 * D] here.

    def get_attn_backend(self) -> type[AttentionBackend]:
        return RecentBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """Ask for the largest block that no prefix hit ends in. `pages.fit_windows` divides it."""
        cache = vllm_config.cache_config
        size = gcd(cache.block_size, cache.prefix_match_unit or 0)
        return RecentManager.layer_config(
            AttentionSpec(block_size=size, dtype=self.dtype, **self.shape),
            sliding_window=self.format.recent_tokens,
            tile_tokens=self.format.tile_tokens,
            max_in_flight_steps=vllm_config.max_concurrent_batches,
            num_speculative_tokens=vllm_config.num_speculative_tokens,
            num_lookahead_tokens=vllm_config.num_lookahead_tokens,
        )

    def slots(self) -> Tensor:
        """Return where this step's tokens go, which is -1 for those that are not held."""
        return get_forward_context().slot_mapping[self.layer_name]

    def table(self) -> Tensor:
        """Return this step's block table. Before a request's boundary, its entries may be stale."""
        return get_forward_context().attn_metadata[self.layer_name].block_table


class _Metadata(NamedTuple):
    block_table: Tensor


class _Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # vLLM keeps the table at one address.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> _Metadata:
        # vLLM maps the tokens that are not held to the null block. Other layers read that block
        # with a weight of 0, so it must never hold a NaN.
        torch.threshold_(common_attn_metadata.slot_mapping, self.kv_cache_spec.block_size - 1, -1)
        return _Metadata(common_attn_metadata.block_table_tensor)


class RecentBackend(AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("The layer that owns the recent tokens attends to them.")

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        return [MultipleOf(BLOCK_MULTIPLE)]
