"""A tiny model in vLLM's engine on the CPU platform, judged by Transformers."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests import tiny_model
from tests.backends.cpu.engine import generate
from tests.test_metrics import samples
from tests.tiny_model import assert_agrees, next_token_logprobs, random_prompt
from vllm_kvslice import __version__, metrics
from vllm_kvslice.cli import main
from vllm_kvslice.explain import report

pytestmark = pytest.mark.vllm

GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True}
ENGINE = {"dtype": "float32", "max_model_len": 4096, "max_num_batched_tokens": 1536}
LONG = random_prompt(3300, seed=0)
SHORT = random_prompt(20, seed=1)
SEEDED = {"temperature": 1.5, "seed": 7, "max_tokens": 12, "ignore_eos": True}
DRAWS = 400
BATCHES = {
    "chunked": [(LONG, GREEDY | {"prompt_logprobs": 0})],
    "cached": [(LONG + random_prompt(77, seed=2), GREEDY)],
    "mixed": [
        (random_prompt(length, seed=length), GREEDY | {"max_tokens": 3 + length % 11})
        for length in (1, 50, 2020, 128, 129, 1700, 5)
    ],
    # Each grows into a second block, and the cache cannot hold them all.
    "crowded": [(random_prompt(120, seed), GREEDY | {"max_tokens": 12}) for seed in range(3, 33)],
    "seeded": [(SHORT, SEEDED)],
    "options": [
        (SHORT, GREEDY | {"allowed_token_ids": [11, 12]}),
        (SHORT, GREEDY | {"logit_bias": {33: 100}}),
        (SHORT, {"temperature": 0, "logit_bias": {0: 100}, "min_tokens": 3}),
        (SHORT, GREEDY | {"temperature": 1, "top_k": 1}),
        (SHORT, GREEDY | {"logit_bias": {33: 100, 34: 100}, "repetition_penalty": 100}),
        (SHORT, SEEDED),
        (SHORT, SEEDED | {"seed": 8}),
    ],
    "nucleus": [(SHORT, GREEDY | {"temperature": 1, "top_p": 1e-6})],
    "draws": [(SHORT, {"temperature": 0.7, "max_tokens": 1, "seed": n}) for n in range(DRAWS)],
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(folder=str(folder), model=tiny_model.save(folder))


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    engine = ENGINE | {"model": tiny.folder, "num_gpu_blocks_override": 64}
    # An empty CUDA_VISIBLE_DEVICES makes vLLM believe that Triton works.
    environment = {"VLLM_BUCKETING_STRATEGY": "pad", "CUDA_VISIBLE_DEVICES": ""}
    folder = tmp_path_factory.mktemp("job")
    replies, paths = generate(folder, engine, BATCHES, environment, explain=True)
    return SimpleNamespace(replies=replies, paths=paths)


def assert_batch_agrees(model, requests, replies):
    for (prompt, given), reply in zip(requests, replies, strict=True):
        assert len(reply["tokens"]) == given["max_tokens"]
        prompt_logprobs = reply["prompt_logprobs"] if "prompt_logprobs" in given else None
        assert_agrees(model, prompt, reply["tokens"], reply["logprobs"], prompt_logprobs)


@pytest.mark.parametrize("batch", ["chunked", "cached", "mixed", "crowded"])
def test_agrees_with_transformers(tiny, run, batch):
    assert_batch_agrees(tiny.model, BATCHES[batch], run.replies[batch])


def test_the_batches_met_slicing_the_prefix_cache_and_preemption(run):
    assert "Gaudi's padded shapes" in run.paths.active
    assert "slice" in run.paths.ran
    assert run.replies["cached"][0]["cached"] == len(LONG) // 128 * 128
    assert run.replies["preemptions"] > 0


def test_explain_agrees_with_the_engine(tiny, run, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_KVSLICE_CPU", "1")
    monkeypatch.setenv("VLLM_BUCKETING_STRATEGY", "pad")
    answer = run.replies["explained"]
    monkeypatch.setattr(report, "_ask", lambda *_: answer)
    assert main(["explain", tiny.folder, "--json"]) == 0
    layers = json.loads(capsys.readouterr().out)["layers"]
    facts = "count", "query_heads", "kv_heads", "head_size", "window", "backend"
    assert [[layer[name] for name in facts] for layer in layers] == run.replies["layers"]
    counted = samples(run.replies["metrics"])[metrics.ATTENTION_TOKENS]
    for path in ("decode", "slice"):
        assert {layer["paths"][path]["active"] for layer in layers} == {counted[path, ""] > 0}


def test_the_comparison_notices_a_wrong_block_far_back(tiny, run):
    (reply,) = run.replies["chunked"]
    damaged = LONG[:128] + LONG[:128] + LONG[256:]
    with pytest.raises(AssertionError):
        assert_agrees(tiny.model, damaged, reply["tokens"], reply["logprobs"])


def test_sampling_options(tiny, run):
    allowed, biased, held_back, top_one, penalised, seeded, reseeded = (
        reply["tokens"] for reply in run.replies["options"]
    )
    assert set(allowed) <= {11, 12}
    assert biased == [33] * 8
    assert len(held_back) == 4 and held_back.index(0) == 3
    assert sorted(penalised[:2]) == [33, 34] and penalised[2] not in (33, 34)
    assert seeded == run.replies["seeded"][0]["tokens"] != reseeded
    assert_agrees(tiny.model, SHORT, top_one, run.replies["options"][3]["logprobs"])
    assert run.replies["nucleus"][0]["tokens"] == top_one


def test_samples_follow_the_distribution(tiny, run):
    expected = (next_token_logprobs(tiny.model, SHORT)[-1] / 0.7).softmax(-1)
    drawn = torch.tensor([reply["tokens"][0] for reply in run.replies["draws"]])
    counts = drawn.bincount(minlength=len(expected))
    for token in expected.topk(5).indices:
        mean = DRAWS * expected[token]
        assert abs(counts[token] - mean) < 4 * mean.sqrt()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "environment"),
    [
        ("tensor_parallel_size", {"VLLM_BUCKETING_STRATEGY": "pad"}),
        ("pipeline_parallel_size", {"VLLM_HPU_FSDPA_SLICE_ENABLED": "1"}),
    ],
)
def test_two_workers(tiny, tmp_path, parallel, environment):
    batches = {name: BATCHES[name] for name in ("chunked", "mixed")}
    engine = ENGINE | {"model": tiny.folder, parallel: 2}
    replies, paths = generate(tmp_path, engine, batches, environment)
    assert "slice" in paths.ran
    for name, requests in batches.items():
        assert_batch_agrees(tiny.model, requests, replies[name])

    # Each token passes two layers and two ranks, and a pipeline warms up with a full batch.
    assert not any(value for _, value in replies["at start"][metrics.ATTENTION_TOKENS])
    served = samples(replies["metrics"])
    tokens = served[metrics.ATTENTION_TOKENS]
    sent = [len(prompt) + given["max_tokens"] - 1 for b in batches.values() for prompt, given in b]
    assert sum(tokens.values()) == sum(sent)
    assert len(LONG) - ENGINE["max_num_batched_tokens"] <= tokens["slice", ""] < sum(sent)
    assert served[metrics.INFO] == {("cpu", "slice", __version__): 1}
