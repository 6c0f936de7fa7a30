"""The scheduler's runs of steps, against one that takes every step and counts every key."""

import random
from pathlib import Path

import pytest

from vllm_kvslice.explain.estimate.schedule import Limits, Scheduler
from vllm_kvslice.traces.lines import Request
from vllm_kvslice.traces.trace import Options, Trace

ROOMY = Limits(batched_tokens=10**6, sequences=10**3, cache_tokens=10**9, caches_prefixes=True)


def request(ids, output=5, session=None, samples=1, short_by=0):
    sizes = 10 * len(ids) - short_by, output
    return Request(0, None, session, *sizes, samples=samples, block_ids=ids, block_tokens=10)


def steps_of(requests, concurrency, windows=(), **limits):
    trace = Trace(Path("t"), Options(concurrency), requests)
    return list(Scheduler(trace, ROOMY._replace(**limits), windows).steps())


def random_requests(rng):
    for number in range(rng.randint(1, 30)):
        path = [rng.randrange(2) for _ in range(rng.randint(1, 6))]
        ids = [hash(tuple(path[:end])) for end in range(1, len(path) + 1)]
        yield request([*ids, -number], rng.randint(1, 40), None, rng.choice((1, 1, 3)), 3)


def one_step_at_a_time(requests, concurrency):
    """The steps, the keys attended to and the tokens computed, where nothing is ever short."""
    waiting, running, cached = list(requests), [], set()
    steps = attended = computed = 0
    while waiting or running:
        attended += sum(each.samples * (each.prompt_tokens + done) for each, done in running)
        while waiting and len(running) < concurrency:
            running.append((new := waiting.pop(0), 0))
            computed += sum(size for block, size in new.blocks() if block not in cached)
            cached.update(new.block_ids)
        running = [(each, done + 1) for each, done in running if done + 1 < each.output_tokens]
        steps += 1
    return steps, attended, computed


@pytest.mark.parametrize("seed", range(40))
def test_runs_add_up_to_the_single_steps(seed):
    rng = random.Random(seed)
    requests, concurrency = list(random_requests(rng)), rng.randint(1, 8)
    runs = steps_of(requests, concurrency)
    assert one_step_at_a_time(requests, concurrency) == (
        sum(run.repeats for run in runs),
        sum(run.repeats * run.keys[None] for run in runs),
        sum(query for run in runs for query, _ in run.prefills),
    )
    assert len(runs) <= 2 * len(requests) + 1


@pytest.mark.parametrize("seed", range(40))
def test_tight_limits_delay_tokens_but_lose_none(seed):
    rng = random.Random(seed)
    requests = list(random_requests(rng))
    limits = {"batched_tokens": 16, "sequences": 6, "cache_tokens": rng.randint(1, 300)}
    runs = steps_of(requests, 8, **limits)
    decoded = sum(each.samples * (each.output_tokens - 1) for each in requests)
    assert sum(run.repeats * run.decodes for run in runs) == decoded
    for run in runs:
        assert run.decodes <= 6 and run.decodes + sum(query for query, _ in run.prefills) <= 16
        assert 0 <= run.shared_keys <= run.keys[None] and 0 <= run.crowding <= 1


def test_only_requests_in_flight_together_share_a_read():
    pair = [request([1, 2, 3]), request([1, 2, 4])]
    assert [run.shared_keys for run in steps_of(pair, 2) if run.decodes] == [20]
    apart = steps_of(pair, 1)
    assert not any(run.shared_keys for run in apart) and apart[2].prefills == [(10, 20)]
    uncached = steps_of(pair, 2, caches_prefixes=False)
    assert not uncached[1].shared_keys and uncached[0].prefills == [(30, 0), (30, 0)]


def test_a_sessions_turns_wait_for_each_other():
    turns = [request([1], session="a"), request([1, 2], session="a")]
    assert max(run.decodes for run in steps_of(turns, 2)) == 1


def test_a_full_cache_drops_the_end_of_the_oldest_prompt_and_holds_a_request_back():
    requests = [request([1, 2, 3]), request([4, 5]), request([1, 2, 3, 6])]
    assert steps_of(requests, 1, cache_tokens=40)[-2].prefills == [(20, 20)]
    assert max(run.decodes for run in steps_of(requests[:2], 2, cache_tokens=40)) == 1


def test_a_hit_ends_at_a_multiple_of_its_unit_and_only_whole_blocks_are_shared():
    pair = [request([1, 2, 3, 4]), request([1, 2, 3, 5])]
    first, run = steps_of(pair, 2, hit_unit=8, block_size=16)
    assert first.prefills == [(40, 0), (16, 24)] and run.shared_keys == 16


def test_each_requests_mamba_states_take_room_in_the_cache():
    requests = [request([number]) for number in range(9)]
    runs = steps_of(requests, 9, cache_tokens=100, request_tokens=20)
    assert max(run.decodes for run in runs) == 3


def test_a_window_bounds_each_decodes_keys():
    _, run = steps_of([request([1], output=4), request([2, 3, 4], output=4)], 2, windows=[20])
    assert run.keys == {20: 12 + 20, None: 12 + 32}
