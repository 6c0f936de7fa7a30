"""Capped logits and sinks, added to vllm-gaudi's attention through its query-key product.

Its layer is told of neither, so it cannot apply one a second time. Its own modules still do
every product, so fp8 and INC's calibration work as they did.
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm_kvslice.slicing.kernels.matmul import capped

Product = Callable[..., torch.Tensor]
# Keys that outweigh a sink by e^60 leave it no share in float32, and their sum cannot overflow.
_LARGEST_LEAD = 60.0


class CappedProduct:
    """The product of a scaled query and the keys, with the cap applied before any mask."""

    def __init__(self, product: Product, softcap: float) -> None:
        self._product, self._softcap = product, softcap

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        scores = self._product(*args, **kwargs)
        return capped(scores.float(), self._softcap).to(scores.dtype)


class DecodeSinks:
    """One decode's product. It weighs the keys against the sink, for `apply` to scale the output.

    A sink has no value, so it only takes a share of the softmax. `block_bias` is [N, block size]
    and `block_mapping` [N, B], for the N blocks that the B rows read.
    """

    def __init__(
        self,
        product: Product,
        sinks: torch.Tensor,
        block_bias: torch.Tensor,
        block_mapping: torch.Tensor,
    ) -> None:
        self._product, self._sinks = product, sinks
        self._bias, self._mapping = block_bias, block_mapping

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        scores = self._product(*args, **kwargs)
        lead = scores.flatten(1, -2).float() - self._sinks.float().unsqueeze(1)
        lead = lead.clamp(max=_LARGEST_LEAD) + self._bias.unsqueeze(1)
        self._weight = self._mapping.float().t() @ lead.exp().sum(-1)  # [B, H]; the sink's is 1
        return scores

    def apply(self, out: torch.Tensor) -> torch.Tensor:
        """`out` is attention without the sink, in any shape that holds [B, H, D]."""
        share = self._weight / (1 + self._weight)
        heads = out.reshape(*share.shape, -1) * share.unsqueeze(2)
        return heads.to(out.dtype).view(out.shape)
