"""This module compares CUDA's decode attention and sliced prefill with a float64 reference."""

from functools import partial

import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda import selfcheck
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.check.attention import CONTEXT, QUERY, Case
from vllm_kvslice.check.outcome import Check, Finding, within
from vllm_kvslice.ops.compact import ONE_CODE
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error
from vllm_kvslice.tools.device import has_flash_attention_3

_BLOCK = 16
_LAYERS = {
    "bfloat16": LayerKind(8, 2, 128),
    "float16, capped logits": LayerKind(
        8, 2, 128, dtype="float16", features=(features.SOFT_CAP,), format=formats.FLOAT16
    ),
    "fp8, heads of 128": LayerKind(8, 2, 128, format=formats.FP8_E4M3),
    "fp8, heads of 256": LayerKind(8, 2, 256, format=formats.FP8_E4M3),
    "window and sinks": LayerKind(16, 2, 64, window=128, features=(features.SINKS,)),
    **{name: LayerKind(8, 2, 128, format=each) for name, each in formats.COMPACT.items()},
}


def checks() -> dict[str, Check]:
    """Return a check for each path that a server could use on this GPU."""
    found: dict[str, Check] = {}
    if not ops.extension_status().loaded:
        return found
    for name, layer in _LAYERS.items():
        found[f"decode, {name}"] = partial(_decode, layer, share=False)
        found[f"shared prefixes, {name}"] = partial(_decode, layer, share=True)
        if not layer.format.vllm_can_read:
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
    # These import vLLM.
    from vllm_kvslice.backends.cuda.prefill import PrefillCall
    from vllm_kvslice.backends.cuda.speedcheck import uniform_batch

    case, length = Case(heads=4, head_size=128), CONTEXT + QUERY
    query, key, value = (x.to(cache_dtype) for x in case.inputs())
    order = torch.randperm(length // _BLOCK, generator=torch.Generator().manual_seed(0))
    key_cache, value_cache = (
        x[0].transpose(0, 1).unflatten(0, (-1, _BLOCK))[order].cuda() for x in (key, value)
    )
    cache_format = formats.BY_NAME[str(cache_dtype).removeprefix("torch.")]
    kind = LayerKind(case.heads, key.shape[1], case.head_size, format=cache_format)
    support = Support(Settings(prefill_chunk_size=1024), Engine(QUERY, length), kind)
    tokens = query[0].transpose(0, 1).cuda()
    out = torch.empty_like(tokens, dtype=torch.bfloat16)
    step = Step(uniform_batch(order.argsort()[None].int().cuda(), QUERY, length))
    prefill = PrefillCall(step, step.requests, support)
    prefill.launch(out, tokens, key_cache, value_cache, scale=case.head_size**-0.5)
    expected = reference_attention(query.float(), key.float(), value.float())
    return within(worst_head_error(out.transpose(0, 1)[None], expected), TOLERANCE[torch.bfloat16])
