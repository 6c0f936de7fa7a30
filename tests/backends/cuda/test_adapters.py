"""What the adapters for Triton, FlashInfer and the composites add to FlashAttention's."""

from importlib import import_module
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.backends.cuda.steps import (
    DECODES,
    FAST,
    MIXED,
    assert_attends_rightly,
    batch,
    build,
    calls_of,
    engine,
    paths_of,
    setting,
)
from vllm_kvslice import settings
from vllm_kvslice.backends.cuda import startup
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashBuilder
from vllm_kvslice.backends.cuda.adapters.triton import KVSliceTritonBackend as Triton

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("any_keys_are_enough")]
WINDOW, FP8 = {"per_layer_sliding_window": 20}, {"cache_dtype": "fp8"}


@pytest.fixture
def composite():
    if "TRITON_FLASH_ATTN" not in AttentionBackendEnum.__members__:
        pytest.skip("this vLLM has no composites")
    adapter = import_module("vllm_kvslice.backends.cuda.adapters.triton_flash")
    return adapter.KVSliceTritonFlashBackend


def multimodal(config, layer):
    config.model_config.is_mm_prefix_lm = layer.use_mm_prefix = True


def off(layer):
    verdicts = support_of(layer).verdicts.items()
    return {name: verdict.label for name, verdict in verdicts if verdict.active is False}


@pytest.mark.parametrize("options", [{}, WINDOW, FP8, {"logits_soft_cap": 2.0}])
@pytest.mark.usefixtures("no_prefill_joins")
def test_triton_gets_the_prefills_and_we_the_decodes(options):
    with engine(options, backend=Triton) as running:
        (layer,) = running.layers
        for step, paths in ((DECODES, ["decode"]), (MIXED, ["decode", "stock"])):
            metadata, counted = build(running, common := batch(*step))
            assert paths_of(metadata, layer) == paths and counted["decode"] in (1, 3)
            assert_attends_rightly(layer, metadata, common)
        assert off(layer).keys() == {"slice"}


@pytest.mark.parametrize("set_up", [{"backend": Triton}, {"flash_version": 4}])
@pytest.mark.usefixtures("no_prefill_joins")
def test_a_backend_that_compiles_sees_only_the_shapes_that_it_would_without_us(set_up):
    with engine(**set_up) as running:
        metadata, _ = build(running, common := batch(*MIXED))
        _, (_, rest) = calls_of(metadata, running.layers[0])
        assert_attends_rightly(running.layers[0], metadata, common)
    assert rest.block_table is common.block_table_tensor
    assert (rest.max_query_len, rest.max_seq_len) == (60, 1055)
    assert rest.query_start_loc.tolist() == [0, 0, 60, 72, 112]
    assert rest.seq_lens.tolist() == [0, 1055, 90, 70]


def test_such_a_backend_still_compiles_for_decodes_in_the_warm_up():
    def calls_in_a_step():
        with mock.patch.object(triton_attn, "unified_attention") as kernel:
            common = batch(*DECODES)
            assert_attends_rightly(running.layers[0], running.builder.build(0, common), common)
        return kernel.call_count

    with engine(backend=Triton, environ=FAST) as running:
        with (
            mock.patch.object(startup, "_compare_speeds"),
            mock.patch.object(startup, "_announce"),
            startup.warm_up(running.config),
        ):
            assert calls_in_a_step() == 1
        assert calls_in_a_step() == 0


def test_tritons_fp8_bytes_change_only_once_an_option_is_on():
    for environ, options, label in (({}, FP8, "off"), ({}, {}, None), (FAST, FP8, None)):
        with engine(options, backend=Triton, environ=environ) as running:
            assert off(running.layers[0]).get("write") == label


@pytest.mark.parametrize(
    ("path", "value", "label"),
    [
        ("layer.impl.chunk_lookback", 1, "chunk_lookback"),
        ("layer.impl.kv_cache_dtype", "int8_per_token_head", "unknown_feature"),
        ("layer.impl.a_later_option", 1, "unknown_feature"),
        ("config.compilation_config.pass_config.fuse_attn_quant", True, "output_quantization"),
    ],
)
def test_what_only_triton_has_is_left_to_it(path, value, label):
    with engine(backend=Triton, change=setting(path, value)) as running:
        assert build(running, batch(*DECODES))[1] == {label: 3}


@pytest.mark.usefixtures("no_prefill_joins")
def test_a_backend_that_holds_one_plan_is_never_given_two_parts(monkeypatch):
    """As FlashInfer does. Its own code runs only on a GPU."""
    layers, environ = ({}, {"size": 72}), FAST | {settings.PREFILL: "0"}
    for holds_one_plan, paths in ((False, ["decode", "stock"]), (True, ["stock"])):
        monkeypatch.setattr(KVSliceFlashBuilder, "holds_one_plan", holds_one_plan)
        with engine(*layers, environ=environ) as running:
            metadata, counted = build(running, batch(*MIXED))
            assert paths_of(metadata, running.layers[0]) == paths
            assert ("mixed_layers" in counted) == holds_one_plan
            assert build(running, batch(*DECODES))[1] == {"decode": 3}


@pytest.mark.parametrize(
    ("image", "is_in_the_step"),
    [((10, 77), False), ((10, 78), True), ((89, 99), True), ((90, 99), False)],
)
def test_a_multimodal_mask_is_judged_by_layer_and_step(image, is_in_the_step):
    """The prefill's queries are at 78 to 89."""
    with (
        engine({}, {}, backend=Triton, change=multimodal) as running,
        mock.patch.object(triton_attn, "compute_mm_prefix_range_tensor", return_value="mask"),
    ):
        masked, causal = running.layers
        causal.use_mm_prefix, causal.impl.bound = False, None
        builder = type(running.builder)
        running.builder = builder(
            running.builder.kv_cache_spec,
            ["layers.0", "layers.1"],
            running.config,
            torch.device("cpu"),
        )
        ranges = {0: [(0, 100)], 1: [image]}
        metadata, _ = build(running, batch([1, 12], [150, 90], mm_req_doc_ranges=ranges))
        assert paths_of(metadata, causal) == ["decode"]
        assert paths_of(metadata, masked) == ["stock" if is_in_the_step else "decode"]
    if is_in_the_step:
        assert calls_of(metadata, masked)[0].metadata.mm_prefix_range_tensor == "mask"


def test_an_image_counts_where_the_lengths_are_unknown():
    common = batch([1], [150], mm_req_doc_ranges={0: [(0, 9)]}, seq_lens_cpu_upper_bound=None)
    with (
        engine(backend=Triton, change=multimodal) as running,
        mock.patch.object(triton_attn, "compute_mm_prefix_range_tensor"),
    ):
        assert build(running, common)[1] == {"multimodal_mask": 1}


@pytest.mark.usefixtures("no_prefill_joins")
def test_a_composite_gives_us_its_causal_steps(composite):
    with (
        engine(backend=composite, change=multimodal) as running,
        mock.patch.object(triton_attn, "compute_mm_prefix_range_tensor"),
    ):
        (layer,) = running.layers
        for step, paths in ((DECODES, ["decode"]), (MIXED, ["decode", "slice", "stock", "slice"])):
            common = batch(*step, mm_req_doc_ranges={0: [(0, 100)]})
            metadata, _ = build(running, common)
            assert paths_of(metadata, layer) == paths
            assert_attends_rightly(layer, metadata, common)
        metadata, counted = build(running, batch(*MIXED, mm_req_doc_ranges={2: [(70, 85)]}))
    assert counted == {"multimodal_mask": 113}
    assert isinstance(metadata, triton_attn.TritonAttentionMetadata)


def test_a_composite_writes_with_our_kernel(composite):
    with engine(backend=composite, environ={}) as running:
        (layer,) = running.layers
        cache, rows = torch.zeros(2, 2, 16, 128), torch.ones(1, 2, 64)
        layer.impl.do_kv_cache_update(layer, rows, 2 * rows, cache, torch.tensor([17]))
    assert cache[1, :, 1].sum() == cache.sum() == 3 * 2 * 64
