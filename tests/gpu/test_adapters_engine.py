"""Our paths on Triton, FlashInfer and the multimodal composite, in the real engine."""

import pytest

from tests.gpu.generate import NEW_TOKENS
from tests.gpu.runs import ADAPTERS
from vllm_kvslice import metrics

pytestmark = pytest.mark.gpu
OURS = [name for name in ADAPTERS if not name.endswith("stock")]


@pytest.mark.parametrize("name", OURS)
def test_logprobs_are_as_near_float32_as_stocks(engines, name):
    assert engines.is_as_exact_as_stock(name)


@pytest.mark.parametrize("name", OURS)
def test_the_write_and_the_decodes_are_ours(engines, name):
    result = engines.result(name)
    assert engines.layers(name, "write") == engines.layers(name, "decode") == 3
    assert engines.ran(name, "write_tokens") and not engines.ran(name, "reshape_and_cache")
    assert engines.ran(name, "attend_paged") and engines.ran(name, "plan_step")
    assert engines.tokens(name) == result["scheduled_tokens"]
    assert engines.tokens(name, path="decode") > len(result["tokens"]) * NEW_TOKENS / 2
    assert engines.tokens(name, path="stock") > 0
    assert engines.tokens(name, reason="unknown_feature") == 0


@pytest.mark.parametrize("name", OURS)
def test_start_up_timed_both_kernels(engines, name):
    times = engines.result(name)["metrics at start"][metrics.DECODE_STEP]
    assert len({labels["kernel"] for labels, seconds in times if seconds > 0}) == 2


@pytest.mark.parametrize("name", [name for name in OURS if name.endswith("ngram")])
def test_drafts_were_verified(engines, name):
    assert engines.result(name)["drafted_tokens"] > NEW_TOKENS


@pytest.mark.parametrize("name", [name for name in OURS if name.endswith("crowd")])
def test_a_crowd_reads_its_prefixes_once(engines, name):
    assert engines.keys(name, "read") < engines.keys(name, "attended") / 2


@pytest.mark.parametrize("name", [name for name in OURS if name.startswith("composite")])
def test_steps_with_an_image_are_left_to_vllm(engines, name):
    assert "because their step holds an image's tokens" in engines.log(name)
