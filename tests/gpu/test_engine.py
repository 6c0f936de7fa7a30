"""The real engine, compiled and with CUDA graphs, with and without the plugin."""

import pytest

from tests.gpu.generate import BATCHES, NEW_TOKENS
from tests.gpu.runs import EXPLAINED, FIRST, SECOND
from vllm_kvslice import backends, metrics

pytestmark = pytest.mark.gpu
RUNS = FIRST | SECOND
AGAIN = [name for name in RUNS if name.endswith("again")]
ONCE = [name for name in RUNS if name not in AGAIN]
PROMPTS = [prompt for batch in BATCHES for prompt in batch]
DECODES = len(PROMPTS) * (NEW_TOKENS - 1)


@pytest.mark.parametrize("model", ["qwen3", "qwen3-fp8"])
def test_flash_is_identical_to_stock(engines, model):
    assert engines.are_identical(f"{model} flash", f"{model} stock")
    assert len({tuple(tokens) for tokens in engines.result(f"{model} flash")["tokens"]}) == 12


@pytest.mark.parametrize("name", ONCE)
def test_the_profile_shows_one_writer(engines, name):
    is_stock = name.endswith("stock")
    assert engines.ran(name, "reshape_and_cache") == is_stock
    assert engines.ran(name, "kvslice::") != is_stock
    assert ("kvslice: active on CUDA" in engines.log(name)) != is_stock


def test_the_comparisons_see_a_dropped_head(engines):
    assert not engines.are_identical("qwen3 broken", "qwen3 stock")
    assert not engines.is_as_exact_as_stock("qwen3 broken")
    assert engines.error("qwen3 broken").mean() > 2 * engines.error("qwen3-fp8 stock").mean()


@pytest.mark.parametrize(
    "name", [name for name in ONCE if not name.endswith(("stock", "flash", "broken"))]
)
def test_logprobs_are_as_near_float32_as_stocks(engines, name):
    assert engines.is_as_exact_as_stock(name)
    if not name.startswith("window"):  # vLLM keeps too little of a windowed prefix to reuse it.
        assert engines.result(name)["cached_tokens"] > 0


@pytest.mark.parametrize("name", [name for name in RUNS if name.endswith("fast")])
def test_the_fast_paths_ran(engines, name):
    assert "the write is fused in 3 of 3 layers" in engines.log(name)
    assert engines.ran(name, "rope_write") and not engines.ran(name, "write_tokens")
    slices = name != "window fast"
    assert ("first sliced prefill" in engines.log(name)) == slices
    assert engines.ran(name, "gather_tokens") == engines.ran(name, "merge_rows") == slices
    assert (engines.tokens(name, path="slice") > 0) == slices
    assert engines.ran(name, "attend_paged") and "attention is in use" in engines.log(name)
    assert engines.tokens(name, path="decode") > DECODES / 2


@pytest.mark.parametrize("name", [name for name in ONCE if not name.endswith("stock")])
def test_the_counters_hold_the_requests_tokens_and_no_start_up(engines, name):
    result = engines.result(name)
    assert result["metrics at start"][metrics.INFO][0][0]["device"] == "cuda"
    assert engines.tokens(name, "metrics at start") == 0
    assert engines.tokens(name, reason="other_backend") == 0
    assert engines.tokens(name, reason="unknown_feature") == 0
    assert engines.tokens(name) == result["scheduled_tokens"]
    if not result["preemptions"]:
        assert engines.tokens(name) >= sum(map(len, PROMPTS)) - result["cached_tokens"] + DECODES
    start_up = engines.log(name).partition("the engine has started")[0]
    assert "first sliced prefill" not in start_up and "attention is in use" not in start_up


def test_the_default_set_up_leaves_all_attention_to_vllm(engines):
    assert engines.tokens("qwen3 flash", reason="off") == engines.tokens("qwen3 flash") > 0
    assert not engines.result("qwen3 stock")["metrics"][metrics.INFO]


def test_one_engine_has_the_cache_of_plain_vllm_serve(engines):
    has_one = backends.vllm_release() >= (0, 34, 0)
    assert engines.result("qwen3 unsized fast")["extensible_cache"] == has_one


@pytest.mark.parametrize("name", EXPLAINED)
def test_explain_agrees_with_the_engine(engines, name):
    layers = engines.explained(name)
    assert layers == engines.result(name)["layers"]
    ran = {path: engines.tokens(name, path=path) > 0 for path in ("decode", "slice")}
    for path, has_run in (ran | {"fusion": engines.ran(name, "rope_write")}).items():
        assert any(layer["paths"][path]["active"] is not False for layer in layers) == has_run


def test_flash_attention_4_compiles_no_more_in_traffic_than_for_stock(engines):
    def in_traffic(name):
        at_start, at_end = engines.result(name)["flash_4_kernels"]
        print(name, at_start, at_end)
        assert (at_end > 0) == (backends.vllm_release() >= (0, 36, 0))
        return at_end - at_start

    assert in_traffic("qwen3-fp8 divided") <= in_traffic("qwen3-fp8 stock")


def test_the_default_chunk_size_merges_nothing(engines):
    assert engines.ran("llama unmerged", "gather_tokens")
    assert not engines.ran("llama unmerged", "merge_rows")


def test_graphs_that_serve_prefills_too_hold_vllms_attention(engines):
    assert not engines.ran("llama in full graphs", "attend_paged")
    assert engines.tokens("llama in full graphs", path="decode") == 0
    assert "vLLM attends in every step of up to 64 tokens" in engines.log("llama in full graphs")


def test_vllms_memory_profiling_counts_the_workspace(engines):
    stock, ours = (engines.result(f"wide {kind}")["profiled_bytes"] for kind in ("stock", "sliced"))
    assert ours - stock >= 2 * 2048 * 40 * 128 * 2  # The keys and values of one slice.


@pytest.mark.parametrize("name", ["qwen3 fast", "llama fast"])
def test_a_small_cache_preempted(engines, name):
    assert engines.result(name)["preemptions"] > 0


@pytest.mark.parametrize("name", AGAIN)
def test_a_shared_compile_cache_gives_each_its_own_graph(engines, name):
    first = name.removesuffix(" again")
    assert "Dynamo bytecode transform" not in engines.log(name)
    assert engines.are_identical(name, first)
    assert engines.ran(name, "rope_write") == ("fast" in name)
    assert ("fused in 3 of 3" in engines.log(name)) == ("fast" in name)
