"""These subclasses of vllm-gaudi's attention backends call `SlicedOp` in place of FusedSDPA."""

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

_APPLIED_HERE = ("sliding_window", "sinks", "logits_soft_cap")


class SlicedAttentionImpl(hpu_attn.HPUAttentionImpl):
    """This layer applies the sliding window, the sinks and the logit cap itself.

    It builds vllm-gaudi's layer without them. Each is therefore applied exactly once, whether or
    not the installed vllm-gaudi implements it correctly.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hooks.disable_stock_slicer()
        stock = inspect.signature(super().__init__).bind(*args, **kwargs)
        ours = {name: stock.arguments.get(name) for name in _APPLIED_HERE}
        stock.arguments.update({name: None for name in _APPLIED_HERE if name in stock.arguments})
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
        # A layer with chunked attention always replaces `attn_bias` with its own mask.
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
        """Return what the start-up checks need to know about this layer.

        `layer` is the vLLM module that owns this one. `process` adds the masks to a step's
        metadata.
        """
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
        copy = probes.copy_layer(self, probe, window=probe.window, sink_logits=probe.sinks)
        query, key, value = (tensor.flatten(2) for tensor in (probe.query, probe.key, probe.value))
        out = copy.forward(layer, query, key, value, None, probes.metadata_of(probe))
        return out.view(probe.query.shape)


class _LayerProxy:
    """A proxy overrides parts of a layer for one call, where vllm-gaudi has no hook."""

    def __init__(self, impl: Any) -> None:
        self._impl = impl

    def __getattr__(self, name: str) -> Any:
        return getattr(self._impl, name)


class _Decode(_LayerProxy):
    """This proxy runs one decode for a layer that has a window or sinks.

    `bucket` is the length of the step's full block list.
    """

    def __init__(self, impl: SlicedAttentionImpl, step: Any, bucket: int) -> None:
        super().__init__(impl)
        self._step, self._bucket = step, bucket

    def common_attention_args(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        impl, step = self._impl, self._step
        arguments = impl.common_attention_args(*args, **kwargs)
        if impl.use_contiguous_pa and step.block_list.shape[0] < self._bucket:
            # A window's shorter list does not follow the cache's order, so it must be gathered.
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
        """Run the probe with a latent of zeros, and its keys and values as the projection."""
        key, value = probe.key.flatten(0, 1), probe.value.flatten(0, 1)
        plain, rotary = key.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
        projected = torch.cat([plain, value[..., : self.v_head_dim]], dim=-1).flatten(1)
        latent = torch.cat([key.new_zeros(len(key), self.kv_lora_rank), rotary[:, 0]], dim=-1)
        copy = probes.copy_layer(self, probe, kv_b_proj=lambda _: (projected, None))
        out = copy.forward_mha(probe.query.flatten(0, 1), latent, None, probes.metadata_of(probe))
        return out.view(*probe.query.shape[:3], -1)


class _WithSlicedOp(_LayerProxy):
    """This proxy gives an MLA layer `SlicedOp` as its FusedSDPA module."""

    def __init__(self, impl: SlicedMLAImpl) -> None:
        super().__init__(impl)
        self.fused_scaled_dot_product_attention = SlicedOp(impl.fused_scaled_dot_product_attention)


# These classes keep vllm-gaudi's names, because its runner checks a backend's `__name__` before it
# embeds multimodal input.
class HPUAttentionBackendV1(hpu_attn_v1.HPUAttentionBackendV1):
    @staticmethod
    def get_impl_cls() -> type[SlicedAttentionImpl]:
        return SlicedAttentionImpl


class HPUMLAAttentionBackend(hpu_attn.HPUMLAAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SlicedMLAImpl]:
        return SlicedMLAImpl
