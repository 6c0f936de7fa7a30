import pytest
import torch

from tests.slicing.cases import random_qkv
from vllm_kvslice import sliced_attention
from vllm_kvslice.ops.tolerances import TOLERANCE
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def assert_right(query, key, value, lens=None, *, chunk_size, **options):
    out = sliced_attention(query, key, value, lens, chunk_size=chunk_size, **options)
    assert (out.dtype, out.device) == (query.dtype, query.device)
    expected = reference_attention(query, key, value, lens, **options)
    assert out.shape == expected.shape
    assert worst_head_error(out, expected) <= TOLERANCE[query.dtype]


def test_the_reference_agrees_with_pytorch():
    query, key, value = random_qkv(9, 14, dtype=torch.float64)
    visible = torch.ones(9, 23, dtype=torch.bool).tril(14).triu(14 - 5 + 1)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, enable_gqa=True
    )
    torch.testing.assert_close(reference_attention(query, key, value, window=5), expected)


@on_each_device
@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_every_dtype_with_nan_in_the_padding(device, dtype):
    lens = [0, 77, 256]
    tensors = random_qkv(128, 256, lens=lens, size=64, dtype=dtype, device=device)
    assert_right(*tensors, torch.tensor(lens, device=device), chunk_size=64)


@on_each_device
@pytest.mark.parametrize(
    ("query_len", "context_len", "chunk_size"),
    [(1, 0, 8), (1, 50, 64), (37, 0, 8), (65, 65, 64), (37, 53, 1000), (5, 3, 1)],
)
def test_odd_lengths(device, query_len, context_len, chunk_size):
    lens = [context_len // 2]
    tensors = random_qkv(query_len, context_len, lens=lens, dtype=torch.float16, device=device)
    assert_right(*tensors, torch.tensor(lens, device=device), chunk_size=chunk_size)
    assert_right(*tensors, torch.tensor(lens), chunk_size=chunk_size)


@on_each_device
@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (20, 36), (320, 320)])
def test_head_sizes(device, size, value_size):
    options = {"size": size, "value_size": value_size, "dtype": torch.bfloat16, "device": device}
    assert_right(*random_qkv(64, 64, **options), chunk_size=64)


@on_each_device
@pytest.mark.parametrize("window", [1, 40, 100, 10**6])
def test_window_with_sinks_and_scale(device, window):
    lens = [3, 128]
    tensors = random_qkv(128, 128, lens=lens, size=64, dtype=torch.bfloat16, device=device)
    sinks = torch.tensor([-2.0, 0.0, 3.0, 7.0], dtype=torch.bfloat16)
    lens = torch.tensor(lens, device=device)
    assert_right(*tensors, lens, chunk_size=64, window=window, sinks=sinks, scale=0.2)


@on_each_device
def test_any_strides(device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    query, key, value = random_qkv(64, 64, size=65, dtype=dtype, device=device)
    assert_right(query[..., 1::2], key[..., 1:33], value[..., 3:35], chunk_size=64)
    assert_right(query[..., :32], key[:, :1, :1, :32].expand(1, 2, 128, 32), value, chunk_size=64)


@on_each_device
def test_a_changed_future_token_leaves_earlier_rows_alone(device):
    query, key, value = random_qkv(128, 128, size=64, dtype=torch.bfloat16, device=device)
    before = sliced_attention(query, key, value, chunk_size=64)
    key[:, :, 128 + 100], value[:, :, 128 + 100] = 50, -1e4
    after = sliced_attention(query, key, value, chunk_size=64)
    assert torch.equal(before[:, :, :100], after[:, :, :100])
    assert not torch.equal(before[:, :, 100:], after[:, :, 100:])


def test_scores_far_apart_do_not_overflow():
    query, key, value = random_qkv(16, 64, dtype=torch.float64)
    assert_right(query * 300, key, value, chunk_size=8)


@on_each_device
def test_a_float16_mask_hides_a_key_whose_score_is_far_higher(device):
    def column(*values):
        return torch.tensor(values, dtype=torch.float16, device=device).view(1, 1, -1, 1)

    out = sliced_attention(column(200, 200), column(200, 0), column(1, 2), chunk_size=2, window=1)
    assert out.flatten().tolist() == [1, 2]


@on_each_device
@pytest.mark.parametrize("window", [None, 100])
def test_float16_padding_stays_hidden_when_every_real_score_is_far_below_zero(device, window):
    """Padding is zeroed, so it scores 0 where the real keys score -40,000."""
    query, key, value = random_qkv(64, 128, lens=[0, 70], dtype=torch.float16, device=device)
    query, key = torch.full_like(query, 50), torch.where(key.isnan(), key, -25)
    lens = torch.tensor([0, 70], device=device)
    # Only a compiled call or one on an accelerator masks the padding. Others skip it.
    call = torch.compile(sliced_attention, backend="eager") if device == "cpu" else sliced_attention
    options = {"scale": 1.0, "window": window}
    out = call(query, key, value, lens, chunk_size=128, **options)
    expected = reference_attention(query, key, value, lens, **options)
    # float32 holds a log-sum-exp of this size to 0.004, and each tile's weight is that exact.
    assert worst_head_error(out, expected) <= 0.008


def test_no_tokens_give_no_rows():
    out = sliced_attention(*random_qkv(0, 8, value_size=16), chunk_size=4)
    assert out.shape == (1, 4, 0, 16)


@on_each_device
def test_it_compiles_whole(device):
    compiled = torch.compile(sliced_attention, fullgraph=True, backend="aot_eager")
    lens = torch.tensor([50], device=device)
    for context_len, window in [(128, 100), (64, 80)]:  # The second is traced with dynamic sizes.
        tensors = random_qkv(64, context_len, lens=[50], dtype=torch.float16, device=device)
        out = compiled(*tensors, lens, chunk_size=64, window=window)
        assert worst_head_error(out, reference_attention(*tensors, lens, window=window)) <= 0.001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk_size": 0}, "chunk_size must be an int of 1 or more"),
        ({"chunk_size": 4.0}, "chunk_size must be an int"),
        ({"window": 0}, "window must be an int of 1 or more"),
        ({"query": torch.zeros(4, 4, 32)}, r"must be \[batch, heads"),
        ({"query": torch.zeros(1, 3, 4, 32)}, "multiple of the key's"),
        ({"query": torch.zeros(1, 4, 13, 32)}, "query's own tokens"),
        ({"query": torch.zeros(1, 4, 4, 16)}, "same head size"),
        ({"query": torch.zeros(1, 4, 4, 32).half()}, "share a float dtype"),
        ({"query": torch.zeros(1, 4, 4, 32, device="meta")}, "share a device"),
        ({"value": torch.zeros(1, 2, 11, 32)}, "differ only in head size"),
        ({"context_lens": torch.tensor([9])}, "between 0 and 8"),
        ({"context_lens": torch.tensor([-1])}, "between 0 and 8"),
        ({"context_lens": torch.tensor([1.0])}, "integer tensor"),
        ({"context_lens": torch.tensor([1, 2])}, r"of shape \[1\]"),
        ({"context_lens": [1]}, "integer tensor"),
        ({"sinks": torch.zeros(2)}, r"sinks must be a tensor of shape \[4\]"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip(("query", "key", "value"), random_qkv(4, 8), strict=True), chunk_size=4)
    with pytest.raises(ValueError, match=message):
        sliced_attention(**arguments | change)
