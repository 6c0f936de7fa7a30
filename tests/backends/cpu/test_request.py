import pytest
import torch

from tests.slicing.cases import random_qkv
from vllm_kvslice import settings
from vllm_kvslice.backends.cpu.request import Tiling, attend
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error

PAD = {"VLLM_BUCKETING_STRATEGY": "pad"}
SET_UPS = {
    "unsliced": {},
    "true lengths": {"VLLM_HPU_FSDPA_SLICE_ENABLED": "1"},
    "padded": PAD,
    "causal tiles": PAD | {"VLLM_KVSLICE_CAUSAL_TILES": "1"},
    "coarse buckets": PAD | {"VLLM_PROMPT_CTX_BUCKET_STEP": "32"},
    "fallback bucket": PAD | {"VLLM_PROMPT_CTX_BUCKET_MAX": "8"},
}


def tiling(environment):
    return Tiling.create(settings.load(environment), 128, 1024, 8192)


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize(("query_len", "context_len"), [(1, 1500), (200, 0), (7, 90), (70, 2177)])
@pytest.mark.parametrize(
    ("dtype", "window", "with_sinks"),
    [(torch.float32, None, False), (torch.float32, 100, True), (torch.bfloat16, 1200, False)],
)
def test_agrees_with_float64(set_up, query_len, context_len, dtype, window, with_sinks):
    tensors = random_qkv(query_len, context_len, dtype=dtype)
    sinks = torch.tensor([-2.0, 0.0, 3.0, 6.0]) if with_sinks else None
    options = {"scale": 0.3, "window": window, "sinks": sinks}
    actual = attend(*tensors, tiling(SET_UPS[set_up]), **options)
    assert actual.dtype == dtype
    assert worst_head_error(actual, reference_attention(*tensors, **options)) < TOLERANCE[dtype]


def test_only_long_prefills_with_a_context_are_sliced():
    sliced = tiling(SET_UPS["true lengths"])
    assert sliced.plan(24, 1000, None)
    assert not sliced.plan(23, 1000, None)
    assert not sliced.plan(1, 5000, None)
    assert not sliced.plan(1024, 0, None)
    assert not tiling({}).plan(1000, 5000, None)
    assert not tiling(PAD | {"VLLM_HPU_FSDPA_SLICE_ENABLED": "0"}).plan(1000, 5000, None)


def test_pad_plans_on_buckets_and_otherwise_nothing_is_masked():
    padded = tiling(PAD).plan(70, 2177, None)
    assert padded.query_len == 128 and padded.min_context <= 2177 < padded.context_len
    exact = tiling(SET_UPS["true lengths"]).plan(70, 2177, None)
    assert (exact.query_len, exact.context_len) == (70, 2177)
    assert not any(tile.masked for tile in exact.tiles)
