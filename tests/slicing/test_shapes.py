import random

from vllm_kvslice.slicing.policy import SlicedPrefill
from vllm_kvslice.slicing.shapes import distinct_calls


def test_they_are_those_of_the_whole_plan():
    rng = random.Random(0)
    for _ in range(1000):
        query, context = rng.randint(1, 90), rng.randint(1, 200)
        proven = rng.choice([0, context, rng.randint(0, context)])
        window = rng.choice([None, rng.randint(1, 30), rng.randint(1, 300)])
        options = rng.randint(4, 16), rng.random() < 0.3, False, rng.choice([0, 2])
        prefill = SlicedPrefill(query, context, proven, *options)
        expected = {(tile.shape, tile.kind) for tile in prefill.plan(window).calls}
        assert distinct_calls(prefill, window) == expected, (prefill, window)


def test_a_length_that_could_never_be_planned_has_a_short_ones():
    short, long = (SlicedPrefill(8192, n + 128, n, 4096, False, False) for n in (2**14, 2**60))
    assert distinct_calls(long) == distinct_calls(short)
