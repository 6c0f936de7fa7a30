"""What a layer calls in place of its FusedSDPA module."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_kvslice.backends.hpu.precision import kernel_of
from vllm_kvslice.slicing.policy import SlicedPrefill
from vllm_kvslice.slicing.runner import run_plan, tensor_source


class SlicedCall:
    """One layer's share of a `SlicedPrefill`. It reaches `SlicedOp` as the attention mask."""

    def __init__(
        self, prefill: SlicedPrefill, context_lens: torch.Tensor, window: int | None = None
    ) -> None:
        self.prefill, self.context_lens, self.window = prefill, context_lens, window

    def on_last_blocks(self, blocks: int, block_size: int) -> "SlicedCall":
        """The same call for a layer that is handed only each context's last `blocks` blocks."""
        frame = blocks * block_size
        whole_blocks = (self.context_lens + block_size - 1) // block_size * block_size
        dropped = (whole_blocks - frame).clamp(min=0)
        old = self.prefill
        proven = min(old.min_context, frame - block_size)
        prefill = SlicedPrefill(old.query_len, frame, proven, *old[3:])
        return SlicedCall(prefill, self.context_lens - dropped, self.window)


class SlicedOp:
    """Takes `ModuleFusedSDPA.forward`'s arguments. Any real mask goes to the stock module."""

    def __init__(self, stock: Callable[..., torch.Tensor]) -> None:
        self._stock = stock

    def __call__(self, *arguments: Any) -> torch.Tensor:
        query, key, value, call, _dropout, _causal, scale, softmax_mode = arguments[:8]
        if not isinstance(call, SlicedCall):
            return self._stock(*arguments)
        sinks = arguments[12] if len(arguments) > 12 else None
        plan = call.prefill.plan(call.window)
        # Besides guarding the plan, this tells torch.compile the key's length, which vllm-gaudi
        # hides from it for mixture-of-experts models.
        torch._check(query.shape[2] == plan.query_len, lambda: "kvslice: unplanned query length")
        key_len = plan.context_len + plan.query_len
        torch._check(key.shape[2] == key_len, lambda: "kvslice: unplanned key length")
        kernel = kernel_of(
            self._stock,
            query.device,
            softmax_mode,
            causal_tiles=call.prefill.causal_tiles,
            graph_break=_mark_step if call.prefill.graph_breaks else None,
        )
        return run_plan(
            plan,
            kernel,
            query,
            tensor_source(key, value),
            scale=query.shape[-1] ** -0.5 if scale is None else scale,
            context_lens=call.context_lens,
            sinks=sinks,
        )


def _mark_step() -> None:
    from habana_frameworks.torch import core

    core.mark_step()
