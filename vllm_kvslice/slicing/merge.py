"""Attention results over disjoint sets of keys are merged by their log-sum-exps."""

from typing import NamedTuple

import torch


class Partial(NamedTuple):
    """This is attention over some of the keys. The tensors may have any strides, including 0."""

    out: torch.Tensor  # [B, H, Q, Dv]
    lse: torch.Tensor  # [B, H, Q] float32 or wider: the log of the sum of exp(score)


def merge(total: Partial, part: Partial, out: torch.Tensor | None = None) -> Partial:
    """Merge `part` into `total`, whose memory may be reused.

    `total` must have no empty row. It starts as a tile's own output, and is float32 after the first
    merge. A row of `part` whose `lse` is -inf is empty, and is dropped even if its output is NaN.
    The last merge may pass `out`, and the result is then rounded into that tensor.
    """
    gap = (part.lse - total.lse).unsqueeze(-1)
    values = torch.where(gap == -torch.inf, 0, part.out)
    joined = torch.addcmul(total.out * torch.sigmoid(-gap), values, torch.sigmoid(gap))
    lse = torch.maximum(total.lse, part.lse) + torch.log1p(torch.exp(-gap.squeeze(-1).abs()))
    return Partial(joined if out is None else out.copy_(joined), lse)
