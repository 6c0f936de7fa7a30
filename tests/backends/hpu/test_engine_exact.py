"""Windows, sinks and capped logits in the real vllm-gaudi engine, against Transformers."""

import re
from functools import cache

import pytest

from tests.backends.hpu import judged
from tests.backends.hpu.engines import NEEDS_VLLM_GAUDI, OFF
from tests.backends.hpu.judged import KINDS, WINDOW

pytestmark = NEEDS_VLLM_GAUDI

FEATURED = [name for name in judged.MODELS if name != "plain"]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SET_UPS = {
    "pad": {},
    "no variables": {"environ": {"VLLM_BUCKETING_STRATEGY": "exp"}},
    "unsliced batches": {"environ": OFF | {"VLLM_PROMPT_BS_BUCKET_MAX": "2"}},
    "sliced batches under lin": {
        "environ": {
            "VLLM_BUCKETING_STRATEGY": "lin",
            "VLLM_HPU_FSDPA_SLICE_ENABLED": "1",
            "VLLM_PROMPT_BS_BUCKET_MAX": "2",
        },
        "recycled_cache": True,
        "stale": 50.0,  # vllm-gaudi's decode adds its mask, so it would pass NaN on.
    },
    "contiguous": {
        "environ": {"VLLM_CONTIGUOUS_PA": "1"},
        "engine": {"enable_prefix_caching": False},
    },
    "fp8": {"alter": ["inc"]},
    # Under speculation, vllm-gaudi 0.26.0 crashes on a step that ends no prompt and has no decode.
    "speculation": {"engine": {"speculative_config": NGRAM, "max_num_batched_tokens": 2048}},
    "data parallelism": {"busier_rank": True},
    "merged prefill": {"environ": {"VLLM_MERGED_PREFILL": "1"}},
    "Gemma 4's blocks": {"alter": ["gemma4"]},
}
CASES = [
    *((name, set_up) for name in FEATURED for set_up in ("pad", "no variables")),
    *(("gpt-oss", set_up) for set_up in list(SET_UPS)[2:]),
    *(("mistral", set_up) for set_up in ("contiguous", "speculation", "data parallelism")),
    *(("gemma2", set_up) for set_up in ("unsliced batches", "fp8", "speculation")),
]
FEW_BUCKETS = {
    "VLLM_SKIP_WARMUP": "false",
    "VLLM_PROMPT_QUERY_BUCKET_MIN": "512",
    "VLLM_PROMPT_QUERY_BUCKET_STEP": "512",
    "VLLM_PROMPT_CTX_BUCKET_STEP": "4",
}


@cache
def served(name, set_up):
    return judged.run(name, **SET_UPS[set_up])


def distances(result, name, **changes):
    """The mean and the worst error of each kind of step."""
    errors = judged.errors(result, judged.reference(name, **changes))
    return {kind: (float(each.mean()), float(each.max())) for kind, each in errors.items()}


def inexact_steps(result, name, set_up="pad", **changes):
    """The kinds of step that are further from float32 than in a model with no feature."""
    plain = distances(served("plain", "fp8" if set_up == "fp8" else "pad"), "plain")
    found = distances(result, name, **changes)
    print(name, set_up, changes, found, "plain", plain)
    return {
        kind
        for kind, (mean, worst) in found.items()
        if mean > 1.25 * plain[kind][0] or worst > 2 * plain[kind][1]
    }


@pytest.mark.parametrize(("name", "set_up"), CASES)
def test_each_step_is_as_near_float32_as_without_the_feature(name, set_up):
    result = served(name, set_up)
    assert not inexact_steps(result, name, set_up)
    assert "kvslice: exact on Gaudi" in result["log"] and not result["reads"]
    batches = dict(result["batches"])  # the largest of each kind
    assert batches["decode"] > 1 and (batches["first prefill"] > 1) >= ("batches" in set_up)
    assert result["contiguous"] >= (set_up == "contiguous")
    assert bool(result["asked"]) == (set_up == "data parallelism")


@pytest.mark.parametrize("name", FEATURED)
@pytest.mark.parametrize("window", [WINDOW - 1, WINDOW + 1])
def test_a_window_one_token_off_would_fail_in_every_kind_of_step(name, window):
    assert inexact_steps(served(name, "pad"), name, sliding_window=window) == KINDS


def test_a_missing_cap_would_fail():
    assert inexact_steps(served("gemma2", "pad"), "gemma2", attn_logit_softcapping=None) == KINDS


@pytest.mark.parametrize("name", ["mistral", "gpt-oss"])
def test_vllm_gaudi_alone_fails(name):
    result = judged.run(name, environ={"VLLM_KVSLICE_ENABLED": "0"})
    assert "decode" in inexact_steps(result, name)


def test_a_model_with_no_feature_is_not_corrected():
    assert "exact on Gaudi" not in served("plain", "pad")["log"]


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt-oss"])
@pytest.mark.parametrize("mode", ["lazy", "compile"])
def test_warm_up_meets_every_shape(name, mode):
    environ = FEW_BUCKETS | {"VLLM_T_COMPILE_FULLGRAPH": "1"}
    result = judged.run(name, environ, **{mode: True})
    assert not result["cold"] and not result["cold_graphs"]
    assert (result["graphs"] > 0) == (mode == "compile")
    assert not inexact_steps(result, name)


@pytest.mark.parametrize(
    ("name", "release"),
    [("mistral", "mended windows"), ("gpt-oss", "mended sinks"), ("gemma2", "mended caps")],
)
def test_a_later_vllm_gaudis_own_correction_is_not_applied_on_top(name, release):
    assert not inexact_steps(judged.run(name, OFF, later=[release]), name)


@pytest.mark.parametrize(
    ("name", "job", "words"),
    [
        ("gemma2", {"later": ["fused decode"]}, "SELF-TEST FAILED .* a decode differs"),
        ("mistral", {"alter": ["chunked"]}, f"chunked attention.* --max-model-len {WINDOW} or"),
    ],
)
def test_start_up_stops_where_it_cannot_be_exact(name, job, words):
    log = judged.run(name, starts=False, **job)["log"]
    assert re.search(f"kvslice: cannot start: .*{words}", log)
