"""Compares the attention kernel with its reference on one small step, for a kind of layer.

The server does this at start-up, so a GPU on which the kernel is wrong keeps vLLM's attention.
"""

from functools import cache
from itertools import accumulate

import torch

from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import route
from vllm_kvslice.backends.cuda.route import Layer
from vllm_kvslice.backends.cuda.step import cache_dtype
from vllm_kvslice.limits import MAX_QUERY_LEN
from vllm_kvslice.slicing.reference import TOLERANCE

_BLOCK, _PREFIX_BLOCKS, _OWN_BLOCKS = 16, 24, 4
# Requests on each prefix. With 1 to 8 tokens each, they take every way of dividing a thread block.
_GROUPS = (1, 3, 6, 16)
_WINDOW, _SOFT_CAP = 300, 3.0  # Unlike the layer's own, these change so small a step's result.


def error(layer: Layer, device: torch.device, share: bool = True) -> float:
    """The largest relative error of any token. Every unused byte of the cache is NaN."""
    generator, dtype = torch.Generator("cpu").manual_seed(0), getattr(torch, layer.dtype)
    kv_heads, size = min(layer.kv_heads, 2), layer.head_size
    heads = kv_heads * (layer.query_heads // layer.kv_heads)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    prefixes = [prefix for prefix, count in enumerate(_GROUPS) for _ in range(count)]
    shared_blocks = len(_GROUPS) * _PREFIX_BLOCKS
    cache = normal(shared_blocks + len(prefixes) * _OWN_BLOCKS, _BLOCK, kv_heads, 2 * size)
    table, lengths, tokens = [], [], []
    for row, prefix in enumerate(prefixes):
        first, own_keys = shared_blocks + row * _OWN_BLOCKS, MAX_QUERY_LEN + 13 * row % 50
        cache[first : first + _OWN_BLOCKS].flatten(0, 1)[own_keys:] = torch.nan
        shared = range(prefix * _PREFIX_BLOCKS, (prefix + 1) * _PREFIX_BLOCKS)
        table.append([*shared, *range(first, first + _OWN_BLOCKS)])
        lengths.append(_PREFIX_BLOCKS * _BLOCK + own_keys)
        tokens.append(1 if row < 10 else 1 + row % MAX_QUERY_LEN)
    cache = cache.to(cache_dtype(layer))
    query, sinks = normal(sum(tokens), heads, size).to(cache.dtype), normal(heads) + 5

    def attend(where: torch.device | str, shares: bool) -> torch.Tensor:
        inputs = table, lengths, [0, *accumulate(tokens)]
        plan = ops.plan_attention(
            *(torch.tensor(each, dtype=torch.int32, device=where) for each in inputs),
            tokens=len(query),
            max_query_len=MAX_QUERY_LEN,
            query_heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            block_size=_BLOCK,
            cache_dtype=cache.dtype,
            window=_WINDOW if layer.window else None,
            share=shares,
        )
        out = torch.full(query.shape, torch.nan, dtype=dtype, device=where)
        key_cache, value_cache = cache.to(where).chunk(2, dim=-1)
        ops.paged_attention(
            out,
            query.to(where),
            key_cache,
            value_cache,
            plan,
            scale=2 * size**-0.5,
            sinks=sinks.to(where) if route.SINKS in layer.features else None,
            softcap=_SOFT_CAP if route.SOFT_CAP in layer.features else 0,
        )
        return out.cpu().float().flatten(1)

    found, expected = attend(device, share), attend("cpu", False)
    ops.raise_if_faulted()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


@cache
def failure(layer: Layer, device: torch.device) -> str | None:
    limit = TOLERANCE[getattr(torch, layer.dtype)]
    try:
        found = error(layer, device)
    except RuntimeError as raised:  # as when the library has no code for this GPU
        return str(raised).partition("\n")[0]
    return None if found <= limit else f"its error was {found:.2g}, and the limit is {limit:g}"
