"""The gather and the fused merge."""

import pytest
import torch

from tests.ops.writes import DEVICES, same_bytes
from vllm_kvslice import ops
from vllm_kvslice.ops.slices import gather_cache, merge_attention

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.float32])
@pytest.mark.parametrize(("start", "tokens"), [(0, 144), (5, 100), (143, 1), (7, 0)])
@pytest.mark.parametrize("head_major", [False, True])
def test_gather_follows_the_block_table(device, dtype, start, tokens, head_major):
    cache = (torch.rand(9, 3, 48, 2 * 80, device=device) * 255).to(dtype).transpose(1, 2)
    table = torch.tensor([7, 0, 4], dtype=torch.int32, device=device)
    out = (
        cache.new_zeros(2, 3, tokens, 80).transpose(1, 2)
        if head_major
        else cache.new_zeros(2, tokens, 3, 80)
    )
    gather_cache(*out, *cache.chunk(2, dim=-1), table, start)
    sequence = torch.cat([cache[7], cache[0], cache[4]])[start : start + tokens]
    assert torch.equal(torch.cat(tuple(out), dim=-1), sequence)


@pytest.mark.parametrize("block", [9, -1])
def test_gather_reports_a_block_outside_the_cache(device, block):
    cache, out = torch.zeros(9, 16, 1, 16, device=device), torch.zeros(2, 16, 1, 16, device=device)
    with pytest.raises(RuntimeError, match=f"block_table held {block}"):
        gather_cache(*out, cache, cache, torch.tensor([block], device=device), 0)
        out.cpu()
        ops.raise_if_faulted()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("size", [128, 46])
def test_merge_rounds_once(device, dtype, accumulate, token_major, size):
    torch.manual_seed(0)
    a, b = torch.randn(2, 2, 3, 50, size, device=device, dtype=dtype)
    if token_major:
        b = b.transpose(1, 2).contiguous().transpose(1, 2)
    a = a.float() if accumulate else a
    a_lse, b_lse = torch.randn(2, 2, 3, 50, device=device) * 3
    b_lse[:, :, 0], b_lse[:, :, 1] = 500, -500
    weights = torch.stack([a_lse, b_lse]).double().softmax(0)[..., None]
    exact = weights[0] * a + weights[1] * b
    out = a if accumulate else torch.empty_like(a)
    lse = merge_attention(out, a, a_lse, b, b_lse)
    assert (out - exact).norm() <= (exact.to(out.dtype) - exact).norm() + 1e-6 * exact.norm()
    torch.testing.assert_close(lse, torch.logaddexp(a_lse, b_lse))


def test_merge_drops_an_empty_row_that_holds_nan(device):
    a = torch.randn(1, 2, 5, 64, device=device, dtype=torch.bfloat16)
    out, a_lse = torch.empty_like(a), torch.randn(1, 2, 5, device=device)
    nan = a.new_full((), torch.nan).expand(a.shape)
    lse = merge_attention(out, a, a_lse, nan, torch.full_like(a_lse, -torch.inf))
    assert same_bytes(out, a) and torch.equal(lse, a_lse)
