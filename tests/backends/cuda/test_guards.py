"""Each guard, from vLLM's own objects to the step's segments, the metrics and the log."""

import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.v1.attention.backends import fa_utils, flash_attn

from tests.backends.cuda import steps
from tests.backends.cuda.steps import (
    DECODES,
    FAST,
    batch,
    build,
    engine,
    paths_of,
    setting,
    speculating,
)
from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.adapters import flash, support_of
from vllm_kvslice.limits import MAX_REQUESTS

pytestmark = pytest.mark.vllm
PREFILL = [60], [900]
ATTENTION = {"decode", "slice"}


def changing(path, value):
    return {"change": setting(path, value)}


def layer_with(**options):
    return {"layer": options}


class OwnImpl(flash.KVSliceFlashImpl):
    pass


CHUNKED = create_chunked_local_attention_backend(flash.KVSliceFlashBackend, 32)
# What is set up, the paths that must stand aside, and the label that they give.
GUARDS = {
    "nothing": ({}, set(), ""),
    "speculation": ({"change": speculating(15)}, set(), ""),
    "a draft model's layer": (changing("layer.is_draft_layer", True), {"slice"}, "draft_model"),
    "pooling": (changing("config.model_config.runner_type", "pooling"), {"decode"}, "pooling"),
    "adaptive verification": (
        {"change": speculating(2, enable_adaptive_verification=True)},
        ATTENTION,
        "adaptive_verification",
    ),
    "decode context parallelism": (
        changing("config.parallel_config.decode_context_parallel_size", 2),
        {"fusion", *ATTENTION},
        "context_parallelism",
    ),
    "prefill context parallelism": (
        changing("config.parallel_config.prefill_context_parallel_size", 2),
        {"fusion", *ATTENTION},
        "context_parallelism",
    ),
    "a layer's context parallelism": (
        changing("layer.impl.dcp_world_size", 2),
        {"fusion", *ATTENTION},
        "context_parallelism",
    ),
    "micro-batching": (
        changing("config.parallel_config.enable_dbo", True),
        ATTENTION,
        "micro_batching",
    ),
    "batch invariance": (
        {"change": lambda *_: os.environ.update(VLLM_BATCH_INVARIANT="1")},
        {"fusion", *ATTENTION},
        "batch_invariance",
    ),
    "fast prefill": (changing("config.cache_config.kv_sharing_fast_prefill", True), set(), ""),
    "a reference window": (changing("config.model_config.rswa_window", 8), ATTENTION, "own_mask"),
    "a window": (layer_with(per_layer_sliding_window=20), {"slice"}, "sliding_window"),
    "sinks": (layer_with(sinks=torch.zeros(4)), {"slice"}, "sinks"),
    "a soft cap": (layer_with(logits_soft_cap=30.0), set(), ""),
    "a large cap": (layer_with(logits_soft_cap=1e6), ATTENTION, "large_cap"),
    "ALiBi": (layer_with(alibi_slopes=[1.0] * 4), ATTENTION, "alibi"),
    "encoder": (layer_with(attn_type="encoder_only"), {"write", "fusion", *ATTENTION}, "encoder"),
    "cross attention": (
        layer_with(attn_type="encoder_decoder"),
        {"fusion", *ATTENTION},
        "cross_attention",
    ),
    "a shared cache": (
        changing("layer.impl.kv_sharing_target_layer_name", "other"),
        {"write", "fusion"},
        "",
    ),
    "FlashAttention 2": ({"flash_version": 2}, {"slice"}, "flash_attention_2"),
    "FlashAttention 4": ({"flash_version": 4}, {"slice"}, "flash_attention_4"),
    "FlashAttention 5": ({"flash_version": 5}, {"write", "fusion", *ATTENTION}, "unknown_feature"),
    "a head size": (layer_with(size=96), {"decode"}, "head_shape"),
    "a head size that RoPE's kernel lacks": (
        layer_with(size=136),
        {"fusion", "decode"},
        "head_shape",
    ),
    "a large group": (layer_with(heads=66), {"decode"}, "head_shape"),
    "other values": (
        layer_with(head_size_v=32),
        {"write", "fusion", *ATTENTION},
        "unknown_feature",
    ),
    "a derived backend": (layer_with(backend=CHUNKED), ATTENTION, "derived_builder"),
    "a derived impl": (
        changing("layer.impl.__class__", OwnImpl),
        {"fusion", *ATTENTION},
        "derived_impl",
    ),
    "a new option of the impl": (
        changing("layer.impl.block_mask", torch.ones(3)),
        {"write", "fusion", *ATTENTION},
        "unknown_feature",
    ),
    "a new option of the layer": (
        changing("layer.lookahead", 2),
        {"write", "fusion", *ATTENTION},
        "unknown_feature",
    ),
    "a new option that is unset": (changing("layer.impl.block_mask", None), set(), ""),
    "eager mode": (
        changing("config.compilation_config.mode", CompilationMode.NONE),
        {"fusion"},
        "",
    ),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_feature_sends_the_work_to_vllm_by_name(name, monkeypatch):
    monkeypatch.setattr(flash_attn, "PIN_MEMORY", False, raising=False)
    set_up, refusing, label = GUARDS[name]
    arguments = {key: value for key, value in set_up.items() if key != "layer"}
    with engine(set_up.get("layer", {}), **arguments) as running:
        (layer,) = running.layers
        support = support_of(layer)
        assert {path for path in support.verdicts if not support.allows(path)} - {
            "share"
        } == refusing
        for path, step in (("decode", DECODES), ("slice", PREFILL)):
            prompts = torch.tensor([path == "slice"] * len(step[0]))
            metadata, counted = build(running, batch(*step, is_prefilling=prompts))
            assert paths_of(metadata, layer) == ["stock" if path in refusing else path]
            assert counted[label if path in refusing else path] == sum(step[0])
            if path in refusing:
                assert any(support.verdicts[path].reason in line for line in running.said)
        assert support.allows("decode") or not support.allows("share")


@pytest.mark.parametrize(
    ("size", "has_flash_3", "reason"),
    [
        (128, True, "FlashAttention 4 is faster on heads of 128"),
        (256, True, "it is on from"),
        (256, False, "does not support FlashAttention 4"),
    ],
)
def test_beside_flash_attention_4_only_large_fp8_heads_are_sliced(size, has_flash_3, reason):
    with (
        mock.patch.object(fa_utils, "is_fa_version_supported", lambda _: has_flash_3),
        engine(
            {"size": size}, flash_version=4, **changing("layer.impl.kv_cache_dtype", "fp8")
        ) as e,
    ):
        assert reason in support_of(e.layers[0]).verdicts["slice"].reason


def test_an_unknown_option_is_named():
    with engine(**changing("layer.impl.block_mask", 3)) as running:
        assert any("does not support the layer option `block_mask`" in s for s in running.said)


def test_a_builder_that_vllm_derives_later_keeps_vllms_attention():
    with engine(builder=type("Derived", (flash.KVSliceFlashBuilder,), {})) as running:
        assert build(running, batch(*DECODES))[1] == {"derived_builder": 3}
        assert build(running, batch(*PREFILL))[1] == {"derived_builder": 60}


def test_a_draft_layer_obeys_its_builders_engine():
    def change(config, layer):
        layer.impl.bind(layer, torch.device("cpu"))
        config.parallel_config.enable_dbo = True

    with engine(change=change) as running:
        assert build(running, batch(*DECODES))[1] == {"micro_batching": 3}


@pytest.mark.parametrize("step", [DECODES, PREFILL])
def test_a_step_that_is_not_causal_or_that_any_step_may_replay_is_vllms(step):
    tokens = sum(step[0])
    with engine() as running:
        metadata, counted = build(running, batch(*step, causal=False))
        assert counted == {"not_causal": tokens} and metadata.scheduler_metadata is not None
        running.config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
        assert build(running, batch(*step))[1] == {"mixed_graph": tokens}
        assert "full CUDA graphs for steps with prefills" in running.said[-1]


def test_a_cascading_step_is_vllms():
    if "use_cascade" not in flash_attn.FlashAttentionMetadata.__dataclass_fields__:
        pytest.skip("this vLLM has no cascade attention")
    with engine() as running:
        metadata, counted = build(running, batch([1, 1], [150, 90]), prefix=32)
        assert metadata.use_cascade and counted == {"cascade": 2}


@pytest.mark.parametrize(
    ("default", "value", "is_set"),
    [
        (None, None, False),
        (None, 0, False),
        (None, torch.zeros(2), True),
        (0, 3, True),
        (True, True, False),
        (True, False, True),
        ((-1, -1), (-1, -1), False),
        ((-1, -1), (7, 0), True),
    ],
)
def test_a_metadata_field_of_a_later_vllm_counts_when_it_is_set(
    monkeypatch, default, value, is_set
):
    @dataclass
    class Later(flash_attn.FlashAttentionMetadata):
        tree_mask: object = default

    monkeypatch.setattr(
        flash_attn, "FlashAttentionMetadata", lambda **f: Later(**f, tree_mask=value)
    )
    with engine() as running:
        for path, step in (("decode", DECODES), ("slice", PREFILL)):
            counted = build(running, batch(*step))[1]
            assert counted["unknown_feature" if is_set else path] == sum(step[0])
        assert any("the metadata field `tree_mask`" in line for line in running.said) == is_set


def test_a_batch_past_the_decode_limit_is_vllms():
    ones = [1] * (MAX_REQUESTS + 1)
    with engine(**changing("config.scheduler_config.max_num_seqs", len(ones))) as running:
        assert build(running, batch(ones, ones))[1] == {"large_batch": len(ones)}
        assert f"more than {MAX_REQUESTS} requests" in running.said[-1]


def test_a_block_size_that_the_kernel_lacks_is_vllms(monkeypatch):
    monkeypatch.setattr(steps, "BLOCK", 24)
    with engine() as running:
        assert build(running, batch(*DECODES))[1] == {"block_size": 3}


def test_an_output_scale_that_no_config_foretold_is_an_error():
    with engine() as running, pytest.raises(NotImplementedError, match="output quantization"):
        (layer,) = running.layers
        metadata, _ = build(running, batch(*DECODES))
        layer.impl.forward(layer, *[torch.ones(1)] * 4, metadata, None, torch.ones(()))


@pytest.mark.parametrize(
    ("eager", "breakable", "words"),
    [
        (True, False, "--enforce-eager"),
        (False, False, "the compilation mode"),
        (False, True, "breakable CUDA graphs"),
        (True, True, "breakable CUDA graphs"),
    ],
)
def test_fusion_blames_a_flag_only_where_dropping_it_helps(eager, breakable, words):
    def change(config, layer):
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.use_breakable_cudagraph = breakable
        config.model_config.enforce_eager = eager

    with engine(change=change) as running:
        (line,) = (line for line in running.said if "fuse" in line)
    assert words in line and ("--enforce-eager" in line) == (words == "--enforce-eager")


def test_each_option_needs_its_variable():
    for name, variable in (("decode", settings.DECODE), ("slice", settings.PREFILL)):
        with engine(environ=FAST | {variable: "0"}) as running:
            (layer,) = running.layers
            assert support_of(layer).verdicts[name][:3] == (False, f"{variable} is off", "off")
