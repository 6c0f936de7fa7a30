"""The real vllm-gaudi engine over the stand-in. These also cover each private name in `hooks`."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import habana_standin, tiny_model  # noqa: F401  (the import skips beside a real card)
from tests.tiny_model import random_prompt

pytestmark = [
    pytest.mark.gaudi,
    pytest.mark.skipif(not find_spec("vllm_gaudi"), reason="needs vllm-gaudi"),
]

ROOT = Path(__file__).parents[3]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFF = {"VLLM_HPU_FSDPA_SLICE_ENABLED": "0"}
ENVIRONMENT = {
    "VLLM_BUCKETING_STRATEGY": "pad",
    "VLLM_USE_FAKE_HPU": "1",
    "VLLM_SKIP_WARMUP": "true",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # vllm-gaudi's model plugin needs an older Transformers.
    "VLLM_PLUGINS": "hpu,01.hpu_custom_utils,02.hpu_custom_ops,kvslice",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # vLLM's CUDA wheel would compile kernels on import
    "GLOO_SOCKET_IFNAME": "lo",
}
# Steps of 1,024 on contexts of 0, 1,024 and 2,048, then 228 on 3,072; then a prefix-cache hit.
LONG = random_prompt(3300, seed=0)
ROUNDS = [[LONG], [LONG[:2200] + random_prompt(100, seed=1)]]


@pytest.fixture
def run(tmp_path):
    def start(model, rounds=ROUNDS, environ=(), engine=(), **job):
        limits = {"max_model_len": 4096, "max_num_batched_tokens": 1024, "max_num_seqs": 4}
        engine = {"model": str(model), "num_gpu_blocks_override": 80, **limits, **dict(engine)}
        files = tmp_path / "job.json", tmp_path / "result.json"
        files[0].write_text(json.dumps({"engine": engine, "rounds": rounds, "tokens": 1, **job}))
        process = subprocess.run(
            [sys.executable, "-m", "tests.backends.hpu.engine_run", *files],
            env={**os.environ, **ENVIRONMENT, **dict(environ)},
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert process.returncode == 0, process.stdout[-6000:]
        return json.loads(files[1].read_text()) | {"log": process.stdout}

    return start


def save_model(folder, kind, **sizes):
    """A small random model, soft enough for bfloat16 and sharp enough to need its context."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tiny_model.save(folder)  # for its tokenizer
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    rest = {"vocab_size": 512, "max_position_embeddings": 8192, "initializer_range": 0.1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape | heads | rest | sizes)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if kind == "ministral":  # vLLM reads `layer_types` in its Llama.
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(folder)
    return model


def gap(first, second, summary=torch.max):
    """How far apart two runs' logprobs are, for the tokens that both rank highly."""
    differences = []
    for ours, theirs in zip(first["rounds"], second["rounds"], strict=True):
        for a, b in zip(ours["logprobs"], theirs["logprobs"], strict=True):
            shared = a.keys() & b.keys()
            assert len(shared) >= 12
            differences += [abs(a[token] - b[token]) for token in shared]
    difference = float(summary(torch.tensor(differences)))  # NaN, if any is
    print(f"logprob difference, {summary.__name__}: {difference:.4f}")
    return difference


def by_token(row):
    return {str(token): logprob for token, logprob in enumerate(row.tolist())}


def from_transformers(model):
    rows = [tiny_model.next_token_logprobs(model, prompt)[-1] for (prompt,) in ROUNDS]
    return {"rounds": [{"logprobs": [by_token(row)]} for row in rows]}


def assert_sliced(result):
    assert result["backend"].startswith("vllm_kvslice")
    assert result["log"].count("kvslice: active on Gaudi") == 1
    assert result["log"].count("kvslice: first sliced prefill") == 1
    assert result["rounds"][0]["unmasked_tiles"] > 0


def test_smollm2_matches_slicing_off(run):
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


def test_a_kept_fallback_bucket_changes_no_answer(run):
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
def test_windows_over_shuffled_blocks_that_hold_nan(run, tmp_path, kind, sizes):
    model = save_model(tmp_path, kind, **sizes)
    typed = {"VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD": " 1K", "VLLM_BUCKETING_STRATEGY": '"PAD"\r'}
    result = run(tmp_path, environ=typed, recycled_cache=True)
    assert "self-test passed" in result["log"]
    assert all(done["tiles"] and not done["masks_built"] for done in result["rounds"])
    assert gap(result, from_transformers(model)) <= 0.1


def test_warm_up_meets_every_tile_in_lazy_mode(run, tmp_path):
    model = save_model(tmp_path, "llama")
    few_buckets = {"VLLM_PROMPT_QUERY_BUCKET_MIN": "512", "VLLM_PROMPT_QUERY_BUCKET_STEP": "512"}
    result = run(tmp_path, environ={"VLLM_SKIP_WARMUP": "false", **few_buckets}, lazy=True)
    assert_sliced(result)
    assert "graph breaks on" in result["log"]
    assert result["log"].index("Warmup finished") < result["log"].index("first sliced prefill")
    assert all(set(done["tiles"]) <= set(result["start"]["tiles"]) for done in result["rounds"])
    assert gap(result, from_transformers(model)) <= 0.1


def test_unchecked_guards_leave_a_bucket_one_plan(run, tmp_path):
    save_model(tmp_path, "llama")
    result = run(tmp_path, environ={"VLLM_FULL_WARMUP": "true"})
    assert "every context tile is masked" in result["log"]
    assert all(done["tiles"] and not done["unmasked_tiles"] for done in result["rounds"])


MLA = {
    "num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": None, "kv_lora_rank": 64,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "head_dim": 32,
}  # fmt: skip


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("deepseek_v3", MLA)])
def test_layers_compile_whole(run, tmp_path, kind, sizes):
    model = save_model(tmp_path, kind, **sizes)
    result = run(tmp_path, environ={"VLLM_T_COMPILE_FULLGRAPH": "1"}, compile=True)
    assert_sliced(result)
    assert gap(result, from_transformers(model)) <= 0.1


@pytest.mark.parametrize(
    ("kind", "sizes", "job", "precision"),
    [
        ("llama", {}, {"alter": "inc"}, "fp8 (INC)"),
        ("deepseek_v3", MLA, {"engine": {"kv_cache_dtype": "fp8_inc"}}, "fp8"),
    ],
)
def test_fp8_matches_slicing_off(run, tmp_path, kind, sizes, job, precision):
    save_model(tmp_path, kind, **sizes)
    sliced = run(tmp_path, **job)
    assert_sliced(sliced)
    assert f"layers in {precision} slice" in sliced["log"]
    assert all("float8" in tile for tile in sliced["rounds"][0]["tiles"])
    assert gap(sliced, run(tmp_path, environ=OFF, **job)) <= 0.15


def test_a_chunked_layer_keeps_its_mask_beside_a_sliced_one(run, tmp_path):
    save_model(tmp_path, "llama")
    sliced = run(tmp_path, alter="chunked")
    assert_sliced(sliced)
    assert sliced["log"].count("chunked attention has its own mask") == 1
    assert [1024, 3072] in sliced["rounds"][0]["full_masks"]
    assert gap(sliced, run(tmp_path, environ=OFF, alter="chunked")) <= 0.1


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"card": {"row_mask": "ignored"}}, "SELF-TEST FAILED"),
        ({"environ": {"VLLM_MERGED_PREFILL": "1"}}, "unsliced on Gaudi: merged prefill"),
    ],
)
def test_an_engine_that_cannot_slice_serves_unsliced(run, tmp_path, job, words):
    model = save_model(tmp_path, "llama")
    result = run(tmp_path, **job)
    assert result["log"].count(words) == 1
    assert all(done["full_masks"] and not done["tiles"] for done in result["rounds"])
    assert gap(result, from_transformers(model)) <= 0.1
