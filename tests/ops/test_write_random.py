"""Seeded random shapes, strides, alignments and slot patterns."""

import itertools

import pytest
import torch

from tests.ops.writes import LAYOUTS, RandomWrite, cache_shapes, write
from vllm_kvslice import ops
from vllm_kvslice.ops import reference


def test_reference_equals_a_loop_over_slots():
    for seed in range(200):
        case = RandomWrite(seed, "cpu", max_elements=2**10)
        assert torch.equal(case.result(ops), case.result_by_loop()), seed


@pytest.mark.gpu
@pytest.mark.parametrize("first_seed", range(0, 4000, 250))
def test_kernels_equal_the_reference(first_seed):
    for seed in range(first_seed, first_seed + 250):
        case = RandomWrite(seed, "cuda", max_elements=2**21)
        assert torch.equal(case.result(ops), case.result(reference)), seed
    ops.raise_if_faulted()


def crowded_write(seed):
    return RandomWrite(seed, "cuda", max_elements=2**23 + 2**16, crowded=True)


@pytest.mark.gpu
@pytest.mark.parametrize("first_seed", range(0, 200, 10))
def test_crowded_writes_equal_the_reference(first_seed):
    for seed in range(first_seed, first_seed + 10):
        case = crowded_write(seed)
        assert torch.equal(case.result(ops), case.result(reference)), seed


@pytest.mark.gpu
def test_the_random_writes_reach_every_kernel():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for seed in range(1000):
            RandomWrite(seed, "cuda", max_elements=2**21).result(ops)
        for seed in range(40):
            crowded_write(seed).result(ops)
    kernels = [event.key for event in profile.key_averages() if "kvslice" in event.key]
    assert sum("write_tiles" in name for name in kernels) == 10  # 5 codecs, with and without index
    assert sum("write_tokens" in name for name in kernels) >= 17


def compare_with_reference(layout, key, value, slots, kind, blocks, block_size, call=write):
    stored = key.dtype if kind == "auto" else torch.uint8
    shapes = cache_shapes(layout, blocks, block_size, *key.shape[1:], value.shape[2], stored)
    actual, expected = (
        [torch.full(shape, 90, dtype=stored, device="cuda") for shape in shapes] for _ in range(2)
    )
    rest = (slots, kind, *[torch.tensor(0.07, device="cuda")] * 2)
    call(layout, key, value, *actual, *rest)
    write(layout, key, value, *expected, *rest, module=reference)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["flash", "paged"])
def test_vllms_own_grid(layout):
    grid = (
        (64, 80, 256),
        (8, 16, 32),
        (1024, 10000),
        (torch.bfloat16, torch.float32),
        ("auto", "fp8"),
    )
    for size, block_size, blocks, dtype, kind in itertools.product(*grid):
        _, key, value = torch.randn(42, 3, 8, size, dtype=dtype, device="cuda").unbind(1)
        slots = torch.randperm(blocks * block_size, device="cuda")[:42]
        compare_with_reference(layout, key, value, slots, kind, blocks, block_size)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_real_cache_of_more_than_2_to_the_32_elements(layout):
    blocks = 2**32 // (16 * 8 * 128) + 64
    key, value = torch.randn(2, 1000, 8, 128, dtype=torch.bfloat16, device="cuda")
    slots = blocks * 16 - 1 - torch.randperm(3000, device="cuda")[:1000]
    compare_with_reference(layout, key, value, slots, "fp8", blocks, 16)


@pytest.mark.gpu
def test_more_threads_than_one_span_of_the_grid():
    tokens = 2**30 // (128 * 129) + 50
    key = torch.randn(tokens, 1, 129, dtype=torch.bfloat16, device="cuda").expand(-1, 128, -1)
    cache = torch.zeros(tokens, 1, 128, 129, dtype=torch.bfloat16, device="cuda")
    slots, unread = torch.arange(tokens, device="cuda"), torch.ones(1)
    ops.reshape_and_cache_flash(
        key, key[..., :1], cache, cache[..., :1].clone(), slots, "auto", unread, unread
    )
    assert torch.equal(cache[:, 0], key)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [5, 700])
def test_a_graph_replays_with_new_slots_and_sees_earlier_kernels(layout, tokens):
    def replay(layout, key, value, key_cache, value_cache, slots, *rest):
        inputs = (key, value, slots)
        staged = [torch.zeros_like(key), torch.zeros_like(value), torch.full_like(slots, -1)]
        fed = [torch.empty_like(tensor) for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for source, target in zip(staged, fed, strict=True):
                torch.mul(source, 1, out=target)
            write(layout, fed[0], fed[1], key_cache, value_cache, fed[2], *rest)
        graph.replay()
        for target, source in zip(staged, inputs, strict=True):
            target.copy_(source)
        graph.replay()

    key, value = torch.randn(2, tokens, 8, 128, dtype=torch.bfloat16, device="cuda")
    slots = torch.randperm(1600, device="cuda")[:tokens]
    compare_with_reference(layout, key, value, slots, "auto", 100, 16, replay)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_back_to_back_writes_into_the_same_blocks_all_land(layout):
    """Overlapped launches must not put back bytes that the write before has just changed."""

    def in_parts(layout, key, value, key_cache, value_cache, slots, *rest):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for k, v, part in zip(key.split(400), value.split(400), slots.split(400), strict=True):
                write(layout, k, v, key_cache, value_cache, part, *rest)
        graph.replay()

    key, value = torch.randn(2, 3200, 8, 128, dtype=torch.bfloat16, device="cuda")
    compare_with_reference(
        layout, key, value, torch.randperm(3200, device="cuda"), "auto", 200, 16, in_parts
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("tokens", [500, 2**13])  # Without and with the index.
def test_a_slot_named_twice_harms_no_other(layout, tokens):
    def twice(layout, key, value, key_cache, value_cache, slots, *rest):
        repeats = torch.where(slots < 0, 7, slots)
        write(layout, key, value, key_cache, value_cache, repeats, *rest)

    key = torch.randn(tokens, 8, 128, dtype=torch.bfloat16, device="cuda")
    slots = torch.arange(tokens, device="cuda")
    slots[100::3], key[100::3] = -1, key[7].clone()
    compare_with_reference(layout, key, key, slots, "auto", tokens // 16 + 1, 16, twice)
