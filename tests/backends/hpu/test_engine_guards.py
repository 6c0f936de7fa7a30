"""The real engine where it must not slice, and where vllm-gaudi differs."""

import math

import pytest

from tests.backends.hpu.engines import (
    MLA,
    NEEDS_VLLM_GAUDI,
    OFF,
    assert_sliced,
    from_transformers,
    gap,
    run,
    save_model,
)

pytestmark = NEEDS_VLLM_GAUDI

SLIDING, FULL = "sliding_attention", "full_attention"
SMALL_LIMIT = 2**21  # bytes of mask: a query of 1,024 reaches it on any context


def test_a_step_with_an_image_keeps_vllm_gaudis_mask(tmp_path):
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    causal = from_transformers(save_model(tmp_path, "ministral", sliding_window=300, **layers))
    ours, off = run(tmp_path, later=["image"]), run(tmp_path, later=["image"], environ=OFF)
    assert ours["log"].count("sets `image_seg_ids` stays unsliced") == 1
    assert ours["counted"] == {"no_context": 1024, "slice": 2048, "unknown_image_seg_ids": 352}
    assert gap(ours, off) <= 0.1 < 0.2 < gap(off, causal)


def test_a_model_with_its_own_mask_is_never_sliced(tmp_path):
    save_model(tmp_path, "llama", is_mm_prefix_lm=True)
    result = run(tmp_path, tokens=3)
    assert "the model has a mask of its own" in result["log"] and not result["rounds"][0]["tiles"]
    assert result["counted"] == {"own_mask": 3424, "not_sliced": 4}


def test_a_caller_that_measures_the_mask_still_slices(tmp_path):
    model = save_model(tmp_path, "llama")
    result = run(
        tmp_path, later=["measures the mask"], environ={"VLLM_HPU_FSDPA_Q_TILE_ENABLE": "1"}
    )
    assert_sliced(result)
    assert gap(result, from_transformers(model)) <= 0.1


def test_a_caller_that_needs_a_real_mask_fails_the_self_test_and_no_request(tmp_path):
    model = save_model(tmp_path, "llama")
    result = run(tmp_path, later=["copies the mask"])
    assert "SELF-TEST FAILED" in result["log"] and "no attribute 'contiguous'" in result["log"]
    assert result["counted"] == {"self_test": 3424}
    assert gap(result, from_transformers(model)) <= 0.1


def test_the_stand_in_gives_nan_at_its_limit_unless_the_call_is_cut(tmp_path):
    save_model(tmp_path, "llama")
    result = run(tmp_path, environ=OFF, card={"max_mask_bytes": SMALL_LIMIT})
    assert not any(map(math.isfinite, result["rounds"][0]["logprobs"][0].values()))


@pytest.mark.parametrize(
    ("kind", "sizes", "job"),
    [
        ("llama", {}, {"compile": True, "environ": {"VLLM_T_COMPILE_FULLGRAPH": "1"}}),
        ("deepseek_v3", MLA, {}),
        ("mistral", {"sliding_window": 700}, {}),
    ],
)
def test_the_fallback_is_right_where_a_mask_is_too_large(tmp_path, kind, sizes, job):
    model = save_model(tmp_path, kind, **sizes)
    card = {"max_mask_bytes": SMALL_LIMIT, "factor_varies": True}
    result = run(tmp_path, card=card, cut_at=SMALL_LIMIT, **job)
    assert "SELF-TEST FAILED" in result["log"] and "by query rows" in result["log"]
    assert gap(result, from_transformers(model)) <= 0.1
