"""Each module in this package implements `TileKernel` for one kind of device."""

from abc import ABC, abstractmethod

import torch

from vllm_kvslice.slicing.merge import Partial, merge


class TileKernel(ABC):
    """A tile kernel attends over one tile and returns its log-sum-exp. It must define `attend`."""

    # If true, diagonal tiles are called with `causal`. Otherwise they get a triangular mask.
    causal_tiles = True
    # If true, `merge` can write into rows of the output, so no results need concatenating.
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
    ) -> Partial:
        """Attend with a prepared query [B, H, Q, D], key [B, Hkv, KV, D] and value [.., Dv].

        For a subtile, the three are views into the prepared tensors.

        `mask` [B or 1, 1, Q or 1, KV] is additive, finite except in float16, and never given with
        `causal`. A fully masked row may return anything. The result must stay valid across later
        calls.
        """

    def prepare_query(self, query: torch.Tensor) -> torch.Tensor:
        """Convert one query tile, which may have any strides. The runner calls this once a tile."""
        return query

    def prepare_kv(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Convert the keys and values of one KV range. The runner calls this once a range."""
        return key, value

    def merge(self, total: Partial, part: Partial, out: torch.Tensor | None) -> Partial:
        """See `merge.merge`. A device with a fused kernel overrides this."""
        return merge(total, part, out)

    def sink_logits(self, sinks: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """Return the sinks [H], shifted by any constant offset in this kernel's log-sum-exps."""
        return sinks

    def boundary(self) -> None:  # noqa: B027
        """Mark the start or the end of a tile. A device that runs graphs can break them here."""


def pad_head(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """Pad the last axis with zeros to `head_size`, which changes no score and no value."""
    missing = head_size - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing > 0 else tensor
