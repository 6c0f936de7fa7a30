"""A long prefill as the CUDA backend serves it: gather, FlashAttention 3, merge."""

from importlib.util import find_spec

import torch

from vllm_kvslice.backends.cuda.batch import Part, Slicing
from vllm_kvslice.check.attention import CONTEXT, QUERY, Case
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import TOLERANCE, reference_attention, worst_head_error

_BLOCK = 16
_HOPPER = 9


def checks() -> dict[str, Check]:
    """Nothing where a server would not slice: that takes vLLM's FlashAttention 3."""
    served = find_spec("vllm") and torch.cuda.get_device_capability()[0] == _HOPPER
    return {"attention, from the paged cache": _paged_prefill} if served else {}


def _paged_prefill() -> Finding:
    from vllm_kvslice.backends.cuda.sliced import Prefill

    case, length = Case(heads=4), CONTEXT + QUERY
    query, key, value = case.inputs()
    order = torch.randperm(length // _BLOCK, generator=torch.Generator().manual_seed(0))
    key_cache, value_cache = (
        x[0].transpose(0, 1).unflatten(0, (-1, _BLOCK))[order].cuda() for x in (key, value)
    )
    slicing = Slicing.of(Settings(slice_enabled=True, slice_chunk_size=1024), QUERY, length)
    assert slicing is not None
    request = Part(slice(0, 1), slice(0, QUERY), QUERY, length)
    tokens = query[0].transpose(0, 1).cuda()
    out = torch.empty_like(tokens)
    prefill = Prefill(request, slicing, order.argsort()[None].int().cuda())
    prefill.attend(tokens, key_cache, value_cache, out, scale=case.head_size**-0.5)
    error = worst_head_error(out.transpose(0, 1)[None], reference_attention(query, key, value))
    return within(error, TOLERANCE[torch.bfloat16])
