"""vllm-gaudi's two attention backends, with `SlicedOp` in place of their FusedSDPA call."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType
from vllm_gaudi.attention.backends import hpu_attn
from vllm_gaudi.v1.attention.backends import hpu_attn as hpu_attn_v1

from vllm_kvslice.backends.hpu import hooks
from vllm_kvslice.backends.hpu.precision import is_calibrating, precision_of
from vllm_kvslice.backends.hpu.selftest import LayerShape
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.backends.hpu.startup import Layer
from vllm_kvslice.slicing.policy import SlicedPrefill


class SlicedAttentionImpl(hpu_attn.HPUAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks.disable_stock_slicer()
        super().__init__(*args, **kwargs)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: Any,
        attn_metadata: Any,
        output: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # A chunked layer replaces the step's mask with its own, whatever stands there.
        if isinstance(attn_metadata.attn_bias, SlicedPrefill) and not self.is_chunked_attention:
            lens, window = attn_metadata.context_lens_tensor, self.sliding_window or None
            call = SlicedCall(attn_metadata.attn_bias, lens, window)
            if window and attn_metadata.window_block_list is not None:
                blocks = attn_metadata.window_block_list.shape[0] // lens.shape[0]
                call = call.on_last_blocks(blocks, attn_metadata.block_size)
            attn_metadata = hooks.with_mask(attn_metadata, call)
        return super().forward(layer, query, key, value, kv_cache, attn_metadata, output)

    def common_attention_args(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        arguments = super().common_attention_args(*args, **kwargs)
        arguments["fsdpa_op"] = SlicedOp(arguments["fsdpa_op"])
        return arguments

    def describe(self) -> Layer:
        module = self.fused_scaled_dot_product_attention
        shape = LayerShape(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            windowed=bool(self.sliding_window),
            has_sinks=self.sinks is not None,
            precision=precision_of(module),
            module=module,
        )
        return Layer(
            shape,
            decoder=self.attn_type == AttentionType.DECODER,
            chunked=self.is_chunked_attention,
            calibrating=is_calibrating(self),
        )


class SlicedMLAImpl(hpu_attn.HPUMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks.disable_stock_slicer()
        super().__init__(*args, **kwargs)

    def forward_mha(
        self, q: torch.Tensor, latent_vec_k: torch.Tensor, k_cache: Any, attn_metadata: Any
    ) -> torch.Tensor:
        if not isinstance(attn_metadata.attn_bias, SlicedPrefill):
            return super().forward_mha(q, latent_vec_k, k_cache, attn_metadata)
        call = SlicedCall(attn_metadata.attn_bias, attn_metadata.context_lens_tensor)
        return hpu_attn.HPUMLAImpl.forward_mha(
            _WithSlicedOp(self), q, latent_vec_k, k_cache, hooks.with_mask(attn_metadata, call)
        )

    def describe(self) -> Layer:
        module = self.fused_scaled_dot_product_attention
        shape = LayerShape(
            self.num_heads,
            self.num_heads,
            self.qk_head_dim,
            windowed=False,
            has_sinks=False,
            precision=precision_of(module),
            module=module,
        )
        return Layer(shape, calibrating=is_calibrating(self))


class _WithSlicedOp:
    """An MLA layer as `forward_mha` is to see it: that reads the module itself, with no hook."""

    def __init__(self, impl: SlicedMLAImpl) -> None:
        self._impl = impl
        self.fused_scaled_dot_product_attention = SlicedOp(impl.fused_scaled_dot_product_attention)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._impl, name)


# The runner tests a backend's `__name__` before it embeds multimodal input, so the names stay.
class HPUAttentionBackendV1(hpu_attn_v1.HPUAttentionBackendV1):
    @staticmethod
    def get_impl_cls() -> type[SlicedAttentionImpl]:
        return SlicedAttentionImpl


class HPUMLAAttentionBackend(hpu_attn.HPUMLAAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SlicedMLAImpl]:
        return SlicedMLAImpl
