"""The FusedSDPA tile kernels, under every answer that a card might give."""

import itertools

import pytest
import torch

from tests.habana_standin import ops
from tests.slicing.cases import random_qkv
from vllm_kvslice.slicing.kernels.hpu import SOFTMAX_MODES, FusedSdpaKernel
from vllm_kvslice.slicing.plan import plan_tiles
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error
from vllm_kvslice.slicing.runner import run_plan

LENS = (0, 70, 200)  # The first two leave several empty tiles in a row.


def error(kernel, *, window=None, sinks=None, **shape):
    query, key, value = random_qkv(150, 256, lens=LENS, dtype=torch.bfloat16, **shape)
    lens = torch.tensor(LENS)
    plan = plan_tiles(150, 256, 64, causal_tiles=kernel.causal_tiles, min_context=0, window=window)
    out = run_plan(plan, kernel, query, key, value, scale=0.2, context_lens=lens, sinks=sinks)
    expected = reference_attention(query, key, value, lens, scale=0.2, window=window, sinks=sinks)
    return worst_head_error(out, expected)


@pytest.mark.parametrize("empty_row", list(ops.EMPTY_ROWS))
@pytest.mark.parametrize("window", [None, 90])
def test_any_answer_for_an_empty_row(empty_row, window):
    with ops.using(empty_row=empty_row):
        assert error(FusedSdpaKernel(), window=window) <= 0.005


@pytest.mark.parametrize(
    ("mode", "factor", "dtype"),
    list(itertools.product(SOFTMAX_MODES, (1, 128), (torch.bfloat16, torch.float32))),
)
def test_sinks_under_any_scaling_of_the_statistics(mode, factor, dtype):
    with ops.using(bf16_fast_factor=factor, statistics_dtype=dtype):
        assert error(FusedSdpaKernel(mode), sinks=torch.tensor([-1.0, 2.0, 4.0, 6.0])) <= 0.005


@pytest.mark.parametrize(
    "shape",
    [{"kv_heads": 4}, {"kv_heads": 1}, {"heads": 6, "kv_heads": 3}, {"size": 48, "value_size": 32}],
)
def test_head_layouts(shape):
    assert error(FusedSdpaKernel(), **shape) <= 0.005


def test_causal_mode_is_used_only_on_request():
    with ops.using() as card:
        assert error(FusedSdpaKernel()) <= 0.005
        assert not any(call.causal for call in card.calls)
        assert error(FusedSdpaKernel(causal_tiles=True)) > 0.1
    with ops.using(causal_statistics_merge=True) as card:
        assert error(FusedSdpaKernel(causal_tiles=True)) <= 0.005
        assert sum(call.causal for call in card.calls) == 3


def test_another_dtype_is_refused():
    with pytest.raises(ValueError, match=r"takes bfloat16, not torch\.float32"):
        FusedSdpaKernel().prepare_query(torch.zeros(1, 1, 1, 8))


def test_an_unknown_softmax_mode_is_refused():
    with pytest.raises(ValueError, match="fast or fp32, not 'None'"):
        FusedSdpaKernel("None")
