"""vllm-gaudi's two attention backends, with `SlicedOp` in place of their FusedSDPA call."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionType
from vllm_gaudi.attention.backends import hpu_attn
from vllm_gaudi.v1.attention.backends import hpu_attn as hpu_attn_v1

from vllm_kvslice.backends.hpu import hooks, probes, windows
from vllm_kvslice.backends.hpu.corrections import LayerFacts
from vllm_kvslice.backends.hpu.precision import is_calibrating, precision_of
from vllm_kvslice.backends.hpu.scores import CappedProduct, DecodeSinks
from vllm_kvslice.backends.hpu.selftest import LayerShape, Probe
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.slicing.policy import SlicedPrefill

_WITHHELD = ("sliding_window", "sinks", "logits_soft_cap")


class SlicedAttentionImpl(hpu_attn.HPUAttentionImpl):
    """It keeps the window, the sinks and the cap to itself, and builds a stock layer without them.

    So each is applied exactly once, whether or not this vllm-gaudi would have got it right.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks.disable_stock_slicer()
        stock = inspect.signature(super().__init__).bind(*args, **kwargs)
        ours = {name: stock.arguments.get(name) for name in _WITHHELD}
        stock.arguments.update({name: None for name in _WITHHELD if name in stock.arguments})
        super().__init__(*stock.args, **stock.kwargs)
        window, self.sink_logits = ours["sliding_window"], ours["sinks"]
        max_model_len = get_current_vllm_config().model_config.max_model_len
        self.window = window if window and window < max_model_len else None
        self.softcap = ours["logits_soft_cap"] or None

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
        step = attn_metadata
        # A chunked layer replaces the step's mask with its own, whatever stands there.
        if isinstance(step.attn_bias, SlicedPrefill) and not self.is_chunked_attention:
            call = SlicedCall(step.attn_bias, step.context_lens_tensor, self.window)
            blocks = step.block_list
            if self.window and step.window_block_list is not None:
                blocks = step.window_block_list
                count = blocks.shape[0] // step.context_lens_tensor.shape[0]
                call = call.on_last_blocks(count, step.block_size)
            step = hooks.with_fields(step, attn_bias=call, block_list=blocks)
        elif self.window:
            is_encoder = self.attn_type != AttentionType.DECODER
            fields = windows.layer_fields(step, self.window, query.dtype, is_encoder)
            step = hooks.with_fields(step, **fields)
        if step.is_prompt or not (self.window or self.sink_logits is not None):
            return super().forward(layer, query, key, value, kv_cache, step, output)
        decode = _Decode(self, step, attn_metadata.block_list.shape[0])
        out = hpu_attn.HPUAttentionImpl.forward(decode, layer, query, key, value, kv_cache, step)
        return decode.finish(out)

    def common_attention_args(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        arguments = super().common_attention_args(*args, **kwargs)
        arguments["fsdpa_op"] = SlicedOp(arguments["fsdpa_op"], self.softcap)
        arguments["sinks"] = self.sink_logits
        if self.softcap:
            arguments["matmul_qk_op"] = CappedProduct(arguments["matmul_qk_op"], self.softcap)
        return arguments

    def describe(self, layer: Any, process: Callable[..., Any]) -> LayerFacts:
        """`layer` is the vLLM module that owns this one; `process` completes a step's metadata."""
        module = self.fused_scaled_dot_product_attention
        shape = LayerShape(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            windowed=bool(self.window),
            has_sinks=self.sink_logits is not None,
            precision="float32 (capped)" if self.softcap else precision_of(module),
            module=module,
            prefill=partial(self._run_probe, layer),
            capped=bool(self.softcap),
            step=partial(probes.run_step, self, layer, process),
        )
        return LayerFacts(
            shape,
            decoder=self.attn_type == AttentionType.DECODER,
            chunked=self.is_chunked_attention,
            calibrating=is_calibrating(self),
            window=self.window,
            alibi=self.alibi_slopes is not None,
        )

    def _run_probe(self, layer: Any, probe: Probe) -> torch.Tensor:
        twin = probes.twin(self, probe, window=probe.window, sink_logits=probe.sinks)
        query, key, value = (tensor.flatten(2) for tensor in (probe.query, probe.key, probe.value))
        out = twin.forward(layer, query, key, value, None, probes.metadata_of(probe))
        return out.view(probe.query.shape)


class _StandIn:
    """A layer with a few things changed for one call, where vllm-gaudi offers no hook for them."""

    def __init__(self, impl: Any) -> None:
        self._impl = impl

    def __getattr__(self, name: str) -> Any:
        return getattr(self._impl, name)


class _Decode(_StandIn):
    """One decode of a layer with a window or sinks. The step reads `bucket` blocks in all."""

    def __init__(self, impl: SlicedAttentionImpl, step: Any, bucket: int) -> None:
        super().__init__(impl)
        self._step, self._bucket = step, bucket

    def common_attention_args(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        impl, step = self._impl, self._step
        arguments = impl.common_attention_args(*args, **kwargs)
        if impl.use_contiguous_pa and step.block_list.shape[0] < self._bucket:
            hpu_attn._set_fetch_by_id(impl.k_cache, True)
            hpu_attn._set_fetch_by_id(impl.v_cache, True)
        if impl.sink_logits is not None:
            product = arguments["matmul_qk_op"]
            self._sinks = DecodeSinks(product, impl.sink_logits, step.attn_bias, step.block_mapping)
            arguments["matmul_qk_op"], arguments["sinks"] = self._sinks, None
        return arguments

    def finish(self, out: torch.Tensor) -> torch.Tensor:
        return out if self._impl.sink_logits is None else self._sinks.apply(out)


class SlicedMLAImpl(hpu_attn.HPUMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks.disable_stock_slicer()
        super().__init__(*args, **kwargs)

    def forward_mha(
        self, q: torch.Tensor, latent_vec_k: torch.Tensor, k_cache: Any, attn_metadata: Any
    ) -> torch.Tensor:
        if isinstance(attn_metadata.attn_bias, SlicedPrefill):
            call = SlicedCall(attn_metadata.attn_bias, attn_metadata.context_lens_tensor)
            attn_metadata = hooks.with_fields(attn_metadata, attn_bias=call)
        return hpu_attn.HPUMLAImpl.forward_mha(
            _WithSlicedOp(self), q, latent_vec_k, k_cache, attn_metadata
        )

    def describe(self, layer: Any, process: Callable[..., Any]) -> LayerFacts:
        module = self.fused_scaled_dot_product_attention
        shape = LayerShape(
            self.num_heads,
            self.num_heads,
            self.qk_head_dim,
            windowed=False,
            has_sinks=getattr(self, "sinks", None) is not None,
            precision=precision_of(module),
            module=module,
            prefill=self._run_probe,
        )
        return LayerFacts(shape, calibrating=is_calibrating(self))

    def _run_probe(self, probe: Probe) -> torch.Tensor:
        """The probe's keys and values stand in for the projection of a latent of zeros."""
        key, value = probe.key.flatten(0, 1), probe.value.flatten(0, 1)
        plain, rotary = key.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
        projected = torch.cat([plain, value[..., : self.v_head_dim]], dim=-1).flatten(1)
        latent = torch.cat([key.new_zeros(len(key), self.kv_lora_rank), rotary[:, 0]], dim=-1)
        twin = probes.twin(self, probe, kv_b_proj=lambda _: (projected, None))
        out = twin.forward_mha(probe.query.flatten(0, 1), latent, None, probes.metadata_of(probe))
        return out.view(*probe.query.shape[:3], -1)


class _WithSlicedOp(_StandIn):
    """An MLA layer with `SlicedOp` as its module."""

    def __init__(self, impl: SlicedMLAImpl) -> None:
        super().__init__(impl)
        self.fused_scaled_dot_product_attention = SlicedOp(impl.fused_scaled_dot_product_attention)


# The runner tests a backend's `__name__` before it embeds multimodal input, so the names stay.
class HPUAttentionBackendV1(hpu_attn_v1.HPUAttentionBackendV1):
    @staticmethod
    def get_impl_cls() -> type[SlicedAttentionImpl]:
        return SlicedAttentionImpl


class HPUMLAAttentionBackend(hpu_attn.HPUMLAAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SlicedMLAImpl]:
        return SlicedMLAImpl
