"""The wraps, around a sketch of vllm-gaudi's runner. `test_engine` has the real one."""

import logging
import runpy
import sys
from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice import log, metrics, settings
from vllm_kvslice.backends.hpu import known, startup

STOCK = "vllm_gaudi.v1.attention.backends.hpu_attn.HPUAttentionBackendV1"
PLAIN = SimpleNamespace(get_sliding_window=lambda: None, hf_text_config=None)


class Metadata(SimpleNamespace):
    def num_blocks(self):
        return 960


def agree(chosen, *_, **__):
    slicing = chosen.slicing(8192)
    return startup.Decision(*astuple(slicing), label="" if slicing.enabled else "off")


@pytest.fixture
def counted(monkeypatch):
    counts = []
    monkeypatch.setattr(metrics, "count", lambda *entry: counts.append(entry))
    return counts


@pytest.fixture
def gaudi(monkeypatch, caplog):
    """Fresh stock classes with the platform wrapped, and a start-up decision that just agrees."""

    class Platform:
        @classmethod
        def get_attn_backend_cls(cls, answer=STOCK):
            return answer

    class Processor:
        def _set_attn_bias_for_sliding_window(self, metadata):
            return "a full mask"

    class Runner:
        enable_bucketing, block_size, device = True, 128, "cpu"
        use_merged_prefill = is_pooling_model = model_has_chunked_attention = False
        model_config, max_model_len = SimpleNamespace(), 131072
        bucketing_manager = SimpleNamespace(prompt_buckets=[(1, 8192, 896), (1, 8192, 960)])
        vllm_config = SimpleNamespace(
            compilation_config=SimpleNamespace(static_forward_context={}),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=8192),
        )

        def warmup_model(self):
            return self.step(122880)

        def step(self, context_len, request="a", **fields):
            contents = {"context_lens": [context_len], "token_ids": [[7] * 100], "fields": fields}
            batch = self._form_prefill_batch(SimpleNamespace(req_ids=[request], **contents))
            return batch.attn_metadata[0]

        def _form_prefill_batch(self, contents):
            shapes = {"slot_mapping": torch.empty(1, 8192), "block_size": 128}
            metadata = Metadata(attn_bias=None, window_attn_bias=None, **shapes, **contents.fields)
            return SimpleNamespace(attn_metadata=[metadata])

    config = SimpleNamespace(bridge_mode="eager", prompt_attn_impl="fsdpa_impl", fp32_softmax=False)
    for name, contents in {
        "vllm.config": {"get_current_vllm_config": lambda: SimpleNamespace(model_config=PLAIN)},
        "vllm_gaudi.platform": {"HpuPlatform": Platform},
        "vllm_gaudi.extension.runtime": {"get_config": lambda: config},
        "vllm_kvslice.backends.hpu.attention": {},
        "vllm_gaudi.v1.worker.hpu_model_runner": {
            "HPUModelRunner": Runner,
            "HPUAttentionMetadataProcessor": Processor,
            "custom_tuple_replace": None,
        },
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=None, **contents))
    monkeypatch.setattr(startup, "decide", agree)
    monkeypatch.setattr(log, "_logger", logging.getLogger("test_hooks"))
    monkeypatch.setattr(log, "_has_sliced", False)
    caplog.set_level(logging.INFO, "test_hooks")
    log.info_once.cache_clear()
    log.warning_once.cache_clear()

    def install(environ):
        hooks = runpy.run_module("vllm_kvslice.backends.hpu.hooks")  # a copy of its own
        hooks["wrap_platform"](settings.load(environ))
        return Platform, Runner, Processor

    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        yield install


def test_a_step_is_marked_by_its_true_length_and_builds_no_mask(gaudi, caplog):
    platform, runner_class, processor = gaudi({settings.STRATEGY: "pad"})
    ours = "vllm_kvslice.backends.hpu.attention.HPUAttentionBackendV1"
    assert platform.get_attn_backend_cls() == platform.get_attn_backend_cls() == ours
    assert platform.get_attn_backend_cls("another.Backend") == "another.Backend"
    runner = runner_class()
    warmed = runner.warmup_model().attn_bias
    assert "first sliced" not in caplog.text

    assert runner.step(114689).attn_bias == warmed and warmed.min_context == 114688
    assert runner.step(5).attn_bias.min_context == 0
    assert caplog.text.count("first sliced prefill") == 1 and "NaN" not in caplog.text
    marked = runner.step(5)
    assert processor()._set_attn_bias_for_sliding_window(marked) is marked


def test_an_unsliced_step_keeps_its_mask_and_says_that_it_is_cut_at_2_to_the_31_bytes(
    gaudi, caplog
):
    platform, runner_class, processor = gaudi({})
    platform.get_attn_backend_cls()
    runner = runner_class()
    runner.warmup_model()
    assert processor()._set_attn_bias_for_sliding_window(runner.step(122880)) == "a full mask"
    assert caplog.text.count("by query rows") == 1


def test_a_missing_hook_leaves_everything_as_it_was(gaudi, caplog):
    platform, runner_class, processor = gaudi({settings.STRATEGY: "pad"})
    del processor._set_attn_bias_for_sliding_window
    before = dict(vars(runner_class))
    assert platform.get_attn_backend_cls() == STOCK
    assert dict(vars(runner_class)) == before
    assert "lacks a hook" in caplog.text and "_set_attn_bias_for_sliding_window" in caplog.text


def test_a_field_that_is_set_and_unknown_keeps_the_mask_and_is_counted(gaudi, caplog, counted):
    platform, runner_class, processor = gaudi({settings.STRATEGY: "pad"})
    platform.get_attn_backend_cls()
    runner = runner_class()
    runner.warmup_model()
    counted.clear()
    with_image = runner.step(5, image_seg_ids=torch.ones(1, 8192))
    assert processor()._set_attn_bias_for_sliding_window(with_image) == "a full mask"
    assert "sets `image_seg_ids` stays unsliced" in caplog.text
    assert runner.step(5, image_seg_ids=None).attn_bias is not None
    runner.step(5, request="-1")  # only keeps data-parallel ranks in step
    assert counted == [("stock", 100, "unknown_image_seg_ids"), ("slice", 100, "")]


@pytest.mark.parametrize(("strategy", "warns"), [("pad", True), ("exp", False)])
def test_start_up_warns_of_too_many_buckets(gaudi, caplog, strategy, warns):
    platform, runner_class, _ = gaudi({settings.STRATEGY: strategy})
    platform.get_attn_backend_cls()
    runner_class().warmup_model()
    assert ("Warm-up compiles 495 prefill buckets" in caplog.text) == warns


def test_an_untested_release_is_warned_of_at_start_up(gaudi, caplog, monkeypatch):
    monkeypatch.setattr(known.metadata, "version", lambda _: "0.33.0")
    gaudi({})[0].get_attn_backend_cls()
    assert "vllm-gaudi 0.33.0 is outside the tested range" in caplog.text
