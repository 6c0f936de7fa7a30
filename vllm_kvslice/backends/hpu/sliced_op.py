"""A layer calls `SlicedOp` in place of its FusedSDPA module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vllm_kvslice.backends.hpu.precision import is_fp8, kernel_of
from vllm_kvslice.backends.hpu.windows import lens_in_last_blocks
from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.kernels.matmul import MatmulKernel
from vllm_kvslice.slicing.plan import mask_overflows, plan_tiles, safe_rows
from vllm_kvslice.slicing.policy import MASK_ITEM_BYTES, SlicedPrefill
from vllm_kvslice.slicing.runner import rows, run_plan
from vllm_kvslice.slicing.unsliced import unsliced_attention

# This is the tile size for a first prefill that the stock module cannot compute.
_CAUSAL_CHUNK = 2048
# Budgeting this much for each score keeps one KV head's float32 scores below 256 MiB a call.
_BYTES_PER_SCORE = 32


class SlicedCall:
    """This carries a `SlicedPrefill` to one layer's `SlicedOp`, in place of the attention mask.

    On the way, vllm-gaudi may check the mask's size to decide whether to split the query. The
    object reports the size of a one-row mask, which is never split. Any other use of it as a tensor
    raises an exception, and so fails the self-test.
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
        """Return this call for a layer that gets only the last `blocks` blocks of each context."""
        kept_len = blocks * block_size
        old = self.prefill
        proven = min(old.min_context, kept_len - block_size)
        prefill = SlicedPrefill(old.query_len, kept_len, proven, *old[3:])
        lens = lens_in_last_blocks(self.context_lens, kept_len, block_size)
        return SlicedCall(prefill, lens, self.window)


class _Arguments(NamedTuple):
    """These are the arguments of `ModuleFusedSDPA.forward`. vllm-gaudi passes them by position."""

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
    """This op runs a `SlicedCall` in tiles, and passes a call with a real mask to the stock module.

    A mask that is too large is split by rows. FusedSDPA cannot cap logits, and its fp8 modules take
    no sinks, so the op computes those calls itself.
    """

    def __init__(self, stock: Callable[..., torch.Tensor], softcap: float | None = None) -> None:
        self._stock, self._softcap = stock, softcap

    def __call__(self, *given: Any) -> torch.Tensor:
        if isinstance(given[3], SlicedCall):
            # If a later vllm-gaudi adds an argument, this raises and the self-test fails.
            return self._sliced(_Arguments(*given))
        has_sinks = len(given) > 12 and given[12] is not None
        if self._softcap or (has_sinks and is_fp8(self._stock)):
            return self._unsliced(_Arguments(*given))
        query, key, value, mask = given[:4]
        if mask is None or mask.dim() < 4 or not mask_overflows(*_mask_sizes(mask)):
            return self._stock(*given)
        # Rows are independent, so the parts need no merge. The mask already encodes causality, and
        # the stock module ignores `causal` and `valid_lens` when it gets a mask.
        dropout, _causal, scale, softmax_mode, recompute, _valid_lens, *others = given[4:]
        rest = dropout, False, scale, softmax_mode, recompute, None, *others
        parts = [
            self._stock(rows(query, span), key, value, rows(mask, span), *rest)
            for span in safe_rows(*_mask_sizes(mask))
        ]
        return torch.cat(parts, dim=2)

    def _sliced(self, arguments: _Arguments) -> torch.Tensor:
        query, key, value, call = arguments[:4]
        plan = call.prefill.plan(call.window)
        # These checks also give torch.compile the key length, which vllm-gaudi marks as dynamic for
        # mixture-of-experts models.
        torch._check(query.shape[2] == plan.query_len, lambda: "kvslice: wrong query length")
        key_len = plan.context_len + plan.query_len
        torch._check(key.shape[2] == key_len, lambda: "kvslice: wrong key length for the plan")
        return run_plan(
            plan,
            self._kernel(arguments, call.prefill.causal_tiles, call.prefill.graph_breaks),
            query,
            key,
            value,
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
            plan = plan_tiles(key_len, 0, _CAUSAL_CHUNK, causal_tiles=False)
            return run_plan(plan, kernel, query, key, value, scale=scale, sinks=sinks)
        heads_per_call = query.shape[0] * query.shape[1] // key.shape[1]
        itemsize = _BYTES_PER_SCORE * heads_per_call if self._softcap else mask.element_size()
        row_spans = safe_rows(query.shape[2], key_len, itemsize)
        return unsliced_attention(
            kernel, query, key, value, mask, scale=scale, sinks=sinks, row_spans=row_spans
        )

    def _kernel(
        self, arguments: _Arguments, causal_tiles: bool = False, graph_breaks: bool = False
    ) -> TileKernel:
        if arguments.dropout or arguments.side != "right" or arguments.window is not None:
            raise ValueError("kvslice: tiles do not support dropout, left padding or window_size")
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


def _mask_sizes(mask: torch.Tensor) -> tuple[int, int, int]:
    return mask.shape[2], mask.shape[3], mask.element_size()


def _mark_step() -> None:
    from habana_frameworks.torch import core

    core.mark_step()
