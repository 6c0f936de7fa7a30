"""A tiny model in the engine on kvslice_int4, judged by Transformers on the same codes.

Its full attention is its last layer, so a token's logprobs depend on no other token's boundary.
"""

from unittest import mock

import pytest
import torch

from tests import recent_tokens, tiny_model
from tests.backends.cpu.engine import generate
from tests.backends.cpu.test_compact import GREEDY, compress
from tests.tiny_model import next_token_logprobs, random_prompt
from vllm_kvslice import backends, formats
from vllm_kvslice.backends import recent

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(backends.vllm_release() < recent.OLDEST_VLLM, reason="this vLLM is too old"),
]

BLOCK = 128
LONG, PREFIX = random_prompt(1300, seed=0), random_prompt(300, seed=1)
BATCHES = {
    # A step is much longer than the recent tokens, and ends inside a tile.
    "chunked": [(LONG, GREEDY | {"prompt_logprobs": 0})],
    "cached": [(LONG[:1281], GREEDY), (LONG[:700] + random_prompt(77, seed=2), GREEDY)],
    "same step": [(PREFIX + random_prompt(5, seed), GREEDY) for seed in (3, 4, 5)],
    # These decode across the edges of tiles, in blocks that others have freed.
    "crowded": [
        (random_prompt(100 + seed, seed), GREEDY | {"max_tokens": 60}) for seed in range(12)
    ],
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    model = tiny_model.save(folder, 64, ("sliding_attention", "full_attention"))
    engine = {"model": str(folder), "dtype": "float32", "kv_cache_dtype": formats.INT4.name}
    engine |= {"max_model_len": 1400, "max_num_batched_tokens": 500, "num_gpu_blocks_override": 64}
    engine |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    replies, paths = generate(folder, engine, BATCHES, {})
    assert formats.INT4.name in paths.active
    compress(model, recent.SUBSTITUTE.name, {0})
    return model, replies


def distance(model, batch, replies, boundaries):
    """Return the mean difference from the engine's logprobs, for the request that has the most."""
    from transformers import AttentionInterface

    means, windowed = [], AttentionInterface()["rounded"]
    for (prompt, _), reply in zip(BATCHES[batch], replies[batch], strict=True):

        def attention(module, q, k, v, mask, scaling, steps=reply["steps"], **options):
            if module.layer_idx == 0:
                return windowed(module, q, k, v, mask, scaling, **options)
            out = recent_tokens.attention(q[0], k[0], v[0], scaling, boundaries(steps))
            return out.transpose(0, 1)[None], None

        every = prompt + reply["tokens"]
        found = torch.tensor((reply["prompt_logprobs"] or []) + reply["logprobs"])
        with mock.patch.dict(AttentionInterface._global_mapping, rounded=attention):
            rows = next_token_logprobs(model, every[:-1])
        expected = rows[torch.arange(len(rows)), every[1:]]
        means.append((found - expected[-len(found) :]).abs().mean())
    return max(means)


@pytest.mark.parametrize("batch", BATCHES)
def test_each_key_is_read_from_the_right_cache(served, batch):
    model, replies = served
    without_codes = distance(model, batch, replies, lambda steps: {})
    assert distance(model, batch, replies, recent_tokens.boundaries) < without_codes / 10


def test_a_hit_is_as_long_as_the_blocks_allow_and_nothing_is_computed_again(served):
    _, replies = served
    assert replies["cached"][0]["cached"] == 1280
    for reply in replies["cached"] + replies["same step"]:
        starts, ends = zip(*((start, end) for _, start, end, _ in reply["steps"]), strict=True)
        assert starts == (reply["cached"], *ends[:-1])


def test_a_hit_reads_the_tiles_that_another_request_finishes_in_the_same_step(served):
    first_steps = [reply["steps"][0][:2] for reply in served[1]["same step"]]
    number = first_steps[0][0]
    assert first_steps == [(number, 0), (number, 2 * BLOCK), (number, 2 * BLOCK)]


def test_requests_were_preempted_and_resumed_from_their_tiles(served):
    resumed = [s for x in served[1]["crowded"] for s in x["steps"][1:] if s[3]]
    assert served[1]["preemptions"] and resumed


def test_neither_the_recent_tokens_nor_a_window_pad_the_tiles(served):
    page = BLOCK * formats.INT4.token_bytes(64)
    assert sorted(served[1]["pages"]) == [(BLOCK // 4, page), (BLOCK // 2, page), (BLOCK, page)]
