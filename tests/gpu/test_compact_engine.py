"""The compact caches in the real engine."""

import pytest

from tests.gpu.generate import NEW_TOKENS
from tests.gpu.runs import COMPACT, TILED

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not COMPACT, reason="this vLLM lacks the hook")]
OURS = [name for name in COMPACT if not name.endswith("stock")]


@pytest.mark.parametrize("name", [*OURS, *TILED])
def test_the_engine_adds_no_error_to_that_of_bfloat16_and_of_the_format(engines, name):
    """These models' sharp attention makes even 8 bits cost more than bfloat16 does."""
    ours, stock = engines.error(name), engines.error(f"{name.split()[0]} stock")
    alone = engines.error_of_the_format(name)
    print(f"{name}: {ours.mean():.4f}; stock {stock.mean():.4f}; the format {alone.mean():.4f}")
    assert ours.mean() < 1.1 * stock.mean().hypot(alone.mean())
    assert ours.max() < 1.3 * stock.max().hypot(alone.max())


@pytest.mark.parametrize("name", [name for name in OURS if "skipping" not in name])
def test_every_token_is_ours(engines, name):
    assert engines.ran(name, "attend_paged") and engines.ran(name, "gather_compact")
    assert engines.ran(name, "write_compact") or engines.ran(name, "rope_write")
    assert not engines.ran(name, "reshape_and_cache") and not engines.ran(name, "write_tokens")
    assert engines.tokens(name) == engines.result(name)["scheduled_tokens"]
    assert engines.tokens(name, path="stock") == 0


@pytest.mark.parametrize("name", ["llama int8", "qwen3 int8"])
def test_the_write_is_fused_without_a_variable(engines, name):
    assert engines.layers(name, "fusion") == 3 and not engines.ran(name, "write_compact")


def test_a_small_cache_preempts_and_a_small_workspace_merges(engines):
    assert engines.result("llama int8")["preemptions"] and engines.ran("llama int8", "merge_rows")


@pytest.mark.parametrize("name", ["plain int8 draft", "plain int8 ngram"])
def test_drafts_were_verified(engines, name):
    assert engines.result(name)["drafted_tokens"] > NEW_TOKENS


def test_offloaded_blocks_come_back(engines):
    assert engines.result("plain int8 offloading")["cached_tokens"] > 3000


@pytest.mark.parametrize("name", ["hybrid int8", "hybrid int8 skipping"])
def test_a_hybrid_model_keeps_the_prefix_hits_of_stock(engines, name):
    assert (
        engines.result(name)["cached_tokens"] >= engines.result("hybrid stock")["cached_tokens"] > 0
    )


@pytest.mark.parametrize("name", ["gemma int8 skipping", "hybrid int8 skipping"])
def test_unequal_pages_are_packed(engines, name):
    assert "Using BLHNC KV cache layout" in engines.log(name)


def test_a_layer_with_huge_keys_costs_no_accuracy(engines):
    name = "llama int8 skipping by itself"
    assert "keep 16 bits, as with --kv-cache-dtype-skip-layers 1" in engines.log(name)
    assert engines.error(name).mean() < 1.1 * engines.error("llama int8").mean()
    assert "holds every layer's keys" in engines.log("llama int8")


@pytest.mark.parametrize("name", ["plain int8 skipping", "llama int8 skipping by itself"])
def test_a_skipped_layer_keeps_16_bits(engines, name):
    kinds = engines.result(name)["layers"]
    assert {kind.get("compact"): kind["count"] for kind in kinds} == {"kvslice_int8": 2, None: 1}


@pytest.mark.parametrize("name", ["crowd int8", "crowd k8v4"])
def test_a_crowd_reads_its_prefixes_once(engines, name):
    assert engines.keys(name, "read") < engines.keys(name, "attended") / 2
