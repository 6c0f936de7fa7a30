"""A tiny model in the engine on a compact cache, judged by Transformers on the same codes."""

import pytest
import torch
from safetensors.torch import save_model

from tests import tiny_model
from tests.backends.cpu.engine import generate
from tests.ops.test_compact import through
from tests.tiny_model import next_token_logprobs, random_prompt
from vllm_kvslice import backends

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(
        backends.vllm_release() < backends.COMPACT_VLLM, reason="vLLM has no hook for a cache type"
    ),
]

GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "ignore_eos": True}
LONG = random_prompt(1900, seed=0)
BATCHES = {
    "chunked": [(LONG, GREEDY | {"prompt_logprobs": 0})],
    "cached": [(LONG + random_prompt(77, seed=2), GREEDY)],
    "crowded": [(random_prompt(120, seed), GREEDY) for seed in range(3, 33)],
}


def compress(model, name, layers):
    def rounding(layer, q, k, v):
        if layer in layers:
            stored = through(name, k[0].transpose(0, 1), v[0].transpose(0, 1))
            k, v = (each.transpose(0, 1)[None] for each in stored)
        return q, k, v

    tiny_model.round_attention(model, rounding)


def distance(model, batch, replies):
    """The mean over all the logprobs that the engine gave."""
    differences = []
    for (prompt, _), reply in zip(BATCHES[batch], replies[batch], strict=True):
        every = prompt + reply["tokens"]
        found = torch.tensor((reply["prompt_logprobs"] or []) + reply["logprobs"])
        expected = next_token_logprobs(model, every[:-1])[torch.arange(len(every) - 1), every[1:]]
        differences.append((found - expected[-len(found) :]).abs())
    return torch.cat(differences).mean()


@pytest.mark.parametrize(
    ("name", "flags", "spoiled"),
    [
        ("kvslice_int8", {"tensor_parallel_size": 2}, 0),
        ("kvslice_k8v4", {"pipeline_parallel_size": 2}, 1),
    ],
)
def test_the_engine_attends_to_what_the_format_stores(name, flags, spoiled, tmp_path):
    """One layer has huge keys, in a head that only the second worker holds. It keeps 16 bits."""
    model, layers = tiny_model.save(tmp_path, head_size=64), {1 - spoiled}
    tiny_model.enlarge_key_channels(model.model.layers[spoiled].self_attn, [67, 99], 128)
    save_model(model, tmp_path / "model.safetensors", {"format": "pt"})
    engine = {"model": str(tmp_path), "dtype": "float32", "kv_cache_dtype": name, **flags}
    engine |= {"max_model_len": 2048, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 48}
    replies, paths = generate(tmp_path, engine, BATCHES, {"VLLM_BUCKETING_STRATEGY": "pad"})
    assert name in paths.active and "slice" in paths.ran
    assert replies["cached"][0]["cached"] and replies["preemptions"]

    uncompressed = {batch: distance(model, batch, replies) for batch in BATCHES}
    compress(model, name, layers)
    for batch in BATCHES:  # Not 0, since float32's rounding now and then changes a code.
        assert distance(model, batch, replies) < uncompressed[batch] / 10
