"""This kernel runs tiles on cuDNN, which takes additive masks and returns the log-sum-exp."""

import torch

from vllm_kvslice import log, ops
from vllm_kvslice.ops.slices import merge_attention
from vllm_kvslice.slicing.kernels import TileKernel, pad_head
from vllm_kvslice.slicing.kernels.matmul import MatmulKernel
from vllm_kvslice.slicing.merge import Partial

_ALIGNMENT = 8  # cuDNN reads 16 bytes at a time, which is 8 elements.


class CudnnKernel(TileKernel):
    merges_in_place = True

    def merge(self, total: Partial, part: Partial, out: torch.Tensor | None) -> Partial:
        """Merge in one pass over memory with our CUDA op, where it can be used."""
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

    def prepare_query(self, query: torch.Tensor) -> torch.Tensor:
        return _aligned(query)

    def prepare_kv(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _aligned(key), _aligned(value)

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
        size = -(-max(key.shape[-1], value.shape[-1]) // _ALIGNMENT) * _ALIGNMENT
        refusal = _refusal(query, size)
        if refusal and not torch.compiler.is_compiling():
            log.warning_once(
                f"tiles run as plain matrix products: cuDNN does not support {refusal}"
            )
        # cuDNN has no kernel for a single key, and such a thin tile costs next to nothing.
        if refusal or min(query.shape[2], key.shape[2]) == 1:
            return MatmulKernel().attend(query, key, value, scale=scale, mask=mask, causal=causal)
        result, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            pad_head(query, size),
            pad_head(key, size),
            pad_head(value, size),
            mask,
            compute_log_sumexp=True,
            is_causal=causal,
            scale=scale,
        )
        return Partial(result[..., : value.shape[-1]], lse.view(query.shape[:3]))


def _refusal(query: torch.Tensor, head_size: int) -> str | None:
    if query.dtype not in (torch.float16, torch.bfloat16):
        return f"{query.dtype} inputs"
    major, _ = torch.cuda.get_device_capability(query.device)
    if major < 8:
        return "a GPU older than Ampere"
    if head_size > (256 if major == 9 else 128):
        return f"a head size of {head_size} on this GPU"
    return None


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    *strides, last = tensor.stride()
    if (
        last == 1
        and all(stride > 0 and stride % _ALIGNMENT == 0 for stride in strides)
        and not torch.compiler.is_compiling()  # The compiler cannot trace `storage_offset`.
        and tensor.storage_offset() % _ALIGNMENT == 0
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
