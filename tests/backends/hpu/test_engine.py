"""The real vllm-gaudi engine over the stand-in. These also cover each private name in `hooks`."""

import pytest
import torch

from tests import tiny_model
from tests.backends.hpu.engines import (
    MLA,
    NEEDS_VLLM_GAUDI,
    OFF,
    SMOL,
    assert_sliced,
    by_token,
    from_transformers,
    gap,
    run,
    save_model,
)
from tests.tiny_model import random_prompt

pytestmark = NEEDS_VLLM_GAUDI


def test_smollm2_matches_slicing_off():
    facts = " ".join(f"Box {i} holds {7 * i % 31} pears." for i in range(220))
    story = f"The password is tangerine. {facts} Remember: the password is"
    job = {"rounds": [[story], [f"{story} known. Box 3 holds"]], "tokens": 4}
    sliced, off = run(SMOL, **job), run(SMOL, environ=OFF, **job)
    assert_sliced(sliced)
    for ours, theirs in zip(sliced["rounds"], off["rounds"], strict=True):
        assert ours["texts"] == theirs["texts"]
        assert ours["tiles"] and not ours["full_masks"] and not ours["masks_built"]
        assert not theirs["tiles"] and theirs["full_masks"] and theirs["masks_built"]
    assert gap(sliced, off) <= 0.4  # bfloat16 logits of 16 to 32 are 0.125 apart

    # That is rounding: neither run is much nearer than the other to float32.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    exact = {"rounds": []}
    for (prompt,), done in zip(job["rounds"], off["rounds"], strict=True):
        tokens = AutoTokenizer.from_pretrained(SMOL).encode(prompt)
        tokens += [int(max(step, key=step.get)) for step in done["logprobs"][:-1]]
        rows = tiny_model.next_token_logprobs(model, tokens)[-job["tokens"] :]
        exact["rounds"].append({"logprobs": [by_token(row) for row in rows]})
    assert gap(sliced, exact, torch.mean) <= 1.5 * gap(off, exact, torch.mean)


def test_a_kept_fallback_bucket_changes_no_answer():
    question = ["The capital of France is"]
    rounds = [question, [random_prompt(50, seed=0), random_prompt(2020, seed=1)], question]
    job = {"rounds": rounds, "engine": {"max_model_len": 2048}}
    ours = run(SMOL, **job)
    before, _, after = ours["rounds"]
    assert "Adding new bucket: (1, 96, 16)" in ours["log"] and after["tiles"]
    assert before["texts"] == after["texts"] == [" Paris"]
    assert gap({"rounds": [before]}, {"rounds": [after]}) <= 0.3

    stock = run(SMOL, environ={"VLLM_KVSLICE_ENABLED": "0"}, **job)
    assert stock["backend"].startswith("vllm_gaudi") and "kvslice:" not in stock["log"]
    assert stock["rounds"][0]["texts"] == [" Paris"] != stock["rounds"][2]["texts"]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mistral", {"sliding_window": 700}),
        (
            "ministral",
            {"sliding_window": 700, "layer_types": ["full_attention", "sliding_attention"]},
        ),
    ],
)
def test_windows_over_shuffled_blocks_that_hold_nan(tmp_path, kind, sizes):
    model = save_model(tmp_path, kind, **sizes)
    typed = {"VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD": " 1K", "VLLM_BUCKETING_STRATEGY": '"PAD"\r'}
    result = run(tmp_path, environ=typed, recycled_cache=True)
    assert "self-test passed" in result["log"]
    assert all(done["tiles"] and not done["masks_built"] for done in result["rounds"])
    assert gap(result, from_transformers(model)) <= 0.1


def test_warm_up_meets_every_tile_in_lazy_mode(tmp_path):
    model = save_model(tmp_path, "llama")
    few_buckets = {"VLLM_PROMPT_QUERY_BUCKET_MIN": "512", "VLLM_PROMPT_QUERY_BUCKET_STEP": "512"}
    result = run(tmp_path, environ={"VLLM_SKIP_WARMUP": "false", **few_buckets}, lazy=True)
    assert_sliced(result)
    assert "graph breaks on" in result["log"]
    assert result["counted"] == {"slice": 3300 - 1024 + 124, "no_context": 1024}  # not warm-up's
    assert result["log"].index("Warmup finished") < result["log"].index("first sliced prefill")
    assert all(set(done["tiles"]) <= set(result["start"]["tiles"]) for done in result["rounds"])
    assert gap(result, from_transformers(model)) <= 0.1


def test_a_fine_diagonal_is_the_default_and_can_be_switched_off(tmp_path):
    exact = from_transformers(save_model(tmp_path, "llama"))
    job = {"engine": {"max_num_batched_tokens": 2048}, "compile": True}
    chunk = {"VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE": "2048", "VLLM_T_COMPILE_FULLGRAPH": "1"}
    chunk["VLLM_PROMPT_QUERY_BUCKET_MIN"] = "2048"
    for switch, side in [("", 1024), ("0", 2048)]:
        result = run(tmp_path, environ={"VLLM_KVSLICE_FINE_DIAGONAL": switch, **chunk}, **job)
        masks = [
            tile for tile in result["rounds"][0]["tiles"] if f"1, 1, 1, {side}, {side}" in tile
        ]
        assert len(masks) == 1 and gap(result, exact) <= 0.1


def test_unchecked_guards_leave_a_bucket_one_plan(tmp_path):
    save_model(tmp_path, "llama")
    result = run(tmp_path, environ={"VLLM_FULL_WARMUP": "true"})
    assert "every context tile is masked" in result["log"]
    assert all(done["tiles"] and not done["unmasked_tiles"] for done in result["rounds"])


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("deepseek_v3", MLA)])
def test_layers_compile_whole(tmp_path, kind, sizes):
    model = save_model(tmp_path, kind, **sizes)
    result = run(tmp_path, environ={"VLLM_T_COMPILE_FULLGRAPH": "1"}, compile=True)
    assert_sliced(result)
    assert gap(result, from_transformers(model)) <= 0.1


@pytest.mark.parametrize(
    ("kind", "sizes", "job", "precision"),
    [
        ("llama", {}, {"alter": ["inc"]}, "fp8 (INC)"),
        ("deepseek_v3", MLA, {"engine": {"kv_cache_dtype": "fp8_inc"}}, "fp8"),
    ],
)
def test_fp8_matches_slicing_off(tmp_path, kind, sizes, job, precision):
    save_model(tmp_path, kind, **sizes)
    sliced = run(tmp_path, **job)
    assert_sliced(sliced)
    assert f"layers in {precision} slice" in sliced["log"]
    assert all("float8" in tile for tile in sliced["rounds"][0]["tiles"])
    assert gap(sliced, run(tmp_path, environ=OFF, **job)) <= 0.15


def test_a_chunked_layer_keeps_its_mask_beside_a_sliced_one(tmp_path):
    save_model(tmp_path, "llama")
    sliced = run(tmp_path, alter=["chunked"])
    assert_sliced(sliced)
    assert sliced["log"].count("chunked attention has its own mask") == 1
    assert [1024, 3072] in sliced["rounds"][0]["full_masks"]
    assert gap(sliced, run(tmp_path, environ=OFF, alter=["chunked"])) <= 0.1


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"card": {"row_mask": "ignored"}}, "SELF-TEST FAILED"),
        ({"environ": {"VLLM_MERGED_PREFILL": "1"}}, "unsliced on Gaudi: merged prefill"),
    ],
)
def test_an_engine_that_cannot_slice_serves_unsliced(tmp_path, job, words):
    model = save_model(tmp_path, "llama")
    result = run(tmp_path, **job)
    assert result["log"].count(words) == 1
    assert all(done["full_masks"] and not done["tiles"] for done in result["rounds"])
    assert gap(result, from_transformers(model)) <= 0.1
