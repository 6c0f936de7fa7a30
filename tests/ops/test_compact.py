"""The compact formats' reference, beside a scalar restatement of docs/compact.md."""

import hashlib
import math
import struct

import pytest
import torch

from tests.ops.steps import COMPACT
from vllm_kvslice import formats
from vllm_kvslice.ops import compact

each_format = pytest.mark.parametrize("name", COMPACT)
sizes = pytest.mark.parametrize("size", formats.INT8.head_sizes)
UNUSED = 0xFF  # As a scale, this is NaN.


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def empty_cache(name, size, blocks=3, heads=2, block_size=32):
    return compact.zeros(name, blocks, block_size, heads, size).fill_(UNUSED)


def through(name, key, value):
    """[T, H, D] as a cache gives it back."""
    tokens, heads, size = key.shape
    cache = empty_cache(name, size, 1, heads, -(-tokens // 16) * 16)
    compact.write(formats.COMPACT[name], key, value, cache, torch.arange(tokens))
    return list(compact.read(formats.COMPACT[name], cache, torch.arange(tokens), size))


def error(found, exact):
    return (found.double() - exact.double()).norm(dim=-1) / exact.double().norm(dim=-1)


def rotated(vector):
    digest = hashlib.sha256(b"kvslice").digest()
    values = [-x if digest[i // 8] >> i % 8 & 1 else x for i, x in enumerate(vector)]
    span = 1
    while span < len(values):
        values = [values[i ^ span] + (-x if i & span else x) for i, x in enumerate(values)]
        span *= 2
    return [x / math.sqrt(len(values)) for x in values]


def specified(vector, bits):
    """The bytes of a vector's codes and of its scale."""
    values, half = rotated(vector), 2 ** (bits - 1)
    scale = struct.pack("<f", max(map(abs, values)) / (half - 0.5))
    codes = [math.floor(x / struct.unpack("<f", scale)[0]) + half for x in values]
    if bits == 4:
        middle = len(codes) // 2
        codes = [low + 16 * high for low, high in zip(codes[:middle], codes[middle:], strict=True)]
    return bytes(codes), scale


@each_format
@sizes
def test_the_bytes_are_as_specified_and_no_others_change(name, size):
    key, value = random(2, 5, 2, size)
    slots = [37, -1, 0, 95, 48]
    cache = empty_cache(name, size)
    compact.write(formats.COMPACT[name], key, value, cache, torch.tensor(slots))

    expected = bytearray([UNUSED]) * cache.numel()
    for token, slot in enumerate(slots):
        for head in range(2 * (slot >= 0)):
            (keys, key_scale), (values, value_scale) = (
                specified(each[token, head].tolist(), bits)
                for each, bits in zip(
                    (key, value),
                    (formats.COMPACT[name].key_bits, formats.COMPACT[name].value_bits),
                    strict=True,
                )
            )
            plane = ((slot // 32 * 2 + head) * 32 + slot % 32 // 16 * 16) * cache.shape[3]
            for part in (keys, values, key_scale, value_scale):
                start = plane + slot % 16 * len(part)
                expected[start : start + len(part)] = part
                plane += 16 * len(part)
    assert cache.transpose(1, 2).numpy().tobytes() == expected


@pytest.mark.parametrize(("name", "least"), [("kvslice_int8", 1.9), ("kvslice_k8v4", 2.5)])
def test_tokens_in_the_bytes_of_one_in_16_bits(name, least):
    assert 2 * 128 * 2 / formats.COMPACT[name].token_bytes(128) >= least


@each_format
@sizes
@pytest.mark.parametrize("magnitude", [1e-30, 1e-3, 1, 1e30])
def test_the_error_is_that_of_the_bits_at_any_magnitude_and_with_outliers(name, size, magnitude):
    exact = random(2, 40, 2, size) * magnitude
    exact[:, :20, :, 3] *= 100
    for found, each, bits in zip(
        through(name, *exact),
        exact,
        (formats.COMPACT[name].key_bits, formats.COMPACT[name].value_bits),
        strict=True,
    ):
        # Rounding costs a scale over the root of 12, and no rotated element is 5 deviations out.
        assert error(found, each).max() < 5 / (2 ** (bits - 1) - 0.5) / 12**0.5


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_zeros_stay_zero_and_what_is_not_finite_shows_in_its_own_head_alone(name, dtype):
    key, value = random(2, 4, 2, 64).to(dtype)
    clean = through(name, key, value)
    key[0, 0], key[1, 1, 5], key[2, 0, 9], value[3, 1, 0] = 0, torch.nan, torch.inf, -torch.inf
    clean[0][0, 0] = 0
    clean[0][1, 1] = clean[0][2, 0] = clean[1][3, 1] = torch.nan
    torch.testing.assert_close(through(name, key, value), clean, rtol=0, atol=0, equal_nan=True)


@each_format
def test_a_slot_past_the_end_is_refused_and_nothing_is_written(name):
    cache = empty_cache(name, 64)
    with pytest.raises(RuntimeError, match="slot_mapping"):
        compact.write(formats.COMPACT[name], *random(2, 2, 2, 64), cache, torch.tensor([0, 96]))
    assert (cache == UNUSED).all()


@each_format
@pytest.mark.parametrize(("byte", "change", "apart"), [(0, 0, 0), (3, 1, 1), (3, 2, 2), (-1, 1, 9)])
def test_the_distance_between_caches_counts_codes(name, byte, change, apart):
    cache = empty_cache(name, 64, blocks=1, heads=1, block_size=16)
    compact.write(formats.COMPACT[name], *random(2, 16, 1, 64), cache, torch.arange(16))
    other = cache.clone()
    other.view(-1)[byte] += change  # a key's code, or the exponent of a value's scale
    assert min(compact.code_distance(formats.COMPACT[name], other, cache, 64), 9) == pytest.approx(
        apart
    )
    assert compact.code_distance(formats.COMPACT[name], other.fill_(UNUSED), cache, 64) == math.inf
