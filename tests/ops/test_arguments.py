"""A bad argument is named before anything is written, by the reference and by the library."""

from functools import partial

import pytest
import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.ops import compact
from vllm_kvslice.ops.slices import gather_slots
from vllm_kvslice.ops.write import format_for

CUDA_KEY = torch.DispatchKeySet(torch.DispatchKey.CUDA)
needs_library = pytest.mark.skipif(not ops.extension_status().loaded, reason="no compiled library")


def arguments(paged, device="cpu"):
    def zeros(*shape, dtype=torch.uint8):
        return torch.zeros(shape, dtype=dtype, device=device)

    return {
        "key": zeros(4, 2, 32, dtype=torch.bfloat16) + 1,
        "value": zeros(4, 2, 32, dtype=torch.bfloat16) + 1,
        "key_cache": zeros(3, 2, 2, 16, 16) if paged else zeros(3, 16, 2, 32),
        "value_cache": zeros(3, 2, 32, 16) if paged else zeros(3, 16, 2, 32),
        "slot_mapping": torch.arange(4, device=device),
        "kv_cache_dtype": "fp8",
        "k_scale": zeros(1, dtype=torch.float32) + 1,
        "v_scale": zeros(2, dtype=torch.float32) + 1,
    }


def op(paged):
    return (
        torch.ops.kvslice.reshape_and_cache if paged else torch.ops.kvslice.reshape_and_cache_flash
    ).default


def call_library(paged, args):
    """The library looks at devices last, so CPU tensors reach all of its other checks."""
    number = format_for(args["kv_cache_dtype"], args["key"].dtype).number
    op(paged).redispatch(CUDA_KEY, *(args | {"kv_cache_dtype": number}).values())


def call_op(paged, args):
    (ops.reshape_and_cache if paged else ops.reshape_and_cache_flash)(**args)


FAULTS = [
    ("key", lambda t: t.flatten(1)),
    ("key", lambda t: t.double()),
    ("key", lambda t: t[:3]),
    ("value", lambda t: t[:3]),
    ("value", lambda t: t[:, :1]),
    ("value", lambda t: t.half()),
    ("key_cache", lambda t: t[0]),
    ("key_cache", lambda t: t[..., :8]),
    ("key_cache", lambda t: t.bfloat16()),
    ("key_cache", lambda t: t.view(torch.float8_e5m2)),
    ("value_cache", lambda t: t[:2]),
    ("value_cache", lambda t: t[..., :8]),
    ("value_cache", lambda t: t[None]),
    ("slot_mapping", lambda t: t.view(2, 2)),
    ("slot_mapping", lambda t: t.float()),
    ("kv_cache_dtype", lambda name: "int4"),
    ("k_scale", lambda t: t.half()),
    ("k_scale", lambda t: t[:0]),
    ("v_scale", lambda t: t.repeat(2)),
]


@pytest.mark.parametrize("call", [call_op, pytest.param(call_library, marks=needs_library)])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("name", "spoil"), FAULTS)
def test_the_argument_is_named(call, paged, name, spoil):
    good = arguments(paged)
    with pytest.raises(ValueError, match=f"^kvslice: {name} (?!must be on)"):
        call(paged, good | {name: spoil(good[name])})
    assert not good["key_cache"].any() and not good["value_cache"].any()


@needs_library
@pytest.mark.vllm  # So that the one binary is also loaded under the oldest torch.
@pytest.mark.parametrize("paged", [False, True])
def test_good_arguments_reach_the_librarys_last_check(paged):
    with pytest.raises(ValueError, match="key must be on the same CUDA device"):
        call_library(paged, arguments(paged))


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("name", [name for name in arguments(False) if name != "kv_cache_dtype"])
def test_a_tensor_on_another_device_is_named(paged, name):
    good = arguments(paged, "cuda")
    with pytest.raises(ValueError, match=f"^kvslice: {name} must be on"):
        call_op(paged, good | {name: good[name].cpu()})


def gather_arguments(cache_format):
    rows, slots = torch.zeros(4, 2, 64, dtype=torch.bfloat16), torch.arange(4)
    if cache_format.vllm_can_read:
        cache = torch.ones(3, 16, 2, 64, dtype=getattr(torch, cache_format.name))
    else:
        cache = compact.zeros(cache_format.name, 3, 64, 2, 64)
    good = {"key": rows, "value": rows.clone(), "key_cache": cache, "value_cache": cache}
    return good | {"slots": slots, "cache_format": cache_format, "k_scale": None, "v_scale": None}


def gather_in_library(**args):
    args["cache_format"] = args["cache_format"].number
    torch.ops.kvslice.gather_slots.default.redispatch(CUDA_KEY, *args.values())


GATHERED = [formats.BFLOAT16, formats.FP8_E4M3, formats.INT8, formats.K8V4, formats.INT4]


@pytest.mark.parametrize(
    "call", [gather_slots, pytest.param(gather_in_library, marks=needs_library)]
)
@pytest.mark.parametrize("cache_format", GATHERED, ids=lambda each: each.name)
def test_a_gather_refuses_a_cache_in_another_format(call, cache_format):
    good = gather_arguments(cache_format)
    for other in set(formats.BY_NAME.values()) - {cache_format}:
        with pytest.raises(ValueError, match=r"^kvslice: key_cache (?!must be on)"):
            call(**good | {"cache_format": other})
    for name, bad in (("value", good["value"][:, :1]), ("slots", good["slots"].float())):
        with pytest.raises(ValueError, match=f"^kvslice: {name} (?!must be on)"):
            call(**good | {name: bad})
    if cache_format is not formats.FP8_E4M3:
        with pytest.raises(ValueError, match="takes scales only"):
            call(**good | {"v_scale": torch.ones(1)})


@needs_library
@pytest.mark.vllm
def test_good_gathers_reach_the_librarys_last_check():
    for cache_format in GATHERED:
        with pytest.raises(ValueError, match="key must be on the same CUDA device"):
            gather_in_library(**gather_arguments(cache_format))
    *tensors, _, _, _, _ = gather_arguments(formats.FP8_E4M3).values()
    gather = partial(torch.ops.kvslice.gather_cache.default.redispatch, CUDA_KEY, *tensors)
    with pytest.raises(ValueError, match="key must be on the same CUDA device"):
        gather(torch.arange(2), 28)
    with pytest.raises(ValueError, match="block_table does not reach"):
        gather(torch.arange(2), 29)
