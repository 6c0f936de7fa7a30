"""This module calls the baselines for our kernels: other cache writers, and vLLM's attention."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch

_LONGEST_DRAFT = 32  # Up to this query length, FlashAttention is timed as in a CUDA graph.


def installed(paged: bool) -> dict[str, Callable[..., Callable[[], object]]]:
    """Return the other writers by name. Each takes the write's arguments and returns a call."""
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
    """Describe the cache as one sequence with every block in order, so a slot is a position."""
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


def flash_attention_version(head_size: int, is_fp8: bool) -> int:
    """Return the version that vLLM picks on this GPU. Before 0.36, it ignored the cache's type."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    asks = "fp8_kv_cache" in signature(get_flash_attn_version).parameters
    return get_flash_attn_version(head_size=head_size, **({"fp8_kv_cache": is_fp8} if asks else {}))


def paged_attention(
    out: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    window: int | None = None,
    version: int = 3,
) -> Callable[[], object]:
    """Return the FlashAttention call that vLLM makes for requests with queries of one length."""
    from vllm.config import AttentionConfig
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    query_len, longest = len(query) // len(seq_lens), int(seq_lens.max())
    starts = torch.arange(0, len(query) + 1, query_len, dtype=torch.int32, device=query.device)
    # vLLM runs decodes from CUDA graphs, where FlashAttention 3 has a limit on its splits.
    in_graph = query_len <= _LONGEST_DRAFT and version == 3
    splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph if in_graph else 0
    shared = {"cu_seqlens_q": starts, "max_seqlen_q": query_len, "max_seqlen_k": longest}
    shared |= {"causal": True, "num_splits": splits}
    shared |= {"window_size": (window - 1, 0) if window else (-1, -1)}
    schedule = partial(
        get_scheduler_metadata,
        batch_size=len(seq_lens),
        num_heads_q=query.shape[1],
        num_heads_kv=key_cache.shape[2],
        headdim=query.shape[2],
        cache_seqlens=seq_lens,
        qkv_dtype=query.dtype,
        page_size=key_cache.shape[1],
        **shared,
    )
    return partial(
        flash_attn_varlen_func,
        query,
        key_cache,
        value_cache,
        out=out,
        seqused_k=seq_lens,
        block_table=block_table,
        scheduler_metadata=schedule() if version == 3 else None,
        fa_version=version,
        **shared,
    )
