"""Attention from the paged cache as the CUDA backend serves it: a long prefill, and decodes."""

import torch

from vllm_kvslice.backends.cuda.batch import Part, Slicing
from vllm_kvslice.check.attention import CONTEXT, QUERY, Case
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.ops.decode import decode_attention
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import TOLERANCE, reference_attention, worst_head_error
from vllm_kvslice.tools.device import has_flash_attention_3

_BLOCK = 16


def checks() -> dict[str, Check]:
    """Nothing where a server would use neither: they stand in for vLLM's FlashAttention 3."""
    if not has_flash_attention_3():
        return {}
    return {"attention, from the paged cache": _paged_prefill, "attention, decode": _decode}


def _paged(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """One sequence in shuffled blocks on the GPU: both caches and the block table."""
    order = torch.randperm(key.shape[2] // _BLOCK, generator=torch.Generator().manual_seed(0))
    caches = (x[0].transpose(0, 1).unflatten(0, (-1, _BLOCK))[order].cuda() for x in (key, value))
    return *caches, order.argsort()[None].int().cuda()


def _decode() -> Finding:
    """Each token of a prefill, as a request of its own."""
    case = Case(heads=4)
    query, key, value = case.inputs()
    key_cache, value_cache, table = _paged(key, value)
    tokens = query[0].transpose(0, 1).cuda()
    out, tables = torch.empty_like(tokens), table.expand(QUERY, -1)
    lengths = torch.arange(1, QUERY + 1, dtype=torch.int32).cuda() + CONTEXT
    decode_attention(
        out, tokens, key_cache, value_cache, tables, lengths, scale=case.head_size**-0.5
    )
    return _judge(out, query, key, value)


def _judge(out: torch.Tensor, *inputs: torch.Tensor) -> Finding:
    error = worst_head_error(out.transpose(0, 1)[None], reference_attention(*inputs))
    return within(error, TOLERANCE[torch.bfloat16])


def _paged_prefill() -> Finding:
    from vllm_kvslice.backends.cuda.sliced import Prefill

    case, length = Case(heads=4), CONTEXT + QUERY
    query, key, value = case.inputs()
    key_cache, value_cache, table = _paged(key, value)
    slicing = Slicing.of(Settings(slice_enabled=True, slice_chunk_size=1024), QUERY, length)
    assert slicing is not None
    request = Part(slice(0, 1), slice(0, QUERY), QUERY, length)
    tokens = query[0].transpose(0, 1).cuda()
    out = torch.empty_like(tokens)
    prefill = Prefill(request, slicing, table)
    prefill.attend(tokens, key_cache, value_cache, out, scale=case.head_size**-0.5)
    return _judge(out, query, key, value)
