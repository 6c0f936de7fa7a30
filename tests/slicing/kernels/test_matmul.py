import torch

from tests.slicing.cases import random_qkv
from vllm_kvslice.slicing.kernels.matmul import MatmulKernel
from vllm_kvslice.slicing.plan import plan_tiles
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error
from vllm_kvslice.slicing.runner import run_plan


def test_every_kind_of_tile():
    query, key, value = random_qkv(20, 30, lens=[9, 25], value_size=8)
    kernel, lens = MatmulKernel(), torch.tensor([9, 25])
    plan = plan_tiles(20, 30, 8, causal_tiles=kernel.causal_tiles, min_context=9, window=40)
    out = run_plan(plan, kernel, query, key, value, scale=0.3, context_lens=lens)
    expected = reference_attention(query, key, value, lens, scale=0.3, window=40)
    assert worst_head_error(out, expected) < 2e-6
