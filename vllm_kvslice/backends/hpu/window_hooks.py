"""These hooks add the exact window masks and block lists to each step of a windowed model.

`hooks` installs them. They leave the steps of any other model unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from vllm_kvslice.backends.hpu import windows
from vllm_kvslice.backends.hpu.windows import Row, Windows
from vllm_kvslice.slicing.policy import SlicedPrefill

Method = Callable[..., Any]


def mark_prefill(metadata: Any, sizes: tuple[int, ...], own_mask: bool) -> None:
    """Mark a prefill step as needing window masks.

    Gemma 4's windowed layers get only the last blocks of a context. If those do not cover the
    window, the layers get the whole context instead.
    """
    metadata.window_attn_bias = Windows(sizes, own_mask)
    if metadata.window_block_list is not None:
        blocks = len(metadata.window_block_list) // len(metadata.slot_mapping)
        if not windows.last_blocks_cover(max(sizes), blocks, metadata.block_size):
            metadata.window_block_list = None


def mark_decode(
    metadata: Any, sizes: tuple[int, ...], rows: Sequence[Row], pad_block: int, contiguous: bool
) -> None:
    """Give a decode step the list of blocks that lie in its window.

    The step's shapes are already padded for data parallelism, so the ranks need not communicate.
    """
    found = windows.block_list(
        rows,
        max(sizes),
        metadata.block_size,
        batch=len(metadata.slot_mapping),
        bucket=len(metadata.block_list),
        pad_block=pad_block,
        contiguous=contiguous,
    )
    on_card = [tensor.to(metadata.block_list.device, non_blocking=True) for tensor in found]
    metadata.window_block_list, metadata.window_block_groups, metadata.window_block_usage = on_card
    metadata.window_attn_bias = Windows(sizes)


def with_exact_decodes(create: Method) -> Method:
    """Wrap `HPUModelRunner._create_decode_input_data` to correct windows and draft tokens."""

    @wraps(create)
    def wrapper(
        runner: Any, count: int, scheduled: Any, starts: Any, tables: Any, *args: Any, **kwargs: Any
    ) -> Any:
        state = getattr(runner, "_kvslice", None)
        if state is None or not state.is_corrected:
            return create(runner, count, scheduled, starts, tables, *args, **kwargs)
        width = max(scheduled[:count])
        rows = _rows(runner, tables, starts[:count], scheduled[:count], width)
        changes = {"interleaved_sliding_window": False} if state.windows else {}
        drafts = _Drafts(runner, rows)
        with _patched(runner, changes | (drafts.changes() if width > 1 else {})):
            step = create(runner, count, scheduled, starts, tables, *args, **kwargs)
        drafts.move_padding(step.attn_metadata)
        _mark(runner, step.attn_metadata, rows)
        return step

    return wrapper


def with_exact_drafts(prepare: Method) -> Method:
    """Wrap an EAGLE drafter's `prepare_attn_metadata`, which builds its own decode steps."""

    @wraps(prepare)
    def wrapper(tables: torch.Tensor, positions: torch.Tensor, runner: Any) -> Any:
        metadata = prepare(tables, positions, runner)
        starts = positions[: len(tables)].tolist()  # vllm-gaudi keeps these on the host.
        _mark(runner, metadata, _rows(runner, tables, starts, [1] * len(starts), 1))
        return metadata

    return wrapper


def with_window_masks(process: Method, replace_fields: Method) -> Method:
    """Wrap the processor's `process_metadata` to build the window masks once a step."""

    @wraps(process)
    def wrapper(
        processor: Any,
        metadata: Any,
        batch: int,
        query_len: int,
        device: torch.device,
        dtype: torch.dtype,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        marker, given_mask = metadata.window_attn_bias, metadata.attn_bias
        if isinstance(marker, Windows) and marker.own_mask:
            metadata = replace_fields(metadata, window_attn_bias=None)
        step = process(processor, metadata, batch, query_len, device, dtype, *args, **kwargs)
        if not isinstance(marker, Windows):
            return step
        fields = windows.step_fields(marker, given_mask, step, batch, query_len, dtype)
        return replace_fields(step, **fields)

    return wrapper


def skipping_replaced_masks(build_mask: Method) -> Method:
    """Wrap `_set_attn_bias_for_sliding_window` to skip the masks that we build or do not need."""

    @wraps(build_mask)
    def wrapper(processor: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        if metadata is not None and (
            isinstance(metadata.attn_bias, SlicedPrefill)
            or isinstance(metadata.window_attn_bias, Windows)
        ):
            return metadata
        return build_mask(processor, metadata, *args, **kwargs)

    return wrapper


def skipping_replaced_blocks(set_mapping: Method) -> Method:
    """Wrap `_set_block_mapping` to skip the window block lists that we have replaced."""

    @wraps(set_mapping)
    def wrapper(processor: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        is_window_block = args[3] if len(args) > 3 else kwargs.get("is_window_block")
        if is_window_block and isinstance(metadata.window_attn_bias, Windows):
            return metadata
        return set_mapping(processor, metadata, *args, **kwargs)

    return wrapper


class _Drafts:
    """This corrects a step that verifies draft tokens, where each token is one batch row.

    vllm-gaudi gives every row of a request the blocks of its first row, so drafts that cross into a
    new block miss it. It also lets the padding row of a short draft overwrite the request's first
    key.
    """

    def __init__(self, runner: Any, rows: Sequence[Row]) -> None:
        self._runner, self._rows = runner, rows
        self._make_buffers = runner.get_habana_paged_attn_buffers
        self._slots: list[list[int]] = []

    def changes(self) -> dict[str, Any]:
        return {"get_habana_paged_attn_buffers": self._buffers}

    def move_padding(self, metadata: Any) -> None:
        if all(row.table for row in self._rows):
            return
        for i, row in enumerate(self._rows):
            if not row.table:
                self._slots[i] = [self._runner._PAD_BLOCK_ID * metadata.block_size]
        old = metadata.slot_mapping
        slots = torch.tensor(self._slots, dtype=old.dtype, device="cpu")
        metadata.slot_mapping = slots.to(old.device, non_blocking=True)

    def _buffers(self, tables: Any, slots: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if not self._slots:  # The first call is for the layers that see the whole context.
            self._slots, tables = slots, [list(row.table) for row in self._rows]
        return self._make_buffers(tables, slots, *args, **kwargs)


def _rows(
    runner: Any, tables: torch.Tensor, starts: Sequence[int], counts: Sequence[int], width: int
) -> list[Row]:
    """Return `width` rows for each request. Those after the first `counts[i]` are padding."""
    size = runner.attn_block_size
    ends = [int(start) + count for start, count in zip(starts, counts, strict=True)]
    used = [tables[i, : -(-end // size)].tolist() for i, end in enumerate(ends)]
    return [
        Row(table[: position // size + 1] if position < end else (), position)
        for table, start, end in zip(runner._resolve_all_blocks(used), starts, ends, strict=True)
        for position in range(int(start), int(start) + width)
    ]


def _mark(runner: Any, metadata: Any, rows: Sequence[Row]) -> None:
    if sizes := runner._kvslice.windows:
        mark_decode(metadata, sizes, rows, runner._PAD_BLOCK_ID, runner.use_contiguous_pa)


@contextmanager
def _patched(runner: Any, changes: dict[str, Any]) -> Iterator[None]:
    """Override some attributes of the runner until the block ends."""
    before = {name: vars(runner)[name] for name in changes if name in vars(runner)}
    vars(runner).update(changes)
    try:
        yield
    finally:
        for name in changes:
            delattr(runner, name)
        vars(runner).update(before)
