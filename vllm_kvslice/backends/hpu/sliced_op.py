"""What a layer calls in place of its FusedSDPA module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import kernel_of
from vllm_kvslice.slicing.plan import mask_overflows, safe_rows
from vllm_kvslice.slicing.policy import MASK_ITEM_BYTES, SlicedPrefill
from vllm_kvslice.slicing.runner import rows, run_plan, tensor_source


class SlicedCall:
    """One layer's share of a `SlicedPrefill`. It reaches `SlicedOp` as the attention mask.

    On the way vllm-gaudi may measure it, to cut the query where a mask is too large. It gives the
    size of a one-row mask, which is never cut. Any other use of it raises, as the self-test shows.
    """

    def __init__(
        self, prefill: SlicedPrefill, context_lens: torch.Tensor, window: int | None = None
    ) -> None:
        self.prefill, self.context_lens, self.window = prefill, context_lens, window

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, 1, 1, self.prefill.context_len + self.prefill.query_len

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def element_size(self) -> int:
        return MASK_ITEM_BYTES

    def on_last_blocks(self, blocks: int, block_size: int) -> "SlicedCall":
        """The same call for a layer that is handed only each context's last `blocks` blocks."""
        frame = blocks * block_size
        whole_blocks = (self.context_lens + block_size - 1) // block_size * block_size
        dropped = (whole_blocks - frame).clamp(min=0)
        old = self.prefill
        proven = min(old.min_context, frame - block_size)
        prefill = SlicedPrefill(old.query_len, frame, proven, *old[3:])
        return SlicedCall(prefill, self.context_lens - dropped, self.window)


class _Arguments(NamedTuple):
    """Those of `ModuleFusedSDPA.forward`, which vllm-gaudi passes by position."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Any
    dropout: float
    causal: bool
    scale: float | None
    softmax_mode: str
    recompute: bool = True
    valid_lens: torch.Tensor | None = None
    side: str = "right"
    window: tuple[int, int] | None = None
    sinks: torch.Tensor | None = None


class SlicedOp:
    """Slices a `SlicedCall`. A real mask goes to the stock module, by rows if it is too large."""

    def __init__(self, stock: Callable[..., torch.Tensor]) -> None:
        self._stock = stock

    def __call__(self, *given: Any) -> torch.Tensor:
        if isinstance(given[3], SlicedCall):
            # An argument that a later vllm-gaudi adds raises here, and so fails the self-test.
            return self._sliced(_Arguments(*given))
        query, key, value, mask = given[:4]
        if mask is None or mask.dim() < 4 or not mask_overflows(*_plane(mask)):
            return self._stock(*given)
        # A row's softmax needs no other row, so this takes no statistics. The mask holds the
        # causality, and the stock module drops `causal` and `valid_lens` when there is one.
        dropout, _causal, scale, softmax_mode, recompute, _valid_lens, *others = given[4:]
        rest = dropout, False, scale, softmax_mode, recompute, None, *others
        parts = [
            self._stock(rows(query, run), key, value, rows(mask, run), *rest)
            for run in safe_rows(*_plane(mask))
        ]
        return torch.cat(parts, dim=2)

    def _sliced(self, arguments: _Arguments) -> torch.Tensor:
        query, key, value, call = arguments[:4]
        if arguments.dropout or arguments.side != "right" or arguments.window is not None:
            raise ValueError("kvslice: a sliced prefill takes no dropout, left padding or window")
        plan = call.prefill.plan(call.window)
        # These also tell torch.compile the key's length, which vllm-gaudi hides from it for
        # mixture-of-experts models.
        torch._check(query.shape[2] == plan.query_len, lambda: "kvslice: unplanned query length")
        key_len = plan.context_len + plan.query_len
        torch._check(key.shape[2] == key_len, lambda: "kvslice: unplanned key length")
        kernel = kernel_of(
            self._stock,
            query.device,
            arguments.softmax_mode,
            causal_tiles=call.prefill.causal_tiles,
            graph_break=_mark_step if call.prefill.graph_breaks else None,
        )
        return run_plan(
            plan,
            kernel,
            query,
            tensor_source(key, value),
            scale=query.shape[-1] ** -0.5 if arguments.scale is None else arguments.scale,
            context_lens=call.context_lens,
            sinks=arguments.sinks,
        )


def _plane(mask: torch.Tensor) -> tuple[int, int, int]:
    return mask.shape[2], mask.shape[3], mask.element_size()


def _mark_step() -> None:
    from habana_frameworks.torch import core

    core.mark_step()
