"""The estimate beside measurements by `kvslice bench serve`, and where it must warn or refuse."""

import json
import os
from pathlib import Path

import pytest

from vllm_kvslice.backends.cuda.support.verdicts import TITLES
from vllm_kvslice.bench.traffic import Traffic
from vllm_kvslice.bench.workloads import workloads
from vllm_kvslice.cli import main
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain.estimate import report
from vllm_kvslice.explain.estimate.costs import RATES, Server
from vllm_kvslice.explain.estimate.schedule import Limits, Steps
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.lines import Request

WORKLOADS = workloads() | Traffic().workloads()


# By cache type: a token's bytes in all layers, a request's bytes of Mamba states, and the block.
DENSE = {"auto": 147_456, "fp8": 73_728, "kvslice_int8": 76_032, "kvslice_k8v4": 57_600}
DENSE = {name: (size, 0, 64) for name, size in DENSE.items()}
WITH_INT4 = DENSE | {"kvslice_int4": (39_168, 17_547_264, 64)}
# The hybrid model was measured with the blocks that vLLM picks by itself.
HYBRID = {"auto": (32_768, 31_457_280, 320), "fp8": (16_384, 28_311_552, 576)}
HYBRID |= {"kvslice_int8": (16_640, 28_753_920, 576)}
TRACES = {
    "rag": {"requests": 256, "concurrency": 64},
    "chat": {"requests": 56, "concurrency": 16},
    "agents": {"sessions": 4, "turns": 6, "concurrency": 4},
}


def qwen3_4b(gpu="H100", available=True, layer=(), caches=DENSE, cache_dtype="auto", **engine):
    """Return what `kvslice explain` says of it."""
    sizes = {"layer_weights": 3_633_511_936, "layer_weight_bytes": 7_267_023_872, "layers": 36}
    sizes |= {"weight_bytes": 8_044_936_192, "hidden_size": 2560, "vocabulary": 151_936}
    sizes |= {"expert_share": 0, "experts_used": 1, "traits": [], "caches_prefixes": True}
    sizes |= {"cache_bytes": 25 * 2**30, "max_cudagraph_capture_size": 256, "block_size": 64}
    sizes |= {"gpu_memory_utilization": None, "max_model_len": 2**18, "max_num_seqs": 256}
    sizes |= {
        "fp8_share": 0,
        "state_bytes": 0,
        "pipeline_stages": 1,
        "max_num_batched_tokens": 8192,
    }
    sizes |= {"uncounted_memory": [], "has_connector": False, "required_length": None}
    heads = {"count": 36, "query_heads": 32, "kv_heads": 8, "head_size": 128, "window": None}
    paths = {name: {"available": available} for name in TITLES}

    def answer(name, token_bytes, request_bytes, block):
        capacity = {"token_bytes": token_bytes, "request_bytes": request_bytes}
        capacity |= {"block_size": block, "prefix_hit_unit": block}
        kind = {"draft": False, "flash_attention": 4 if name == "fp8" else 3, "cache_dtype": name}
        return {
            "engine": sizes | {"cache_dtype": name, "capacity": capacity} | engine,
            "layers": [heads | kind | {"paths": paths} | dict(layer)],
        }

    answers = {name: answer(name, *capacity) for name, capacity in caches.items()}
    device = {"name": f"NVIDIA {gpu}", "memory": 80 * 2**30}
    return answers[cache_dtype] | {"device": device, "caches": answers}


def qwen3_5_4b(caches=HYBRID):
    layer = {"count": 8, "query_heads": 16, "kv_heads": 4, "head_size": 256}
    sizes = {"layer_weights": 3_570_052_096, "layer_weight_bytes": 7_140_105_728, "layers": 32}
    sizes |= {"vocabulary": 248_320, "state_bytes": 26_345_472}
    return qwen3_4b(layer=layer, caches=caches, **sizes)


def recorded(name, **changes):
    if not (folder := os.environ.get("KVSLICE_TEST_TRACES")):
        pytest.skip("set KVSLICE_TEST_TRACES to a folder with rag, chat and agents.jsonl")
    options = trace.Options(**{"max_output": 1024} | TRACES[name] | changes)
    return trace.load(Path(folder, f"{name}.jsonl"), options)


def as_trace(name):
    work, requests = WORKLOADS[name], []
    prefixes = work.prefix_lengths or (0,)
    for line, (prompt, output) in enumerate(zip(work.prompt_lengths, work.outputs, strict=True)):
        group = line % len(prefixes)
        owners = (~group if start < prefixes[group] else line for start in range(0, prompt, 512))
        ids = [owner * 1000 + index for index, owner in enumerate(owners)]
        blocks = {"samples": work.samples, "block_ids": ids, "block_tokens": 512}
        requests.append(Request(line, None, None, prompt, output, **blocks))
    return trace.Trace(Path(name), trace.Options(work.concurrency), requests)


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
        ("system-prompt", None, 1.08),
    ],
)
def test_a_hybrid_models_estimate_is_as_close_as_the_manual_says(name, changes, measured):
    work = (
        recorded(name, max_output=256, max_length=72000, **changes) if changes else as_trace(name)
    )
    explained = qwen3_5_4b(HYBRID | {"kvslice_int8": (16_640, 28_753_920, 320)})
    assert 1 <= report.build(explained, work)["speedup"]["kvslice_int8"] / measured <= 1.25


def caches_in_caveat(found, words):
    caveat = " ".join(each for each in found["caveats"] if words in each)
    return {name for name in WITH_INT4 if name in caveat}


def int4_over_fp8(name, gib, **changes):
    work = recorded(name, **changes) if name in TRACES else as_trace(name)
    explained = qwen3_4b("H200", caches=WITH_INT4, cache_bytes=int(gib * 2**30))
    found = report.build(explained, work)["speedup"]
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


@pytest.mark.xfail(
    reason="vLLM preempted requests in these runs, and the estimate leaves out preemption",
    raises=AssertionError,
    strict=True,
)
@pytest.mark.parametrize(
    ("name", "changes", "measured"),
    [("rag", {"concurrency": 128}, 1.082), ("reasoning", {}, 1.301)],
)
def test_int4_is_within_a_twentieth_on_a_cache_that_overflows(name, changes, measured):
    assert int4_over_fp8(name, 12.5, **changes) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("name", "gib", "changes", "preempted"),
    [
        ("rag", 25, {}, {"auto"}),
        ("chat", 25, {}, {"auto"}),
        ("agents", 25, {}, set()),
        ("rag", 12.5, {"concurrency": 128}, set(WITH_INT4)),
    ],
)
def test_it_names_the_caches_on_which_vllm_preempts(name, gib, changes, preempted):
    explained = qwen3_4b("H200", caches=WITH_INT4, cache_bytes=int(gib * 2**30))
    found = report.build(explained, recorded(name, **changes))
    assert caches_in_caveat(found, "leaves out preemption") == preempted


def test_mamba_states_count_towards_an_overflow():
    def overflows(state_bytes):
        explained = qwen3_4b(caches={"auto": (32_768, state_bytes, 320)}, cache_bytes=9 * 2**30)
        caveats = report.build(explained, as_trace("reasoning"))["caveats"]
        return "leaves out preemption" in " ".join(caveats)

    assert overflows(HYBRID["auto"][1]) and not overflows(0)


def test_it_predicts_the_gain_on_sessions_that_only_the_int4_cache_holds():
    sessions = {"sessions": 7, "turns": 5, "concurrency": 7, "max_output": 128}
    assert int4_over_fp8("agents", 25, **sessions) < 1.3
    assert int4_over_fp8("agents", 12.5, **sessions) == pytest.approx(2.75, rel=0.05)


def test_int4_beats_int8_on_long_contexts_but_not_where_the_cpu_limits_it():
    explained = qwen3_4b("H200", caches=WITH_INT4)
    long, busy = (report.build(explained, as_trace(name)) for name in ("long-contexts", "busy"))
    assert long["speedup"]["kvslice_int4"] > long["speedup"]["kvslice_int8"]
    assert busy["speedup"]["kvslice_int4"] < busy["speedup"]["kvslice_int8"]
    idle = caches_in_caveat(busy, "depends on the CPU")
    assert "kvslice_int4" in idle and "auto" not in idle
    assert not caches_in_caveat(long, "depends on the CPU")


def test_a_hybrid_models_larger_block_ends_prefix_hits_early():
    found = report.build(qwen3_5_4b(), as_trace("system-prompt"))["speedup"]
    assert found["kvslice_int8"] < 1 < found["auto"]
    assert found["kvslice_int8"] / found["auto"] == pytest.approx(0.83 / 1.10, rel=0.1)
    small = qwen3_5_4b(HYBRID | {"kvslice_int8": (16_640, 28_753_920, 320)})
    assert report.build(small, as_trace("system-prompt"))["speedup"]["kvslice_int8"] > 1.05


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
    limits = Limits(8192, 256, cache_tokens=2**18, caches_prefixes=True)
    ours, stock = (Server(explained, RATES["H100"], limits, is_stock) for is_stock in (False, True))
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
