"""Decode attention and prefix sharing in the real engine, on many kinds of model and traffic."""

import pytest

from tests.gpu.generate import NEW_TOKENS
from tests.gpu.runs import DECODING
from vllm_kvslice.tools.device import has_flash_attention_3

pytestmark = pytest.mark.gpu
OURS = [name for name in DECODING if not name.endswith("stock")]


@pytest.mark.parametrize("name", OURS)
def test_logprobs_are_as_near_float32_as_stocks(engines, name):
    assert engines.is_as_exact_as_stock(name)


@pytest.mark.parametrize("name", OURS)
def test_every_decode_is_ours(engines, name):
    result = engines.result(name)
    assert engines.ran(name, "attend_paged") and engines.ran(name, "plan_step")
    assert engines.tokens(name) == result["scheduled_tokens"]
    short_prompts = engines.tokens(name, reason="behind_prefill")  # vLLM 0.26 sorts them last.
    assert engines.tokens(name, path="decode") + short_prompts >= result["short_query_tokens"]
    assert engines.tokens(name, path="decode") > len(result["tokens"]) * NEW_TOKENS / 2
    assert 0 < engines.keys(name, "read") <= engines.keys(name, "attended")
    assert not any(value for _, value in result["metrics at start"]["kvslice_kv_tokens_total"])


@pytest.mark.parametrize("name", ["plain ngram", "plain draft", "plain 15 drafts"])
def test_speculation_verifies_with_our_kernel_and_still_slices(engines, name):
    assert engines.result(name)["drafted_tokens"] > NEW_TOKENS
    assert engines.tokens(name, path="slice") > 0


def test_a_draft_that_is_the_model_itself_is_mostly_accepted(engines):
    """A draft step with a stale plan would still give the right text, only slower."""
    result = engines.result("plain draft")
    assert result["drafted_tokens"] < 1.2 * len(result["tokens"]) * NEW_TOKENS


def test_the_draft_models_layers_are_ours_too(engines):
    assert engines.result("plain draft")["decoding_layers"] == 6
    assert engines.layers("plain draft", "write") == engines.layers("plain draft", "decode") == 6


def test_requests_with_and_without_lora_meet_in_fused_layers(engines):
    result = engines.result("lora ours")
    assert set(result["has_lora"]) == {False, True} and result["cached_tokens"] > 0
    assert engines.ran("lora ours", "lora") and engines.ran("lora ours", "rope_write")
    # Without its LoRA a request would be far off, for stock too.
    assert engines.error("lora stock").max() < 4 * engines.error("plain stock").max()


def test_blocks_that_a_connector_reloads_are_attended_to(engines):
    assert engines.result("plain offloading")["cached_tokens"] > 3000
    assert engines.tokens("plain offloading", path="slice") > 0


def test_200_requests_at_once_read_their_prefixes_once(engines):
    assert engines.result("crowd ours")["most_requests"] >= 200
    assert engines.keys("crowd ours", "read") < engines.keys("crowd ours", "attended") / 4
    assert engines.keys("crowd unshared", "read") == engines.keys("crowd unshared", "attended")


def test_15_drafts_are_verified_in_full_graphs(engines):
    assert engines.ran("plain 15 drafts", "cudaGraphLaunch")
    assert engines.ran("plain 15 drafts", "attend_paged_in_pairs") == has_flash_attention_3()


def test_short_prefills_share_a_prefix_with_the_running_decodes(engines):
    result = engines.result("turns ours")
    assert result["mixed_steps"] >= 8
    assert engines.tokens("turns ours", path="decode") > result["short_query_tokens"] + 800
    assert engines.keys("turns ours", "read") < engines.keys("turns ours", "attended") / 4


@pytest.mark.skipif("gemma4 ours" not in DECODING, reason="this vLLM cannot read the model")
def test_heads_of_512_are_ours(engines):
    assert engines.layers("gemma4 ours", "decode") == 3 and engines.ran("gemma4 ours", "512>")


def test_sharing_outlasts_preemption_and_eviction(engines):
    tight = engines.result("crowd tight")
    assert tight["preemptions"] > 0 and tight["evictions"] > 0
    assert engines.keys("crowd tight", "read") < engines.keys("crowd tight", "attended") / 2
