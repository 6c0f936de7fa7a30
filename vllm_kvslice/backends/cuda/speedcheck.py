"""This module times our decode attention and the backend's, on a step with no shared prefix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_kvslice.backends.cuda import timing
from vllm_kvslice.backends.cuda.bound import BoundLayer
from vllm_kvslice.backends.cuda.decode import DecodeCall
from vllm_kvslice.backends.cuda.step import Step

# Equal lengths are the backends' best case. The keys are several times the size of any L2 cache.
_REQUESTS, _CACHE_BYTES = 32, 256 * 2**20
_CALLS, _ROUNDS = 2, 15


def measure(
    bound: BoundLayer,
    layer: Any,  # This is vLLM's layer, with its cache.
    build: Callable[[Any], Any],  # This makes the backend's metadata for a step.
    attend: Callable[..., object],  # This is the backend's `forward`.
) -> dict[str, float]:
    """Return the microseconds of one call, under the keys `ours` and `stock`."""
    kind, engine, real = bound.support.kind, bound.support.engine, layer.kv_cache
    requests, block_size = min(_REQUESTS, engine.max_requests), real.shape[2]
    length = min(_CACHE_BYTES // (requests * kind.token_bytes), engine.max_model_len)
    blocks = -(-length // block_size)
    shape = requests * blocks, *real.shape[1:]
    with torch.device(real.device):
        cache = torch.empty_permuted(shape, real.dim_order(), dtype=real.dtype)
        # Bytes below 64 form small finite numbers in every type. A generator of our own leaves
        # vLLM's sampling unchanged.
        generator = torch.Generator(real.device).manual_seed(0)
        cache.view(torch.uint8).random_(64, generator=generator)
        table = torch.randperm(len(cache), generator=generator, dtype=torch.int32)
        output = torch.ones(requests, kind.query_heads, kind.head_size, dtype=layer.dtype)
    query = output.to(layer.dtype if layer.query_quant is None else torch.float8_e4m3fn, copy=True)
    common = uniform_batch(table.view(requests, blocks), 1, length)
    ours = DecodeCall(Step(common), range(requests), bound.support)
    ours.make_plan(block_size)
    calls: dict[str, Callable[[], object]] = {
        "ours": partial(ours.launch, bound, query, cache, output),
        "stock": partial(attend, layer, query, None, None, cache, build(common), output),
    }
    for call in calls.values():
        call()  # The first call may compile a kernel.
    # Other programs on the GPU only ever add time, so the fastest replay is the true one.
    repeated = {name: [call] * _CALLS for name, call in calls.items()}
    return timing.replay_in_turns(repeated, _ROUNDS, summary=min)


def uniform_batch(table: torch.Tensor, query_len: int, length: int) -> Any:
    """Return vLLM's description of a step whose requests all have these lengths."""
    requests, device = len(table), table.device
    starts = torch.arange(requests + 1, dtype=torch.int32, device="cpu") * query_len
    lengths = torch.full((requests,), length, dtype=torch.int32, device="cpu")
    return CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=requests,
        num_actual_tokens=requests * query_len,
        max_query_len=query_len,
        max_seq_len=length,
        block_table_tensor=table,
        slot_mapping=torch.full((requests * query_len,), -1, device=device),
    )
