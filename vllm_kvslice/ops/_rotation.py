"""Every compact format stores its keys and values under this rotation."""

import hashlib
from functools import cache

import torch
from torch import Tensor

_SIGNS = int.from_bytes(hashlib.sha256(b"kvslice").digest(), "little")


@cache
def _matrix(size: int) -> Tensor:
    rows = [
        [-1 if ((i & j).bit_count() + (_SIGNS >> i)) & 1 else 1 for j in range(size)]
        for i in range(size)
    ]
    return torch.tensor(rows, dtype=torch.float64, device="cpu") / size**0.5


def rotate(vectors: Tensor) -> Tensor:
    """Flip fixed signs and apply the Hadamard transform. float64 makes all machines agree."""
    return vectors.double() @ _matrix(vectors.shape[-1]).to(vectors.device)


def rotate_back(vectors: Tensor) -> Tensor:
    """Undo `rotate`, in the vectors' own dtype."""
    return vectors @ _matrix(vectors.shape[-1]).to(vectors).T
