"""The gather and the fused merge."""

import pytest
import torch

from tests.ops.writes import DEVICES, same_bytes, sentinel
from vllm_kvslice import formats, ops
from vllm_kvslice.ops.slices import SKIPPED, ZEROS, gather_cache, gather_slots, merge_attention

FP8 = torch.float8_e4m3fn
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gather_dequantises_and_scales_every_fp8_value(device, dtype):
    cache = torch.arange(512, device=device).to(torch.uint8).view(1, 16, 2, 16).view(FP8)
    out, table = torch.zeros(2, 16, 2, 16, dtype=dtype, device=device), torch.tensor([0]).to(device)
    k_scale = torch.tensor([0.3, 2.0], device=device)
    gather_cache(*out, cache, cache, table, 0, k_scale)
    expected = torch.cat([cache.float() * k_scale[:, None], cache.float()]).to(dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "spoil", "blamed"),
    [
        ("start", lambda _: -2, "block_table"),
        ("start", lambda _: 30, "block_table"),
        ("value", lambda t: t[:, :1], "value"),
        ("key_cache", lambda t: t[:, :, :1], "key_cache"),
        ("key_cache", lambda t: t.half(), "key_cache"),
        ("value_cache", lambda t: t.to(FP8), "value_cache"),
        ("block_table", lambda t: t[None], "block_table"),
        ("k_scale", lambda _: torch.ones(1), "(key_cache|k_scale)"),
    ],
)
def test_gather_names_a_bad_argument(device, name, spoil, blamed):
    rows = torch.zeros(2, 4, 2, 16, dtype=torch.bfloat16, device=device)
    cache = rows.new_ones(3, 16, 2, 16)
    good = {"key": rows[0], "value": rows[1], "key_cache": cache, "value_cache": cache}
    good |= {"block_table": torch.tensor([2, 1], device=device), "start": 0, "k_scale": None}
    with pytest.raises(ValueError, match=f"^kvslice: {blamed} "):
        gather_cache(**good | {name: spoil(good[name])})
    assert not rows.any()


@pytest.mark.parametrize(
    ("name", "stored", "dtype"),
    [
        *((name, name, name) for name in formats.BY_NAME if name not in formats.COMPACT),
        ("float8_e4m3fn", "uint8", "uint8"),
        ("float8_e4m3fn", "uint8", "float16"),
        ("float8_e4m3fn", "float8_e4m3fn", "bfloat16"),
    ],
)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_gather_follows_the_slots(device, name, stored, dtype, index_type):
    stored, dtype = getattr(torch, stored), getattr(torch, dtype)
    cache = torch.randn(5, 3, 48, 2 * 80, device=device).to(getattr(torch, name)).transpose(1, 2)
    slots = torch.tensor([239, ZEROS, 0, SKIPPED, 47, 48, 47], dtype=index_type, device=device)
    out = sentinel((2, len(slots), 3, 80), dtype, device)
    expected = cache.float().flatten(0, 1)[slots.clamp(min=0)].unflatten(2, (2, 80)).movedim(2, 0)
    expected[:, 1], scales = 0, ()
    if dtype.itemsize > cache.itemsize:
        scales = torch.tensor([0.3, 2.0, 7.0], device=device), torch.tensor(0.6, device=device)
        expected[0] *= scales[0][:, None]
        expected[1] *= scales[1]
    expected = expected.to(dtype if scales else cache.dtype).contiguous().view(dtype)
    expected[:, 3] = out[:, 3]
    gather_slots(*out, *cache.view(stored).chunk(2, -1), slots, formats.BY_NAME[name], *scales)
    assert same_bytes(out, expected)


def test_gather_reports_a_slot_past_the_end(device):
    cache, out = torch.zeros(9, 16, 1, 16, device=device), torch.zeros(2, 1, 1, 16, device=device)
    with pytest.raises(RuntimeError, match="slots held 144"):
        gather_slots(*out, cache, cache, torch.tensor([144], device=device), formats.FLOAT32)
        out.cpu()
        ops.raise_if_faulted()


def test_merge_refuses_shapes_that_would_broadcast(device):
    b, lse = torch.zeros(1, 2, 5, 64, device=device), torch.zeros(1, 2, 5, device=device)
    with pytest.raises(ValueError, match=r"^kvslice: a must"):
        merge_attention(b.clone(), b[:, :1], lse, b, lse)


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
