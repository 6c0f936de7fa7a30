"""These helpers run the self-tests' inputs through a copy of a layer, with a separate cache."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.v1.attention.backend import AttentionType
from vllm_gaudi.extension import kernels, utils

from vllm_kvslice.backends.hpu import hooks, window_hooks, windows
from vllm_kvslice.backends.hpu.exactness import BLOCK_SIZE, StepProbe
from vllm_kvslice.backends.hpu.selftest import Probe

Impl = TypeVar("Impl")
_PRODUCTS = ("matmul_qk", "matmul_av", "batch2block_matmul", "block2batch_matmul")


def copy_layer(impl: Impl, probe: Probe | StepProbe, **changes: Any) -> Impl:
    """Return a shallow copy with the probe's settings, so that no real layer changes."""
    copy = object.__new__(type(impl))
    settings = {"scale": probe.scale, "fused_scaled_dot_product_attention": probe.module}
    vars(copy).update(vars(impl) | settings | changes)
    return copy


def metadata_of(probe: Probe) -> Any:
    """Return the metadata that a layer without a cache would get for this prefill."""
    metadata = _prefill_metadata(probe.context_lens, probe.query.shape[1], None, None)
    metadata.attn_bias = probe.mask
    if isinstance(probe.mask, torch.Tensor):
        metadata.window_attn_bias = {probe.window: probe.mask}
    return hooks.runner_module().trim_attn_metadata(metadata)


def run_step(impl: Any, layer: Any, process: Callable[..., Any], step: StepProbe) -> torch.Tensor:
    """Run the step like a real request's. `process` is vllm-gaudi's `process_metadata`."""
    (batch, length), device = step.query.shape[:2], step.query.device
    count = step.key.shape[1] // BLOCK_SIZE
    # The blocks lie in reverse order, so that a wrong lookup shows. A padding block comes last.
    tables = torch.arange(batch * count, device="cpu").flip(0).view(batch, count)
    positions = torch.tensor(step.starts, device="cpu")[:, None] + torch.arange(length)
    slots = tables.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
    if length == 1:
        metadata = _decode_metadata(step, tables, slots.to(device), impl.use_contiguous_pa)
    else:
        context = tables[:, : -(-max(step.starts) // BLOCK_SIZE)].flatten().int()
        lens = torch.tensor(step.starts, dtype=torch.int32, device=device)
        blocks = context.to(device) if len(context) else None
        metadata = _prefill_metadata(lens, length, blocks, slots.to(device))
        window_hooks.mark_prefill(metadata, _window_sizes(step), own_mask=False)
    metadata = hooks.runner_module().trim_attn_metadata(metadata)
    metadata = process(metadata, batch, length, device, step.query.dtype)

    def cached(tensor: torch.Tensor) -> torch.Tensor:
        blocks = tensor.reshape(-1, BLOCK_SIZE, *tensor.shape[2:]).flip(0)
        return torch.cat([blocks, torch.zeros_like(blocks[:1])]).flatten(0, 1)

    def new(tensor: torch.Tensor) -> torch.Tensor:
        rows = [tensor[i, start : start + length] for i, start in enumerate(step.starts)]
        return torch.stack(rows).flatten(2)

    copy = copy_layer(
        impl,
        step._replace(module=step.module or _bfloat16_module()),
        window=step.window,
        sink_logits=step.sinks,
        softcap=step.softcap,
        attn_type=AttentionType.DECODER,
        softmax=utils.Softmax(),
        k_cache=utils.VLLMKVCache(),
        v_cache=utils.VLLMKVCache(is_v_cache=True),
        **{name: utils.Matmul() for name in _PRODUCTS},
    )
    cache = cached(step.key), cached(step.value), None, None
    inputs = step.query.flatten(2), new(step.key), new(step.value)
    return copy.forward(layer, *inputs, cache, metadata).view(step.query.shape)


def _window_sizes(step: StepProbe) -> tuple[int, ...]:
    """Return the step's window, or the sequence length if it has none.

    Without any window, vllm-gaudi would build the masks of the model's windowed layers.
    """
    return (step.window or step.key.shape[1],)


def _bfloat16_module() -> torch.nn.Module | None:
    kernel = kernels.fsdpa()
    return None if kernel is None else utils.ModuleFusedSDPA(kernel)


def _prefill_metadata(lens: torch.Tensor, query_len: int, blocks: Any, slots: Any) -> Any:
    return hooks.runner_module().HPUAttentionMetadataV1.make_prefill_metadata(
        attn_bias=None,
        block_list=blocks,
        context_lens_tensor=lens,
        seq_lens_tensor=torch.full_like(lens, query_len),
        slot_mapping=slots,
        block_size=BLOCK_SIZE,
    )


def _decode_metadata(
    step: StepProbe, tables: torch.Tensor, slots: torch.Tensor, contiguous: bool
) -> Any:
    rows = [windows.Row(*row) for row in zip(tables.tolist(), step.starts, strict=True)]
    pad_block = tables.numel()
    blocks, groups, usage = windows.block_list(
        rows,
        step.key.shape[1],
        BLOCK_SIZE,
        batch=len(rows),
        bucket=pad_block + 1,
        pad_block=pad_block,
        contiguous=contiguous,
    )
    parts = ("list", "usage", "groups")
    metadata = hooks.runner_module().HPUAttentionMetadataV1.make_decode_metadata(
        block_list=blocks.to(slots.device),
        block_usage=usage.clamp(max=BLOCK_SIZE).to(slots.device, step.query.dtype),
        block_groups=groups.to(slots.device),
        input_positions=None,
        slot_mapping=slots,
        block_size=BLOCK_SIZE,
        **{f"{kind}_block_{part}": None for kind in ("window", "chunked") for part in parts},
    )
    window_hooks.mark_decode(metadata, _window_sizes(step), rows, pad_block, contiguous)
    return metadata
