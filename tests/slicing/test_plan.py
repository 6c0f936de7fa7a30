import random
from collections import Counter

import pytest

from vllm_kvslice.slicing.plan import MAX_MASK_BYTES, MIN_SUBTILE, Kind, plan_tiles


def random_plan(rng, min_subtile=None):
    context_len = rng.choice([0, rng.randint(1, 40), rng.randint(1, 40)])
    chunk = rng.randint(1, 20)
    window = rng.choice([None, rng.randint(1, 50)])
    plan = plan_tiles(
        rng.randint(1, 24),
        context_len,
        chunk,
        causal_tiles=rng.choice([False, True]),
        min_context=rng.choice([None, rng.randint(0, context_len)]),
        window=window,
        min_subtile=min_subtile,
    )
    return plan, chunk, window


def visible_pairs(plan, real, window):
    """From the definition: each real token's slot, in order, and the last `window` of those."""
    slots = [*range(real), *range(plan.context_len, plan.context_len + plan.query_len)]
    return {
        (row, slot)
        for row in range(plan.query_len)
        for slot in slots[: real + row + 1][-(window or len(slots)) :]
    }


def pairs_of(tile):
    pairs = {(row, key) for row in range(*tile.query) for key in range(*tile.kv)}
    if tile.kind in (Kind.CAUSAL, Kind.TRIANGLE):
        return {(row, key) for row, key in pairs if tile.kv.stop - key >= tile.query.stop - row}
    return pairs


def test_each_visible_pair_is_covered_once_and_no_hidden_pair_is_unmasked():
    rng, kinds = random.Random(0), Counter()
    for _ in range(500):
        plan, _, window = random_plan(rng, rng.choice([None, 1, 2, 3]))
        lengths = range(plan.min_context, plan.context_len + 1)
        visible = {real: visible_pairs(plan, real, window) for real in lengths}
        always, ever = set.intersection(*visible.values()), set.union(*visible.values())
        covered = Counter(pair for tile in plan.calls for pair in pairs_of(tile))
        assert ever <= set(covered) and set(covered.values()) == {1}
        for tile in plan.calls:
            pairs = pairs_of(tile)
            kinds[tile.kind] += 1
            assert pairs & ever, "a tile that nobody can see is skipped"
            # No mask is missing, and none is there for nothing.
            assert (pairs <= always) == (tile.kind not in (Kind.ROW, Kind.WINDOW))
            if tile.kind is Kind.ROW:
                for real in lengths:
                    assert pairs & visible[real] == {pair for pair in pairs if pair[1] < real}
    assert min(kinds[kind] for kind in Kind if kind is not Kind.UNSLICED) > 100


def test_ranges_run_once_each_from_the_last_and_every_row_starts_on_its_diagonal():
    rng = random.Random(1)
    for _ in range(500):
        plan, chunk, _ = random_plan(rng)
        starts = [tile.kv.start for tile in plan.tiles]
        assert starts == sorted(starts, reverse=True)
        first = {tile.query: tile for tile in reversed(plan.tiles)}
        assert all(t.kv.stop == plan.context_len + t.query.stop for t in first.values())
        assert all(tile.kv.size <= max(chunk, tile.query.size) for tile in plan.tiles)


def test_with_subtiles_each_range_still_runs_once_and_no_row_starts_on_a_tile_that_may_be_empty():
    rng, forward = random.Random(2), 0
    for _ in range(500):
        plan, _, _ = random_plan(rng, min_subtile=2)
        starts = [tile.kv.start for tile in plan.tiles]
        assert starts in (sorted(starts), sorted(starts, reverse=True))
        forward += starts[0] < starts[-1]
        for tile in {tile.query: tile for tile in reversed(plan.tiles)}.values():
            assert tile.kind is Kind.FULL or tile.kv.stop == plan.context_len + tile.query.stop
    assert forward > 50


@pytest.mark.parametrize(
    ("side", "subtile"),
    [(1024, 1024), (2047, 2047), (2048, 1024), (2688, 2688), (3072, 1024), (4096, 1024),
     (3584, 1792), (8192, 2048)],
)  # fmt: skip
def test_subtiles_are_equal_multiples_of_128_and_never_below_1024(side, subtile):
    plan = plan_tiles(side, 0, side, causal_tiles=False, min_subtile=MIN_SUBTILE)
    assert {call.shape for call in plan.calls} == {(subtile, subtile)}
    assert plan.mask_bytes() == 2 * subtile**2


def test_no_context_is_one_causal_call():
    (tile,) = plan_tiles(9000, 0, 1024, causal_tiles=True).tiles
    assert tile == ((0, 9000), (0, 9000), Kind.CAUSAL)


@pytest.mark.parametrize("window", [None, 50000])
def test_no_chunk_size_gives_a_mask_of_2_to_the_31_bytes(window):
    plan = plan_tiles(65536, 131072, 10**6, causal_tiles=False, min_context=0, window=window)
    planes = [t.scores for t in plan.tiles if t.kind in (Kind.TRIANGLE, Kind.WINDOW)]
    assert max(planes) * 4 < MAX_MASK_BYTES


@pytest.mark.parametrize(
    "change",
    [{"query_len": 0}, {"chunk_size": 0}, {"min_context": 9}, {"window": 0}, {"min_subtile": 0}],
)
def test_impossible_sizes_are_refused(change):
    with pytest.raises(ValueError):
        plan_tiles(
            **{"query_len": 4, "context_len": 8, "chunk_size": 2} | change, causal_tiles=False
        )
