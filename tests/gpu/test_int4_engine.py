"""kvslice_int4 in the real engine. test_compact_engine.py also checks these runs' logprobs."""

import pytest

from tests.gpu.generate import NEW_TOKENS, REPEATS
from tests.gpu.runs import TILED

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not TILED, reason="this vLLM is too old")]


def formats_of(engines, name):
    kinds = engines.result(name)["layers"]
    return {kind["cache_dtype"].removeprefix("kvslice_"): kind["count"] for kind in kinds}


@pytest.mark.parametrize("name", TILED)
def test_tiles_are_encoded_and_read_by_our_kernels(engines, name):
    for kernel in ("encode_tiles", "attend_int4", "gather_int4"):
        assert engines.ran(name, kernel), kernel
    if "skipping" not in name:
        assert engines.tokens(name) == engines.result(name)["scheduled_tokens"]
        assert engines.tokens(name, path="stock") == 0
        assert not engines.ran(name, "reshape_and_cache")


@pytest.mark.parametrize("name", TILED)
def test_the_engine_makes_the_formats_own_errors(engines, name):
    """bfloat16 changes some codes, which gives 0.35 to 0.5. Unrelated errors would give 1.4."""
    apart, stock = engines.distance_from_the_format(name), engines.error(f"{name.split()[0]} stock")
    alone = engines.error_of_the_format(name)
    print(f"{name}: {apart.mean() / alone.mean():.2f} of the format's error")
    assert apart.mean() < (0.7 * alone.mean()).hypot(1.1 * stock.mean())


@pytest.mark.parametrize("name", ["llama int4", "qwen3 int4"])
def test_the_write_is_fused(engines, name):
    assert engines.layers(name, "fusion") == 3 and engines.ran(name, "rope_write")


def test_a_small_workspace_merges_and_sleep_drops_the_prefixes(engines):
    assert engines.ran("llama int4", "merge_rows")
    assert engines.result("llama int4")["cached_tokens"] == 3000 // 64 * 64  # within one batch


def test_one_engine_has_the_cache_of_plain_vllm_serve(engines):
    assert engines.result("plain int4 unsized")["extensible_cache"]


def test_a_hit_is_as_long_as_the_tiles_allow(engines):
    assert engines.result("qwen3 int4")["cached_tokens"] == 3000 // 64 * 64 + 4800


def test_a_hybrid_model_keeps_the_prefix_hits_of_stock(engines):
    ours, stock = (engines.result(f"hybrid {name}")["cached_tokens"] for name in ("int4", "stock"))
    assert ours >= stock > 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma int4", {"int4": 2, "int8": 2}),
        ("plain int4 draft", {"int4": 3, "int8": 3}),
        ("hybrid int4 mtp", {"int4": 2, "int8": 1}),
        ("plain int4 skipping", {"int4": 2, "auto": 1}),
    ],
)
def test_each_layer_has_the_format_that_suits_it(engines, name, expected):
    assert formats_of(engines, name) == expected


@pytest.mark.parametrize("name", [x for x in TILED if "speculative_config" in TILED[x][2]])
def test_drafts_were_verified(engines, name):
    assert engines.result(name)["drafted_tokens"] > NEW_TOKENS


def test_a_wholly_offloaded_prompt_resumes_at_its_last_token(engines):
    prompt, steps = tuple(REPEATS[1][0]), engines.result("plain int4 offloading")["steps"]
    starts = [own[0][1] for tokens, own in steps.items() if tokens[:-NEW_TOKENS] == prompt]
    assert len(prompt) - 1 in starts


def test_a_crowd_hits_within_a_step_and_reads_its_prefixes_once(engines):
    firsts = [steps[0] for steps in engines.result("crowd int4")["steps"].values()]
    first_step = min(firsts)[0]
    assert any(number == first_step and start for number, start, *_ in firsts)
    assert engines.keys("crowd int4", "read") < engines.keys("crowd int4", "attended") / 2


def test_a_small_cache_preempts(engines):
    assert engines.result("crowd int4 tight")["preemptions"]
