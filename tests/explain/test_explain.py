"""What vLLM's own selector and layers answer under a mocked GPU."""

import pytest

from scripts import support_table
from tests.explain.asking import TIMES, states
from tests.explain.families import FAMILIES
from tests.explain.questions import DRAFTS, GEMMA, IS_NEWEST, ONLINE_BITS

pytestmark = pytest.mark.vllm


def test_a_dense_model_on_hopper(answers):
    (layer,) = answers["fast"]
    shape = {"count": 2, "query_heads": 32, "kv_heads": 8, "head_size": 128, "window": None}
    assert shape.items() <= layer.items() and layer["backend"] == "FLASH_ATTN"
    assert states(layer) == {"write": True, "fusion": None, "decode": True, "slice": True}
    (default,) = answers["default"]
    assert states(default) == {"write": True, "fusion": False, "decode": False, "slice": False}
    assert states(default, "available") == states(layer)


def test_vllms_flags_decide(answers):
    (layer,) = answers["16 ranks"]
    assert (layer["query_heads"], layer["kv_heads"]) == (2, 1)
    assert answers["experts"][0]["kv_heads"] == 4
    assert answers["ampere"][0]["flash_attention"] == 2
    assert answers["ampere fp8"][0]["backend"] == answers["blackwell"][0]["backend"] == "FLASHINFER"
    assert "must be divisible by tensor parallel size (3)" in answers["3 ranks"]
    assert answers["bad flag"].endswith("unrecognized arguments: --no-such-flag")


@pytest.mark.parametrize(
    ("name", "path", "words"),
    [
        ("invariant", "fusion", "batch invariance"),
        ("eager", "fusion", "--enforce-eager"),
        ("hybrid", "fusion", "breakable CUDA graphs" if IS_NEWEST else "--enforce-eager"),
        ("windows", "slice", "a sliding window"),
        ("alibi", "decode", "ALiBi"),
        ("blackwell", "slice", "FlashInfer"),
    ],
)
def test_a_path_that_would_not_run_says_why(answers, name, path, words):
    verdict = answers[name][0]["paths"][path]
    assert verdict["active"] is verdict["available"] is False and words in verdict["reason"]


@pytest.mark.parametrize("name", ONLINE_BITS)
def test_weights_count_as_they_are_after_loading(answers, name):
    plain, found = answers["GLM-4.7", "H100"].engine, answers[name].engine
    (dense, expert), share = ONLINE_BITS[name], plain["expert_share"]
    expected = plain["layer_weights"] * (dense * (1 - share) + expert * share) / 8
    assert share > 0.25 and found["layer_weight_bytes"] == pytest.approx(expected, rel=0.002)
    assert found["fp8_share"] == pytest.approx(float(name == "fp8"), abs=0.002)
    assert found["weight_bytes"] - found["layer_weight_bytes"] == 2 * 2 * 1024 * 1024


def test_packed_weights_take_fewer_bytes_but_as_many_flops(answers):
    plain, found = answers["default"].engine, answers["awq"].engine
    assert found["layer_weights"] == pytest.approx(plain["layer_weights"], rel=1e-4)
    assert found["layer_weight_bytes"] == pytest.approx(plain["layer_weight_bytes"] / 4, rel=0.05)


def test_speculation_keeps_every_attention_path(answers):
    paths = answers["speculation"][0]["paths"]
    assert all(paths[path]["active"] for path in ("decode", "share", "slice"))


def test_each_kind_of_attention_layer_has_an_entry(answers):
    assert [(layer["count"], layer["window"]) for layer in answers["windows"]] == [
        (1, 1024),
        (1, None),
    ]
    assert [(layer["count"], layer["head_size"]) for layer in answers["hybrid"]] == [(1, 256)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_an_answer_with_one_ranks_heads(answers, name):
    whole, share = answers[name, "H100"], answers[name, "8 ranks"]
    assert isinstance(whole, list) and isinstance(share, list), (whole, share)
    assert whole[0]["query_heads"] == (share[0]["query_heads"] and share[0]["query_heads"] * 8)


def test_a_gpu_that_vllm_has_no_kernel_for_gets_vllms_reason(answers):
    assert answers["sparse on ampere"].startswith("vLLM cannot set up")
    assert "compute capability not supported" in answers["sparse on ampere"]
    if IS_NEWEST:
        assert "does not support compute capability 8.0" in answers["DeepSeek-V4", "A100"]


@pytest.mark.parametrize(
    "name", [(name, "H100") for name in ("Llama 3", "Qwen3", "gpt-oss")] + ["hybrid", *DRAFTS]
)
def test_no_ordinary_layer_is_refused_for_an_option_that_the_plugin_does_not_know(answers, name):
    for layer in answers[name]:
        for path in ("write", "decode", "share"):
            assert layer["paths"][path]["active"], layer["paths"][path]["reason"]


def test_a_config_without_a_tokenizer_keeps_its_images_unless_a_flag_turns_them_off(answers):
    with_images, text_only = (
        answers[f"{GEMMA}, {x}", "H100"] for x in ("with images", "text only")
    )
    assert with_images != text_only and answers["video only"] == with_images
    # vLLM 0.26 keeps the images' mask whatever the flags.
    expected = text_only if IS_NEWEST else with_images
    assert answers["language model only"] == answers["no media"] == expected
    if IS_NEWEST:
        assert (with_images[0]["backend"], text_only[0]["backend"]) == (
            "TRITON_FLASH_ATTN",
            "FLASH_ATTN",
        )


@pytest.mark.parametrize("name", ["fast", "default", "ampere", "blackwell", "invariant"])
def test_check_agrees(answers, name):
    (layer,) = answers[name]
    for path, verdict in layer["paths"].items():
        assert answers[f"check {name}"][path][0] == (verdict["active"] is not False)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("timed", "FlashAttention 3"),
        ("timed in fp8", f"FlashAttention {4 if IS_NEWEST else 3}"),
        ("timed on Triton", "Triton"),
    ],
)
def test_check_builds_this_releases_builder_for_the_speed_check(answers, name, backend):
    paths = answers[f"check {name}"]
    assert paths["plugin"][0], paths
    assert paths["decode"][2] == {"backend": backend} | TIMES, paths


@pytest.mark.skipif(not IS_NEWEST, reason="the table is for the newest vLLM")
def test_the_readme_has_the_same_answers(answers):
    (found,) = support_table.TABLE.findall(support_table.README.read_text())
    assert found == support_table.render(answers), "run python -m scripts.support_table"
