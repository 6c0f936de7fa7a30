"""The CPU backend writes the cache with the reference op, and attends one request at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from vllm_kvslice import metrics, ops, settings
from vllm_kvslice.backends.cpu.gatherer import Gatherer
from vllm_kvslice.backends.cpu.limits import refuse
from vllm_kvslice.backends.cpu.request import Tiling, attend

_NO_SCALE = torch.ones(())


@dataclass(frozen=True)
class Request:
    row: int  # the request's index in the batch
    tokens: slice  # the request's tokens in the flattened batch
    length: int  # the context length plus the query length
    blocks: torch.Tensor

    @property
    def context_len(self) -> int:
        return self.length - (self.tokens.stop - self.tokens.start)

    def first_key(self, window: int | None) -> int:
        """Return the position of the earliest key that any of the request's queries attends to."""
        return 0 if window is None else max(0, self.context_len - window + 1)


@dataclass
class Metadata:
    requests: list[Request]
    tiling: Tiling
    batch: CommonAttentionMetadata


class KVSliceCpuBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """Return the shape for vLLM 0.26. From 0.35, vLLM chooses this shape and the strides."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class Builder(AttentionMetadataBuilder[Metadata]):
    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.tiling = Tiling.create(
            settings.load(),
            vllm_config.cache_config.block_size,
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.model_config.max_model_len,
        )
        layers = vllm_config.compilation_config.static_forward_context
        self.windows = dict.fromkeys(layers[name].impl.window for name in layer_names)
        name = vllm_config.cache_config.cache_dtype
        write = "reference cache write" + f" in {name}" * (name != "auto")
        metrics.announce("cpu", f"{settings.CPU}=1; {write}; {self.tiling.describe()}")

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        refuse({"non-causal attention": batch.causal is not True})
        starts = batch.query_start_loc[: batch.num_reqs + 1].tolist()
        lengths = batch.seq_lens.tolist()
        requests = [
            Request(index, slice(start, end), lengths[index], batch.block_table_tensor[index])
            for index, (start, end) in enumerate(pairwise(starts))
            if end > start
        ]
        if metrics.counts():
            for request in requests:
                query_len = request.tokens.stop - request.tokens.start
                for window in self.windows:
                    context_len = request.context_len - request.first_key(window)
                    self.tiling.count(query_len, context_len, window, layers=(self, window))
        return Metadata(requests, self.tiling, batch)


class Impl(AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: object,
    ) -> None:
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                "soft-capped attention logits": logits_soft_cap,
                f"{attn_type} attention": attn_type != AttentionType.DECODER,
                **{f"attention with {name}": value is not None for name, value in others.items()},
            }
        )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.sinks = sinks

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        key_cache, value_cache = self._split(kv_cache.transpose(1, 2))
        ops.reshape_and_cache_flash(
            key, value, key_cache, value_cache, slot_mapping, "auto", _NO_SCALE, _NO_SCALE
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend with `query` into `output`, both [tokens, H, D]. New keys are already cached."""
        if attn_metadata is None:  # The profiling run has no metadata.
            return output.zero_()
        gathered = self.keys_and_values(key, value, kv_cache, attn_metadata)
        for request, keys_and_values in zip(attn_metadata.requests, gathered, strict=True):
            result = attend(
                query[request.tokens].transpose(0, 1)[None],
                *keys_and_values,
                attn_metadata.tiling,
                scale=self.scale,
                window=self.window,
                sinks=self.sinks,
            )
            output[request.tokens] = result[0].transpose(0, 1)
        return output

    def keys_and_values(
        self, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, step: Metadata
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each request's keys and values, which are valid until the next are yielded."""
        gatherer = Gatherer(kv_cache, self.read, step.batch.max_seq_len)
        for request in step.requests:
            # The blocks before the window may now belong to another request.
            start = request.first_key(self.window)
            yield self._split(gatherer.gather(request.blocks, start, request.length))

    def read(self, block: torch.Tensor) -> torch.Tensor:
        """Return a cache block as [Hkv, N, 2D]. A compact cache dequantises it here."""
        return block

    def _split(self, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cache[..., : self.head_size], cache[..., self.head_size :]
