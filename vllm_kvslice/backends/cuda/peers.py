"""The other cache writers that are installed, as `bench.write` wants them."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch


def installed(paged: bool) -> dict[str, Callable[..., Callable[[], object]]]:
    """By name: a function of the write's arguments that returns the call to time."""
    found: dict[str, Callable[..., Callable[[], object]]] = {}
    if find_spec("vllm"):
        from vllm import _custom_ops
        from vllm.v1.attention.ops import triton_reshape_and_cache_flash as triton_writer

        cuda_op = _custom_ops.reshape_and_cache if paged else _custom_ops.reshape_and_cache_flash
        found["vLLM"] = partial(partial, cuda_op)
        found["Triton"] = partial(partial, triton_writer.triton_reshape_and_cache_flash)
    if find_spec("flashinfer") and not paged:
        found["FlashInfer"] = _flashinfer_append
    return found


def _flashinfer_append(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    kv_cache_dtype: str,
    *scales: Any,
) -> Callable[[], object]:
    """To one sequence that owns every block in order, a slot is a position."""
    from flashinfer import append_paged_kv_cache

    if kv_cache_dtype != "auto":
        raise NotImplementedError("it does not quantise")
    blocks, block_size = key_cache.shape[:2]
    ints = partial(torch.tensor, dtype=torch.int32, device=key.device)
    return partial(
        append_paged_kv_cache,
        key,
        value,
        batch_indices=torch.zeros_like(slots, dtype=torch.int32),
        positions=slots.int(),
        paged_kv_cache=(key_cache, value_cache),
        kv_indices=torch.arange(blocks, dtype=torch.int32, device=key.device),
        kv_indptr=ints([0, blocks]),
        kv_last_page_len=ints([block_size]),
    )
