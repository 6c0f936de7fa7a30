"""This module builds the block lists and masks that make sliding windows exact.

A token attends to `window` tokens, itself included. Every shape depends only on the step's bucket,
so warm-up compiles them all, and no tensor is read back from the card.
"""

from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import torch

from vllm_kvslice.slicing.masks import hidden_score
from vllm_kvslice.slicing.unsliced import full_mask, key_positions


class Windows(NamedTuple):
    """This placeholder stays in `window_attn_bias` until `step_fields` replaces it with masks."""

    sizes: tuple[int, ...]  # the window sizes of the model's layers
    # If the step may have a special mask, as for images, vllm-gaudi builds that mask and we add the
    # window to it.
    own_mask: bool = False


class Row(NamedTuple):
    """A row is one token of a decode step."""

    table: Sequence[int]  # These are the sequence's cache blocks. A padding row has none.
    position: int


class BlockList(NamedTuple):
    """This lists the cache blocks that a decode step reads, as vllm-gaudi does. Tensors are [N]."""

    blocks: torch.Tensor
    groups: torch.Tensor  # the row that reads the block, or -1
    # This counts the tokens from the start of the block to the row's own token. It is not clamped
    # to the block size, so the start of any window can be computed from it.
    usage: torch.Tensor


def blocks_spanned(window: int, block_size: int) -> int:
    """Return the largest number of blocks that a window can overlap."""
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
    """List the blocks that overlap each row's window. The full list has `bucket` entries.

    Contiguous paged attention reads the front of the cache in place, so block i must be entry i. A
    window's list keeps that order if it is as long as the full list. A shorter one must be
    gathered.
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
    """Return a mask for each window size, as fields for the processed metadata.

    `given_mask` is the step's `attn_bias` from before processing. Only merged prefill sets one.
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
    bidirectional: bool = False,
) -> torch.Tensor | None:
    """Return the window mask of an unsliced prefill, or None if a plain causal call is exact.

    `own` is an existing mask that is more than causal, and the window is added to it. With
    `bidirectional`, the window extends both ways, as in an encoder.
    """
    lens = step.context_lens_tensor
    if own is not None:
        # Merged prefill has one mask but a length for each sequence. It merges only sequences with
        # no context, so the first length serves for all.
        lens = lens[: own.shape[0]]
        queries, keys, padding = key_positions(query_len, own.shape[3] - query_len, lens)
        hidden = (keys <= queries - window) | padding
        if bidirectional:
            hidden |= keys >= queries + window
        return own.masked_fill(hidden, hidden_score(own.dtype))
    blocks = step.block_list if step.window_block_list is None else step.window_block_list
    if blocks is None and step.attn_bias is None and query_len <= window:
        return None
    kept_len = 0 if blocks is None else blocks.shape[0] // lens.shape[0] * step.block_size
    if step.window_block_list is not None:
        lens = lens_in_last_blocks(lens, kept_len, step.block_size)
    return full_mask(lens.new_empty(0, 0, query_len, 0, dtype=dtype), kept_len, lens, window)


def layer_fields(step: Any, window: int, dtype: torch.dtype, is_encoder: bool) -> dict[str, Any]:
    """Return the metadata fields that restrict a layer without a window to this window."""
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
    else:  # Pooling models and the memory profiling run have no prebuilt masks.
        own = step.attn_bias if is_encoder else None
        mask = prefill_mask(step, step.slot_mapping.shape[-1], window, dtype, own, is_encoder)
    blocks = step.block_list if step.window_block_list is None else step.window_block_list
    return {"attn_bias": mask, "block_list": blocks}


def last_blocks_cover(window: int, blocks: int, block_size: int) -> bool:
    """Return whether the last `blocks` blocks always cover the first query token's window."""
    return blocks >= blocks_spanned(window - 1, block_size)


def lens_in_last_blocks(context_lens: torch.Tensor, kept_len: int, block_size: int) -> torch.Tensor:
    """Return how many tokens of each context lie in its last blocks, of `kept_len` slots in all."""
    whole_blocks = (context_lens + block_size - 1) // block_size * block_size
    return context_lens - (whole_blocks - kept_len).clamp(min=0)


def _decode_mask(
    usage: torch.Tensor, block_size: int, window: int, dtype: torch.dtype
) -> torch.Tensor:
    """Return the additive mask [N, block_size] for one window size.

    The block list is made for the longest window, so a shorter window may mask whole blocks. The
    fill value is finite because vllm-gaudi subtracts each block's maximum, and -inf would give NaN.
    """
    slots = torch.arange(block_size, dtype=torch.int32, device=usage.device)
    distances = usage.unsqueeze(1) - 1 - slots
    mask = torch.zeros(distances.shape, dtype=dtype, device=usage.device)
    return mask.masked_fill_((distances < 0) | (distances >= window), torch.finfo(dtype).min / 2)
