"""`sliced_attention` plans the tiles and runs them on the device's tile kernel."""

import math
from numbers import Integral, Real

import torch

from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.slicing.kernels.cpu import CpuKernel
from vllm_kvslice.slicing.kernels.cudnn import CudnnKernel
from vllm_kvslice.slicing.kernels.hpu import FusedSdpaKernel
from vllm_kvslice.slicing.plan import MIN_SUBTILE, plan_tiles
from vllm_kvslice.slicing.runner import run_plan

_KERNELS: dict[str, type[TileKernel]] = {
    "cpu": CpuKernel,
    "cuda": CudnnKernel,
    "hpu": FusedSdpaKernel,
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


# The kernels' softmax statistics have no gradient, so a backward pass would be wrong.
@torch.no_grad()
def sliced_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    context_lens: torch.Tensor | None = None,
    *,
    chunk_size: int,
    scale: float | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute causal attention of new tokens over a context and themselves, in tiles.

    Args:
        query: [B, H, Q, D].
        key: [B, Hkv, C + Q, D]: C context positions, then the query's own.
        value: [B, Hkv, C + Q, Dv].
        context_lens: integers [B]: how many of the C positions are real (the first ones). The
            rest may hold anything, NaN included. None means all. A CPU tensor is checked and
            its padding is skipped; one on an accelerator is never read on the host, so it must
            lie in [0, C], and its padding is masked.
        chunk_size: the tile size in query and KV.
        scale: multiplies the scores; by default 1 / sqrt(D).
        window: a token sees the last `window` real tokens, itself included.
        sinks: [H] logits that join each softmax and add nothing to the output.

    Returns:
        [B, H, Q, Dv] in the query's dtype.
    """
    _check_tensors(query, key, value, context_lens, sinks)
    _check_size("chunk_size", chunk_size)
    if window is not None:
        _check_size("window", window)
    if scale is not None and not (isinstance(scale, int | float | Real) and abs(scale) < math.inf):
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    batch, heads, query_len, head_size = query.shape
    context_len = key.shape[2] - query_len
    if query.numel() == 0:
        return query.new_empty(batch, heads, query_len, value.shape[-1])
    kernel = kernel_for(query.device.type)
    scale = head_size**-0.5 if scale is None else scale
    sinks = None if sinks is None else sinks.to(query.device)

    def run(*tensors: torch.Tensor, real: int, lens: torch.Tensor | None = None) -> torch.Tensor:
        """Plan for `real` context positions, and mask those beyond `lens` if that is given."""
        plan = plan_tiles(
            query_len,
            real,
            chunk_size,
            causal_tiles=kernel.causal_tiles,
            min_context=None if lens is None else 0,
            window=window,
            min_subtile=None if kernel.causal_tiles else MIN_SUBTILE,
        )
        skipped = context_len - real
        return run_plan(
            plan, kernel, *tensors, scale=scale, context_lens=lens, sinks=sinks, skipped=skipped
        )

    if context_lens is None:
        return run(query, key, value, real=context_len)
    if context_lens.device.type != "cpu" or torch.compiler.is_compiling():
        return run(query, key, value, real=context_len, lens=context_lens.to(query.device))
    lengths = context_lens.tolist()
    if not all(0 <= real <= context_len for real in lengths):
        raise ValueError(f"context_lens must lie between 0 and {context_len}, not {lengths}")
    outs = [
        run(query[i, None], key[i, None], value[i, None], real=n) for i, n in enumerate(lengths)
    ]
    return outs[0] if batch == 1 else torch.cat(outs)


def kernel_for(device_type: str) -> TileKernel:
    """Return the tile kernel for a device type."""
    if device_type not in _KERNELS:
        raise ValueError(f"sliced attention runs on {', '.join(_KERNELS)}, not on {device_type}")
    return _KERNELS[device_type]()


def _check_size(name: str, size: int) -> None:
    if isinstance(size, bool) or not isinstance(size, int | Integral) or size < 1:
        raise ValueError(f"{name} must be an int of 1 or more, not {size!r}")


def _check_tensors(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    context_lens: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> None:
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    problem = _shape_problem(query, key, value)
    if problem:
        shapes = f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
        raise ValueError(f"{problem}; got {shapes}")
    if not query.dtype == key.dtype == value.dtype or query.dtype not in _FLOATS:
        raise ValueError(
            "query, key and value must share a float dtype of 16 bits or more; "
            f"got {query.dtype}, {key.dtype}, {value.dtype}"
        )
    if not query.device == key.device == value.device:
        raise ValueError(
            "query, key and value must share a device; "
            f"got {query.device}, {key.device}, {value.device}"
        )
    if context_lens is not None and not (
        isinstance(context_lens, torch.Tensor)
        and context_lens.shape == query.shape[:1]
        and context_lens.dtype in (torch.int16, torch.int32, torch.int64)
    ):
        raise ValueError(f"context_lens must be an integer tensor of shape [{query.shape[0]}]")
    if sinks is not None and not (
        isinstance(sinks, torch.Tensor) and sinks.shape == query.shape[1:2]
    ):
        raise ValueError(f"sinks must be a tensor of shape [{query.shape[1]}], one for each head")


def _shape_problem(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str | None:
    if not query.dim() == key.dim() == value.dim() == 4:
        return "query, key and value must be [batch, heads, tokens, head size]"
    if key.shape[:3] != value.shape[:3]:
        return "key and value may differ only in head size"
    if query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3] or key.shape[3] == 0:
        return "query and key must have the same batch and the same head size, above 0"
    if key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        return "the query's heads must be a multiple of the key's"
    if key.shape[2] < query.shape[2]:
        return "key must hold the context and then the query's own tokens"
    return None
