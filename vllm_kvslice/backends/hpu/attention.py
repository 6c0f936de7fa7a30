"""vllm-gaudi's two attention backends, with `SlicedOp` in place of their FusedSDPA call."""

from functools import partial
from typing import Any, TypeVar

import torch
from vllm.v1.attention.backend import AttentionType
from vllm_gaudi.attention.backends import hpu_attn
from vllm_gaudi.v1.attention.backends import hpu_attn as hpu_attn_v1

from vllm_kvslice.backends.hpu import hooks
from vllm_kvslice.backends.hpu.precision import is_calibrating, precision_of
from vllm_kvslice.backends.hpu.selftest import LayerShape, Probe
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.backends.hpu.startup import Layer
from vllm_kvslice.slicing.policy import SlicedPrefill
from vllm_kvslice.slicing.unsliced import full_mask

Impl = TypeVar("Impl")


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
        elif self._lacks_window_mask(attn_metadata):
            mask, lens = attn_metadata.attn_bias, attn_metadata.context_lens_tensor
            mask = full_mask(mask, mask.shape[3] - mask.shape[2], lens, self.sliding_window)
            attn_metadata = hooks.with_mask(attn_metadata, mask)
        return super().forward(layer, query, key, value, kv_cache, attn_metadata, output)

    def _lacks_window_mask(self, metadata: Any) -> bool:
        """vllm-gaudi before 0.33 builds none for a model that has a window in every layer.

        It then uses the kernel's own window, which takes the query to start at the first key.
        That is wrong for any prefill with a context.
        """
        return bool(
            self.sliding_window
            and metadata.is_prompt
            and metadata.block_list is not None
            and metadata.window_attn_bias is None
            and self.prefill_impl == "fsdpa_impl"
            and not self.use_merged_prefill
        )

    def common_attention_args(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        arguments = super().common_attention_args(*args, **kwargs)
        arguments["fsdpa_op"] = SlicedOp(arguments["fsdpa_op"])
        return arguments

    def describe(self, layer: Any = None) -> Layer:
        """`layer` is the vLLM module that owns this one."""
        module = self.fused_scaled_dot_product_attention
        shape = LayerShape(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            windowed=bool(self.sliding_window),
            has_sinks=self.sinks is not None,
            precision=precision_of(module),
            module=module,
            prefill=partial(self._run_probe, layer),
        )
        return Layer(
            shape,
            decoder=self.attn_type == AttentionType.DECODER,
            chunked=self.is_chunked_attention,
            calibrating=is_calibrating(self),
        )

    def _run_probe(self, layer: Any, probe: Probe) -> torch.Tensor:
        twin = _twin(self, probe, sliding_window=probe.window, sinks=probe.sinks)
        query, key, value = (tensor.flatten(2) for tensor in (probe.query, probe.key, probe.value))
        out = twin.forward(layer, query, key, value, None, hooks.metadata_of(probe))
        return out.view(probe.query.shape)


class SlicedMLAImpl(hpu_attn.HPUMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks.disable_stock_slicer()
        super().__init__(*args, **kwargs)

    def forward_mha(
        self, q: torch.Tensor, latent_vec_k: torch.Tensor, k_cache: Any, attn_metadata: Any
    ) -> torch.Tensor:
        if isinstance(attn_metadata.attn_bias, SlicedPrefill):
            call = SlicedCall(attn_metadata.attn_bias, attn_metadata.context_lens_tensor)
            attn_metadata = hooks.with_mask(attn_metadata, call)
        return hpu_attn.HPUMLAImpl.forward_mha(
            _WithSlicedOp(self), q, latent_vec_k, k_cache, attn_metadata
        )

    def describe(self, layer: Any = None) -> Layer:
        module = self.fused_scaled_dot_product_attention
        shape = LayerShape(
            self.num_heads,
            self.num_heads,
            self.qk_head_dim,
            windowed=False,
            has_sinks=False,
            precision=precision_of(module),
            module=module,
            prefill=self._run_probe,
        )
        return Layer(shape, calibrating=is_calibrating(self))

    def _run_probe(self, probe: Probe) -> torch.Tensor:
        """The probe's keys and values stand in for the projection of a latent of zeros."""
        key, value = probe.key.flatten(0, 1), probe.value.flatten(0, 1)
        plain, rotary = key.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
        projected = torch.cat([plain, value[..., : self.v_head_dim]], dim=-1).flatten(1)
        latent = torch.cat([key.new_zeros(len(key), self.kv_lora_rank), rotary[:, 0]], dim=-1)
        twin = _twin(self, probe, kv_b_proj=lambda _: (projected, None))
        out = twin.forward_mha(probe.query.flatten(0, 1), latent, None, hooks.metadata_of(probe))
        return out.view(*probe.query.shape[:3], -1)


def _twin(impl: Impl, probe: Probe, **changes: Any) -> Impl:
    """A shallow copy with the probe's settings, so that the self-test alters no real layer."""
    twin = object.__new__(type(impl))
    changes |= {"scale": probe.scale, "fused_scaled_dot_product_attention": probe.module}
    vars(twin).update(vars(impl) | changes)
    return twin


class _WithSlicedOp:
    """An MLA layer with `SlicedOp` as its module, since `forward_mha` offers no hook for that."""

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
