"""This kernel uses two matrix products. It works anywhere, but keeps a tile's scores in memory."""

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.merge import Partial


def capped(scores: torch.Tensor, softcap: float) -> torch.Tensor:
    """Apply Gemma 2's soft cap, which keeps the scaled scores within `softcap` of zero."""
    return torch.tanh(scores / softcap) * softcap


class MatmulKernel(TileKernel):
    def __init__(self, softcap: float | None = None) -> None:
        self.softcap = softcap

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        scale: float,
        mask: torch.Tensor | None = None,
        causal: bool = False,
    ) -> Partial:
        dtype = torch.promote_types(query.dtype, torch.float32)
        if causal:
            shape = (query.shape[2], key.shape[2])
            mask = torch.full(shape, -torch.inf, dtype=dtype, device=query.device).triu_(1)
        outs, lses = [], []
        # One KV head at a time bounds the memory that the scores take.
        for head, group in enumerate(query.chunk(key.shape[1], dim=1)):
            scores = group.to(dtype) @ key[:, head, None].to(dtype).mT * scale
            if self.softcap:
                scores = capped(scores, self.softcap)
            if mask is not None:
                scores += mask
            outs.append(scores.softmax(-1) @ value[:, head, None].to(dtype))
            lses.append(scores.logsumexp(-1))
        return Partial(torch.cat(outs, dim=1), torch.cat(lses, dim=1))
