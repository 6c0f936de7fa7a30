"""Each cache's mean KL divergence from the float32 model, in the real engine on the CPU.

    python -m tests.backends.cpu.divergence MODEL GSM8K_TEST_JSONL [TOKENS]

It is taken over the second half of the text. "Uneven" makes four channels of each key eight times
larger and those of each query as much smaller, which leaves the model's function as it is.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.processes import CPU
from vllm_kvslice.limits import COMPACT_BITS

SET_UPS = [*(("float32", name) for name in COMPACT_BITS), ("bfloat16", "auto")]


def make_uneven(model):
    size = model.config.head_dim
    factors = torch.ones(size)
    factors[[3, 20, size // 2 + 3, size // 2 + 20]] = 8  # RoPE mixes each with its partner.
    for layer in model.model.layers:
        for projection, power in ((layer.self_attn.k_proj, 1), (layer.self_attn.q_proj, -1)):
            projection.weight.data.view(-1, size, model.config.hidden_size).mul_(
                factors[:, None] ** power
            )


def served_logprobs(folder, tokens, dtype, cache_dtype):
    """For every position. vLLM's own prompt logprobs would be a Python object for each token."""
    from vllm import LLM, SamplingParams

    limits = {"max_model_len": len(tokens) + 1, "max_num_batched_tokens": 512, "max_num_seqs": 1}
    llm = LLM(folder, dtype=dtype, kv_cache_dtype=cache_dtype, skip_tokenizer_init=True, **limits)
    (model,), states = llm.apply_model(lambda model: model), []
    model.model.norm.register_forward_hook(lambda module, inputs, out: states.append(out[0]))
    llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1), use_tqdm=False)
    with torch.inference_mode():
        return model.compute_logits(torch.cat(states)[-len(tokens) :]).float().log_softmax(-1)


def main(name, problems, length="2048"):
    os.environ.update(CPU, VLLM_LOGGING_LEVEL="ERROR")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = map(json.loads, Path(problems).read_text().splitlines()[:100])
    text = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows)
    tokens = AutoTokenizer.from_pretrained(name).encode(text)[: int(length)]
    half = slice(len(tokens) // 2, None)
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            exact = model(torch.tensor([tokens])).logits[0, half].log_softmax(-1)
        make_uneven(model)
        model.save_pretrained(folder)
        del model
        for label, source in (("as published", name), ("uneven", folder)):
            for dtype, cache_dtype in SET_UPS:
                found = in_a_process(source, tokens, dtype, cache_dtype)[half]
                divergence = (exact.exp() * (exact - found)).sum(-1).mean()
                print(f"{name}, {label}, {dtype}, {cache_dtype}: {divergence:.2g}", flush=True)


def in_a_process(*arguments):
    """An engine does not give its memory back."""
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(served_logprobs, arguments).clone()


if __name__ == "__main__":
    main(*sys.argv[1:])
