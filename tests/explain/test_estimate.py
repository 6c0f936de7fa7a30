"""These tests cover what the estimate counts, and where it must warn or refuse."""

import json
from pathlib import Path

import pytest

from tests.explain.estimates import (
    DENSE,
    HYBRID,
    WITH_INT4,
    as_trace,
    qwen3_4b,
    with_every_cache,
)
from vllm_kvslice.cli import main
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain.estimate import report
from vllm_kvslice.explain.estimate.costs import RATES, Server
from vllm_kvslice.explain.estimate.schedule import Steps
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.lines import Request


def caches_in_caveat(found, words):
    caveat = " ".join(each for each in found["caveats"] if words in each)
    return {name for name in WITH_INT4 if name in caveat}


@pytest.mark.parametrize(
    ("name", "gib", "changes", "preempted"),
    [
        ("rag", 25, {}, {"auto"}),
        ("chat", 25, {}, {"auto"}),
        ("agents", 25, {}, set()),
        ("rag", 12.5, {"concurrency": 128}, set(WITH_INT4)),
    ],
)
def test_it_names_the_caches_that_would_overflow(name, gib, changes, preempted):
    found = with_every_cache(name, gib, **changes)
    assert caches_in_caveat(found, "leaves out preemption") == preempted


def test_mamba_states_count_towards_an_overflow():
    def overflows(state_bytes):
        explained = qwen3_4b(caches={"auto": (32_768, state_bytes, 320)}, cache_bytes=9 * 2**30)
        caveats = report.build(explained, as_trace("reasoning"))["caveats"]
        return "leaves out preemption" in " ".join(caveats)

    assert overflows(HYBRID["auto"][1]) and not overflows(0)


def test_int4_beats_k8v4_on_long_outputs_but_not_on_short_decodes():
    explained = qwen3_4b(caches=WITH_INT4)
    long, short = (report.build(explained, as_trace(name)) for name in ("reasoning", "decode32"))
    assert long["speedup"]["kvslice_int4"] > long["speedup"]["kvslice_k8v4"]
    assert short["speedup"]["kvslice_int4"] < short["speedup"]["kvslice_k8v4"]


def test_int4_beats_int8_on_long_contexts_but_not_where_the_cpu_limits_it():
    long, busy = map(with_every_cache, ("long-contexts", "busy"))
    assert long["speedup"]["kvslice_int4"] > long["speedup"]["kvslice_int8"]
    assert busy["speedup"]["kvslice_int4"] < busy["speedup"]["kvslice_int8"]
    idle = caches_in_caveat(busy, "depends on the CPU")
    assert "kvslice_int4" in idle and "auto" not in idle
    assert not caches_in_caveat(long, "depends on the CPU")


@pytest.mark.parametrize(
    ("cache", "own", "baseline"),
    [("fp8", "stock_fp8", "stock vLLM with fp8"), ("kvslice_int8", "kvslice_int8", "the plugin")],
)
def test_the_users_cache_is_a_second_baseline_and_changes_no_other_figure(cache, own, baseline):
    long = as_trace("long-contexts")
    plain, found = (report.build(qwen3_4b(cache_dtype=name), long) for name in ("auto", cache))
    assert plain["speedup_over_flags"] == plain["speedup"]
    assert 1.3 * plain["speedup"].pop("auto") < plain["speedup"]["kvslice_int8"]
    assert plain["speedup"]["kvslice_int8"] < plain["speedup"]["kvslice_k8v4"]
    assert found["stock_seconds"] == plain["stock_seconds"]
    assert found["cache_tokens"] == 25 * 2**30 // DENSE[cache][0]
    assert {name: found["speedup"][name] for name in plain["speedup"]} == pytest.approx(
        plain["speedup"]
    )
    expected = {name: each / found["speedup"][own] for name, each in found["speedup"].items()}
    assert found["speedup_over_flags"] == pytest.approx(expected)
    assert found["baselines"]["speedup_over_flags"].startswith(baseline)


@pytest.mark.parametrize("cache", ["auto", "fp8", "kvslice_int4"])
def test_it_counts_the_requests_that_each_cache_holds(cache):
    requests = [
        Request(line, None, None, prompt, 192, block_ids=[line], block_tokens=prompt)
        for line, prompt in enumerate([4000, 12000])
    ]
    work = trace.Trace(Path("two"), trace.Options(2), requests)
    found = report.build(qwen3_4b(caches=WITH_INT4, cache_dtype=cache), work)
    assert found["mean_length"] == 8192
    # Without its recent tokens, kvslice_int4 would hold 83.
    held = {"auto": 22, "fp8": 44, "kvslice_int8": 42, "kvslice_k8v4": 56, "kvslice_int4": 79}
    assert found["requests_held"] == held


def test_a_model_that_no_path_serves_gains_nothing():
    explained = qwen3_4b(available=False, caches={"auto": DENSE["auto"]})
    found = report.build(explained, as_trace("document"))
    assert found["speedup"] == {"auto": 1} and found["attended_over_read"] == 1


@pytest.mark.parametrize(("gpu", "is_faster"), [("H100", True), ("A100", False)])
def test_fp8_weights_speed_up_prefills_where_the_gpu_multiplies_in_fp8(gpu, is_faster):
    plain, fp8 = (report.build(qwen3_4b(gpu, fp8_share=n), as_trace("mixed")) for n in (0, 1))
    assert (fp8["stock_seconds"] < plain["stock_seconds"]) == is_faster


@pytest.mark.parametrize(
    ("cache", "keys", "query", "paths"),
    [
        ("auto", 100, 64, ["stock"]),  # The decodes read too little to pay for their own call.
        ("auto", 4000, 64, ["decode"]),  # A short prefill joins them.
        ("auto", 4000, 1024, ["decode", "stock"]),
        ("auto", 4000, 4096, ["decode", "slice"]),
        ("kvslice_int8", 100, 1024, ["slice"]),
        ("kvslice_int8", 4000, 64, ["decode"]),
    ],
)
def test_a_mixed_step_is_priced_as_the_router_divides_it(cache, keys, query, paths):
    explained = qwen3_4b(cache_dtype=cache)
    ours, stock = (Server(explained, RATES["H100"], None, is_stock) for is_stock in (False, True))
    steps = Steps(1, 8, {None: 8 * keys}, 4 * keys, 0, keys, [(query, 8192)])
    assert [path for path, _ in ours.kinds[0].route(steps)] == paths
    ours.add(steps), stock.add(steps)
    assert (ours.attention == stock.attention) == (paths == ["stock"])
    assert ours.attended / ours.read == (2 if "decode" in paths else 1)


def test_each_pipeline_stage_holds_its_share_of_the_weights_and_the_cache():
    explained = qwen3_4b(cache_bytes=None, weight_bytes=100 * 2**30, pipeline_stages=2)
    assert report.build(explained, as_trace("document"))["cache_tokens"] == 56 * 2**30 // 147_456


@pytest.mark.parametrize(
    ("explained", "name", "words"),
    [
        (qwen3_4b(), "document", None),
        (qwen3_4b("A100-SXM4-80GB"), "document", "the NVIDIA A100"),
        (qwen3_4b("H100 PCIe"), "document", "the NVIDIA H100 PCIe"),
        (qwen3_4b(traits=["a hybrid model"]), "document", "a hybrid model"),
        (qwen3_4b(layer={"window": 128}), "document", "a sliding window"),
        (qwen3_4b(layer={"flash_attention": None}), "document", "other than FlashAttention 3"),
        (qwen3_4b(), "steady", "depends on the CPU"),
        (qwen3_4b(), "reasoning", "leaves out preemption"),
        (qwen3_4b(cache_bytes=50 * 2**30), "reasoning", None),
        (qwen3_4b(has_connector=True), "document", "KV offloading"),
        (qwen3_4b(uncounted_memory=["that"]), "document", "doubtful, because this is not counted"),
    ],
)
def test_it_says_where_it_is_outside_what_was_measured(explained, name, words):
    *caveats, last = report.build(explained, as_trace(name))["caveats"]
    assert "change the answers" in last
    assert words in " ".join(caveats) if words else not caveats


@pytest.mark.parametrize(
    ("explained", "words"),
    [
        (qwen3_4b("T4"), "no rates for NVIDIA T4: give --gpu"),
        (qwen3_4b(max_model_len=4096), "document, line .* --max-length 4096"),
        (qwen3_4b(cache_bytes=None, weight_bytes=2**37), "128 GiB of weights leave no room"),
    ],
)
def test_what_cannot_be_served_is_refused(explained, words):
    with pytest.raises(UserError, match=words):
        report.build(explained, as_trace("document"))


@pytest.mark.parametrize(("salts", "shares"), [("aaaa", True), ("abcd", False)])
def test_logged_text_shares_its_prefix_under_one_salt(tmp_path, salts, shares):
    system = {"role": "system", "content": "Sé breve. \ud800" * 2000}
    lines = (
        {"messages": [system, {"role": "user", "content": str(n)}], "cache_salt": salt}
        for n, salt in enumerate(salts)
    )
    (file := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    found = report.build(qwen3_4b(), trace.load(file, trace.Options(4)))
    assert (found["attended_over_read"] > 3.5) if shares else (found["attended_over_read"] == 1)
    assert "bytes of logged text" in found["caveats"][-1]


def test_guessed_outputs_and_dropped_requests_make_it_doubtful(tmp_path):
    lines = [{"prompt": [1] * 9}, {"prompt": [2] * 9, "max_tokens": 5}, {"prompt": "long " * 999}]
    (file := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    found = report.build(qwen3_4b(), trace.load(file, trace.Options(4, max_length=512)))
    doubts = [each for each in found["caveats"] if each.endswith("the figures are doubtful.")]
    assert len(doubts) == 3 and "1 of 3 requests are left out for --max-length" in doubts[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [("--trace t.jsonl", "needs --concurrency"), ("--concurrency 4", "needs --trace")],
)
def test_half_a_question_is_refused_at_once(capsys, words, message):
    assert main(["explain", "model", *words.split()]) == 2
    assert message in capsys.readouterr().err
