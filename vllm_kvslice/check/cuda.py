"""Compares the CUDA backend's decodes and its sliced prefill with a float64 reference."""

from functools import partial

import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda import selfcheck
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.check.attention import CONTEXT, QUERY, Case
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.ops.compact import ONE_CODE
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import TOLERANCE, reference_attention, worst_head_error
from vllm_kvslice.tools.device import has_flash_attention_3

_BLOCK = 16
_LAYERS = {
    "bfloat16": LayerKind(8, 2, 128),
    "float16, capped logits": LayerKind(8, 2, 128, dtype="float16", features=(features.SOFT_CAP,)),
    "fp8, heads of 128": LayerKind(8, 2, 128, features=(features.FP8_CACHE,)),
    "fp8, heads of 256": LayerKind(8, 2, 256, features=(features.FP8_CACHE,)),
    "window and sinks": LayerKind(16, 2, 64, window=128, features=(features.SINKS,)),
    **{name: LayerKind(8, 2, 128, compact=name) for name in formats.COMPACT},
}


def checks() -> dict[str, Check]:
    """Return a check for each path that a server could use on this GPU."""
    found: dict[str, Check] = {}
    if not ops.extension_status().loaded:
        return found
    for name, layer in _LAYERS.items():
        found[f"decode, {name}"] = partial(_decode, layer, share=False)
        found[f"shared prefixes, {name}"] = partial(_decode, layer, share=True)
        if layer.compact:
            found[f"write and dequantization, {name}"] = partial(_compact_write, layer)
    if has_flash_attention_3():
        found["sliced prefill, bfloat16"] = partial(_prefill, torch.bfloat16)
        found["sliced prefill, fp8"] = partial(_prefill, torch.float8_e4m3fn)
    return found


def _decode(layer: LayerKind, share: bool) -> Finding:
    # The reference is many tiny operations. On a busy host, threads would only wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        error = selfcheck.decode_error(layer, torch.device("cuda"), share)
    finally:
        torch.set_num_threads(threads)
    return within(error, selfcheck.tolerance(layer))


def _compact_write(layer: LayerKind) -> Finding:
    codes = selfcheck.compact_error(layer, torch.device("cuda"))
    return Finding(codes <= ONE_CODE, f"codes differ by at most {codes:.0f} from the reference's")


def _prefill(cache_dtype: torch.dtype) -> Finding:
    """Check one sequence that lies in shuffled blocks and takes several slices."""
    from vllm_kvslice.backends.cuda.prefill import PrefillCall  # It imports vLLM.

    case, length = Case(heads=4, head_size=128), CONTEXT + QUERY
    query, key, value = (x.to(cache_dtype) for x in case.inputs())
    order = torch.randperm(length // _BLOCK, generator=torch.Generator().manual_seed(0))
    key_cache, value_cache = (
        x[0].transpose(0, 1).unflatten(0, (-1, _BLOCK))[order].cuda() for x in (key, value)
    )
    slicing = Slicing.of(Settings(prefill_chunk_size=1024), Engine(QUERY, length))
    tokens = query[0].transpose(0, 1).cuda()
    out = torch.empty_like(tokens, dtype=torch.bfloat16)
    prefill = PrefillCall(slice(0, QUERY), length, order.argsort().int().cuda(), slicing)
    prefill.launch(tokens, key_cache, value_cache, out, scale=case.head_size**-0.5)
    expected = reference_attention(query.float(), key.float(), value.float())
    return within(worst_head_error(out.transpose(0, 1)[None], expected), TOLERANCE[torch.bfloat16])
