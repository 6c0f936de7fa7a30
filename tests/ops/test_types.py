"""Every public op names an argument of the wrong type or range, on each device."""

import math

import pytest
import torch

from vllm_kvslice import ops, sliced_attention
from vllm_kvslice.formats import FP8_E4M3
from vllm_kvslice.ops.decode import decode_attention
from vllm_kvslice.ops.slices import gather_cache, gather_slots, merge_attention


def calls(device):
    """Each op with good arguments."""

    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=device)

    def each(names, *shape, **options):
        return {name: ones(*shape, **options) for name in names.split()}

    step = {"block_table": ones(1, 1, dtype=torch.int32), "seq_lens": ones(1, dtype=torch.int32)}
    caches = each("key_cache value_cache", 2, 16, 1, 64, dtype=torch.float8_e4m3fn)
    scales = each("k_scale v_scale", 1, dtype=torch.float32)
    layer = each("out query", 1, 1, 64) | caches | scales | {"scale": 0.1}
    sizes = {"tokens": 1, "max_query_len": 1, "query_heads": 1, "kv_heads": 1, "head_size": 64}
    sizes |= {"block_size": 16, "cache_dtype": torch.float8_e4m3fn, "window": 5, "share": True}
    plan = step | sizes | {"query_starts": torch.arange(2, dtype=torch.int32, device=device)}
    rows = each("key value", 1, 1, 64) | caches | scales
    write = rows | {"slot_mapping": ones(1, dtype=torch.int64), "kv_cache_dtype": "fp8"}
    rope = {"query": ones(1, 1, 64), "positions": None, "cos_sin_cache": ones(1, 64)}
    rope |= {"is_neox": True, "q_weight": ones(64), "epsilon": 1e-6}
    logits = {"softcap": 30.0, "sinks": ones(1)}
    lses = each("a_lse b_lse", 1, 1, 1, dtype=torch.float32)
    return {
        ops.reshape_and_cache_flash: write,
        ops.rope_and_cache: write | rope,
        ops.plan_attention: plan | {"key_counts": ones(2, dtype=torch.int64)},
        ops.paged_attention: layer | logits | {"plan": ops.plan_attention(**plan)},
        decode_attention: layer | step | {"window": 5},
        gather_cache: rows | {"block_table": step["block_table"][0], "start": 0},
        gather_slots: rows | {"slots": ones(1, dtype=torch.int64), "cache_format": FP8_E4M3},
        merge_attention: each("out a b", 1, 1, 1, 64) | lses,
        sliced_attention: each("query key value", 1, 1, 1, 64) | {"chunk_size": 8, "scale": 0.1},
    }


def spoilt(name, value):
    if isinstance(value, torch.Tensor):
        yield from (2.0, [1])
        if name.endswith("_cache"):
            yield None
        if name.endswith("lse"):
            yield value.bfloat16()
        elif name not in ("b", "key", "value", "query"):  # Others are held to these.
            yield torch.ones_like(value, dtype=torch.int16)
    elif isinstance(value, float):
        yield from (math.inf, math.nan, "1")
    elif type(value) is int:
        yield from (value + 0.5, float(value), "1")
    elif value is not None:
        yield [1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", calls("cpu"), ids=lambda op: op.__name__)
def test_each_argument_is_named(device, op):
    good = calls(device)[op]
    op(**good)
    for name, value in good.items():
        for bad in spoilt(name, value):
            with pytest.raises(ValueError, match=rf"\b{name}\b|have out's dtype"):
                print(name, bad)
                op(**good | {name: bad})


def test_integers_throughout_are_refused():
    for op in (decode_attention, merge_attention):
        good = calls("cpu")[op]
        rows = {n: v.int() for n, v in good.items() if getattr(v, "ndim", 0) > 2 and "lse" not in n}
        with pytest.raises(ValueError, match=r"^kvslice: \w+ must"):
            op(**good | rows)
