"""These tests compare the estimate with measurements by `kvslice bench serve`."""

import pytest

from tests.explain.estimates import (
    HYBRID_WITH_SMALL_BLOCKS,
    as_trace,
    qwen3_4b,
    qwen3_5_4b,
    recorded,
    traffic,
    with_every_cache,
)
from vllm_kvslice.explain.estimate import report


@pytest.mark.parametrize(
    ("name", "exact", "compact", "attended_over_read"),
    [
        ("system-prompt", 2.53, 2.58, 21.7),
        ("document", 3.21, 2.94, 35.0),
        ("long-turns", 2.10, 2.22, None),
        ("rollouts", 2.15, 2.25, None),
        ("steady", 2.09, 2.05, None),
        ("busy", 1.04, 1.19, 1),
        ("mixed", 1.10, 1.09, 1),
        ("ttft", 1.06, 1.05, 1),
    ],
)
def test_it_is_within_a_tenth_of_what_was_measured(name, exact, compact, attended_over_read):
    found = report.build(qwen3_4b("H200"), as_trace(name))
    assert list(found["speedup"]) == ["auto", "kvslice_int8", "kvslice_k8v4", "stock_fp8"]
    assert found["speedup"]["auto"] == pytest.approx(exact, rel=0.1)
    assert found["speedup"]["kvslice_int8"] == pytest.approx(compact, rel=0.1)
    if attended_over_read:  # The estimate shares every prefix, and the planner only those that pay.
        assert found["attended_over_read"] == pytest.approx(attended_over_read, rel=0.02)
    assert "change the answers" in found["caveats"][-1]


@pytest.mark.parametrize(
    ("gpu", "name", "stock_seconds", "speedups"),  # in 16 bits, int8, k8v4 and vLLM's fp8
    [
        ("H200", "rag", 22.4, (1.12, 1.19, 1.24, 1.09)),
        ("H200", "chat", 28.2, (1.10, 1.23, 1.27, 1.05)),
        ("H200", "agents", 50.0, (1.11, 1.58, 1.65, 1.55)),
        ("H100", "rag", 24.8, (None, 1.27, None, 1.27 / 1.08)),
        ("H100", "chat", 31.3, (None, 1.27, None, 1.27 / 1.14)),
        ("H100", "agents", 55.9, (None, 1.56, None, 1.56 / 1.03)),
    ],
)
def test_it_is_as_close_on_recorded_traffic_as_the_manual_says(gpu, name, stock_seconds, speedups):
    found = report.build(qwen3_4b(gpu), recorded(name))
    assert found["stock_seconds"] == pytest.approx(stock_seconds, rel=0.1)
    for estimated, measured in zip(found["speedup"].values(), speedups, strict=True):
        assert measured is None or estimated == pytest.approx(measured, rel=0.12)
    assert found["speedup"]["kvslice_int8"] > found["speedup"]["stock_fp8"]


@pytest.mark.parametrize(("name", "measured"), [("rag", 1.01), ("chat", 1.06), ("agents", 1.10)])
def test_a_hybrid_model_gains_little_on_recorded_traffic(name, measured):
    found = report.build(qwen3_5_4b(), recorded(name))["speedup"]
    assert found["kvslice_int8"] == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("name", "changes", "measured"),
    [
        ("rag", {"requests": 128}, 0.93),
        ("chat", {"requests": 24, "concurrency": 8}, 1.02),
        ("agents", {"turns": 3, "concurrency": 2}, 1.01),
        ("system-prompt", {}, 1.08),
    ],
)
def test_a_hybrid_models_estimate_is_as_close_as_the_manual_says(name, changes, measured):
    work = traffic(name, max_output=256, max_length=72000, **changes)
    explained = qwen3_5_4b(HYBRID_WITH_SMALL_BLOCKS)
    assert 1 <= report.build(explained, work)["speedup"]["kvslice_int8"] / measured <= 1.25


def int4_over_fp8(name, gib, **changes):
    found = with_every_cache(name, gib, **changes)["speedup"]
    return found["kvslice_int4"] / found["stock_fp8"]


@pytest.mark.parametrize(
    ("name", "gib", "measured"),
    [
        ("rag", 25, 1.025),
        ("chat", 25, 1.219),
        ("agents", 25, 1.134),
        ("agents", 12.5, 1.387),
        ("system-prompt", 25, 1.620),
        ("reasoning", 25, 1.079),
        ("busy", 25, 0.932),
        ("decode32", 25, 0.915),
        ("ttft", 25, 0.917),
    ],
)
def test_int4_is_within_a_twentieth_of_what_was_measured(name, gib, measured):
    assert int4_over_fp8(name, gib) == pytest.approx(measured, rel=0.05)


leaves_out_preemption = pytest.mark.xfail(
    reason="vLLM preempted requests in this run, and the estimate leaves out preemption",
    raises=AssertionError,
    strict=True,
)


@leaves_out_preemption
def test_int4_is_within_a_twentieth_on_a_small_cache_with_128_requests():
    assert int4_over_fp8("rag", 12.5, concurrency=128) == pytest.approx(1.082, rel=0.05)


@leaves_out_preemption
def test_int4_is_within_12_percent_on_long_outputs_and_a_small_cache():
    assert int4_over_fp8("reasoning", 12.5) == pytest.approx(1.301, rel=0.12)


@pytest.mark.xfail(
    reason="the estimate puts int4 1% behind int8, where it measured 7% ahead",
    raises=AssertionError,
    strict=True,
)
def test_int4_beats_int8_on_long_outputs():
    found = with_every_cache("reasoning")["speedup"]
    assert found["kvslice_int4"] > found["kvslice_int8"]


def test_it_predicts_the_gain_on_sessions_that_only_the_int4_cache_holds():
    sessions = {"sessions": 7, "turns": 5, "concurrency": 7, "max_output": 128}
    assert int4_over_fp8("agents", 25, **sessions) < 1.3
    assert int4_over_fp8("agents", 12.5, **sessions) == pytest.approx(2.75, rel=0.05)


def test_a_hybrid_models_larger_block_ends_prefix_hits_early():
    found = report.build(qwen3_5_4b(), as_trace("system-prompt"))["speedup"]
    assert found["kvslice_int8"] < 1 < found["auto"]
    assert found["kvslice_int8"] / found["auto"] == pytest.approx(0.83 / 1.10, rel=0.1)
    small = qwen3_5_4b(HYBRID_WITH_SMALL_BLOCKS)
    assert report.build(small, as_trace("system-prompt"))["speedup"]["kvslice_int8"] > 1.05
