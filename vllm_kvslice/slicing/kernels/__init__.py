"""What the runner needs from a device. There is one module beside this for each."""

from abc import ABC, abstractmethod

import torch

from vllm_kvslice.slicing.merge import Partial, merge
from vllm_kvslice.slicing.plan import Causal


class TileKernel(ABC):
    """Attention over one tile, with its softmax statistics. Only `attend` must be written."""

    causal = Causal.TOP_LEFT
    # Whether `merge` can write to some rows of a tensor, so that no results need joining.
    merges_in_place = False

    @abstractmethod
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        scale: float,
        mask: torch.Tensor | None = None,
        causal: bool = False,
        out: torch.Tensor | None = None,
    ) -> Partial:
        """Attend with a prepared query [B, H, Q, D], key [B, Hkv, KV, D] and value [.., Dv].

        In a plan with pieces, the three may be views of some of the prepared tokens.

        `mask` [B or 1, 1, Q or 1, KV] is additive, finite except in float16, and never comes with
        `causal`. Rows that it hides wholly may return anything. `out` is given when the tile's
        output is the final one; a kernel that can write there saves a copy. The result must stay
        valid across later calls.
        """

    def prepare_query(self, query: torch.Tensor) -> torch.Tensor:
        """Called once for each query tile, a view with any strides."""
        return query

    def prepare_kv(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Called once for each KV range, as the source returned it."""
        return key, value

    def merge(self, total: Partial, part: Partial, out: torch.Tensor | None) -> Partial:
        """See `merge.merge`. A device with a fused kernel overrides this."""
        return merge(total, part, out)

    def sink_logits(self, sinks: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """The sinks [H] on the scale of `attend`'s statistics, should those carry an offset."""
        return sinks

    def boundary(self) -> None:  # noqa: B027
        """Called before and after each tile, for a device that cuts its graphs there."""


def widen(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """Pad the last axis with zeros to `head_size`, which changes no score and no value."""
    missing = head_size - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing > 0 else tensor
