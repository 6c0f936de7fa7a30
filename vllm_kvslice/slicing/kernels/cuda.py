"""CUDA tile kernels merge their results with one fused op."""

import torch

from vllm_kvslice import ops
from vllm_kvslice.ops.slices import merge_attention
from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.merge import Partial


class CudaKernel(TileKernel):
    merges_in_place = True

    def merge(self, total: Partial, part: Partial, out: torch.Tensor | None) -> Partial:
        kinds = (part.out.dtype, torch.float32)
        # The compiler fuses the plain merge by itself.
        if (
            torch.compiler.is_compiling()
            or not ops.extension_status().loaded
            or part.lse.dtype != torch.float32
            or any(tensor is not None and tensor.dtype not in kinds for tensor in (total.out, out))
        ):
            return super().merge(total, part, out)
        if out is None:
            is_accumulator = total.out.dtype == torch.float32
            out = total.out if is_accumulator else torch.empty_like(total.out, dtype=torch.float32)
        return Partial(out, merge_attention(out, total.out, total.lse, part.out, part.lse))
