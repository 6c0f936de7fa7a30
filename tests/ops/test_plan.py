"""The planner: every visible pair of a query and a key once, and sharing only where it is true."""

import random
from collections import defaultdict
from itertools import pairwise

import pytest
import torch

from tests.ops.steps import DTYPES, Row, Step, on_prefix, random_forest
from tests.ops.writes import DEVICES
from vllm_kvslice import ops

on_each_device = pytest.mark.parametrize("device", DEVICES)


def check_coverage(step, plan):
    table, found = step.table.tolist(), defaultdict(list)
    owner = {t: r for r, bounds in enumerate(pairwise(step.starts)) for t in range(*bounds)}
    for item in plan.work_items():
        for token, keys in item.visible.items():
            if keys:
                columns = slice(keys.start // step.block, -(-keys.stop // step.block))
                assert table[item.request][columns] == table[owner[token]][columns]
                found[token].append((keys.start, keys.stop))
        requests = {owner[token] for token in item.visible}
        if len(requests) > 1:  # Only full blocks are shared, and never those that the step writes.
            lengths = (step.rows[r].length - step.rows[r].tokens for r in requests)
            assert item.keys.stop <= min(lengths) // step.block * step.block
    for token, request in owner.items():
        wanted = step.keys(step.rows[request], token - step.starts[request])
        edge = wanted.start
        for start, stop in sorted(found[token]):
            assert start == edge
            edge = stop
        assert edge == wanted.stop
    ops.raise_if_faulted()


def counted(step, **changes):
    counts = torch.zeros(2, dtype=torch.int64, device=step.device)
    check_coverage(step, step.plan(key_counts=counts, **changes))
    return counts.tolist()


@on_each_device
@pytest.mark.parametrize("seed", range(60))
def test_every_visible_pair_is_covered_once(device, seed):
    rng = random.Random(seed)
    block = rng.choice([16, 48, 64, 528])
    requests = rng.choice([1, 2, 9, 40, 150, 2048 if seed % 4 == 0 else 300])
    most_tokens = [1, 3, 8] if requests > 150 else [1, 8, 32, 4000 // requests]
    step = Step(
        device,
        random_forest(rng, requests, block, rng.choice([2, 40]), rng.choice(most_tokens)),
        dtype=rng.choice(DTYPES),
        kv_heads=rng.choice([1, 2, 8, 40]),
        group=rng.choice([1, 4, 6, 32]),
        size=rng.choice([64, 128, 256]),
        block=block,
        window=rng.choice([None, None, 1, 100, 1000]),
        padding=rng.choice([0, 5]) if requests < 2048 else 0,
    )
    attended, read = counted(step)
    assert read <= attended == sum(len(step.keys(row)) for row in step.rows if row.tokens)


@on_each_device
def test_nested_prefixes_are_read_once_in_any_order(device):
    rows = [
        Row(1024 + 2048 + 10, 1, (("system", 64), (document, 128)))
        for _ in range(8)
        for document in range(3)
    ]
    step = Step(device, [Row(700), *rows, Row(0)])
    attended = 700 + 24 * 3082
    assert counted(step) == [attended, 700 + 1024 + 3 * 2048 + 24 * 10]
    assert counted(step, share=False) == [attended, attended]


@on_each_device
def test_a_window_shares_what_all_see(device):
    attended, read = counted(Step(device, on_prefix(64, 400, 100), window=1024))
    assert attended == 64 * 1024 and read < attended / 3


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "is_whole"), [(256, True), (257, False)])
def test_a_short_window_needs_no_combine(window, is_whole):
    step = Step("cuda", [Row(1000), Row(5000, 4), Row(0)], window=window, padding=3).fill()
    assert (len(step.plan().work_items()) == 2) == is_whole
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = step.run()
        torch.cuda.synchronize()
    assert any("combine" in event.name for event in profile.events()) != is_whole
    step.check(result)


@on_each_device
def test_null_blocks_stale_entries_and_padding_are_not_sharing(device):
    rows = [Row(5000)] * 30 + [Row(3)] * 30 + [Row(0)] * 30 + [Row(0, 0)] * 30
    assert counted(Step(device, rows, window=1000)) == [30 * 1003] * 2


@on_each_device
def test_equal_entries_after_a_difference_are_not_sharing(device):
    rows = [Row(3300, 1, (("a", 100), (i, 1), ("b", 100))) for i in range(20)]
    assert counted(Step(device, rows)) == [20 * 3300, 1600 + 20 * 1700]


@on_each_device
def test_a_forest_deeper_than_the_workspace_stays_right(device):
    levels = [(level, 64) for level in range(40)]
    rows = [Row(1024 * depth + 5, 1, tuple(levels[:depth])) for depth in range(1, 41)] * 3
    attended, read = counted(Step(device, rows))
    assert read < 0.9 * attended


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [504, 505, 600, 1500])
def test_a_group_past_the_workspace_shares_as_much_as_fits(requests):
    """With 64 heads of 128, the partial results of 504 requests of 8 tokens fill it."""
    step = Step("cuda", on_prefix(requests, 256, 8, tokens=8), kv_heads=8, group=8)
    attended, read = counted(step)
    assert attended - read == 503 * 4096


@pytest.mark.gpu
def test_the_longest_prefixes_keep_their_place_in_the_workspace():
    crowd, later = on_prefix(600, 256, 8, tokens=8), on_prefix(100, 1024, 8, tokens=8, name="long")
    attended, read = counted(Step("cuda", crowd + later, kv_heads=8, group=8))
    assert attended - read == 99 * 16384 + 403 * 4096


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_a_random_forest_past_the_workspace_stays_right(seed):
    """Each row that ends inside a prefix would take a round of the search, so those are dropped."""
    forest = random_forest(random.Random(seed), 700, 16, 600, 8)
    rows = [row for row in forest if row.length >= 16 * sum(blocks for _, blocks in row.path)]
    attended, read = counted(Step("cuda", rows, kv_heads=32, group=8))
    assert read < attended


@on_each_device
def test_short_prefills_and_decodes_share_one_prefix(device):
    rows = on_prefix(20, 500, 60) + on_prefix(3, 500, 60, tokens=40)
    attended, read = counted(Step(device, rows))
    assert attended - read == 22 * 8000


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 300])
def test_a_long_query_reads_few_keys_that_its_tokens_do_not_see(window):
    step = Step("cuda", [Row(5000, 4096)], window=window)
    items = step.plan().work_items()
    seen = sum(len(keys) for item in items for keys in item.visible.values())
    assert sum(len(item.keys) * len(item.visible) for item in items) <= seen + 32 * 4096


@pytest.mark.gpu
def test_a_long_query_needs_partial_results_only_where_it_is_split():
    plan = Step("cuda", [Row(9000, 8192)], kv_heads=8).plan()
    assert plan.workspace_floats < 8192 * 32 * 128 / 3


@pytest.mark.gpu
def test_sharing_that_does_not_pay_is_left_alone():
    attended, read = counted(Step("cuda", on_prefix(2, 1, 500)))
    assert read == attended


@pytest.mark.gpu
def test_a_step_always_gets_the_same_plan():
    step = Step("cuda", random_forest(random.Random(0), 1500, 16, 40, 3))
    first, *others = (step.plan().work_items() for _ in range(3))
    assert all(other == first for other in others)


@on_each_device
@pytest.mark.parametrize(
    ("name", "held"),
    [("seq_lens", 10**6), ("seq_lens", -1), *(("query_starts", n) for n in (-1, 4, 100))],
)
@pytest.mark.usefixtures("leaves_no_fault")
def test_a_value_out_of_range_is_reported(device, name, held):
    step = Step(device, [Row(40, 2), Row(40, 2), Row(40, 2)]).fill()
    getattr(step, name)[1] = held
    with pytest.raises(RuntimeError, match=f"{name} held"):
        step.plan().work_items()
        ops.raise_if_faulted()


@on_each_device
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokens", 2**17 + 1),
        ("max_query_len", 0),
        ("max_query_len", 2**17 + 1),
        ("query_heads", 66),
        ("query_heads", 7),
        ("head_size", 96),
        ("head_size", 1024),
        ("block_size", 8),
        ("cache_dtype", torch.float8_e5m2),
        ("cache_dtype", torch.float32),
        ("window", 0),
    ],
)
def test_an_unsupported_size_is_refused_by_name(device, name, value):
    with pytest.raises(ValueError, match=f"^kvslice: {name} must"):
        Step(device, [Row(40)]).plan(**{name: value})


@on_each_device
@pytest.mark.parametrize(
    ("name", "changes"), [("query_heads", {"group": 17}), ("head_size", {"dtype": "kvslice_int8"})]
)
def test_heads_of_512_have_narrower_limits(device, name, changes):
    with pytest.raises(ValueError, match=f"^kvslice: {name} must"):
        Step(device, [Row(40)], size=512, **changes).plan()


@on_each_device
@pytest.mark.parametrize("name", ["table", "seq_lens", "query_starts"])
@pytest.mark.parametrize("spoil", [lambda t: t.long(), lambda t: t[None]])
def test_a_bad_tensor_is_refused_by_name(device, name, spoil):
    step = Step(device, [Row(40), Row(50)])
    setattr(step, name, spoil(getattr(step, name)))
    with pytest.raises(ValueError, match=f"{name} must"):
        step.plan()


def test_too_many_requests_are_refused():
    with pytest.raises(ValueError, match="block_table must have at most 2048 requests"):
        Step("cpu", [Row(1)] * 2049).plan()
