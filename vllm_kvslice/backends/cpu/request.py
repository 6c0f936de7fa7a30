"""This module attends for one request on the CPU, in tiles if it is a long prefill."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from vllm_kvslice import log, metrics
from vllm_kvslice.settings import Settings, SliceSettings
from vllm_kvslice.slicing.buckets import Ladder, pad_ladder
from vllm_kvslice.slicing.kernels.cpu import CpuKernel
from vllm_kvslice.slicing.plan import Plan, plan_tiles
from vllm_kvslice.slicing.policy import choose_prefill
from vllm_kvslice.slicing.runner import run_plan

_KERNEL = CpuKernel()


@dataclass(frozen=True)
class Tiling:
    """This decides whether and how a request is sliced. With `ladder`, it pads as Gaudi does."""

    settings: Settings
    slicing: SliceSettings
    ladder: Ladder | None

    @classmethod
    def create(
        cls, settings: Settings, block_size: int, max_num_batched_tokens: int, max_model_len: int
    ) -> "Tiling":
        slicing = settings.slicing(max_num_batched_tokens)
        ladder = None
        if slicing.enabled and settings.strategy == "pad":
            ladder = pad_ladder(settings, block_size, max_num_batched_tokens, max_model_len)
        return cls(settings, slicing, ladder)

    def describe(self) -> str:
        if not self.slicing.enabled:
            return "slicing is off"
        shapes = "Gaudi's padded shapes" if self.ladder else "true lengths"
        return (
            f"prefills are sliced from {self.slicing.threshold} tokens, "
            f"in chunks of {self.slicing.chunk_size}, on {shapes}"
        )

    def count(self, query_len: int, context_len: int, window: int | None, layers: Hashable) -> None:
        """Tell the metrics how one request of a real step is served."""
        if plan := self.plan(query_len, context_len, window):
            log.first_slice(plan.describe())
            metrics.count(metrics.SLICE, query_len, layers=layers)
        else:
            reason = "not_sliced" if self.slicing.enabled else "off"
            metrics.count(metrics.STOCK, query_len, reason, layers=layers)

    def plan(self, query_len: int, context_len: int, window: int | None) -> Plan | None:
        """Return the tiles, or None for a decode, a first prefill or one below the threshold."""
        slicing, ladder = self.slicing, self.ladder
        if not slicing.enabled or query_len == 1 or context_len == 0:
            return None
        if ladder is None:
            if query_len + context_len < slicing.threshold:
                return None
            size = slicing.chunk_size
            return plan_tiles(query_len, context_len, size, causal_tiles=True, window=window)
        bucket = ladder.find(query_len, context_len)
        padded = (1, bucket.query, bucket.blocks * ladder.block_size)
        prefill = choose_prefill(
            self.settings, slicing, padded, [context_len], ladder.buckets, ladder.block_size
        )
        return prefill.plan(window) if prefill else None


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tiling: Tiling,
    *,
    scale: float,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attend with `query` [1, H, Q, D] over unpadded `key` and `value` [1, Hkv, C + Q, D]."""
    query_len = query.shape[2]
    context_len = key.shape[2] - query_len
    plan = tiling.plan(query_len, context_len, window)
    if plan is None:
        return _unsliced(query, key, value, scale, window, sinks)

    def padded_query(tokens: torch.Tensor) -> torch.Tensor:
        return pad(tokens, (0, 0, 0, plan.query_len - query_len))

    def padded_keys(tokens: torch.Tensor) -> torch.Tensor:
        context = pad(tokens[:, :, :context_len], (0, 0, 0, plan.context_len - context_len))
        return torch.cat([context, padded_query(tokens[:, :, context_len:])], dim=2)

    tensors = padded_query(query), padded_keys(key), padded_keys(value)
    lengths = torch.tensor([context_len])
    out = run_plan(plan, _KERNEL, *tensors, scale=scale, context_lens=lengths, sinks=sinks)
    return out[:, :, :query_len]


def _unsliced(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Attend in one call. No slicing code is used, so the result is an independent check of it."""
    query_len, kv_len = query.shape[2], key.shape[2]
    window_len = kv_len if window is None else window
    causal = query_len == kv_len <= window_len
    mask = None
    if not causal and (query_len > 1 or window_len < kv_len):
        context_len = kv_len - query_len
        visible = torch.ones(query_len, kv_len, dtype=torch.bool)
        visible.tril_(context_len).triu_(context_len - window_len + 1)
        mask = torch.where(visible, 0.0, -torch.inf)[None, None]
    out, lse = _KERNEL.attend(
        _KERNEL.prepare_query(query),
        *_KERNEL.prepare_kv(key, value),
        scale=scale,
        mask=mask,
        causal=causal,
    )
    if sinks is not None:
        out = out * torch.sigmoid(lse - sinks.view(1, -1, 1)).unsqueeze(-1)
    return out.to(query.dtype)
