"""Attention from the paged cache as the CUDA backend serves it: decodes, and a long prefill."""

from functools import partial

import torch

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import route, selfcheck
from vllm_kvslice.backends.cuda.batch import Part, Slicing
from vllm_kvslice.backends.cuda.paths.slice import Prefill
from vllm_kvslice.backends.cuda.route import Layer
from vllm_kvslice.check.attention import CONTEXT, QUERY, Case
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import TOLERANCE, reference_attention, worst_head_error
from vllm_kvslice.tools.device import has_flash_attention_3

_BLOCK = 16
_LAYERS = {
    "bfloat16": Layer(8, 2, 128),
    "float16, capped logits": Layer(8, 2, 128, dtype="float16", features=(route.SOFT_CAP,)),
    "fp8, heads of 128": Layer(8, 2, 128, features=(route.FP8_CACHE,)),
    "fp8, heads of 256": Layer(8, 2, 256, features=(route.FP8_CACHE,)),
    "window and sinks": Layer(16, 2, 64, window=128, features=(route.SINKS,)),
}


def checks() -> dict[str, Check]:
    """Only what a server could use here. Sliced prefill calls vLLM's FlashAttention 3."""
    found: dict[str, Check] = {}
    if not ops.extension_status().loaded:
        return found
    for name, layer in _LAYERS.items():
        found[f"decode, {name}"] = partial(_decode, layer, share=False)
        found[f"shared prefixes, {name}"] = partial(_decode, layer, share=True)
    if has_flash_attention_3():
        found["sliced prefill, bfloat16"] = partial(_prefill, torch.bfloat16)
        found["sliced prefill, fp8"] = partial(_prefill, torch.float8_e4m3fn)
    return found


def _decode(layer: Layer, share: bool) -> Finding:
    # The reference is many tiny operations. On a busy host, threads would only wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        error = selfcheck.error(layer, torch.device("cuda"), share)
    finally:
        torch.set_num_threads(threads)
    return within(error, TOLERANCE[getattr(torch, layer.dtype)])


def _prefill(cache_dtype: torch.dtype) -> Finding:
    """One sequence in shuffled blocks, in several slices."""
    case, length = Case(heads=4, head_size=128), CONTEXT + QUERY
    query, key, value = (x.to(cache_dtype) for x in case.inputs())
    order = torch.randperm(length // _BLOCK, generator=torch.Generator().manual_seed(0))
    key_cache, value_cache = (
        x[0].transpose(0, 1).unflatten(0, (-1, _BLOCK))[order].cuda() for x in (key, value)
    )
    slicing = Slicing.of(Settings(slice_enabled=True, slice_chunk_size=1024), QUERY, length)
    assert slicing is not None
    request = Part(slice(0, 1), slice(0, QUERY), QUERY, length)
    tokens = query[0].transpose(0, 1).cuda()
    out = torch.empty_like(tokens, dtype=torch.bfloat16)
    prefill = Prefill(request, slicing, order.argsort()[None].int().cuda())
    prefill.attend(tokens, key_cache, value_cache, out, scale=case.head_size**-0.5)
    expected = reference_attention(query.float(), key.float(), value.float())
    return within(worst_head_error(out.transpose(0, 1)[None], expected), TOLERANCE[torch.bfloat16])
