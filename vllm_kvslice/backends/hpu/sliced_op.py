"""What a layer calls in place of its FusedSDPA module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import is_fp8, kernel_of
from vllm_kvslice.backends.hpu.windows import lens_in_frame
from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.kernels.matmul import MatmulKernel
from vllm_kvslice.slicing.plan import Causal, mask_overflows, plan_tiles, safe_rows
from vllm_kvslice.slicing.policy import MASK_ITEM_BYTES, SlicedPrefill
from vllm_kvslice.slicing.runner import rows, run_plan, tensor_source
from vllm_kvslice.slicing.unsliced import unsliced_attention

_CAUSAL_CHUNK = 2048  # the tiles of a first prefill that the stock module cannot compute
_BYTES_A_SCORE = 32  # Counted so, one KV head's float32 scores stay below 256 MiB a call.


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
        old = self.prefill
        proven = min(old.min_context, frame - block_size)
        prefill = SlicedPrefill(old.query_len, frame, proven, *old[3:])
        return SlicedCall(prefill, lens_in_frame(self.context_lens, frame, block_size), self.window)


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
    """Slices a `SlicedCall`. A real mask goes to the stock module, by rows if it is too large.

    FusedSDPA cannot cap logits, and its fp8 modules take no sinks. Those calls are never its.
    """

    def __init__(self, stock: Callable[..., torch.Tensor], softcap: float | None = None) -> None:
        self._stock, self._softcap = stock, softcap

    def __call__(self, *given: Any) -> torch.Tensor:
        if isinstance(given[3], SlicedCall):
            # An argument that a later vllm-gaudi adds raises here, and so fails the self-test.
            return self._sliced(_Arguments(*given))
        has_sinks = len(given) > 12 and given[12] is not None
        if self._softcap or (has_sinks and is_fp8(self._stock)):
            return self._unsliced(_Arguments(*given))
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
        plan = call.prefill.plan(call.window)
        # These also tell torch.compile the key's length, which vllm-gaudi hides from it for
        # mixture-of-experts models.
        torch._check(query.shape[2] == plan.query_len, lambda: "kvslice: unplanned query length")
        key_len = plan.context_len + plan.query_len
        torch._check(key.shape[2] == key_len, lambda: "kvslice: unplanned key length")
        return run_plan(
            plan,
            self._kernel(arguments, call.prefill.causal_tiles, call.prefill.graph_breaks),
            query,
            tensor_source(key, value),
            scale=_scale(arguments),
            context_lens=call.context_lens,
            sinks=arguments.sinks,
        )

    def _unsliced(self, arguments: _Arguments) -> torch.Tensor:
        query, key, value, mask = arguments[:4]
        kernel, scale, sinks = self._kernel(arguments), _scale(arguments), arguments.sinks
        key_len = query.shape[2] if mask is None else mask.shape[3]
        torch._check(key.shape[2] == key_len, lambda: "kvslice: a context needs a mask")
        if mask is None:
            plan = plan_tiles(key_len, 0, _CAUSAL_CHUNK, causal=Causal.NONE)
            source = tensor_source(key, value)
            return run_plan(plan, kernel, query, source, scale=scale, sinks=sinks)
        at_once = query.shape[0] * query.shape[1] // key.shape[1]
        itemsize = _BYTES_A_SCORE * at_once if self._softcap else mask.element_size()
        runs = safe_rows(query.shape[2], key_len, itemsize)
        return unsliced_attention(
            kernel, query, key, value, mask, scale=scale, sinks=sinks, runs=runs
        )

    def _kernel(
        self, arguments: _Arguments, causal_tiles: bool = False, graph_breaks: bool = False
    ) -> TileKernel:
        if arguments.dropout or arguments.side != "right" or arguments.window is not None:
            raise ValueError("kvslice: a sliced prefill takes no dropout, left padding or window")
        if self._softcap:
            return MatmulKernel(self._softcap)
        return kernel_of(
            self._stock,
            arguments.query.device,
            arguments.softmax_mode,
            causal_tiles=causal_tiles,
            graph_break=_mark_step if graph_breaks else None,
        )


def _scale(arguments: _Arguments) -> float:
    return arguments.query.shape[-1] ** -0.5 if arguments.scale is None else arguments.scale


def _plane(mask: torch.Tensor) -> tuple[int, int, int]:
    return mask.shape[2], mask.shape[3], mask.element_size()


def _mark_step() -> None:
    from habana_frameworks.torch import core

    core.mark_step()
