"""`paged_attention` against float64, on caches whose every unused byte is NaN."""

import random
from itertools import product

import pytest
import torch

from tests.ops.steps import (
    COMPACT,
    COMPACT_HEAD_SIZES,
    DTYPES,
    FP8,
    Row,
    Step,
    on_prefix,
    random_forest,
)
from tests.ops.writes import DEVICES
from vllm_kvslice import ops
from vllm_kvslice.limits import MAX_GROUPS

on_each_device = pytest.mark.parametrize("device", DEVICES)
RAGGED = [Row(1), Row(0), Row(15, 2), Row(16), Row(17, 8), Row(0, 0), Row(2, 5), Row(1500, 3)]


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "size"), [*product(DTYPES, MAX_GROUPS), *product(COMPACT, COMPACT_HEAD_SIZES)]
)
def test_every_kernel(device, dtype, size):
    """The groups have 4 to 160 rows, which takes each way of dividing a thread block."""
    groups = [on_prefix(n, 25, 3, name=n) for n in (3, 7, 13, 40)]
    rows = [*RAGGED, Row(700, 12), Row(300, 45), *(row for group in groups for row in group)]
    Step(device, rows, dtype, size=size, padding=2).fill().check()


@on_each_device
@pytest.mark.parametrize("seed", range(48))
def test_random_steps(device, seed):
    rng = random.Random(seed)
    is_large = device == "cuda"
    block, dtype = rng.choice([16, 48, 64, 272]), rng.choice(DTYPES)
    requests = rng.choice([1, 2, 5, 33, 150] if is_large else [1, 2, 5, 9])
    Step(
        device,
        random_forest(
            rng, requests, block, 1 + (1500 if is_large else 50) // block, rng.choice([1, 1, 4, 8])
        ),
        dtype=dtype,
        query_dtype=rng.choice(DTYPES) if dtype == FP8 else None,
        kv_heads=rng.choice([1, 2, 3, 8, 20] if is_large else [1, 2]),
        group=rng.choice([1, 2, 4, 5, 8, 12, 16, 32]),
        size=rng.choice([64, 128, 256]),
        block=block,
        window=rng.choice([None, None, None, 1, 17, 700]),
        sinks=rng.choice([None, None, torch.float32, torch.bfloat16, torch.float16]),
        softcap=rng.choice([0.0, 0.0, 5.0, 50.0]),
        padding=rng.choice([1, 3]),
        head_major=rng.random() < 0.5,
        sharpness=rng.choice([0.1, 2, 20]),
    ).fill().check()


@on_each_device
@pytest.mark.parametrize("seed", range(40))
def test_random_steps_with_long_queries(device, seed):
    rng = random.Random(seed)
    is_large, dtype = device == "cuda", (DTYPES + COMPACT)[seed % 5]
    size = rng.choice(COMPACT_HEAD_SIZES if dtype in COMPACT else list(MAX_GROUPS))
    shapes = [(1, 1500), (3, 600), (12, 100), (40, 32)] if is_large else [(1, 70), (4, 20)]
    block, (requests, most_tokens) = rng.choice([16, 48, 272]), rng.choice(shapes)
    most_blocks = 1 + (2000 if is_large else 50) // block
    Step(
        device,
        [*random_forest(rng, requests, block, most_blocks, most_tokens), Row(900), Row(40, 3)],
        dtype=dtype,
        query_dtype=rng.choice(DTYPES) if dtype == FP8 else None,
        kv_heads=rng.choice([1, 3, 8, 20] if is_large else [1, 2]),
        group=rng.choice([1, 4, 5, 8, 16]),
        size=size,
        block=block,
        window=rng.choice([None, None, 1, 17, 700]),
        sinks=rng.choice([None, torch.float32]),
        softcap=rng.choice([0.0, 0.0, 50.0]),
        padding=rng.choice([0, 3]),
    ).fill().check()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, *COMPACT])
@pytest.mark.parametrize(
    ("rows", "kv_heads"),
    [
        ([Row(300_000)], 1),
        ([Row(150_000, 4), Row(0), *[Row(300)] * 60], 1),
        ([Row(1 + i % 90) for i in range(2048)], 8),
        (on_prefix(130, 500, 20) + on_prefix(20, 300, 900, 2, "other"), 8),
        ([Row(1 + 37 * i % 900, 9 + i % 24) for i in range(300)], 8),
        ([Row(2500, 2100), *on_prefix(40, 100, 20)], 8),
        ([Row(600, 40), Row(900), Row(70, 12)], 150),
    ],
)
def test_large_steps(dtype, rows, kv_heads):
    Step("cuda", rows, dtype, kv_heads=kv_heads).fill().check()


@on_each_device
@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_a_bfloat16_query_keeps_its_range_on_an_fp8_cache(device, factor):
    step = Step(device, [Row(90), *on_prefix(20, 20, 3)], FP8, torch.bfloat16).fill()
    step.query *= factor
    step.options["scale"] /= factor
    step.check()


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e5, 1e7, 1e8, 1e9, 1e20])
def test_huge_logits_give_a_finite_and_right_result(device, dtype, size):
    step = Step(device, [Row(900, 3), *on_prefix(40, 20, 3)], dtype).fill()
    step.options["scale"] *= size
    step.check()


@on_each_device
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_need_not_be_positive(device, scale):
    step = Step(device, [Row(90, 3), *on_prefix(20, 20, 3)]).fill()
    step.options["scale"] = scale
    step.check()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("requests", "window"), [(4, None), (30, None), (30, 700)])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("where", ["query", "own keys"])
def test_requests_stay_apart(device, dtype, requests, window, poison, where):
    step = Step(device, on_prefix(requests, 50, 3), dtype, torch.bfloat16, window=window).fill()
    if where == "query":
        step.query[0] = poison
    else:
        step.cache[step.table[0, 50]] = torch.tensor(poison).to(dtype)
    step.check(tokens=slice(1, None))


@pytest.mark.gpu
def test_offsets_past_2_to_the_32():
    step = Step("cuda", [Row(700), *on_prefix(20, 40, 3)], FP8).fill()
    large = step.cache.new_empty((2**19 + 500, *step.cache.shape[1:]))
    large[-step.cache_blocks :] = step.cache
    step.cache, step.table = large, step.table + len(large) - step.cache_blocks
    assert step.table.min().item() * large.stride(0) > 2**32
    step.check()


@pytest.mark.gpu
def test_one_graph_serves_other_lengths_and_other_sharing():
    rows = on_prefix(20, 200, 50, 2) + on_prefix(20, 100, 50, 2, "other")
    step = Step("cuda", rows).fill()
    step.check()
    table = step.table.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.add(table, 0, out=step.table)  # The kernel before the planner writes its input.
        result = step.run()
    rng = random.Random(0)
    for longest in (4000, 1, 300, 1700):
        order = rng.sample(range(len(rows)), len(rows))
        rows = [rows[i] for i in order]
        step.rows = [Row(min(row.length, rng.choice([0, longest, longest])), 2) for row in rows]
        table.copy_(table[order])
        step.seq_lens.copy_(torch.tensor([row.length for row in step.rows]))
        step.table.fill_(-7)
        graph.replay()
        step.check(result)


@on_each_device
@pytest.mark.parametrize("held", [10**6, -1])
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.usefixtures("leaves_no_fault")
def test_a_block_out_of_range_is_reported(device, held, rows):
    step = Step(device, on_prefix(rows, 40, 3)).fill()
    step.table[:, 5] = held
    with pytest.raises(RuntimeError, match=f"block_table held {held}"):
        step.run()[0].cpu()
        ops.raise_if_faulted()


@on_each_device
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("out", lambda t: t[:1]),
        ("out", lambda t: t.float()),
        ("query", lambda t: t[:1]),
        ("query", lambda t: t.half()),
        ("key_cache", lambda t: t[:, :8]),
        ("key_cache", lambda t: t.bfloat16()),
        ("value_cache", lambda t: t[:1]),
        ("sinks", lambda t: t[:1]),
        ("softcap", lambda _: -1.0),
        ("k_scale", lambda t: t.repeat(2)),
        ("lse", lambda t: t.T),
        ("lse", lambda t: t.half()),
    ],
)
def test_a_bad_argument_is_named(device, name, spoil):
    step = Step(device, [Row(20), Row(3)], FP8, sinks=torch.float32).fill()
    keys, values = step.cache.chunk(2, dim=-1)
    out = torch.zeros(2, 8, 128, dtype=torch.bfloat16, device=device)
    good = {"out": out, "query": step.query, "key_cache": keys, "value_cache": values}
    good |= {"plan": step.plan(), "lse": torch.zeros(2, 8, device=device), **step.options}
    with pytest.raises(ValueError, match=f"^kvslice: {name} must"):
        ops.paged_attention(**good | {name: spoil(good[name])})
    assert not out.any()
