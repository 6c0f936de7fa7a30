"""Tiles on PyTorch's CPU flash attention."""

import torch

from vllm_kvslice.slicing.kernels import TileKernel, widen
from vllm_kvslice.slicing.merge import Partial


class CpuKernel(TileKernel):
    """Works in float32 or wider, which most CPUs also multiply faster than half precision."""

    def prepare_query(self, query: torch.Tensor) -> torch.Tensor:
        return _dense_rows(query)

    def prepare_kv(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _dense_rows(key), _dense_rows(value)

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
        # The op takes one head size for all three.
        size = max(key.shape[-1], value.shape[-1])
        result, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            widen(query, size),
            widen(key, size),
            widen(value, size),
            is_causal=causal,
            attn_mask=None if mask is None else mask.to(query.dtype),
            scale=scale,
        )
        return Partial(result[..., : value.shape[-1]], lse)


def _dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The op hands rows to BLAS as they lie, and checks neither their stride nor their overlap."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if tensor.stride(-1) == 1 and min(tensor.stride()[:-1]) >= tensor.shape[-1]:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
