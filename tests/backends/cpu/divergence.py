"""Each cache's mean KL divergence from the float32 model, in the real engine on the CPU.

    python -m tests.backends.cpu.divergence MODEL GSM8K_TEST_JSONL [TOKENS]

It is taken over the second half of the text. "Uneven" makes four channels of each key eight times
larger and those of each query as much smaller, which leaves the model's function as it is.
vLLM's own formats need a GPU, so their rounding is simulated in Transformers.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.processes import CPU
from tests.tiny_model import enlarge_key_channels, next_token_logprobs, round_attention
from vllm_kvslice import formats
from vllm_kvslice.backends import recent
from vllm_kvslice.ops.reference import encode

SET_UPS = [("float32", name) for name in formats.COMPACT] + [("bfloat16", "auto")]


def make_uneven(model, channels=(3, 20), factor=8, layers=None):
    size, heads = model.config.head_dim, model.config.num_key_value_heads
    rows = [half * size // 2 + channel for half in range(2 * heads) for channel in channels]
    for layer in layers or range(model.config.num_hidden_layers):
        enlarge_key_channels(model.model.layers[layer].self_attn, rows, factor)


def served_logprobs(folder, tokens, dtype, cache_dtype, step=512):
    """For every position. vLLM's own prompt logprobs would be a Python object for each token."""
    from vllm import LLM, SamplingParams

    if recent.keeps_recent_tokens(cache_dtype):  # A step reads its own tokens in 16 bits.
        step = min(step, 13)
    limits = {"max_model_len": len(tokens) + 1, "max_num_batched_tokens": step, "max_num_seqs": 1}
    llm = LLM(folder, dtype=dtype, kv_cache_dtype=cache_dtype, skip_tokenizer_init=True, **limits)
    (model,), states = llm.apply_model(lambda model: model), []
    model.register_forward_hook(lambda module, inputs, out: states.append(out))
    llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1), use_tqdm=False)
    with torch.inference_mode():
        return model.compute_logits(torch.cat(states)[-len(tokens) :]).float().log_softmax(-1)


def in_fp8(x):
    return encode(x, "fp8", scale=torch.ones(1)).view(torch.float8_e4m3fn).float()


def in_int8(x):
    step = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-6)
    return (x / step).round() * step


PEERS = {
    "fp8": lambda layer, q, k, v: (in_fp8(q), in_fp8(k), in_fp8(v)),
    "int8_per_token_head": lambda layer, q, k, v: (q, in_int8(k), in_int8(v)),
}


def main(name, problems, length="2048"):
    os.environ.update(CPU, VLLM_LOGGING_LEVEL="ERROR")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = map(json.loads, Path(problems).read_text().splitlines()[:100])
    text = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows)
    tokens = AutoTokenizer.from_pretrained(name).encode(text)[: int(length)]
    half = slice(len(tokens) // 2, None)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = next_token_logprobs(model, tokens)[half]

    def report(found, *labels):
        divergence = (exact.exp() * (exact - found[half])).sum(-1).mean()
        print(f"{name}, {', '.join(labels)}: {divergence:.2g}", flush=True)

    def report_peers(label):
        for peer, rounding in PEERS.items():
            round_attention(model, rounding)
            report(next_token_logprobs(model, tokens), label, "simulated", peer)

    report_peers("as published")
    make_uneven(model)
    report_peers("uneven")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = None  # The engines need its memory.
        for label, source in (("as published", name), ("uneven", folder)):
            for set_up in SET_UPS:
                report(in_a_process(source, tokens, *set_up), label, *set_up)


def in_a_process(*arguments):
    """An engine does not give its memory back."""
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(served_logprobs, arguments).clone()


if __name__ == "__main__":
    main(*sys.argv[1:])
