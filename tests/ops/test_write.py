"""Inputs that have broken other writers, for the reference and for the kernels."""

import pytest
import torch

from tests.ops.writes import (
    DEVICES,
    LAYOUTS,
    SENTINEL,
    cache_shapes,
    expect_by_loop,
    read_slot,
    same_bytes,
    sentinel,
    write,
)
from vllm_kvslice import ops
from vllm_kvslice.ops import reference

pytestmark = pytest.mark.parametrize("device", DEVICES)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
BF16 = torch.bfloat16
BLOCKS, MANY = 27, 400  # From a few hundred tokens on, another kernel writes the paged layout.


def rows(device, *shape, dtype=BF16):
    return torch.randn(2, *shape, device=device, dtype=dtype).unbind()


def check(
    layout, key, value, slots, kind="auto", *, blocks=BLOCKS, block_size=16, split=None, call=write
):
    """Write, and compare the whole backing buffer with what a loop over the slots gives."""
    stored = key.dtype if kind == "auto" else torch.uint8
    shapes = cache_shapes(layout, blocks, block_size, *key.shape[1:], value.shape[2], stored)
    sizes = [torch.Size(shape).numel() for shape in shapes]

    def dense(memory):
        return [p.view(s) for p, s in zip(memory[: sum(sizes)].split(sizes), shapes, strict=True)]

    split = split or (lambda memory, shapes: dense(memory))
    actual, expected = sentinel((2, 3 * sum(sizes)), stored, key.device)
    scale = torch.tensor(0.25, device=key.device)
    slots = torch.as_tensor(slots, device=key.device, dtype=torch.int64)
    call(layout, key, value, *split(actual, shapes), slots, kind, scale, scale)
    keys, values = (reference.encode(r, kind, scale).contiguous() for r in (key, value))
    inside = [slot if slot < blocks * block_size else -1 for slot in slots.tolist()]
    expect_by_loop(layout, *split(expected, shapes), keys, values, inside)
    assert same_bytes(actual, expected)


@each_layout
@pytest.mark.parametrize(("heads", "kind"), [(33, "auto"), (65, "fp8"), (128, "auto")])
@pytest.mark.parametrize("slots", [[17], range(5, 5 + MANY)])
def test_every_head_is_written(device, layout, heads, kind, slots):
    check(layout, *rows(device, len(slots), heads, 128), list(slots), kind)


@each_layout
def test_block_offsets_do_not_wrap_at_32_bits(device, layout):
    memory = sentinel((2**31 + 2**21,), torch.uint8, device)
    shapes = cache_shapes(layout, 3, 16, 64, 256, 256, torch.uint8)
    caches = [
        memory.as_strided(shape, (2**30, *torch.empty(shape[1:]).stride()), start)
        for shape, start in zip(shapes, (0, 2**20), strict=True)
    ]
    ones, scale = torch.ones(MANY, 64, 256, device=device), torch.ones(1, device=device)
    for slots in ([47], [*range(32, 48), *[-1] * (MANY - 16)]):
        write(layout, ones, ones, *caches, torch.tensor(slots, device=device), "fp8", scale, scale)
        for part in (part for slot in slots[:16] for part in read_slot(layout, *caches, slot)):
            assert (part == 0x38).all()
            part.fill_(SENTINEL)
    assert [int(end) for end in memory.aminmax()] == [SENTINEL, SENTINEL]


@each_layout
def test_the_slots_say_how_many_tokens_there_are(device, layout):
    check(layout, *rows(device, 8, 2, 64), torch.arange(8, device=device)[:5])


@each_layout
def test_a_negative_slot_is_skipped(device, layout):
    check(layout, *rows(device, 2, 2, 64), [3, -1])


def test_odd_head_size(device):
    check("flash", *rows(device, 1, 1, 46), [1])


@each_layout
@pytest.mark.parametrize("kind", ["auto", "fp8"])
def test_source_off_alignment(device, layout, kind):
    key, value = torch.randn(2 * MANY * 8 * 128 + 1, device=device, dtype=BF16)[1:].view(
        2, MANY, 8, 128
    )
    assert key.data_ptr() % 16 == 2
    check(layout, key, value, list(range(MANY)), kind)
    check(layout, key.clone(), value, list(range(MANY)), kind)


def test_halves_of_one_row(device):
    def split(memory, shapes):
        return memory[: 2 * 2 * 16 * 128].view(2, 2, 16, 128).transpose(1, 2).split(64, dim=-1)

    check("flash", *rows(device, 3, 2, 64), [0, 15, 31], blocks=2, split=split)


@each_layout
@pytest.mark.parametrize("tokens", [3, MANY])
def test_gaps_between_blocks_that_differ_for_keys_and_values(device, layout, tokens):
    def split(memory, shapes):
        keys, values = memory.split([len(memory) // 3, len(memory) // 3 * 2])
        return (
            keys.view(BLOCKS, 2, *shapes[0][1:])[:, 0],
            values.view(BLOCKS, 4, *shapes[1][1:])[:, 1],
        )

    check(layout, *rows(device, tokens, 8, 128), torch.randperm(BLOCKS * 16)[:tokens], split=split)


@each_layout
@pytest.mark.parametrize("sizes", [(192, 128), (64, 576)])
def test_keys_and_values_of_different_sizes(device, layout, sizes):
    key, value = (rows(device, MANY, 8, size)[0] for size in sizes)
    check(layout, key, value, list(range(3, 3 + MANY)))


@pytest.mark.parametrize("tokens", [3, MANY])
def test_interleaved_values_in_vllms_four_dimensions(device, tokens):
    def call(layout, key, value, key_cache, value_cache, *rest):
        write(layout, key, value, key_cache, value_cache.view(BLOCKS, 8, 128, 16), *rest)

    check("interleaved", *rows(device, tokens, 8, 128), list(range(tokens)), call=call)


@each_layout
def test_nothing_to_write(device, layout):
    check(layout, *rows(device, 0, 2, 64), [])
    check(layout, *rows(device, 4, 2, 64), [])


@each_layout
def test_rows_shorter_than_a_warp(device, layout):
    check(layout, *rows(device, 2, 1, 8), [0, 20])


@each_layout
@pytest.mark.parametrize("stray", [BLOCKS * 16, 2**32 + 1])
@pytest.mark.parametrize("tokens", [2, MANY])
def test_a_slot_past_the_end_is_reported_and_never_written(device, layout, stray, tokens):
    def call(*args):
        with pytest.raises(RuntimeError, match=rf"slot_mapping held {stray}, outside \[0, 432\)"):
            write(*args)
            torch.get_device_module(device).synchronize()
            ops.raise_if_faulted()
        ops.raise_if_faulted()

    check(layout, *rows(device, tokens, 8, 128), [stray, *range(3, tokens + 2)], call=call)


def to_fp8(values, kind, scale, layout="flash"):
    """The bytes that the op stores for `values`, whose length is a multiple of 16."""
    device, size = values.device, min(len(values), 256)
    key = values.view(1, -1, size).expand(16, -1, -1)
    shapes = cache_shapes(layout, 1, 16, key.shape[1], size, size, torch.uint8)
    caches = [sentinel(shape, torch.uint8, device) for shape in shapes]
    scales = [torch.tensor(scale, device=device)] * 2
    write(layout, key, key, *caches, torch.arange(16, device=device), kind, *scales)
    keys, stored = (part.flatten().cpu() for part in read_slot(layout, *caches, 9))
    assert torch.equal(keys, stored)
    return stored


@pytest.mark.parametrize(
    ("kind", "scale", "pairs"),
    [
        (
            "fp8",
            0.5,
            {1: 0x40, -1: 0xC0, 1000: 0x7E, -0.0: 0x80, -torch.inf: 0xFE, torch.nan: 0x7F},
        ),
        ("fp8", 7.0, {1.3671875: 0x24}),  # 0.1875; by the reciprocal it would be 0.203125.
        ("fp8_e5m2", 0.5, {1: 0x40, 1e6: 0x7B, torch.inf: 0x7B, torch.nan: 0x7F}),
    ],
)
def test_known_fp8_bytes(device, kind, scale, pairs):
    values = torch.tensor([*pairs] * 16, device=device, dtype=BF16)
    assert to_fp8(values, kind, scale).tolist() == [*pairs.values()] * 16


def nearest_fp8(quotients, fp8):
    """Round by search among the format's values, independently of any cast."""
    ladder = torch.arange(128, dtype=torch.uint8).view(fp8).double()
    ladder = ladder[ladder.isfinite()]
    midpoints, size = (ladder[1:] + ladder[:-1]) / 2, quotients.double().abs()
    below, above = (torch.searchsorted(midpoints, size, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above) + 128 * quotients.signbit()
    return codes.masked_fill(quotients.isnan(), 0x7F).to(torch.uint8)


@pytest.mark.parametrize("layout", ["flash", "paged"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "fp8"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_every_16_bit_pattern_is_divided(device, layout, dtype, kind, fp8):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    scales = [1.0, 7.0, 0.037, 2.0**-60, 2.0**60, 1e-30, 3e30, 1e-41, 3e38, -3.0, 0, torch.inf]
    if device == "cuda":
        torch.manual_seed(0)
        scales += [*range(3, 64, 2), *(torch.randn(60) * 8).exp().tolist()]
    for scale in map(float, scales):
        expected = nearest_fp8(values.float() / torch.full((2**16,), scale), fp8)
        assert torch.equal(to_fp8(values.to(device), kind, scale, layout), expected), scale


@pytest.mark.parametrize("scale", [7.0, 0.037, 1.9999999, 123.456])
def test_float32_inputs_around_every_tie(device, scale):
    ladder = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (ladder[1:] + ladder[:-1]) / 2 * scale
    values = (ties.view(torch.int32)[:, None] + torch.arange(-128, 128).int()).view(torch.float32)
    expected = nearest_fp8(values / torch.full_like(values, scale), torch.float8_e4m3fn)
    assert torch.equal(to_fp8(values.flatten().to(device), "fp8", scale), expected.flatten())


@each_layout
def test_under_torch_compile(device, layout):
    compiled = torch.compile(
        write, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    check(layout, *rows(device, 5, 2, 32), [4, -1, 20, 21, 47], call=compiled)
