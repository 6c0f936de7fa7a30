"""`kvslice bench layer` on the CPU. The ops run their references, and the clock is a stand-in."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from tests.backends.cuda.steps import flash_attention, schedule
from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda import prefill, router
from vllm_kvslice.bench import layer, layer_inputs, layer_models, peers
from vllm_kvslice.bench.layer import copy_rate
from vllm_kvslice.bench.layer_steps import Batch, Shape
from vllm_kvslice.cli import bench_layer, main
from vllm_kvslice.tools import device

pytestmark = pytest.mark.vllm

HEADS = "--heads=2", "--kv-heads=1", "--head-size=64"
EVERY_CACHE = "--kv-cache-dtype=bfloat16,fp8,kvslice_int8,kvslice_k8v4,kvslice_int4"
FA3, FA4 = "FlashAttention 3", "FlashAttention 4"
DECODE, SLICE = "decode attention", "sliced prefill"


def stock(q, k, v, **more):
    return flash_attention(q, k, v, softmax_scale=q.shape[2] ** -0.5, softcap=0, **more)


def replay(calls, rounds):
    """Run every call, and say that the n-th kernel took 12 / n microseconds."""
    for each in calls.values():
        for call in each:
            call()
    return {name: 12 / number for number, name in enumerate(calls, 1)}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    flash = SimpleNamespace(flash_attn_varlen_func=stock, get_scheduler_metadata=schedule)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", flash)
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_attention, raising=False)
    monkeypatch.setattr(fa_utils, "is_fa_version_supported", lambda version: True)
    monkeypatch.setattr(prefill, "_flash_version", lambda: 3)
    monkeypatch.setattr(peers, "flash_attention_version", lambda size, is_fp8: 3 + is_fp8)
    monkeypatch.setattr(bench_layer, "require_kernels", lambda: "A GPU")
    monkeypatch.setattr(device, "has_flash_attention_3", lambda: True)
    monkeypatch.setattr(layer, "_DEVICE", "cpu")
    monkeypatch.setattr(layer, "replay_in_turns", replay)
    monkeypatch.setattr(layer, "copy_rate", lambda: 1e12)
    monkeypatch.setattr(layer_inputs, "CACHE_BYTES", 1)
    monkeypatch.setattr(layer_inputs, "_FEWEST_CALLS", 2)


@pytest.fixture
def bench(capsys):
    def run(*arguments, status=0):
        found = main(["bench", "layer", "--json", *arguments])
        out, run.table = capsys.readouterr()
        assert found == status, run.table
        return json.loads(out)

    return run


def kernels(result):
    assert all(figure["microseconds"] for figure in result["figures"])
    return [figure["kernel"] for figure in result["figures"]]


def test_each_cache_is_timed_on_the_path_that_the_router_picks(bench):
    steps = "5x1-300", "5x1-99@2x200:4", "90+300", "123+300", "300+77"
    results = bench(*HEADS, EVERY_CACHE, *steps)["results"]
    assert [kernels(result) for result in results] == [
        [FA3, FA4, DECODE, DECODE, DECODE, DECODE, DECODE],
        [FA3, FA4, DECODE, DECODE, DECODE, DECODE, DECODE],
        [FA3, FA4, FA3, FA4, DECODE, DECODE, DECODE],
        [FA3, FA4, FA3, FA4, DECODE, DECODE, SLICE],
        [FA3, FA4, FA3, FA4, DECODE, DECODE, SLICE],
    ]


def test_a_change_to_the_router_changes_the_path(bench, monkeypatch):
    monkeypatch.setattr(router, "_MAX_JOINING_TOKENS", 0)
    (result,) = bench(*HEADS, "--kv-cache-dtype", "kvslice_int8", "90+300")["results"]
    assert kernels(result) == [FA3, SLICE]


@pytest.mark.parametrize(("step", "kernel"), [("2K+7K", SLICE), ("2K+1K", FA3)])
def test_16_bits_are_sliced_only_where_a_server_slices_them(bench, step, kernel):
    (result,) = bench("--heads=1", *HEADS[1:], "--check-only", step)["results"]
    assert [(x["kernel"], x["microseconds"]) for x in result["figures"]][1] == (kernel, None)


def test_other_paths_and_chunk_sizes_are_timed_on_request(bench):
    (result,) = bench(*HEADS, "--fp8", "--all-paths", "90+300", "--chunk-size", "8K")["results"]
    assert kernels(result) == [FA4, FA4, DECODE, SLICE, f"{SLICE}, chunk 8192"]
    assert f"({DECODE})" in bench.table


def test_a_draft_that_the_format_refuses_is_a_prefill(bench):
    (result,) = bench(*HEADS, "--kv-cache-dtype=kvslice_int4", "2x200-300:100")["results"]
    assert kernels(result) == [FA3, SLICE]


def test_only_the_first_layer_plans(bench, monkeypatch):
    plans, plan = [], ops.plan_attention
    monkeypatch.setattr(ops, "plan_attention", lambda *a, **k: plans.append(1) or plan(*a, **k))
    counts = []

    def counting(calls, rounds):
        plans.clear()
        times = replay(calls, rounds)
        counts.append(len(plans))
        return times

    monkeypatch.setattr(layer, "replay_in_turns", counting)
    bench(*HEADS, "--kv-cache-dtype=kvslice_int4", "3x1-300")
    assert counts == [0, 2]  # The second replay times the planner, for each of two tables.


def test_models_have_one_fp8_peer_and_a_window_gets_int8(bench, monkeypatch):
    layers = {"qwen3-4b": (2, 1, 64, None), "gpt-oss-window": (2, 1, 64, 100)}
    steps = {
        "64x2K@8K:4": Batch(4, 4, 1, 200, 1, 150),
        "300+9K": Batch(1, 600, 999, 999, 1, 0, False),
    }
    monkeypatch.setattr(layer_models, "LAYERS", layers)
    monkeypatch.setattr(layer_models, "STEPS", steps)
    report = bench("--models", "--kv-cache-dtype=kvslice_int8,kvslice_int4")
    full, _, window, window_prefill = report["results"]
    assert [(x["cache"], x["speed"]) for x in full["figures"]] == [
        ("float8_e4m3fn", None),
        ("kvslice_int8", 2.0),
        ("kvslice_int4", 3.0),
    ]
    assert [x["cache"] for x in window["figures"]] == ["float8_e4m3fn", "kvslice_int8"]
    assert kernels(window_prefill) == [FA4, SLICE]
    assert "kvslice_int4  64x2K@8K:4    3.00x over 1 layer(s)\n" in bench.table
    assert "300+9K        3.00x over 1 layer(s) (held out, not for tuning)" in bench.table
    assert "kvslice_int8  2.00x in 64x2K@8K:4 on gpt-oss-window, of 2 case(s)" in bench.table

    picked = "--layers=gpt-oss-window", "--steps=64x2K@8K:4", "--peer=bfloat16"
    (result,) = bench("--models", "--kv-cache-dtype=kvslice_int4", *picked)["results"]
    assert [x["cache"] for x in result["figures"]] == ["bfloat16", "kvslice_int8"]


def test_a_wrong_result_is_not_timed(bench, monkeypatch):
    right = ops.plan_attention
    monkeypatch.setattr(ops, "plan_attention", lambda *a, **k: right(*a, **k | {"window": 319}))
    peer, ours = bench(*HEADS, "1x320", status=1)["results"][0]["figures"]
    assert peer["microseconds"] and not ours["microseconds"] and "wrong" in bench.table


@pytest.mark.parametrize("is_wide", [False, True])
def test_only_wide_items_on_int4_get_a_looser_bound(bench, monkeypatch, is_wide):
    def off_by_2_percent(out, *args, right=ops.paged_attention, **options):
        right(out, *args, **options)
        out *= 1.02

    def work_items(plan, right=ops.AttentionPlan.work_items):
        return [item._replace(is_wide=is_wide) for item in right(plan)]

    monkeypatch.setattr(ops, "paged_attention", off_by_2_percent)
    monkeypatch.setattr(ops.AttentionPlan, "work_items", work_items)
    report = bench(*HEADS, "1x320", "--kv-cache-dtype=kvslice_int8,kvslice_int4", status=1)
    _, int8, int4 = report["results"][0]["figures"]
    assert int8["failure"] and bool(int4["microseconds"]) == is_wide


def test_a_peer_that_raises_loses_only_its_own_figure(bench, monkeypatch):
    monkeypatch.setattr(peers, "paged_attention", lambda *_: print("INFO vllm") or 1 / 0)
    peer, ours = bench(*HEADS, "1x320")["results"][0]["figures"]
    assert "ZeroDivisionError" in peer["failure"] and "INFO vllm" in bench.table
    assert ours["microseconds"] and ours["speed"] is None


def test_each_case_is_printed_at_once_and_a_failure_does_not_end_the_run(monkeypatch, capsys):
    printed = []

    def inputs(shape, step, *others):
        printed.append(capsys.readouterr().out)
        if step.requests == 2:
            raise torch.OutOfMemoryError
        return layer_inputs.Inputs(shape, step, *others)

    monkeypatch.setattr(layer, "Inputs", inputs)
    assert main(["bench", "layer", "--json", *HEADS, "1x9", "2x9", "3x9"]) == 1
    first, second = (json.loads(line.lstrip(","))["figures"][1] for line in printed[1:])
    assert first["speed"] == 2.0 and "does not fit" in second["failure"]
    assert "2.00x" in capsys.readouterr().err


def test_each_call_has_its_own_blocks_and_holds_only_those_in_the_window():
    inputs = layer_inputs.Inputs(
        Shape(2, 1, 64, 64, 100), Batch(2, 1, 140, 140, 1, 130), formats.INT8, "cpu"
    )
    tables = torch.stack(inputs.tables)  # The keys from 170 to 270 are seen.
    assert not tables[..., :2].any()
    assert sorted(tables[..., 2:].flatten().tolist()) == list(range(1, len(inputs.blocks)))


def test_the_limit_counts_a_prefix_once_and_recent_tokens_in_16_bits():
    inputs = layer_inputs.Inputs(Shape(2, 1, 128, 64), Batch(3, 1, 256, 256, 1, 128), None, "cpu")
    assert (inputs.tables[0][:, :2] == inputs.tables[0][0, :2]).all()
    expected = (128 + 3 * 192) * 136 + 3 * 64 * 512
    assert layer_inputs.Cache(inputs, formats.INT4).distinct_bytes() == expected


def test_a_pause_between_copies_does_not_lower_the_copy_rate(monkeypatch):
    milliseconds = iter([0, 1, 2, 5, 6, 7, 8, 9])

    class Event(SimpleNamespace):
        def record(self):
            self.time = next(milliseconds)

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(layer, "_DEVICE", "cpu")
    monkeypatch.setattr(layer, "CACHE_BYTES", 500)
    assert copy_rate.__wrapped__() == 1e6
