"""The hooks alone, on the stand-in for vllm-gaudi. `test_engine` runs them on the real one."""

from dataclasses import astuple

import pytest
import torch

from vllm_kvslice import metrics, settings
from vllm_kvslice.backends.hpu import known, startup

BUCKETS = [(1, 8192, 896), (1, 8192, 960)]


def agree(environment, *_, **__):
    slicing = environment.slicing(8192)
    return startup.Decision(*astuple(slicing), label="" if slicing.enabled else "off")


@pytest.fixture
def counted(monkeypatch):
    counts = []
    monkeypatch.setattr(metrics, "count", lambda *entry: counts.append(entry))
    return counts


@pytest.fixture
def install(gaudi, monkeypatch):
    """Wrap the platform of an engine that has no layers, and whose self-test always passes."""
    monkeypatch.setattr(startup, "decide", agree)
    gaudi.vllm_config.model_config.max_model_len = 131072
    gaudi.vllm_config.scheduler_config.max_num_batched_tokens = 8192

    def run(environ):
        gaudi.install(environ)
        return gaudi.Platform, gaudi.Runner, gaudi.Processor

    return run


def test_a_step_is_marked_by_its_true_length_and_builds_no_mask(install, caplog):
    platform, runner_class, processor = install({settings.STRATEGY: "pad"})
    ours = "vllm_kvslice.backends.hpu.attention.HPUAttentionBackendV1"
    assert platform.get_attn_backend_cls() == platform.get_attn_backend_cls() == ours
    assert platform.get_attn_backend_cls("another.Backend") == "another.Backend"
    runner = runner_class(BUCKETS)
    warmed = runner.warmup_model().attn_bias
    assert "first sliced" not in caplog.text

    assert runner.prefill_step(114689, 100).attn_bias == warmed and warmed.min_context == 114688
    assert runner.prefill_step(5, 100).attn_bias.min_context == 0
    assert caplog.text.count("first sliced prefill") == 1 and "NaN" not in caplog.text
    marked = runner.prefill_step(5, 100)
    assert processor()._set_attn_bias_for_sliding_window(marked) is marked


def test_an_unsliced_step_keeps_its_mask_and_says_that_it_is_cut_at_2_to_the_31_bytes(
    install, caplog
):
    platform, runner_class, processor = install({})
    platform.get_attn_backend_cls()
    runner = runner_class(BUCKETS)
    runner.warmup_model()
    assert (
        processor()._set_attn_bias_for_sliding_window(runner.prefill_step(122880, 100))
        == "a full mask"
    )
    assert caplog.text.count("by query rows") == 1


def test_a_missing_hook_leaves_everything_as_it_was(gaudi, install, caplog):
    platform, runner_class, processor = install({settings.STRATEGY: "pad"})
    del processor._set_attn_bias_for_sliding_window
    before = dict(vars(runner_class))
    assert platform.get_attn_backend_cls() == gaudi.BACKEND
    assert dict(vars(runner_class)) == before
    assert "lacks a hook" in caplog.text and "_set_attn_bias_for_sliding_window" in caplog.text


def test_a_field_that_is_set_and_unknown_keeps_the_mask_and_is_counted(install, caplog, counted):
    platform, runner_class, processor = install({settings.STRATEGY: "pad"})
    platform.get_attn_backend_cls()
    runner = runner_class(BUCKETS)
    runner.warmup_model()
    counted.clear()
    with_image = runner.prefill_step(5, 100, image_seg_ids=torch.ones(1, 8192))
    assert processor()._set_attn_bias_for_sliding_window(with_image) == "a full mask"
    assert "sets `image_seg_ids` stays unsliced" in caplog.text
    assert runner.prefill_step(5, 100, image_seg_ids=None).attn_bias is not None
    runner.prefill_step(5, 100, request="-1")  # only keeps data-parallel ranks in step
    assert counted == [("stock", 100, "unknown_image_seg_ids"), ("slice", 100, "")]


@pytest.mark.parametrize(("strategy", "warns"), [("pad", True), ("exp", False)])
def test_start_up_warns_of_too_many_buckets(install, caplog, strategy, warns):
    platform, runner_class, _ = install({settings.STRATEGY: strategy})
    platform.get_attn_backend_cls()
    runner_class(BUCKETS).warmup_model()
    assert ("Warm-up compiles 495 prefill buckets" in caplog.text) == warns


def test_an_untested_release_is_warned_of_at_start_up(install, caplog, monkeypatch):
    monkeypatch.setattr(known.metadata, "version", lambda _: "0.33.0")
    install({})[0].get_attn_backend_cls()
    assert "vllm-gaudi 0.33.0 is outside the tested range" in caplog.text
