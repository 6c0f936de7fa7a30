"""This adapter serves the `paged` layout: we write the cache, and vLLM's Triton kernels read it."""

from functools import partial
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

from vllm_kvslice import metrics, ops, settings
from vllm_kvslice.backends.cuda import private, selfcheck
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import PAGED_LAYOUT, Support
from vllm_kvslice.settings import LAYOUT, SettingsError


def require_support(attn_selector_config: Any) -> None:
    if reasons := private.objections(KVSlicePagedBackend, attn_selector_config):
        raise SettingsError(
            f"{LAYOUT}=paged cannot serve this model: {'; '.join(reasons)}. Unset it."
        )


class KVSlicePagedBackend(RocmAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return KVSlicePagedImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSlicePagedBuilder


class KVSlicePagedBuilder(RocmAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layer = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        if self.device.type == "cuda":
            layer.impl.self_check(layer, self.device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op that would do this.
        if metrics.counts():
            tokens = int(common_attn_metadata.query_start_loc_cpu[common_attn_metadata.num_reqs])
            metrics.count(metrics.STOCK, tokens, PAGED_LAYOUT.label, layers=self.layer_names[0])
        return super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)


class KVSlicePagedImpl(RocmAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config_or_none()
        model = config and config.model_config
        # vLLM's paged kernels would accept each of these, and silently return wrong results.
        wrong = {
            features.SOFT_CAP.name: self.logits_soft_cap,
            features.SHARED_CACHE.name: self.kv_sharing_target_layer_name is not None,
            features.OWN_MASK.name: model
            and (model.is_mm_prefix_lm or model.rswa_window is not None),
            "a sliding window in this vLLM": self.sliding_window != (-1, -1)
            and not private.paged_window_is_exact(),
        }
        for name in (name for name, is_present in wrong.items() if is_present):
            raise SettingsError(f"{LAYOUT}=paged cannot serve a model with {name}. Unset it.")

    def kvslice_support(self, layer: Any) -> Support:
        dtype = str(layer.dtype).removeprefix("torch.")
        kind = LayerKind(self.num_heads, self.num_kv_heads, self.head_size, dtype=dtype)
        return Support(settings.load(), Engine(1, 1), kind)

    def self_check(self, layer: Any, device: torch.device) -> None:
        """Stop start-up if our write is wrong on this device, since this layout has no other."""

        def write(where: Any, *inputs: torch.Tensor) -> torch.Tensor:
            key, value, slots, scale = (tensor.to(where) for tensor in inputs)
            shape = 2, selfcheck.WRITTEN_BLOCKS, selfcheck.BLOCK, key[0].numel()
            cache = torch.ones(shape, dtype=layer.kv_cache_torch_dtype, device=where)
            self._write(private.layer_with_scale(scale), key, value, cache, slots)
            return cache

        writes = partial(write, device), partial(write, "cpu")
        kind = self.kvslice_support(layer).kind
        if reason := selfcheck.failure(partial(selfcheck.write_error, kind, device, *writes)):
            raise SettingsError(f"{LAYOUT}=paged cannot write because {reason.text}. Unset it.")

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
        cache = private.keys_and_values_first(RocmAttentionBackend, kv_cache)
        self._write(layer, key, value, cache, slot_mapping)

    def _write(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,  # [2, blocks, ...]
        slot_mapping: torch.Tensor,
    ) -> None:
        key_cache, value_cache = PagedAttention.split_kv_cache(
            cache, self.num_kv_heads, self.head_size
        )
        _, k_scale, v_scale = private.scales(layer)
        ops.reshape_and_cache(
            key, value, key_cache, value_cache, slot_mapping, self.kv_cache_dtype, k_scale, v_scale
        )
