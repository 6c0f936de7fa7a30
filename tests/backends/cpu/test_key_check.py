"""Real models whose keys a compact format cannot hold, in the real engine."""

import re
import sys

import pytest
import torch

from tests.backends.cpu import divergence
from tests.processes import CPU, ROOT, run_python
from tests.tiny_model import next_token_logprobs
from vllm_kvslice import backends
from vllm_kvslice.backends import recent

PYTHIA, SMOLLM2 = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 256


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.skipif(backends.vllm_release() < recent.OLDEST_VLLM, reason="this vLLM is too old")
def test_only_the_spoiled_layers_keep_16_bits_and_the_model_stays_accurate(tmp_path):
    output = run_python(["-m", __name__, tmp_path], CPU)
    skipped = re.findall(r"keep 16 bits, as with --kv-cache-dtype-skip-layers (.*)", output)
    assert skipped == ["3 4 5 6 7 8 9 10 11", "1 10 16 24", "6 7 8 9 10 11"]
    pythia, smollm2, in_int4 = map(float, re.findall(r"divergence (\S+)", output))
    assert 0 < in_int4 < 0.02
    assert 0 < pythia < 0.02 and 0 < smollm2 < 0.0015


def _main(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    int8, int4 = ("kvslice_int8",), ("kvslice_int4", 64)
    for name, cache in ((PYTHIA, int8), (SMOLLM2, int8), (PYTHIA, int4)):
        tokens = AutoTokenizer.from_pretrained(name).encode((ROOT / "LICENSE").read_text())[:TOKENS]
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        exact = next_token_logprobs(model, tokens)
        if name == SMOLLM2:
            divergence.make_uneven(model, channels=[3], factor=160, layers=[1, 10, 16, 24])
            model.save_pretrained(name := folder)
        found = divergence.served_logprobs(name, tokens, "float32", *cache)
        print("divergence", float((exact.exp() * (exact - found)).sum(-1).mean()))


if __name__ == "__main__":
    _main(sys.argv[1])
