"""The estimate beside measurements by `kvslice bench serve`, and where it must warn or refuse."""

import json
from pathlib import Path

import pytest

from vllm_kvslice.backends.cuda.support.verdicts import TITLES
from vllm_kvslice.bench.traffic import Traffic
from vllm_kvslice.bench.workloads import workloads
from vllm_kvslice.cli import main
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain.estimate import report
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.lines import Request

WORKLOADS = workloads() | Traffic().workloads()


def qwen3_4b(gpu="H100", available=True, layer=(), **engine):
    """What `kvslice explain` says of it."""
    sizes = {"layer_weights": 3_633_511_936, "layer_weight_bytes": 7_267_023_872, "layers": 36}
    sizes |= {"weight_bytes": 8_044_936_192, "hidden_size": 2560, "vocabulary": 151_936}
    sizes |= {"expert_share": 0, "experts_used": 1, "traits": [], "caches_prefixes": True}
    sizes |= {"cache_dtype": "auto", "cache_bytes": 25 * 2**30, "max_cudagraph_capture_size": 256}
    sizes |= {"gpu_memory_utilization": None, "max_model_len": 2**18, "max_num_seqs": 256}
    heads = {"count": 36, "query_heads": 32, "kv_heads": 8, "head_size": 128, "window": None}
    paths = {name: {"available": available} for name in TITLES}
    return {
        "device": {"name": f"NVIDIA {gpu}"},
        "engine": sizes | {"max_num_batched_tokens": 8192} | engine,
        "layers": [heads | {"draft": False, "flash_attention": 3, "paths": paths} | dict(layer)],
    }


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
        ("system-prompt", 2.64, 2.57, 21.7),
        ("document", 3.11, 2.85, 35.0),
        ("long-turns", 2.09, 2.18, None),
        ("rollouts", 2.23, 2.14, None),
        ("steady", 2.09, 2.05, None),
        ("busy", 1.15, 1.28, 1),
        ("mixed", 1.10, 1.09, 1),
        ("ttft", 1.06, 1.05, 1),
    ],
)
def test_it_is_within_a_tenth_of_what_was_measured(name, exact, compact, attended_over_read):
    found = report.build(qwen3_4b("H200", layer={"takes_compact": True}), as_trace(name))
    assert list(found["speedup"]) == ["auto", "kvslice_int8", "kvslice_k8v4"]
    assert found["speedup"]["auto"] == pytest.approx(exact, rel=0.1)
    assert found["speedup"]["kvslice_int8"] == pytest.approx(compact, rel=0.1)
    if attended_over_read:  # The estimate shares every prefix, and the planner only those that pay.
        assert found["attended_over_read"] == pytest.approx(attended_over_read, rel=0.02)
    assert "change the answers" in found["caveats"][-1]


def test_fewer_bytes_gain_more_and_the_flag_changes_no_figure():
    layer, long = {"takes_compact": True}, as_trace("long-contexts")
    found = report.build(qwen3_4b(layer=layer), long)["speedup"]
    assert 1.3 * found["auto"] < found["kvslice_int8"] < found["kvslice_k8v4"]
    asked = report.build(qwen3_4b(layer=layer, cache_dtype="kvslice_int8"), long)["speedup"]
    assert asked == pytest.approx({name: found[name] for name in ("kvslice_int8", "kvslice_k8v4")})


def test_a_model_that_no_path_serves_gains_nothing():
    found = report.build(qwen3_4b(available=False), as_trace("document"))
    assert found["speedup"] == {"auto": 1} and found["attended_over_read"] == 1


def test_an_8_bit_cache_is_compared_with_stocks_default_of_equal_bytes():
    plain = report.build(qwen3_4b(), as_trace("long-contexts"))
    fp8 = report.build(qwen3_4b(cache_dtype="fp8"), as_trace("long-contexts"))
    assert fp8["stock_seconds"] == plain["stock_seconds"]
    assert fp8["cache_tokens"] // 2 == plain["cache_tokens"]
    assert fp8["speedup"]["fp8"] > 1.3 * plain["speedup"]["auto"]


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
    ],
)
def test_it_says_where_it_is_outside_what_was_measured(explained, name, words):
    caveats = report.build(explained, as_trace(name))["caveats"]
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


@pytest.mark.parametrize(
    ("words", "message"),
    [("--trace t.jsonl", "needs --concurrency"), ("--concurrency 4", "needs --trace")],
)
def test_half_a_question_is_refused_at_once(capsys, words, message):
    assert main(["explain", "model", *words.split()]) == 2
    assert message in capsys.readouterr().err
