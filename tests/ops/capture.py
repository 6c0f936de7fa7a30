"""Saves a real model's queries, keys and values, which have sinks and outliers, for a GPU test.

python -m tests.ops.capture HuggingFaceTB/SmolLM2-135M-Instruct FOLDER/smollm2.pt 3 11 19 27
KVSLICE_TEST_CAPTURES=FOLDER pytest tests/ops/test_int4_kernels.py -k real_model
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer

TOKENS, QUERIES = 1000, 48


def main(name, path, *layers):
    captured, last = [], max(map(int, layers))

    def attend(module, query, key, value, mask, scaling, **_):
        if str(module.layer_idx) in layers:
            tensors = query[:, :, -QUERIES:], key, value
            captured.append([x[0].transpose(0, 1).bfloat16().clone() for x in tensors])
        if module.layer_idx == last:
            torch.save(captured, path)
            sys.exit()
        out = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("capture", attend)
    ids = AutoTokenizer.from_pretrained(name).encode(Path(argparse.__file__).read_text()[:10000])
    model = AutoModel.from_pretrained(name, attn_implementation="capture")
    with torch.inference_mode():
        model(torch.tensor([ids[:TOKENS]]), use_cache=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
