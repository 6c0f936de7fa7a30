"""These helpers let the references name a bad argument. The kernels' checks are in csrc/torch/."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_kvslice.formats import CacheFormat, Codec

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32, torch.float64)
INDEX_TYPES = (torch.int64, torch.int32)
LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"kvslice: {rule}")


def require_within(name: str, indices: Tensor, limit: int) -> None:
    """Raise for an index out of range, which a kernel would report through `raise_if_faulted`."""
    outside = indices[(indices < 0) | (indices >= limit)]
    if len(outside):
        raise RuntimeError(f"kvslice: {name} held {int(outside[0])}, outside [0, {limit})")


def dtypes_of(cache_format: CacheFormat) -> tuple[torch.dtype, ...]:
    """Return the dtypes that a cache in this format may have. vLLM allocates fp8 as uint8."""
    dtype = getattr(torch, cache_format.dtype_name)
    return (dtype, torch.uint8) if cache_format.codec is Codec.FP8 else (dtype,)


class Shapes:
    """Checks one call's tensors against named dimensions.

    The first tensor that has a dimension fixes its size, and later ones must agree. A dimension
    named `_` may have any size. All tensors must be on one device.
    """

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes
        self.device: torch.device | None = None

    def check(self, dims: str, dtypes: Sequence[torch.dtype] = (), **named: Tensor | None) -> None:
        """Check each tensor that is not None. An empty `dtypes` allows any dtype."""
        names = dims.split()
        for name, tensor in named.items():
            if tensor is None:
                continue
            found = list(zip(names, tensor.shape, strict=False))
            if tensor.ndim != len(names) or any(self.sizes.get(d, n) != n for d, n in found):
                wanted = ", ".join(f"{d} = {self.sizes.get(d, 'any')}" for d in names)
                raise ValueError(f"kvslice: {name} must be [{wanted}], not {list(tensor.shape)}")
            self.sizes.update({dim: size for dim, size in found if dim != "_"})
            if dtypes and tensor.dtype not in dtypes:
                allowed = " or ".join(map(str, dtypes))
                raise ValueError(f"kvslice: {name} must be {allowed}, not {tensor.dtype}")
            self.device = self.device or tensor.device
            require(tensor.device == self.device, f"{name} must be on the other tensors' device")

    def check_scales(self, **named: Tensor | None) -> None:
        """Check that each scale is one float32, or one for each KV head."""
        for name, scale in named.items():
            if scale is not None:
                dims = "_ " * scale.ndim if scale.numel() == 1 else "kv_heads"
                self.check(dims, [torch.float32], **{name: scale})
