"""The `flash` layout: vLLM's FlashAttention backend with our write, prefill and decode."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)

from vllm_kvslice import log, ops, settings
from vllm_kvslice.backends.cuda import obstacles, private, sliced
from vllm_kvslice.backends.cuda.batch import MAX_DECODES, Part, Slicing
from vllm_kvslice.ops.decode import decode_attention

_STOCK_DECODE = "decode attention is vLLM's own"


class KVSliceFlashBackend(FlashAttentionBackend):
    """It keeps the name FLASH_ATTN, which vLLM tests for in many places."""

    @staticmethod
    def get_impl_cls() -> type:
        return KVSliceFlashImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSliceFlashBuilder


@dataclass
class SlicedMetadata(FlashAttentionMetadata):
    """A step with long prefills. The inherited fields still describe the whole batch."""

    long: tuple[sliced.Prefill, ...] = ()
    rest: tuple[tuple[Part, FlashAttentionMetadata], ...] = ()


@dataclass
class DecodeMetadata(FlashAttentionMetadata):
    """A step for our decode attention: request i has token i and no other."""


def _slicing(config: Any) -> Slicing | None:
    """None where slicing is off, or where the engine does not allow it."""
    if config is None or config.model_config is None:
        return None
    slicing = Slicing.of(
        settings.load(),
        config.scheduler_config.max_num_batched_tokens,
        config.model_config.max_model_len,
    )
    if slicing is None:
        return None
    if obstacle := obstacles.in_engine(config):
        log.warning_once(f"prefill is not sliced with {obstacle}")
        return None
    if caveat := slicing.caveat(config.model_config.max_model_len):
        log.warning_once(caveat)
    return slicing


def _decodes(config: Any) -> bool:
    """Whether our decode attention is on, and the engine allows it."""
    if not settings.load().decode:
        return False
    if obstacle := obstacles.in_engine(config):
        log.warning_once(f"{_STOCK_DECODE} with {obstacle}")
    return obstacle is None


class KVSliceFlashBuilder(FlashAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.slicing, self.decodes = _slicing(self.vllm_config), _decodes(self.vllm_config)
        if (self.slicing or self.decodes) and type(self) is not KVSliceFlashBuilder:
            # vLLM derives builders that rearrange the batch, as for chunked attention.
            log.info_once(f"attention is vLLM's own in the layers of {type(self).__name__}")
            self.slicing, self.decodes = None, False
        if self.slicing:
            self.supports_update_block_table = False  # It would leave the parts' tables stale.
        if settings.load().fuse:
            self._log_fusion()

    def _log_fusion(self) -> None:
        """Builders come after the profiling run, so this counts what really ran, cached or not."""
        layers = get_layers_from_vllm_config(self.vllm_config, Attention).values()
        fused = sum(
            type(layer.impl) is KVSliceFlashImpl and layer.impl.is_fused for layer in layers
        )
        message = f"the write is fused in {fused} of {len(layers)} layers"
        if fused:
            log.info_once(message)
        else:
            log.warning_once(
                f"{message}: that needs torch.compile, and RoPE right before attention"
            )

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op.
        whole = super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)
        common, slicing = common_attn_metadata, self.slicing
        if not (slicing or self.decodes) or self._may_be_captured(common.num_actual_tokens):
            return whole
        if common_prefix_len or common.causal is not True:
            log.info_once("attention is vLLM's own in steps that cascade or are not causal")
            return whole
        if self.decodes and common.max_query_len == 1:
            if common.num_reqs <= MAX_DECODES:
                return DecodeMetadata(**vars(whole))
            log.info_once(f"{_STOCK_DECODE} in batches of more than {MAX_DECODES} requests")
        if (
            slicing is None
            or common.max_query_len < slicing.min_query
            or common.max_seq_len < slicing.threshold
            or common.seq_lens_cpu_upper_bound is None
        ):
            return whole
        long, rest = slicing.divide(
            common.query_start_loc_cpu[: common.num_reqs + 1].tolist(),
            common.seq_lens_cpu_upper_bound[: common.num_reqs].tolist(),
        )
        if not long:
            return whole
        return SlicedMetadata(
            **vars(whole),
            long=tuple(sliced.Prefill(part, slicing, whole.block_table) for part in long),
            rest=tuple((part, _narrowed(whole, part)) for part in rest),
        )

    def _may_be_captured(self, tokens: int) -> bool:
        """Whether the step may be frozen into a CUDA graph that other kinds of step replay."""
        config = self.vllm_config.compilation_config
        captures_attention = config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        if captured := captures_attention and tokens <= config.max_cudagraph_capture_size:
            log.warning_once("attention is vLLM's own in CUDA graphs that also serve prefills")
        return captured


def _narrowed(whole: FlashAttentionMetadata, part: Part) -> FlashAttentionMetadata:
    """The metadata of a batch that holds only `part`."""
    first, stop = part.requests.start, part.requests.stop
    return replace(
        whole,
        num_actual_tokens=part.tokens.stop - part.tokens.start,
        max_query_len=part.max_query_len,
        max_seq_len=part.max_seq_len,
        query_start_loc=whole.query_start_loc[first : stop + 1] - part.tokens.start,
        seq_lens=whole.seq_lens[part.requests],
        block_table=whole.block_table[part.requests],
        scheduler_metadata=None,
        max_num_splits=0,
    )


class KVSliceFlashImpl(FlashAttentionImpl):
    is_fused = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.slicing = _slicing(get_current_vllm_config_or_none())
        if self.slicing and (obstacle := obstacles.to_slicing(self)):
            log.info_once(f"prefill is not sliced in layers with {obstacle}")
            self.slicing = None
        self.decodes = settings.load().decode
        if self.decodes and (obstacle := obstacles.to_decode(self)):
            log.info_once(f"{_STOCK_DECODE} in layers with {obstacle}")
            self.decodes = False

    @property
    def reads_only_the_cache(self) -> bool:
        """Whether `forward` ignores its `key` and `value`."""
        return self.attn_type == AttentionType.DECODER and self.dcp_world_size == 1

    def halves(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[blocks, heads, block size, 2 * D] as keys and values [blocks, block size, heads, D]."""
        keys, values = kv_cache.transpose(1, 2).chunk(2, dim=-1)
        return keys, values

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
        key_cache, value_cache = self.halves(kv_cache)
        _, k_scale, v_scale = private.scales(layer)
        ops.reshape_and_cache_flash(
            key, value, key_cache, value_cache, slot_mapping, self.kv_cache_dtype, k_scale, v_scale
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        stock = super().forward

        def paged(queries: torch.Tensor, metadata: Any, out: torch.Tensor) -> torch.Tensor:
            if self.sliding_window[0] < 0:
                metadata = private.without_group_window(metadata)
            fusions = output_scale, output_block_scale
            return stock(layer, queries, key, value, kv_cache, metadata, out, *fusions)

        if self.decodes and type(attn_metadata) is DecodeMetadata and output_scale is None:
            self._decode(layer, query, kv_cache, attn_metadata, output)
            return output
        if self.slicing and attn_metadata is None:
            sliced.claim_memory(self.slicing, query, output, self.num_kv_heads)
        if not self.slicing or type(attn_metadata) is not SlicedMetadata:
            return paged(query, attn_metadata, output)

        for prefill in attn_metadata.long:
            prefill.attend(
                query,
                *self.halves(kv_cache.view(query.dtype)),
                output,
                scale=self.scale,
                softcap=self.logits_soft_cap,
                descales=private.scales(layer) if query.itemsize == 1 else None,
            )
        for part, metadata in attn_metadata.rest:
            paged(query[part.tokens], metadata, output[part.tokens])
        return output

    def _decode(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: DecodeMetadata,
        output: torch.Tensor,
    ) -> None:
        rows = slice(min(metadata.num_actual_tokens, len(metadata.seq_lens)))  # Either is padded.
        q_scale, k_scale, v_scale = private.scales(layer) if query.itemsize == 1 else (None,) * 3
        earlier = self.sliding_window[0]
        log.info_once("our decode attention is in use")
        decode_attention(
            output[rows],
            query[rows] if query.stride(-1) == 1 else query[rows].contiguous(),
            *self.halves(kv_cache.view(query.dtype)),
            metadata.block_table[rows],
            metadata.seq_lens[rows],
            scale=self.scale,
            window=None if earlier < 0 else earlier + 1,
            q_scale=q_scale,
            k_scale=k_scale,
            v_scale=v_scale,
        )
