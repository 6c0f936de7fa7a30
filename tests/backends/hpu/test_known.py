from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice.backends.hpu import known


@pytest.mark.parametrize(
    ("fields", "found"),
    [
        ({"image_seg_ids": None, "padding_mask_flat": torch.ones(4)}, None),
        ({"image_seg_ids": torch.zeros(1, 4)}, "image_seg_ids"),
        ({"attn_bias": torch.zeros(1, 1, 4, 8)}, "attn_bias"),
        ({"causal": False}, "causal"),
    ],
)
def test_any_other_field_that_is_set_is_named(fields, found):
    assert known.unknown_field(SimpleNamespace(is_prompt=True, **fields)) == found


def test_a_models_own_mask_is_described():
    assert known.own_mask(SimpleNamespace(is_mm_prefix_lm=False, rswa_window=None)) is None
    assert "image" in known.own_mask(SimpleNamespace(is_mm_prefix_lm=True))
    assert "prompt" in known.own_mask(SimpleNamespace(rswa_window=128))


@pytest.mark.parametrize(
    ("config", "module", "words"),
    [
        (
            {"layer_types": ["sliding_attention", "mamba"], "decoder_sparse_step": 1},
            "Attention",
            "",
        ),
        ({"index_topk": None}, "MLAAttention", ""),
        ({"index_topk": 2048}, "MLAAttention", "sparse (index_topk)"),
        ({"sparse_attention_config": {"topk": 16}}, "Attention", "sparse"),
        ({"layer_types": ["compressed_attention"]}, "Attention", "its compressed_attention layers"),
        ({}, "LaterAttention", "its LaterAttention layers"),
    ],
)
def test_only_known_kinds_of_attention_count_as_plain(config, module, words):
    model = SimpleNamespace(hf_text_config=SimpleNamespace(**config))
    found = known.own_mask(model, [type(module, (), {})()])
    assert words in found if words else found is None


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("0.26.0", True),
        ("0.26.0.post1+gaudi", True),
        ("0.26.0rc0", False),
        ("0.24.0", False),
        ("0.26.1.dev5+g091bbadd", False),
        ("0.33.0", False),
    ],
)
def test_only_the_tested_release_draws_no_warning(monkeypatch, version, is_tested):
    monkeypatch.setattr(metadata, "version", {"vllm-gaudi": version}.get)
    warning = known.release_warning()
    assert warning is None if is_tested else f"{version} is outside the tested range" in warning


def test_an_unreadable_version_is_warned_of(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "main")
    assert "no readable version" in known.release_warning()
