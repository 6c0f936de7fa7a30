"""This adapter is for the FLASH_ATTN backend, which runs FlashAttention 2, 3 or 4."""

from copy import copy
from typing import Any

from torch import Tensor
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadataBuilder,
)

from vllm_kvslice.backends.cuda import facts, prefill, private
from vllm_kvslice.backends.cuda.adapters.builder import KVSliceBuilder
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Feature
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE

_VERSIONS = {2: features.FLASH_2, 3: None, 4: features.FLASH_4}
_MAX_FLASH_3_HEAD = 256


class KVSliceFlashImpl(KVSliceImpl, FlashAttentionImpl):
    stock = FlashAttentionImpl
    known_fields = facts.names(
        "vllm_flash_attn_version batch_invariant_enabled fa4_hd256 _dcp_dtype _dcp_max_num_tokens"
    )

    def backend_features(self) -> tuple[Feature, ...]:
        # vLLM runs version 4 on Hopper's fp8 cache, but sliced prefill can still call version 3.
        if (
            self.vllm_flash_attn_version == 4
            and self.kv_cache_dtype.startswith("fp8")
            and self.head_size <= _MAX_FLASH_3_HEAD
            and fa_utils.is_fa_version_supported(3)
        ):
            return (features.FLASH_4_FP8,)
        return facts.one_of(_VERSIONS, self.vllm_flash_attn_version, "FlashAttention")

    def captures_prefills(self) -> bool:
        return self.vllm_flash_attn_version != 2

    def attend_as_stock(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        metadata: Any,
        output: Tensor,
    ) -> Tensor:
        assert self.bound
        support = self.bound.support
        if support.kind.window is None:
            metadata = private.without_group_window(metadata)
        if (
            self.vllm_flash_attn_version == 3
            and getattr(metadata, "kvslice_is_causal", False)
            and (support.allows(DECODE) or support.allows(SLICE))
        ):
            _call_flash_3(self.bound, query, kv_cache, metadata, output)
            return output
        return super().attend_as_stock(layer, query, key, value, kv_cache, metadata, output)


def _call_flash_3(
    layer: BoundLayer, query: Tensor, kv_cache: Tensor, metadata: Any, output: Tensor
) -> None:
    """Call FlashAttention 3 directly, with the arguments that vLLM's `forward` would pass.

    The host's time often limits a step with a prefill, and `forward` checks for every feature in
    every layer. A layer that one of our paths accepts has only the features that are passed here.
    """
    kind, tokens, descales = layer.support.kind, metadata.num_actual_tokens, {}
    if layer.is_fp8:
        shape = metadata.query_start_loc.shape[0] - 1, kind.kv_heads
        scales = zip("qkv", (layer.q_scale, layer.k_scale, layer.v_scale), strict=True)
        descales = {f"{name}_descale": scale.expand(shape) for name, scale in scales}
    if tokens < query.shape[0]:
        query, output = query[:tokens], output[:tokens]
    key_cache, value_cache = layer.views(kv_cache)
    fa_utils.flash_attn_varlen_func(
        q=query,
        k=key_cache,
        v=value_cache,
        out=output,
        cu_seqlens_q=metadata.query_start_loc,
        max_seqlen_q=metadata.max_query_len,
        seqused_k=metadata.seq_lens,
        max_seqlen_k=metadata.max_seq_len,
        block_table=metadata.block_table,
        scheduler_metadata=metadata.scheduler_metadata,
        num_splits=metadata.max_num_splits,
        softmax_scale=layer.options["scale"],
        causal=True,
        window_size=[kind.window - 1, 0] if kind.window else [-1, -1],
        softcap=layer.options["softcap"],
        s_aux=layer.options["sinks"],
        fa_version=3,
        **descales,
    )


class KVSliceFlashBuilder(KVSliceBuilder, FlashAttentionMetadataBuilder):
    stock, impl_class = FlashAttentionMetadataBuilder, KVSliceFlashImpl
    known_fields = facts.names("max_num_splits sliding_window rswa_window_tensor")
    cache_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        impls = map(self._impl_of, self.layers.values())
        self.version = max((impl.vllm_flash_attn_version or 0 for impl in impls), default=0)
        self.title, self.compiles_for_shapes = f"FlashAttention {self.version}", self.version == 4
        # vLLM makes FlashAttention 3's schedule for the engine's cache type. For layers that skip
        # that type, the schedule has too many splits, and the kernel writes past its buffers.
        for layer in self.layers.values():
            if layer.kv_cache_dtype != self.cache_config.cache_dtype:
                self.cache_config = copy(self.cache_config)
                self.cache_config.cache_dtype = layer.kv_cache_dtype

    def build_part(self, step: Step, common: Any, is_alone: bool) -> Any:
        # vLLM decides by the whole step's token count how far FlashAttention may split.
        tokens, common.num_actual_tokens = common.num_actual_tokens, step.tokens
        metadata = super().build_part(step, common, is_alone)
        metadata.num_actual_tokens = tokens
        if not is_alone and metadata.scheduler_metadata is not None:
            # vLLM writes every schedule into one buffer, so the next part would overwrite it.
            metadata.scheduler_metadata = metadata.scheduler_metadata.clone()
        if not step.has_image_tokens:
            self.mark_as_causal(metadata)
        return metadata

    def mark_as_causal(self, metadata: Any) -> None:
        metadata.kvslice_is_causal = True
        if self.version == 3 and not metadata.max_num_splits:  # A CUDA graph has vLLM's own limit.
            kind = max(self.layers, key=lambda kind: kind.query_heads)
            if splits := prefill.capped_splits(kind, metadata):
                # The schedule was made for other splits, so FlashAttention must make its own.
                metadata.max_num_splits, metadata.scheduler_metadata = splits, None


class KVSliceFlashBackend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return KVSliceFlashImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSliceFlashBuilder
