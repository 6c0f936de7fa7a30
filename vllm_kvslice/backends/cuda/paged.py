"""The `paged` layout: vLLM's Triton readers over a cache that we write."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.rocm_attn import (
    RocmAttentionBackend,
    RocmAttentionImpl,
    RocmAttentionMetadataBuilder,
)
from vllm.v1.attention.ops.paged_attn import PagedAttention

from vllm_kvslice import metrics, ops
from vllm_kvslice.backends.cuda import obstacles, private
from vllm_kvslice.backends.cuda.route import PAGED_LAYOUT
from vllm_kvslice.settings import LAYOUT, SettingsError


class KVSlicePagedBackend(RocmAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return KVSlicePagedImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSlicePagedBuilder


class KVSlicePagedBuilder(RocmAttentionMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op.
        if metrics.counts():
            tokens = int(common_attn_metadata.query_start_loc_cpu[common_attn_metadata.num_reqs])
            metrics.count(metrics.STOCK, tokens, PAGED_LAYOUT.label, layers=self.layer_names[0])
        return super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)


class KVSlicePagedImpl(RocmAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if obstacle := obstacles.to_paged(self, get_current_vllm_config_or_none()):
            raise SettingsError(f"{LAYOUT}=paged cannot serve a model with {obstacle}. Unset it.")

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.attn_type in (AttentionType.ENCODER_ONLY, AttentionType.ENCODER):
            return
        key_cache, value_cache = PagedAttention.split_kv_cache(
            private.keys_and_values_first(RocmAttentionBackend, kv_cache),
            self.num_kv_heads,
            self.head_size,
        )
        _, k_scale, v_scale = private.scales(layer)
        ops.reshape_and_cache(
            key, value, key_cache, value_cache, slot_mapping, self.kv_cache_dtype, k_scale, v_scale
        )
