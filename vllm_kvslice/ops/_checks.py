"""These helpers let the references name a bad argument. The kernels' checks are in csrc/torch/."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from vllm_kvslice.formats import CacheFormat, Codec
from vllm_kvslice.limits import MAX_REQUESTS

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


def require_starts(starts: list[int], tokens: int, max_query_len: int) -> None:
    """Raise for a bad query start, which a kernel would report through `raise_if_faulted`."""
    for earlier, start in pairwise([max(starts[0], 0), *starts]):
        if not earlier <= start <= min(earlier + max_query_len, tokens):
            raise RuntimeError(
                f"kvslice: query_starts held {start}, but each entry must exceed the previous one "
                "by 0 to max_query_len, and be at most tokens"
            )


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

    def check_step(self, block_table: Tensor, seq_lens: Tensor, query_starts: Tensor) -> None:
        """Check the tensors that describe a step's requests."""
        self.check("requests columns", [torch.int32], block_table=block_table)
        self.sizes["requests+1"] = len(block_table) + 1
        self.check("requests", [torch.int32], seq_lens=seq_lens)
        self.check("requests+1", [torch.int32], query_starts=query_starts)
        rule = f"block_table must have at most {MAX_REQUESTS} requests"
        require(len(seq_lens) <= MAX_REQUESTS, rule)

    def check_scales(self, **named: Tensor | None) -> None:
        """Check that each scale is one float32, or one for each KV head."""
        for name, scale in named.items():
            if scale is not None:
                dims = "_ " * scale.ndim if scale.numel() == 1 else "kv_heads"
                self.check(dims, [torch.float32], **{name: scale})
