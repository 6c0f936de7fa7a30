import heapq
from collections import Counter
from statistics import median

import pytest

from vllm_kvslice.bench.traffic import Traffic
from vllm_kvslice.bench.workloads import Workload, workloads

FULL = workloads() | Traffic().workloads()
SMALL = Traffic(long=1024, short=256, output=8)


def test_no_prompt_of_the_default_workloads_can_hit_the_prefix_cache():
    every = workloads(long=64, short=16).values()
    prompts = [prompt for each in every for n in range(-1, 5) for prompt in each.prompts(n)]
    assert len({tuple(prompt[:8]) for prompt in prompts}) == len(prompts)
    assert all(each.prompts(0) == each.prompts(0) for each in every)
    assert [len(prompt) for prompt in workloads()["ttft"].prompts(0)] == [32768]


@pytest.mark.parametrize(
    ("name", "requests", "prefixes", "own", "outputs"),
    [
        ("long-contexts", 16, (), (16384, 49152), (1024, 1024)),
        ("long-prompt", 1, (), (131072, 131072), (1, 1)),
        ("system-prompt", 160, (6144,), (30, 300), (100, 200)),
        ("document", 40, (30720,), (20, 80), (128, 128)),
        ("rollouts", 12, (), (2048, 5120), (256, 256)),
        ("long-turns", 128, (12288,), (500, 1500), (200, 200)),
        ("reasoning", 128, (), (500, 500), (1024, 4096)),
    ],
)
def test_sizes(name, requests, prefixes, own, outputs):
    workload = FULL[name]
    assert len(workload.prompt_lengths) == requests
    assert workload.concurrency == (64 if name == "long-turns" else requests)
    assert workload.prefix_lengths == prefixes
    assert (min(workload.own_lengths), max(workload.own_lengths)) == own
    assert (min(workload.outputs), max(workload.outputs)) == outputs


def test_busy_prompts_lie_around_600():
    assert median(FULL["busy"].prompt_lengths) == pytest.approx(600, abs=1)


@pytest.mark.parametrize("name", SMALL.workloads())
def test_prompts_share_their_prefixes_within_a_round_and_nothing_between_rounds(name):
    workload = SMALL.workloads()[name]
    prompts, prefixes = workload.prompts(0), workload.prefixes(0)
    assert tuple(map(len, prompts)) == workload.prompt_lengths
    assert all(sum(p[: len(each)] == each for p in prompts) >= 40 for each in prefixes)
    starts = {tuple(prompt[:8]) for prompt in prompts}
    assert len(starts) == (len(prefixes) or len(prompts))
    others = [*workload.prompts(1), *workload.warm_up().prompts(-1)]
    assert not starts & {tuple(prompt[:8]) for prompt in others}


@pytest.mark.parametrize("name", FULL)
def test_a_warm_up_is_short_and_fills_a_batch(name):
    workload, brief = FULL[name], FULL[name].warm_up()
    assert len(brief.outputs) == len(brief.prompt_lengths) == workload.concurrency
    assert sum(brief.own_lengths) + sum(brief.prefix_lengths) < 34_000
    assert max(brief.outputs) <= 16 and brief.longest <= workload.longest


def test_steady_arrivals_keep_the_batch_full_from_the_first_step_to_the_last():
    workload = FULL["steady"]
    assert workload.prefix_lengths == (6144,) * 4 and workload.warm
    ends, arrivals = [0] * 160, Counter()
    for output in workload.outputs:
        arrivals[ends[0]] += 1
        heapq.heapreplace(ends, ends[0] + output)
    assert len(set(ends)) == 1
    assert arrivals.pop(0) == 160 and max(arrivals.values()) <= 6
    whole = [n for index, n in enumerate(workload.outputs) if index not in workload.partial]
    assert len(whole) == 160 and min(whole) >= 100


def test_the_users_own_traffic():
    workload = Traffic().arrivals("own", prefix_tokens=100, prefixes=3, arrival_rate=50)
    assert workload.prefix_lengths == (100,) * 3 and workload.metric == "latency"
    assert len(workload.arrivals()) == 500 and workload.arrivals()[-1] == pytest.approx(10, abs=1)
    for nothing in ({"prefixes": 0}, {"prefix_tokens": 0}):
        assert Traffic().arrivals("own", concurrency=1, **nothing).hit_rate == 0


@pytest.mark.parametrize(
    ("fields", "tokens", "hit_rate"),
    [
        ({}, 110 + 210, 0),
        ({"concurrency": 1}, 210, 0),
        ({"output_lengths": (1, 150)}, 350, 0),
        ({"prefix_lengths": (60,)}, 60 + 50 + 150, 0.2),
        ({"prefix_lengths": (60,), "warm": True}, 60 + 50 + 150, 0.4),
        ({"samples": 4}, 140 + 240, 0.75),
    ],
)
def test_what_the_cache_holds_and_supplies(fields, tokens, hit_rate):
    workload = Workload("", "", "total", (100, 200), 10, **{"concurrency": 2} | fields)
    assert (workload.cache_tokens, workload.hit_rate) == (tokens, pytest.approx(hit_rate))
