import json
import random
from dataclasses import astuple, replace
from pathlib import Path

import pytest

from vllm_kvslice import settings
from vllm_kvslice.slicing.buckets import (
    Bucket,
    BucketRange,
    fallback_value,
    pad_ladder,
    proven_context,
)

EXPECTED = json.loads((Path(__file__).parent / "data" / "pad_buckets.json").read_text())


def ladder(block=128, tokens=1024, length=16384, **environ):
    variables = {f"VLLM_PROMPT_{name}": str(value) for name, value in environ.items()}
    return pad_ladder(settings.load(variables), block, tokens, length)


@pytest.mark.parametrize("case", EXPECTED["ranges"])
def test_range_equals_vllm_gaudis(case):
    fields = {name: value for name, value in case.items() if name != "buckets"}
    assert BucketRange(**fields).values() == case["buckets"]


@pytest.mark.parametrize("case", EXPECTED["defaults"])
def test_default_ladder_equals_vllm_gaudis(case):
    ours = ladder(case["block_size"], case["max_num_batched_tokens"], case["max_model_len"])
    assert list(astuple(ours.query_range)) == case["query_cfg"]
    assert list(astuple(ours.context_range)) == case["ctx_cfg"]
    assert ours.query_range.values() == case["query_range"]
    assert ours.context_range.values() == case["ctx_range_blocks"]
    assert len(ours.buckets) == case["n_prompt_buckets"]
    for lookup in case["lookups"]:
        bucket = ours.find(lookup["query"], lookup["ctx_tokens"])
        assert list(bucket) == lookup["bucket"]
        assert (bucket not in ours.buckets) == lookup["fallback"]


def test_fallback_equals_vllm_gaudis():
    for case in EXPECTED["fallback"]:
        assert fallback_value(case["n"], case["base_step"]) == case["value"]


def test_worked_example():
    ours = ladder(64, 16384, 131072)
    bucket = ours.find(9037, 8832)
    assert bucket == Bucket(1, 10880, 172)
    assert ours.min_context(bucket, 8832) == 8192


def test_a_context_below_the_floor_proves_nothing():
    assert ladder().min_context(Bucket(1, 128, 16), 5) == 0


@pytest.mark.parametrize(
    ("environ", "context", "expected"),
    [
        ({"CTX_BUCKET_MAX": 8}, 1152, Bucket(1, 192, 96)),
        ({"CTX_BUCKET_STEP": 32}, 2176, Bucket(1, 128, 32)),
        ({"CTX_BUCKET_PAD_MAX": 0}, 1152, Bucket(1, 128, 12)),
    ],
)
def test_variables_change_the_ladder(environ, context, expected):
    assert ladder(**environ).find(128, context) == expected


def test_defaults_never_fail_and_every_request_fits_its_bucket():
    rng = random.Random(0)
    for _ in range(300):
        block = rng.choice([1, 16, 64, 128, 528, 768])
        tokens = rng.choice([1, 7, 100, 512, 1023, 2048, 8192])
        length = rng.choice([2, 50, 2048, 8191, 8192, 40000])
        ours = ladder(block, tokens, length)
        query = rng.randint(1, min(tokens, length))
        context = rng.randint(0, length - query)
        bucket = ours.find(query, context)
        assert bucket.query >= query and bucket.blocks * block >= context
        assert ours.min_context(bucket, context) <= context


def test_a_minimum_above_the_maximum_is_named():
    with pytest.raises(settings.SettingsError, match=r"QUERY_BUCKET_MIN=4096 .* 1024"):
        ladder(QUERY_BUCKET_MIN=4096)


def walked(low, step, high, pad_max, percent):
    """The range by its definition, one candidate at a time."""
    kept = [low]
    while kept[-1] <= step and max(2 * kept[-1], 1) <= high:
        kept.append(max(2 * kept[-1], 1))
    for size in range(kept[-1] + step, high + 1, step) if kept[-1] > step else ():
        padding = size + step - kept[-1] - 1
        too_much = padding > (pad_max or high) or 100 * padding > percent * (size + step)
        kept += [size] * (too_much or size % (pad_max or high) == 0)
    return sorted({*kept, high})


def test_a_range_keeps_what_a_walk_over_every_step_would():
    rng = random.Random(0)
    for _ in range(3000):
        low, step = rng.randint(0, 40), rng.randint(1, 24)
        fields = low, step, low + rng.randint(0, 900), rng.randint(0, 200), rng.randint(0, 50)
        assert BucketRange(*fields).values() == walked(*fields), fields


def test_a_range_costs_its_buckets_and_not_its_steps():
    assert len(BucketRange(0, 2, 10**18, 0, 25).values()) < 200
    with pytest.raises(settings.SettingsError, match="more than 500,000 buckets"):
        BucketRange(0, 2, 10**18, 0, 0).values()


class Counting(tuple):
    reads = 0

    def __getitem__(self, position):
        Counting.reads += 1
        return super().__getitem__(position)

    def __iter__(self):
        raise AssertionError("a step must not scan the buckets")


def test_a_steps_look_up_reads_few_of_the_buckets_and_finds_the_first_that_fits():
    whole, rng = ladder(tokens=8192, length=2**21), random.Random(0)
    counted = replace(whole, buckets=Counting(whole.buckets))
    for _ in range(100):
        query, context = rng.randint(1, 8192), rng.randint(0, 2**21 - 8192)
        Counting.reads = 0
        bucket = counted.find(query, context)
        proven = proven_context(counted.buckets, bucket, 128, context)
        assert Counting.reads <= 50 < len(whole.buckets) / 50
        own = [b for b in whole.buckets if b.query >= query]
        assert bucket == next(b for b in own if b.blocks * 128 >= context)
        assert proven == max(b.blocks * 128 for b in own if b < bucket)
