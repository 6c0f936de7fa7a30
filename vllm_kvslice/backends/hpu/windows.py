"""Exact sliding windows: what a decode reads, and what each kind of step hides.

A token sees `window` tokens, itself included. Every shape here follows from the step's bucket,
so warm-up meets them all, and no tensor is read back from the card.
"""

from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import torch

from vllm_kvslice.slicing.masks import hidden_score
from vllm_kvslice.slicing.unsliced import full_mask, key_positions


class Windows(NamedTuple):
    """Stands in a step's `window_attn_bias` until `step_fields` puts the masks there."""

    sizes: tuple[int, ...]  # those of the model's layers
    # The step may have a mask of its own, as for images, so vllm-gaudi's is built and narrowed.
    own_mask: bool = False


class Row(NamedTuple):
    """One token of a decode step."""

    table: Sequence[int]  # its sequence's cache blocks; none for a row that only pads
    position: int


class BlockList(NamedTuple):
    """The cache blocks that a decode step reads, in vllm-gaudi's form. Each is [N]."""

    blocks: torch.Tensor
    groups: torch.Tensor  # the row that reads the block, or -1
    # How many tokens there are from the block's first to the row's own. It is not cut to the
    # block's size, so that it tells where every window starts.
    usage: torch.Tensor


def blocks_spanned(window: int, block_size: int) -> int:
    """The most blocks that a window overlaps."""
    return (window + block_size - 2) // block_size + 1


def block_list(
    rows: Sequence[Row],
    window: int,
    block_size: int,
    *,
    batch: int,
    bucket: int,
    pad_block: int,
    contiguous: bool,
) -> BlockList:
    """The blocks that overlap each row's window, for a step that reads `bucket` blocks in all.

    Contiguous paged attention reads the front of the cache in place, so block i is entry i. A
    list as long as the bucket keeps that order. A shorter one has to be gathered.
    """
    blocks: list[int] = []
    groups: list[int] = []
    usage: list[int] = []
    for group, (table, position) in enumerate(rows):
        first = max(position + 1 - window, 0) // block_size
        own = table[first : position // block_size + 1]
        blocks += own
        groups += [group] * len(own)
        usage += range(position + 1 - first * block_size, 0, -block_size)[: len(own)]
    size = min(bucket, batch * blocks_spanned(window, block_size))
    places = blocks if contiguous and size == bucket else range(len(blocks))
    where = torch.tensor(places, dtype=torch.long, device="cpu")

    def padded(values: list[int], fill: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.full((size,), fill, dtype=dtype, device="cpu")
        tensor[where] = torch.tensor(values, dtype=dtype, device="cpu")
        return tensor

    return BlockList(
        padded(blocks, pad_block, torch.long),
        padded(groups, -1, torch.long),
        padded(usage, 1, torch.int32),
    )


def step_fields(
    windows: Windows, given_mask: Any, step: Any, batch: int, query_len: int, dtype: torch.dtype
) -> dict[str, Any]:
    """What a step's metadata gains once vllm-gaudi has processed it: a mask for each window.

    `given_mask` is its `attn_bias` from before that. Only merged prefill brings one.
    """
    sizes = [index(size) for size in windows.sizes]
    if not step.is_prompt:
        usage, groups = step.window_block_usage, step.window_block_groups
        mapping = groups.unsqueeze(1) == torch.arange(batch, device=groups.device)
        masks = {size: _decode_mask(usage, step.block_size, size, dtype) for size in sizes}
        return {"window_block_mapping": mapping.to(dtype), "window_attn_bias": masks}
    own = step.window_attn_bias if windows.own_mask and given_mask is None else given_mask
    return {
        "window_attn_bias": {
            size: prefill_mask(step, query_len, size, dtype, own) for size in sizes
        }
    }


def prefill_mask(
    step: Any,
    query_len: int,
    window: int,
    dtype: torch.dtype,
    own: torch.Tensor | None = None,
    both_ways: bool = False,
) -> torch.Tensor | None:
    """The mask of an unsliced prefill; None if the plain causal call is exact.

    `own` is a mask that says more than causality. Keys outside the window are hidden in it, which
    changes nothing if they were hidden before. `both_ways` is an encoder's window.
    """
    lens = step.context_lens_tensor
    if own is not None:
        # Merged prefill has a length for each sequence, but merges only those with no context.
        lens = lens[: own.shape[0]]
        queries, keys, padding = key_positions(query_len, own.shape[3] - query_len, lens)
        hidden = (keys <= queries - window) | padding
        if both_ways:
            hidden |= keys >= queries + window
        return own.masked_fill(hidden, hidden_score(own.dtype))
    blocks = step.block_list if step.window_block_list is None else step.window_block_list
    if blocks is None and step.attn_bias is None and query_len <= window:
        return None
    frame = 0 if blocks is None else blocks.shape[0] // lens.shape[0] * step.block_size
    if step.window_block_list is not None:
        lens = lens_in_frame(lens, frame, step.block_size)
    return full_mask(lens.new_empty(0, 0, query_len, 0, dtype=dtype), frame, lens, window)


def layer_fields(step: Any, window: int, dtype: torch.dtype, is_encoder: bool) -> dict[str, Any]:
    """The metadata under which a layer that knows of no window attends to exactly this one."""
    masks = step.window_attn_bias
    if not step.is_prompt:
        if not isinstance(masks, dict):
            raise RuntimeError(
                "kvslice: this vllm-gaudi made a decode step in a way that the plugin does not "
                "know, so the step would ignore the sliding window. "
                f"Set --max-model-len {window} or less."
            )
        return {
            "block_list": step.window_block_list,
            "block_groups": step.window_block_groups,
            "block_mapping": step.window_block_mapping,
            "attn_bias": masks[window],
        }
    if isinstance(masks, dict):
        mask = masks[window]
    else:  # A pooling model's step, or the one that measures memory before start-up's decision.
        own = step.attn_bias if is_encoder else None
        mask = prefill_mask(step, step.slot_mapping.shape[-1], window, dtype, own, is_encoder)
    blocks = step.block_list if step.window_block_list is None else step.window_block_list
    return {"attn_bias": mask, "block_list": blocks}


def frame_holds(window: int, blocks: int, block_size: int) -> bool:
    """Whether a context's last `blocks` blocks always hold what a first query token sees."""
    return blocks >= blocks_spanned(window - 1, block_size)


def lens_in_frame(context_lens: torch.Tensor, frame: int, block_size: int) -> torch.Tensor:
    """How much of each context lies in its last blocks, which have `frame` slots."""
    whole_blocks = (context_lens + block_size - 1) // block_size * block_size
    return context_lens - (whole_blocks - frame).clamp(min=0)


def _decode_mask(
    usage: torch.Tensor, block_size: int, window: int, dtype: torch.dtype
) -> torch.Tensor:
    """[N, block_size]. The list suits the longest window, so a shorter one may hide whole blocks.

    vllm-gaudi subtracts each block's maximum, which -inf would turn into NaN.
    """
    slots = torch.arange(block_size, dtype=torch.int32, device=usage.device)
    distances = usage.unsqueeze(1) - 1 - slots
    mask = torch.zeros(distances.shape, dtype=dtype, device=usage.device)
    return mask.masked_fill_((distances < 0) | (distances >= window), torch.finfo(dtype).min / 2)
