"""The real engine where it must not slice, where vllm-gaudi differs, and past a window."""

import math

import pytest

from tests import tiny_model
from tests.backends.hpu.engines import (
    LONG,
    MLA,
    NEEDS_VLLM_GAUDI,
    OFF,
    assert_sliced,
    by_token,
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
    ours, off = run(tmp_path, later="image"), run(tmp_path, later="image", environ=OFF)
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
    result = run(tmp_path, later="measures the mask", environ={"VLLM_HPU_FSDPA_Q_TILE_ENABLE": "1"})
    assert_sliced(result)
    assert gap(result, from_transformers(model)) <= 0.1


def test_a_caller_that_needs_a_real_mask_fails_the_self_test_and_no_request(tmp_path):
    model = save_model(tmp_path, "llama")
    result = run(tmp_path, later="copies the mask")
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


def decode_gaps(model, result):
    """For each decoded token, how far its logprobs are from Transformers' on the same tokens."""
    (done,) = result["rounds"]
    rows = tiny_model.next_token_logprobs(model, LONG + done["tokens"][0][:-1])[len(LONG) - 1 :]
    return [
        max(abs(by_token(row)[token] - logprob) for token, logprob in step.items())
        for step, row in zip(done["logprobs"], rows, strict=True)
    ]


def test_decodes_past_a_window_in_every_layer_are_wrong_and_warned_of(tmp_path):
    """The fault is vllm-gaudi's. Once a release mends it, this fails and the warning can go."""
    model = save_model(tmp_path, "mistral", sliding_window=300)
    for environ in ({}, OFF):
        result = run(tmp_path, [[LONG]], environ, tokens=4)
        prefill, *decodes = decode_gaps(model, result)
        assert prefill <= 0.1 and min(decodes) > 0.5
        assert result["log"].count("answers will be wrong past 300 tokens") == 1


def test_decodes_within_a_window_in_every_layer_are_right(tmp_path):
    model = save_model(tmp_path, "mistral", sliding_window=4096)
    result = run(tmp_path, [[LONG]], tokens=4)
    assert max(decode_gaps(model, result)) <= 0.1 and "will be wrong" not in result["log"]


def test_decodes_past_an_interleaved_window_are_right_at_the_end_of_a_block(tmp_path):
    """vllm-gaudi's decodes see whole blocks, so elsewhere their window is too short."""
    model = save_model(tmp_path, "ministral", sliding_window=256, layer_types=[FULL, SLIDING])
    result = run(tmp_path, [[LONG]], tokens=-len(LONG) % 128 + 2)
    prefill, *_, end_of_block, start_of_block = decode_gaps(model, result)
    assert max(prefill, end_of_block) <= 0.1 < start_of_block
    assert "will be wrong" not in result["log"]
