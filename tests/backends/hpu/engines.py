"""Starts the real vllm-gaudi engine over the stand-in, and compares what it answers."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests import habana_standin, tiny_model  # noqa: F401  (the import skips beside a real card)
from tests.tiny_model import random_prompt

NEEDS_VLLM_GAUDI = [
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
MLA = {
    "num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": None, "kv_lora_rank": 64,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32, "head_dim": 32,
}  # fmt: skip
# Steps of 1,024 on contexts of 0, 1,024 and 2,048, then 228 on 3,072; then a prefix-cache hit.
LONG = random_prompt(3300, seed=0)
ROUNDS = [[LONG], [LONG[:2200] + random_prompt(100, seed=1)]]


def run(model, rounds=ROUNDS, environ=(), engine=(), starts=True, **job):
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 1024, "max_num_seqs": 4}
    engine = {"model": str(model), "num_gpu_blocks_override": 80, **limits, **dict(engine)}
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "job.json"), Path(folder, "result.json")
        files[0].write_text(json.dumps({"engine": engine, "rounds": rounds, "tokens": 1, **job}))
        process = subprocess.run(
            [sys.executable, "-m", "tests.backends.hpu.engine_run", *files],
            env={**os.environ, **ENVIRONMENT, **dict(environ)},
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert (process.returncode == 0) == starts, process.stdout[-6000:]
        if not starts:
            return {"log": process.stdout}
        return json.loads(files[1].read_text()) | {"log": process.stdout}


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
