import random
from dataclasses import replace

import pytest

from vllm_kvslice.bench import serve_results
from vllm_kvslice.bench.client import Timing
from vllm_kvslice.bench.serve_results import Run, median_interval, summarise
from vllm_kvslice.bench.workloads import Workload
from vllm_kvslice.servers.counters import Counters

WORKLOAD = Workload("w", "", "total", (100,) * 3, 11, 3, output_lengths=(11, 6, 1))
TIMING = Timing([1, 2, 3], [2, 4, 3], 6)
HEALTHY = {
    "vllm:num_preemptions_total": 0,
    "vllm:prefix_cache_queries_total": 300,
    "vllm:prefix_cache_hits_total": 0,
    "process_cpu_seconds_total": 3,
}
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"


def counters(values):
    return Counters.parse("".join(f"{name} {value}\n" for name, value in values.items()))


def run(values=HEALTHY, workload=WORKLOAD):
    return Run.of(workload, TIMING, counters(values))


def test_speed_ups_pair_the_runs_of_a_round():
    speedup = summarise([1, 10, 2], baseline=[2, 11, 8, 99])["speedup"]
    assert (speedup["min"], speedup["median"], speedup["max"]) == (1.1, 2, 4)


@pytest.mark.parametrize(
    ("count", "low", "high", "confidence"),
    [(1, 1, 1, 0), (5, 1, 5, 0.9375), (6, 1, 6, 0.9688), (9, 2, 8, 0.9609), (20, 6, 15, 0.9586)],
)
def test_the_interval_is_the_sign_tests(count, low, high, confidence):
    interval = median_interval(random.Random(0).sample(range(1, count + 1), count))
    assert list(interval.values()) == pytest.approx([low, high, confidence], abs=1e-4)


def test_throughput_and_latencies():
    result = serve_results.results(WORKLOAD, {"a": [run()]})["a"]
    assert result["tokens_per_second"] == 3
    assert result["latency_ms"] == {
        "first_token": {"median": 2000, "p99": 3000},
        "per_token": {"median": 250, "p99": 400},
        "request": {"median": 3000, "p99": 4000},
    }
    assert run(workload=replace(WORKLOAD, metric="latency", partial=(0,))).seconds == 3.5


def test_later_variants_are_also_set_against_each_other():
    runs = {name: [replace(run(), seconds=s)] for name, s in {"a": 6, "b": 3, "c": 2}.items()}
    results = serve_results.results(WORKLOAD, runs)
    assert [list(each["speedup_over"]) for each in results.values()] == [[], [], ["b"]]
    assert results["c"]["speedup"]["median"] == 3
    assert results["c"]["speedup_over"]["b"]["median"] == 1.5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"vllm:num_preemptions_total": 2}, "vLLM preempted"),
        ({"vllm:prefix_cache_hits_total": 150}, "supplied 50% of the prompt tokens"),
        ({DRAFTED: 0}, "no token was drafted"),
        ({"process_cpu_seconds_total": 5.9}, "the API server was busy"),
    ],
)
def test_a_run_that_measured_something_else_is_named(values, message):
    assert not serve_results.doubts(WORKLOAD, run())
    (doubt,) = serve_results.doubts(WORKLOAD, run(HEALTHY | values))
    assert message in doubt


def test_a_small_cache_and_missing_statistics_are_named_before_the_first_run():
    def foreseen(capacity):
        info = {f'vllm:cache_config_info{{kv_cache_size_tokens="{capacity}"}}': 1}
        return serve_results.doubts_at_start(WORKLOAD, counters(HEALTHY | info))

    assert not foreseen(303)
    assert "holds 302 tokens, but the workload needs about 303" in foreseen(302)[0]
    assert "statistics are off" in serve_results.doubts_at_start(WORKLOAD, counters({}))[0]


def test_servers_that_accept_unequal_drafts_are_named():
    def uneven(*accepted):
        name = "vllm:spec_decode_num_accepted_tokens_total"
        runs = {str(n): [run({DRAFTED: 100, name: n})] for n in accepted}
        results = serve_results.results(WORKLOAD, runs)
        return serve_results.uneven_speculation([{"name": "w", "results": results}])

    assert not uneven(90, 91)
    assert uneven(90, 50) == ["w: the draft acceptance rates differ: 90 90%, 50 50%"]
