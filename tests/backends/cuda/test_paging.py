"""A compact cache keeps its saving and its prefix hits under vLLM's real planning and scheduler."""

import json

import pytest

from tests.explain.families import FAMILIES, family
from tests.processes import run_python
from vllm_kvslice import backends, settings
from vllm_kvslice.explain import mocked

IS_NEWEST = backends.vllm_release() == backends.NEWEST_VLLM
pytestmark = pytest.mark.skipif(
    backends.vllm_release() < backends.COMPACT_VLLM, reason="this vLLM has no compact caches"
)

# These have the cache of Qwen3.5-4B, gpt-oss and Gemma 4, in fewer layers.
HYBRID = family("Qwen3_5ForCausalLM", "qwen3_5_text", 16, 4, 256, num_hidden_layers=16)
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mtp_num_hidden_layers": 1}
ALTERNATING = {"num_hidden_layers": 12, "layer_types": ["sliding_attention", "full_attention"] * 6}
GPT_OSS = FAMILIES["gpt-oss"] | ALTERNATING
GEMMA = FAMILIES.get("Gemma 4, text only", {}) | {"num_hidden_layers": 6}
GEMMA["layer_types"] = ["sliding_attention"] * 5 + ["full_attention"]
WINDOW = family("MistralForCausalLM", "mistral", 8, 8, 128, sliding_window=512, num_hidden_layers=4)
DENSE = family("Qwen3ForCausalLM", "qwen3", 32, 8, 128, num_hidden_layers=12)
SHARING = GEMMA | {"num_kv_shared_layers": 2, "global_head_dim": 256}
SHARING["layer_types"] = ["sliding_attention", "full_attention", "full_attention"] * 2

INT8, K8V4, INT4 = (["--kv-cache-dtype", f"kvslice_{name}"] for name in ("int8", "k8v4", "int4"))
SKIPPING = [*INT8, "--kv-cache-dtype-skip-layers"]
OFFLOADING = ["--kv-offloading-size", "1"]
STAGES = ["--pipeline-parallel-size", "2"]
SKIPPED_IN_A_STAGE = {"dense": ["1", "0", "0 1"], "hybrid": ["7", "3"]}
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 1})]
# A number is the length of a prefix that all requests share.
LOADS = ["6144", "500", "1000", "5000", "forest", "conversation"]


def case(model, flags=(), loads=(), **environment):
    return model, ["--max-num-batched-tokens", "2048", *flags], loads, environment


CASES = {
    "hybrid": case(HYBRID, [], LOADS),
    "hybrid int8": case(HYBRID, INT8, LOADS),
    "hybrid k8v4": case(HYBRID, K8V4, LOADS),
    "hybrid skipping": case(HYBRID, [*SKIPPING, "3"], LOADS),
    "hybrid offloading": case(HYBRID, INT8 + OFFLOADING),
    "hybrid unit": case(HYBRID, [*INT8, "--prefix-match-unit", "96"]),
    "hybrid block": case(HYBRID, [*INT8, "--block-size", "576"]),
    "hybrid uncached": case(HYBRID, [*INT8, "--no-enable-prefix-caching"]),
    "drafted": case(HYBRID, MTP, LOADS[:1]),
    "drafted int8": case(HYBRID, INT8 + MTP, LOADS[:1]),
    "gpt-oss": case(GPT_OSS),
    "gpt-oss int8": case(GPT_OSS, INT8),
    "gpt-oss skipping": case(GPT_OSS, [*SKIPPING, "0", "11"]),
    "gpt-oss windows": case(GPT_OSS, [*SKIPPING, "sliding_window"]),
    "gpt-oss offloading": case(GPT_OSS, [*OFFLOADING, *SKIPPING, "0", "11"]),
    "gpt-oss layout": case(GPT_OSS, [*SKIPPING, "0", "11"], VLLM_KV_CACHE_LAYOUT="LBHNC"),
    "window": case(WINDOW),
    "window skipping": case(WINDOW, [*SKIPPING, "0"]),
    # A pipeline stage may start with a 16-bit layer, or have no other kind.
    **{
        f"{name} stage {skipped}": case(model, [*K8V4, *STAGES, SKIPPING[-1], *skipped.split()])
        for name, model in (("dense", DENSE | {"num_hidden_layers": 2}), ("hybrid", HYBRID))
        for skipped in SKIPPED_IN_A_STAGE[name]
    },
    "gemma": case(GEMMA),
    "gemma skipping": case(GEMMA, [*SKIPPING, "5"]),
}
WITH_RECENT_TOKENS = {
    "dense": case(DENSE, ["--block-size", "64"], LOADS[3:]),
    "dense int4": case(DENSE, INT4, LOADS[3:]),
    "dense int4 skipping": case(DENSE, [*INT4, SKIPPING[-1], "3"]),
    "dense int4 offloading": case(DENSE, INT4 + OFFLOADING),
    "hybrid int4": case(HYBRID, INT4, LOADS[3:]),
    "hybrid int4 unit": case(HYBRID, [*INT4, "--prefix-match-unit", "64"], ["forest"]),
    "drafted int4": case(HYBRID, INT4 + MTP, LOADS[:1]),
    "gpt-oss int4": case(GPT_OSS, INT4),
    "sharing int4": case(SHARING, INT4),
}
if IS_NEWEST:
    CASES |= WITH_RECENT_TOKENS
else:  # vLLM 0.35 fails an assertion of its own when it pads these pages.
    del CASES["gpt-oss offloading"], CASES["gpt-oss layout"]
    del CASES["gemma"], CASES["gemma skipping"]  # See families.py.


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    file = tmp_path_factory.mktemp("paging") / "job.json"
    file.write_text(json.dumps(CASES))
    environment = {"VLLM_CACHE_ROOT": str(file.parent), "HF_HUB_OFFLINE": "1"}
    environment |= mocked.ENVIRONMENT | dict.fromkeys(settings.VARIABLES, "")
    run_python(["-m", "tests.backends.cuda.paged_engine", file], environment)
    return json.loads(file.read_text())


def with_stock(results, name):
    return results[name], results[name.split()[0]]


@pytest.mark.parametrize("name", ["hybrid int8", "hybrid k8v4", "hybrid skipping", "drafted int8"])
def test_a_hybrid_model_computes_no_more_tokens_than_in_16_bits(results, name):
    ours, stock = with_stock(results, name)
    for load in CASES[name][2]:
        assert ours[load]["computed"] <= stock[load]["computed"], load
    assert ours["block_size"] > ours["prefix_hit_unit"] == stock["block_size"] == 320
    assert ours["groups"] <= stock["groups"]  # Each one costs the scheduler time.


@pytest.mark.skipif(not IS_NEWEST, reason="this vLLM does not tell where it saves a state")
@pytest.mark.parametrize("name", ["hybrid int8", "hybrid k8v4", "hybrid skipping"])
def test_a_hit_inside_a_block_reads_only_its_own_prefix(results, name):
    assert results[name]["forest"]["partial"] > 5
    assert results[name]["forest"]["wrong"] == 0


@pytest.mark.parametrize(
    ("name", "token_bytes"),
    [
        ("hybrid", 4 * 4 * 1024),
        ("hybrid int8", 4 * 4 * 520),
        ("hybrid k8v4", 4 * 4 * 392),
        ("hybrid skipping", 4 * (3 * 520 + 1024)),
        ("gpt-oss int8", 8 * 6 * 136),
        ("gpt-oss skipping", 8 * (5 * 136 + 256)),
        ("gpt-oss windows", 8 * 6 * 136),
    ],
)
def test_a_token_takes_its_formats_bytes_and_no_padding(results, name, token_bytes):
    assert results[name]["token_bytes"] == token_bytes
    assert results[name]["notes"] == []


@pytest.mark.parametrize("name", [name for name in CASES if "skipping" in name])
def test_the_saving_stays_beside_16_bit_layers(results, name):
    ours, stock = with_stock(results, name)
    assert ours["typical_padding"] < 0.1 * ours["typical_bytes"]
    assert ours["typical_bytes"] < 0.75 * stock["typical_bytes"]
    assert ours["prefix_hit_unit"] <= stock["prefix_hit_unit"]


@pytest.mark.parametrize(("model", "skipped"), SKIPPED_IN_A_STAGE.items())
def test_pipeline_stages_choose_one_block_whichever_layers_keep_16_bits(results, model, skipped):
    assert len({results[f"{model} stage {each}"]["settled"] for each in skipped}) == 1


def test_a_plan_does_not_make_a_layer_unknown_to_its_adapter(results):
    assert [name for name, result in results.items() if not result["is_written"]] == []


def test_layers_are_packed_only_where_their_pages_differ(results):
    packed = {name for name, result in results.items() if result["layout"] == "BLHNC"}
    expected = {"hybrid skipping", "gpt-oss skipping", "gpt-oss windows", "gemma skipping"}
    expected |= {"dense int4 skipping", "drafted int4", "sharing int4"}
    assert packed == expected & set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_no_two_layers_of_a_group_share_a_byte(results, name):
    assert results[name]["has_sound_views"]


@pytest.mark.parametrize(
    ("name", "unit"), [("hybrid unit", 96), ("hybrid block", 576), ("hybrid uncached", None)]
)
def test_the_users_flags_win(results, name, unit):
    assert results[name]["block_size"] == 576 and results[name]["notes"] == []
    assert unit in (None, results[name]["prefix_hit_unit"])


def test_offloaded_blocks_keep_their_size_and_the_coarser_hits_are_reported(results):
    result = results["hybrid offloading"]
    assert result["block_size"] == result["prefix_hit_unit"] == 576
    (note,) = result["notes"]
    assert "multiples of 576 tokens, against 320" in note and "without the KV connector" in note


@pytest.mark.skipif(not IS_NEWEST, reason="this vLLM cannot pad these pages")
@pytest.mark.parametrize(
    ("name", "cause"),
    [("gpt-oss offloading", "the KV connector"), ("gpt-oss layout", "VLLM_KV_CACHE_LAYOUT")],
)
def test_padding_that_must_stay_is_reported_with_a_better_choice(results, name, cause):
    ours, stock = with_stock(results, name)
    assert ours["token_bytes"] == stock["token_bytes"]
    note = ours["notes"][0]
    assert "holds 1.00x" in note and "not 1.6" in note and f"do without {cause}" in note


with_int4 = pytest.mark.skipif(not IS_NEWEST, reason="this vLLM is too old for kvslice_int4")


@with_int4
@pytest.mark.parametrize("name", ["dense int4", "hybrid int4", "drafted int4"])
def test_recent_tokens_cost_no_prefix_hit_and_one_group(results, name):
    ours, stock = with_stock(results, name)
    for load in CASES[name][2]:
        assert ours[load]["computed"] == stock[load]["computed"], load
    assert ours["groups"] <= stock["groups"] + 1 and ours["notes"] == []


@with_int4
@pytest.mark.parametrize("name", ["hybrid int4", "hybrid int4 unit"])
def test_a_hit_may_end_inside_a_block_of_tiles(results, name):
    assert results[name]["forest"]["partial"] > 5 and results[name]["forest"]["wrong"] == 0


@with_int4
@pytest.mark.parametrize("name", ["dense int4", "dense int4 offloading"])
@pytest.mark.parametrize(("tokens", "gain"), [(8192, 3.4), (32768, 3.6)])
def test_int4_holds_that_many_times_the_tokens(results, name, tokens, gain):
    ours, stock = (
        x["request_bytes"] + tokens * x["token_bytes"] for x in with_stock(results, name)
    )
    assert stock / ours > gain


@with_int4
@pytest.mark.parametrize(
    ("name", "formats", "token_bytes"),
    [
        ("gpt-oss int4", {"kvslice_int4": 6, "kvslice_int8": 6}, 6 * 8 * 70),
        ("drafted int4", {"kvslice_int4": 4, "kvslice_int8": 1}, None),
        ("sharing int4", {"kvslice_int4": 1, "kvslice_int8": 5}, None),
        ("dense int4 skipping", {"kvslice_int4": 11, "auto": 1}, 8 * (11 * 136 + 512)),
    ],
)
def test_other_layers_take_another_format_and_pad_no_tile(results, name, formats, token_bytes):
    assert results[name]["formats"] == formats
    assert token_bytes in (None, results[name]["token_bytes"])
