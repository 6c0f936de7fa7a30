"""Joins attention over two disjoint sets of keys by their softmax statistics."""

from typing import NamedTuple

import torch


class Partial(NamedTuple):
    """Attention over some of the keys. Both tensors may have any strides, zero included."""

    out: torch.Tensor  # [B, H, Q, Dv]
    lse: torch.Tensor  # [B, H, Q] float32 or wider: the log of the sum of exp(score)


def merge(total: Partial, part: Partial, out: torch.Tensor | None = None) -> Partial:
    """Fold `part` into `total`, whose memory may be reused.

    `total` has no empty row; it is a tile's own output at first and float32 from then on. A row
    of `part` whose `lse` is -inf is empty and is dropped whatever its `out` holds, NaN included.
    With `out` this is the last fold, and the result is rounded into that tensor.
    """
    gap = (part.lse - total.lse).unsqueeze(-1)
    values = torch.where(gap == -torch.inf, 0, part.out)
    joined = torch.addcmul(total.out * torch.sigmoid(-gap), values, torch.sigmoid(gap))
    lse = torch.maximum(total.lse, part.lse) + torch.log1p(torch.exp(-gap.squeeze(-1).abs()))
    return Partial(joined if out is None else out.copy_(joined), lse)
