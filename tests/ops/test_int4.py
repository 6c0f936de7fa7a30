"""The reference of `kvslice_int4` against docs/compact.md, and the start-up checks that use it."""

import hashlib
import math
import struct

import pytest
import torch

from tests.ops.test_compact import UNUSED, empty_cache, error, random, rotated
from tests.ops.writes import DEVICES
from vllm_kvslice import ops
from vllm_kvslice.formats import INT4
from vllm_kvslice.ops import compact, int4, recent

sizes = pytest.mark.parametrize("size", INT4.head_sizes)


def clamp(code, bits):
    return min(max(code, 0), 2**bits - 1)


def bfloat16(number):
    """Return the two bytes, and the number that they stand for."""
    rounded = torch.tensor(number).bfloat16().item()
    return struct.pack("<f", rounded)[2:], rounded


def specified(keys, values, is_first):
    """Return one tile's bytes."""
    keys, values = ([rotated(row) for row in each.tolist()] for each in (keys, values))
    center = keys[0] if is_first else [sum(column) / 64 for column in zip(*keys, strict=True)]
    exponent = math.floor(math.log2(max(map(abs, center)))) + 127 - 14
    step = 2.0 ** (exponent - 127)
    levels = [math.floor(each / step) + 32768 for each in center]
    levels[0] = 256 * clamp(round((center[0] / step + 32767.5 - exponent) / 256), 8) + exponent
    codes, key_scales, value_scales = [], b"", b""
    for token, (key, value) in enumerate(zip(keys, values, strict=True)):
        value = [-x if token % 2 else x for x in value]
        power = sum(x * x for x in value)
        lows = [clamp(math.floor(x / 0.586 / math.sqrt(power / len(value))) + 4, 3) for x in value]
        product = sum((low - 3.5) * x for low, x in zip(lows, value, strict=True))
        value_scales += bfloat16(power / product)[0]
        rest = [x - (level - 32767.5) * step for x, level in zip(key, levels, strict=True)]
        stored, scale = bfloat16(max(map(abs, rest)) / 127.5)
        key_scales += stored
        for x, low in zip(rest, lows, strict=True):
            codes.append(8 * clamp(round((x / scale + 127.5 - low) / 8), 5) + low)
    center_bytes = [level // 256 for level in levels] + [level % 256 for level in levels]
    return bytes(codes + center_bytes) + key_scales + value_scales


def written(key, value, slots):
    cache = empty_cache(INT4.name, key.shape[2], 2, key.shape[1], 128)
    int4.write(key, value, cache, slots)
    return cache


@sizes
def test_the_bytes_are_as_specified_and_no_others_change(size):
    key, value = random(2, 128, 2, size)
    cache = written(key, value, torch.cat([torch.arange(192, 256), torch.arange(64)]))
    tile_bytes = 64 * INT4.token_bytes(size)
    expected = bytearray([UNUSED]) * cache.numel()
    for first, (block, tile) in {0: (1, 1), 64: (0, 0)}.items():
        for head in range(2):
            start = ((block * 2 + head) * 2 + tile) * tile_bytes
            rows = key[first : first + 64, head], value[first : first + 64, head]
            expected[start : start + tile_bytes] = specified(*rows, is_first=first == 0)
    assert cache.transpose(1, 2).numpy().tobytes() == expected


def test_the_bytes_never_change():
    """An offloaded cache outlives its server, so other bytes need a format of another name."""
    numbers = torch.frombuffer(bytearray(hashlib.shake_128().digest(2**16)), dtype=torch.int16)
    key, value = (numbers / 4096).view(2, 128, 2, 64)  # At this size the rotation is exact.
    cache = written(key, value, torch.arange(128))
    assert hashlib.sha256(cache.numpy().tobytes()).hexdigest()[:16] == "6295d39caeeba2c3"


@sizes
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e30])
def test_a_shared_part_costs_the_keys_nothing_and_the_first_key_is_precise(size, magnitude):
    key, value = random(2, 128, 2, size) * magnitude
    shared = 40 * magnitude * random(size, seed=1)
    slots = torch.arange(128)
    keys, values = int4.read(written(key + shared, value, slots), slots, size)
    assert error(keys - shared, key)[64:].mean() < 0.06
    assert error(keys, key + shared)[0].max() < 2**-10
    assert error(values, value).mean() < 0.2
    along = (values.double() * value).sum(-1) / value.double().square().sum(-1)
    assert (along - 1).abs().max() < 2**-8


def test_zeros_stay_zeros():
    zeros, slots = torch.zeros(128, 1, 64), torch.arange(128)
    assert not torch.stack(int4.read(written(zeros, zeros, slots), slots, 64)).any()


def test_the_distance_between_caches_counts_codes():
    cache = written(*random(2, 64, 1, 64), torch.arange(64))
    other = cache.clone()
    assert compact.code_distance(INT4, other, cache, 64) == 0
    other[0, 1, 0, 0] ^= 16
    assert compact.code_distance(INT4, other, cache, 64) == pytest.approx(2, rel=0.01)
    assert compact.code_distance(INT4, other.fill_(0xFF), cache, 64) == math.inf


def test_only_whole_tiles_are_written():
    key, value = random(2, 32, 1, 64)
    with pytest.raises(ValueError, match="whole tiles"):
        written(key, value, torch.arange(32))
    with pytest.raises(ValueError, match="whole tiles"):
        compact.write(INT4, key, value, empty_cache(INT4.name, 64), torch.arange(32))


def test_the_boundary_leaves_at_most_the_recent_tokens_and_no_unfinished_tile():
    for context in range(400):
        boundary = recent.boundary(context, [1] * 32, 16)
        assert boundary % 64 == 0 and boundary <= context < boundary + INT4.recent_tokens
        assert boundary == 0 or context + 1 - (boundary - 64) > INT4.recent_tokens


@pytest.mark.vllm
@pytest.mark.parametrize("device", DEVICES)
def test_the_start_up_checks_pass_and_notice_a_wrong_kernel(monkeypatch, device):
    from vllm_kvslice.backends.cuda import selfcheck
    from vllm_kvslice.backends.cuda.support.features import LayerKind

    kind, where = LayerKind(4, 1, 64, format=INT4), torch.device(device)
    assert selfcheck.compact_error(kind, where) <= compact.ONE_CODE
    assert selfcheck.fusion_error(kind, where) <= selfcheck.tolerance(kind)
    assert selfcheck.decode_error(kind, where) <= selfcheck.tolerance(kind)

    def with_keys_as_values(*args, recent, right=ops.paged_attention, **options):
        right(*args, recent=(recent[0], recent[0]) if args[4].share else recent, **options)

    monkeypatch.setattr(ops, "paged_attention", with_keys_as_values)
    monkeypatch.setattr(ops, "encode_tiles", lambda *_, **__: None)
    assert not selfcheck.compact_error(kind, where) <= compact.ONE_CODE
    assert selfcheck.decode_error(kind, where) > selfcheck.tolerance(kind)


@pytest.mark.vllm
@pytest.mark.parametrize("device", DEVICES)
def test_the_start_up_check_is_lenient_only_with_the_tokens_of_wide_items(monkeypatch, device):
    from vllm_kvslice.backends.cuda import selfcheck
    from vllm_kvslice.backends.cuda.support.features import LayerKind

    kind, where = LayerKind(4, 1, 64, format=INT4), torch.device(device)

    def with_token_0_off_by_2_percent(out, *args, right=ops.paged_attention, **options):
        right(out, *args, **options)
        out[0] *= 1.02 if args[3].share else 1

    def all_wide(plan, right=ops.AttentionPlan.work_items):
        return [item._replace(is_wide=True) for item in right(plan)]

    monkeypatch.setattr(ops, "paged_attention", with_token_0_off_by_2_percent)
    assert selfcheck.decode_error(kind, where) > selfcheck.tolerance(kind)
    monkeypatch.setattr(ops.AttentionPlan, "work_items", all_wide)
    assert selfcheck.decode_error(kind, where) <= selfcheck.tolerance(kind)
