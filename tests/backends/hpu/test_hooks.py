"""The wraps, around a sketch of vllm-gaudi's runner. `test_engine` has the real one."""

import logging
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice import log, settings
from vllm_kvslice.backends.hpu import startup

STOCK = "vllm_gaudi.v1.attention.backends.hpu_attn.HPUAttentionBackendV1"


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
        bucketing_manager = SimpleNamespace(prompt_buckets=[(1, 8192, 896), (1, 8192, 960)])
        vllm_config = SimpleNamespace(
            compilation_config=SimpleNamespace(static_forward_context={}),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=8192),
        )

        def warmup_model(self):
            return self.step(122880)

        def step(self, context_len):
            batch = self._form_prefill_batch(SimpleNamespace(context_lens=[context_len]))
            return batch.attn_metadata[0]

        def _form_prefill_batch(self, contents):
            shapes = {"slot_mapping": torch.empty(1, 8192), "num_blocks": lambda: 960}
            metadata = SimpleNamespace(attn_bias=None, block_size=128, **shapes)
            return SimpleNamespace(attn_metadata=[metadata])

    config = SimpleNamespace(bridge_mode="eager", prompt_attn_impl="fsdpa_impl", fp32_softmax=False)
    for name, contents in {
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
    monkeypatch.setattr(startup, "decide", lambda chosen, *_, **__: chosen.slicing(8192))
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


def test_an_unsliced_step_keeps_its_mask_and_is_warned_of_at_2_to_the_31_bytes(gaudi, caplog):
    platform, runner_class, processor = gaudi({})
    platform.get_attn_backend_cls()
    runner = runner_class()
    runner.warmup_model()
    assert processor()._set_attn_bias_for_sliding_window(runner.step(122880)) == "a full mask"
    assert caplog.text.count("has returned NaN") == 1


def test_a_missing_hook_leaves_everything_as_it_was(gaudi, caplog):
    platform, runner_class, processor = gaudi({settings.STRATEGY: "pad"})
    del processor._set_attn_bias_for_sliding_window
    before = dict(vars(runner_class))
    assert platform.get_attn_backend_cls() == STOCK
    assert dict(vars(runner_class)) == before
    assert "lacks a hook" in caplog.text and "_set_attn_bias_for_sliding_window" in caplog.text
