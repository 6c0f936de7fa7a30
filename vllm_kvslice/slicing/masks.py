"""This module builds the tiles' masks on the device, without reading any tensor on the host."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from vllm_kvslice.slicing.plan import Kind, Plan, Span, Tile


class Mask(NamedTuple):
    bias: torch.Tensor  # [B or 1, 1, Q or 1, KV], added to the scores
    empty: torch.Tensor | None  # [B or 1, 1, Q or 1] bool: the rows that see no key


def hidden_score(dtype: torch.dtype) -> float:
    """Return the value that an additive mask adds to a masked key's score.

    It is finite where possible, because FusedSDPA's handling of -inf is unknown, and it stays
    finite when a kernel multiplies it by log2(e). No finite float16 is low enough: scores are
    computed in float32, and two of them can differ by more than 65,504.
    """
    return -torch.inf if dtype == torch.float16 else torch.finfo(dtype).min / 2


class Masks:
    """This caches the masks of one run. Each is built once, and freed after its last tile."""

    def __init__(self, plan: Plan, context_lens: torch.Tensor | None, like: torch.Tensor) -> None:
        if context_lens is None and plan.min_context < plan.context_len:
            raise ValueError("a plan with context padding needs context_lens")
        self._plan = plan
        self._context_lens = context_lens
        self._dtype, self._device = like.dtype, like.device
        self._built: dict[Hashable, Mask] = {}
        self._last_user: dict[Hashable, Tile] = {}

    def take(self, tile: Tile) -> Mask:
        plan, key = self._plan, self._plan.mask_key(tile)
        if not self._last_user:  # Building this lazily lets unmasked tiles launch first.
            self._last_user = {plan.mask_key(call): call for call in plan.calls if call.masked}
        if key not in self._built:
            self._built[key] = self._build(tile)
        return self._built.pop(key) if self._last_user[key] == tile else self._built[key]

    def padding(self, kv: Span) -> torch.Tensor:
        """Return a boolean [B, 1, 1, KV] that marks the padding in this range of the context."""
        return self._positions(kv) >= self._real_context()

    def _build(self, tile: Tile) -> Mask:
        fill = hidden_score(self._dtype)
        if tile.kind is Kind.TRIANGLE:
            square = torch.full((1, 1, *tile.shape), fill, dtype=self._dtype, device=self._device)
            return Mask(square.triu_(1), None)
        hidden = self.padding(tile.kv) if tile.kind is Kind.ROW else self._outside_window(tile)
        bias = torch.zeros(hidden.shape, dtype=self._dtype, device=self._device)
        return Mask(bias.masked_fill_(hidden, fill), hidden.all(-1))

    def _outside_window(self, tile: Tile) -> torch.Tensor:
        plan = self._plan
        assert plan.window is not None
        rows, keys = self._positions(tile.query).view(1, 1, -1, 1), self._positions(tile.kv)
        if plan.depends_on_lengths(tile):
            return (keys <= rows + self._real_context() - plan.window) | self.padding(tile.kv)
        rows = rows + plan.context_len
        return (keys <= rows - plan.window) | (keys > rows)

    def _real_context(self) -> torch.Tensor:
        assert self._context_lens is not None
        return self._context_lens.view(-1, 1, 1, 1)

    def _positions(self, span: Span) -> torch.Tensor:
        return torch.arange(span.start, span.stop, dtype=torch.int32, device=self._device)
