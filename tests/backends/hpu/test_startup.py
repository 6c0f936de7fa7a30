"""The start-up decision and the self-test."""

import logging
from dataclasses import replace

import pytest
import torch

from tests.habana_standin import bridge, modules, ops
from vllm_kvslice import log, settings
from vllm_kvslice.backends.hpu import startup
from vllm_kvslice.backends.hpu.precision import is_calibrating, precision_of
from vllm_kvslice.backends.hpu.selftest import LayerShape
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.errors import UserError
from vllm_kvslice.slicing.plan import Plan
from vllm_kvslice.slicing.policy import SlicedPrefill

INC = modules.PatchedModuleFusedSDPA


def prefill(probe):
    """The call that a layer would make of its FusedSDPA module."""
    mask = probe.mask
    if isinstance(mask, SlicedPrefill):
        mask = SlicedCall(mask, probe.context_lens, probe.window)
    inputs = (tensor.transpose(1, 2) for tensor in (probe.query, probe.key, probe.value))
    rest = [0.0, False, probe.scale, "fast", True, None, "right"]
    sinks = [] if probe.sinks is None else [None, probe.sinks]
    return SlicedOp(probe.module)(*inputs, mask, *rest, *sinks).transpose(1, 2)


def layer(module=None, *, windowed=False, sinks=False, **facts):
    module = module or modules.ModuleFusedSDPA()
    shape = LayerShape(4, 2, 32, windowed, sinks, precision_of(module), module, prefill)
    return startup.LayerFacts(shape, calibrating=is_calibrating(module), **facts)


@pytest.fixture
def decide(caplog, monkeypatch):
    """Returns whether the engine slices, and what was logged."""
    monkeypatch.setattr(log, "_logger", logging.getLogger("test_startup"))
    log.info_once.cache_clear()
    log.warning_once.cache_clear()

    def run(layers, environ=(), *, pooling=False, lazy=False, own_mask=None):
        with caplog.at_level(logging.INFO), bridge.installed(lazy):
            slicing = startup.decide(
                settings.load({settings.STRATEGY: "pad", **dict(environ)}),
                settings.GaudiMode(lazy=lazy),
                layers,
                max_num_batched_tokens=2048,
                pooling=pooling,
                softmax_mode="fast",
                device=torch.device("cpu"),
                own_mask=own_mask,
            )
        assert bool(slicing.label) != slicing.enabled
        return slicing.enabled, caplog.text

    return run


def test_a_sound_card_slices_and_equal_layers_are_tested_once(decide):
    with ops.using() as card:
        enabled, text = decide([layer(), layer(), layer(windowed=True, sinks=True), layer(INC())])
    assert enabled
    assert "active on Gaudi: 4 layers in bf16 and fp8 (INC)" in text and "chunks of 1024" in text
    assert sum(call.key[-2] == 768 + 384 for call in card.calls) == 3


def test_lazy_mode_breaks_graphs_by_default(decide):
    with ops.using() as card:
        assert "graph breaks on" in decide([layer()], lazy=True)[1]
    assert card.mark_steps > 0


@pytest.mark.parametrize("scale", [1e-4, 1.0, 300.0])
def test_the_fp8_test_suits_any_calibration(decide, scale):
    module = INC()
    module.scale_q = module.scale_k = module.scale_v = torch.tensor(scale)
    assert decide([layer(module)])[0]
    with ops.using(row_mask="ignored"):
        assert not decide([layer(module)])[0]


@pytest.mark.parametrize(
    ("fault", "environ", "words"),
    [
        ({"row_mask": "ignored"}, {}, "differs from the unsliced kernel"),
        ({"row_mask": "refused"}, {}, "raised RuntimeError"),
        ({"empty_rows_spread": True}, {}, "by inf"),
        ({"factor_varies": True}, {}, "differs"),
        ({"corrupts_groups": True}, {}, "differs"),
        ({}, {settings.CAUSAL_TILES: "1"}, "differs"),
    ],
)
def test_a_faulty_card_stays_unsliced_and_says_so(decide, caplog, fault, environ, words):
    with ops.using(**fault):
        enabled, text = decide([layer()], environ)
    assert not enabled
    assert "SELF-TEST FAILED" in text and words in text and "active" not in text
    assert caplog.records[-1].levelno == logging.WARNING


def test_groups_that_only_full_size_tiles_corrupt_leave_the_engine_unsliced(decide):
    with ops.using(corrupts_groups_from=1024):
        enabled, text = decide([layer()])
    assert not enabled and "in tiles of" in text and "differs from float64" in text


def test_start_up_stops_if_the_unsliced_kernel_corrupts_them_too(decide):
    with (
        ops.using(corrupts_groups_from=1024, corrupts_unsliced_from=1024),
        pytest.raises(UserError, match=r"slicing is wrong too.* --tensor-parallel-size 2 times"),
    ):
        decide([layer()])


def test_causal_tiles_pass_where_their_statistics_merge(decide):
    with ops.using(causal_statistics_merge=True):
        assert decide([layer()], {settings.CAUSAL_TILES: "1"})[0]


def qdq_module():
    module = INC()
    module.use_qdq = True
    return module


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (startup.LayerFacts(None), "another attention backend"),
        (layer(decoder=False), "cross attention"),
        (layer(INC(mode=modules.QuantMode.MEASURE)), "INC is calibrating"),
        (layer(qdq_module()), "PatchedModuleFusedSDPA in an unknown way"),
        (layer(torch.nn.Identity()), "Identity in an unknown way"),
        (layer(chunked=True, windowed=True), "both a window and chunked"),
    ],
)
def test_one_reader_of_the_full_mask_keeps_it_for_all(decide, other, reason):
    decide([layer(), other])
    enabled, text = decide([layer(), other])
    assert not enabled and text.count(reason) == 1


def test_a_pooling_model_stays_unsliced(decide):
    enabled, text = decide([layer()], pooling=True)
    assert not enabled and "pooling" in text


def test_chunked_layers_stay_unsliced_beside_the_others(decide):
    enabled, text = decide([layer(), layer(chunked=True), layer(chunked=True)])
    assert enabled and "2 layers stay unsliced: chunked attention" in text


def test_a_model_with_its_own_mask_stays_unsliced(decide):
    enabled, text = decide([layer()], own_mask="images look ahead")
    assert not enabled and "a mask of its own: images look ahead" in text


def test_the_fp8_reference_runs_in_the_mode_of_the_unsliced_layer(decide):
    """INC's module never uses `fast` mode, so a fault in that mode is one that slicing adds."""
    with ops.using(fp8_fast_is_coarse=True):
        assert not decide([layer(INC())])[0]
        with pytest.raises(UserError, match="slicing is wrong too"):
            decide([layer(modules.ModuleFP8FusedSDPA())])


def test_the_test_goes_through_the_layers_own_prefill(decide):
    def changed_caller(probe):
        return probe.mask.contiguous()

    enabled, text = decide([startup.LayerFacts(replace(layer().shape, prefill=changed_caller))])
    assert not enabled and "raised AttributeError" in text


@pytest.mark.parametrize(("switch", "passes"), [("", False), ("0", True)])
def test_the_test_covers_the_fine_diagonal_if_it_is_on(decide, monkeypatch, switch, passes):
    subtiles = Plan.subtiles

    def only_those_on_the_diagonal(plan, tile):
        return [subtile for subtile in subtiles(plan, tile) if subtile.kind is tile.kind]

    monkeypatch.setattr(Plan, "subtiles", only_those_on_the_diagonal)
    assert decide([layer()], {settings.FINE_DIAGONAL: switch})[0] == passes
