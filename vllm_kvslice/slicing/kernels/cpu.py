"""This kernel runs tiles on PyTorch's CPU flash attention."""

import torch

from vllm_kvslice.slicing.kernels import TileKernel, pad_head
from vllm_kvslice.slicing.merge import Partial


class CpuKernel(TileKernel):
    """This kernel computes in float32 or wider, which is faster than 16 bits on most CPUs."""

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
    ) -> Partial:
        # The op needs the same head size for the query, key and value.
        size = max(key.shape[-1], value.shape[-1])
        result, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            pad_head(query, size),
            pad_head(key, size),
            pad_head(value, size),
            is_causal=causal,
            attn_mask=None if mask is None else mask.to(query.dtype),
            scale=scale,
        )
        return Partial(result[..., : value.shape[-1]], lse)


def _dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return float32 or wider rows that are dense and do not overlap.

    The op passes rows to BLAS as they are, and checks neither condition.
    """
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if tensor.stride(-1) == 1 and min(tensor.stride()[:-1]) >= tensor.shape[-1]:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
