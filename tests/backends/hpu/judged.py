"""Small models with each feature, run on scripts and judged by Transformers in float32."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from tests import tiny_model
from tests.backends.hpu import engines

WINDOW = 300
SLIDING, FULL = "sliding_attention", "full_attention"
_WINDOWED = {"sliding_window": WINDOW}
_GEMMA = {"query_pre_attn_scalar": 64, "final_logit_softcapping": None}
_INTERLEAVED = {**_WINDOWED, "layer_types": [SLIDING, FULL]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
# Its own YaRN factor makes the scores, and so fp8's error in them, larger than the plain model's.
_UNSCALED = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 8192}
_UNSCALED |= {"beta_fast": 32.0, "beta_slow": 1.0}
MODELS = {
    "plain": ("mistral", {"sliding_window": None}),
    "mistral": ("mistral", _WINDOWED),
    "interleaved": ("ministral", _INTERLEAVED),
    "gemma2": ("gemma2", {**_GEMMA, **_INTERLEAVED, "attn_logit_softcapping": 3.0}),
    "gpt-oss": ("gpt_oss", {**_EXPERTS, **_INTERLEAVED, "rope_parameters": _UNSCALED}),
}
SCRIPTS = [[t // 2 * 2 + i for t in tiny_model.random_prompt(1700, seed=i)] for i in (0, 1)]
# (script, length). Their decodes pass the window's length, the end of a block and, with the
# window's first key, the start of one. The second round hits the prefix cache and is chunked.
ROUNDS = [[(0, 410), (1, 500), (0, 285)], [(1, 1650), (0, 1130)]]
KINDS = {"first prefill", "context prefill", "decode"}
_folder = tempfile.TemporaryDirectory()


@cache
def saved(name):
    """The model's folder."""
    kind, sizes = MODELS[name]
    folder = Path(_folder.name, name)
    model = engines.save_model(folder, kind, **sizes)
    if kind == "gpt_oss":
        for layer in model.model.layers:
            layer.mlp.experts.down_proj.data.zero_()
            layer.self_attn.sinks.data = torch.tensor([4.0, 7.0, 5.0, 6.0])
        model.bfloat16().save_pretrained(folder)
    return folder


@cache
def reference(name, **changes):
    """Logprobs [script, position, token]. Only Transformers' eager attention has caps and sinks."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        saved(name), dtype=torch.float32, attn_implementation="eager", **changes
    )
    return torch.stack([tiny_model.next_token_logprobs(model, script) for script in SCRIPTS])


def run(name, environ=(), engine=(), alter=(), **job):
    alter = [*alter, "no experts"] if name == "gpt-oss" else list(alter)
    engine = {"max_model_len": 2048, "num_gpu_blocks_override": 40, **dict(engine)}
    with tempfile.NamedTemporaryFile() as records:
        job |= {"scripts": SCRIPTS, "tokens": 30, "records": records.name, "alter": alter}
        result = engines.run(saved(name), ROUNDS, environ, engine, **job)
        return result | {"records": torch.load(records.name)} if job.get("starts", True) else result


def errors(result, expected):
    """For each kind of step and each position, the worst error among the 20 likeliest tokens."""
    assert result["records"].keys() == KINDS
    found = {}
    for kind, (script, position, logprobs) in result["records"].items():
        best, tokens = expected[script, position].topk(20)
        found[kind] = (logprobs.gather(1, tokens) - best).abs().amax(1).nan_to_num(torch.inf)
    return found
