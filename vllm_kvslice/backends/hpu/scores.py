"""These wrappers of the query-key product add capped logits and sinks to vllm-gaudi's attention.

vllm-gaudi's layer is built without either, so it cannot apply one twice. Its own modules still
compute every product, so fp8 and INC's calibration are unaffected.
"""

from collections.abc import Callable
from typing import Any

import torch

from vllm_kvslice.slicing.kernels.matmul import capped

Product = Callable[..., torch.Tensor]
# A key that scores 60 above the sink makes the sink negligible in float32. Clamping the difference
# there keeps the sum of exponentials from overflowing.
_MAX_SCORE_OVER_SINK = 60.0


class CappedProduct:
    """This product caps the scaled scores before any mask is added."""

    def __init__(self, product: Product, softcap: float) -> None:
        self._product, self._softcap = product, softcap

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        scores = self._product(*args, **kwargs)
        return capped(scores.float(), self._softcap).to(scores.dtype)


class DecodeSinks:
    """This product records one decode's softmax sum, so that `apply` can add the sinks.

    A sink has no value vector, so it only enlarges the softmax denominator. `block_bias` is [N,
    block size] and `block_mapping` is [N, B], for the N blocks that the B batch rows read.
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
        over_sink = scores.flatten(1, -2).float() - self._sinks.float().unsqueeze(1)
        over_sink = over_sink.clamp(max=_MAX_SCORE_OVER_SINK) + self._bias.unsqueeze(1)
        # The sum is [B, H], on a scale where the sink's own weight is 1.
        self._key_sum = self._mapping.float().t() @ over_sink.exp().sum(-1)
        return scores

    def apply(self, out: torch.Tensor) -> torch.Tensor:
        """Rescale `out`, which was computed without sinks and can be reshaped to [B, H, D]."""
        share = self._key_sum / (1 + self._key_sum)
        heads = out.reshape(*share.shape, -1) * share.unsqueeze(2)
        return heads.to(out.dtype).view(out.shape)
