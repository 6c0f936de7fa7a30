"""A real model behind plain `vllm serve`, sliced with Gaudi's padded plan."""

import pytest
import torch

from tests.processes import ROOT
from tests.tiny_model import assert_agrees
from vllm_kvslice.evaluation import logbook
from vllm_kvslice.servers.server import serve

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_long_prompt_gives_transformers_tokens_and_logprobs():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    arguments = ["--config", str(ROOT / "configs/serve/cpu.yaml")]
    arguments += ["--max-num-batched-tokens", "1280"]  # so that most of the prompt is sliced
    environment = {"VLLM_KVSLICE_CPU": "1", "VLLM_BUCKETING_STRATEGY": "pad"}
    with serve(MODEL, arguments, environment) as server:
        book = logbook.write(2700, depth=0.1, seed=0)
        prompt = AutoTokenizer.from_pretrained(MODEL).encode(f"{book.text} {book.answer_start}")
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        server.wait_until_ready()
        assert not server.paths().ran
        request = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "return_token_ids": True}
        reply = server.post("/v1/completions", request | {"logprobs": 0, "prompt_logprobs": 0})
        paths = server.paths()

    assert len(prompt) > 2500
    assert "Gaudi's padded shapes" in paths.active
    assert any("prefill: query 1280, context 1280, 7 tiles" in note for note in paths.notes)
    (choice,) = reply["choices"]
    rows = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    prompt_logprobs = [row[str(token)]["logprob"] for token, row in rows]
    logprobs = choice["logprobs"]["token_logprobs"]
    assert_agrees(model, prompt, choice["token_ids"], logprobs, prompt_logprobs)
    assert book.answer in choice["text"]
