"""What start-up decides and says: the verdicts, the speed check and the self-checks."""

from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from tests.backends.cuda.steps import DECODES, FAST, batch, build, engine, routed_by
from vllm_kvslice import formats, metrics, ops, settings
from vllm_kvslice.backends import ranks
from vllm_kvslice.backends.cuda import selfcheck, startup
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import LayerKind

pytestmark = pytest.mark.vllm
WINDOW, CPU = {"per_layer_sliding_window": 20}, torch.device("cpu")


def line_with(words, running):
    (line,) = (line for line in running.said if words in line)
    return line


def test_the_log_and_the_metrics_count_the_layers_of_each_verdict():
    with engine({}, WINDOW, WINDOW) as running:
        assert "decode attention is active in 3 of 3 layers" in running.said
        assert "sliced prefill is active in 1 of 3 layers" in running.said
        assert "a sliding window" in line_with("sliced prefill is inactive in 2 of 3", running)
        assert "RoPE right before" in line_with("the fused write is inactive in 3 of 3", running)
        setup = "the cache write, decode attention, prefix sharing, sliced prefill"
        assert running.said[-1] == f"active on CUDA: {setup}"
    assert running.gauges[metrics.ACTIVE, "CUDA", setup] == 1
    assert running.gauges[metrics.LAYERS, "slice", ""] == 1
    assert running.gauges[metrics.LAYERS, "slice", "sliding_window"] == 2


def test_nothing_is_called_active_if_no_code_of_ours_runs():
    with engine(change=lambda config, layer: setattr(layer, "rotates_keys", True)) as running:
        assert running.said[-1].startswith("inactive: even the cache write is off")
    assert not any(name == metrics.ACTIVE for name, *_ in running.gauges)


def test_sharing_needs_prefix_caching():
    def change(config, layer):
        config.cache_config.enable_prefix_caching = False

    with engine(change=change) as running:
        assert "prefix caching is off" in line_with("prefix sharing is", running)
        assert "decode attention is active in 1 of 1 layers" in running.said


@pytest.mark.parametrize(("requests", "is_active"), [(512, False), (513, True)])
def test_full_graphs_are_said_to_take_every_step_that_fits(requests, is_active):
    def change(config, layer):
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
        config.compilation_config.pass_config.fuse_attn_quant = True
        config.scheduler_config.max_num_seqs = requests

    with engine(change=change) as running:
        line = next(line for line in running.said if line.startswith("decode attention"))
        assert "fuse_attn_quant brings, vLLM attends in every step of up to 512 tokens" in line
        assert ("decode attention is active in 1 of 1 layers" in running.said) == is_active


@pytest.mark.parametrize(
    ("ours", "environ", "label"),
    [(10.4, {}, "decode"), (10.6, {}, "slower"), (20.0, {settings.DECODE: "1"}, "decode")],
)
def test_a_slower_decode_stays_off_unless_it_is_forced(ours, environ, label):
    with engine(environ=FAST | environ, times=(ours, 10.0)) as running:
        assert f"{10 / ours:.2f}x as fast as FlashAttention 3" in running.said[0]
        assert build(running, batch(*DECODES))[1][label] == 3
        remedies = [line for line in running.said if f"{settings.DECODE}=1 forces" in line]
    assert len(remedies) == (label == "slower")
    assert running.gauges[metrics.DECODE_STEP, "4/2 heads of 64", "kvslice"] == ours / 1e6


@pytest.mark.parametrize(("own", "other", "is_on"), [(10.0, 14.0, False), (11.0, 9.0, True)])
def test_all_ranks_decide_on_their_mean(own, other, is_on):
    for here, there in ((own, other), (other, own)):

        def other_ranks(found, there=there):
            return [{kind: times._replace(ours=there) for kind, times in found.items()}]

        with engine(times=(here, 10.0), other_ranks=other_ranks) as running:
            assert routed_by(running).allows("decode") == is_on


def test_a_speed_check_that_cannot_run_is_said_and_stops_nothing():
    with engine(times=RuntimeError("no room\nmore")) as running:
        assert running.said[0] == "decode attention stays on, but could not be timed: no room"
        assert build(running, batch(*DECODES))[1]["decode"] == 3


def write_as_vllm(impl, layer, key, value, kv_cache, slots):
    """A stand-in for vLLM's kernel."""
    rows, slots = torch.cat([key, value], -1)[slots >= 0], slots[slots >= 0]
    kv_cache[slots // 16, :, slots % 16] = rows


def off_after_self_check():
    with (
        engine() as running,
        mock.patch.object(FlashAttentionImpl, "do_kv_cache_update", write_as_vllm),
    ):
        support = support_of(layer := running.layers[0])
        support = layer.impl.self_check(support, CPU)
    return {name: v.label for name, v in support.verdicts.items() if v.active is False}


def erring_once(op):
    """The check runs the kernel before its reference, and on the CPU both are this op."""
    calls = []

    def wrong(first, *args, **options):
        calls.append(result := op(first + 1 if not calls else first, *args, **options))
        if op.__name__ == "paged_attention" and len(calls) == 1:
            first.fill_(1)
        return result

    return wrong


@pytest.mark.parametrize(
    ("op", "off"),
    [
        ("reshape_and_cache_flash", {"write", "fusion", "slice"}),
        ("rope_and_cache", {"fusion"}),
        ("paged_attention", {"decode", "share"}),
    ],
)
def test_a_wrong_kernel_switches_off_all_that_rests_on_it(monkeypatch, op, off):
    assert off_after_self_check() == {}
    monkeypatch.setattr(ops, op, erring_once(getattr(ops, op)))
    assert off_after_self_check() == dict.fromkeys(off, "self_check")


def test_the_decode_check_covers_the_layers_features(monkeypatch):
    right = ops.paged_attention
    kind = LayerKind(4, 2, 64, window=128, features=(features.SINKS,), format=formats.FP8_E4M3)
    assert selfcheck.decode_error(kind, CPU) <= selfcheck.tolerance(kind)

    def without_sinks(*args, sinks, **options):
        right(*args, sinks=None if args[4].share else sinks, **options)

    monkeypatch.setattr(ops, "paged_attention", without_sinks)
    assert selfcheck.decode_error(kind, CPU) > selfcheck.tolerance(kind)


def test_only_a_kernels_own_failure_counts_against_it():
    reason = selfcheck.failure(mock.Mock(side_effect=RuntimeError("kvslice: no image\n...")))
    assert reason.text == "it failed its self-check: no image"
    for error in (torch.OutOfMemoryError("CUDA"), RuntimeError("kvslice: out of memory")):
        with pytest.raises(type(error)):
            selfcheck.failure(mock.Mock(side_effect=error))


def test_a_model_with_no_layer_of_ours_is_told_so():
    with engine() as running:
        running.said.clear()
        running.config.compilation_config.static_forward_context.clear()
        with (
            mock.patch.object(ranks, "gather", lambda _, own: [own]),
            startup.warm_up(running.config),
        ):
            pass
    assert running.said == ["inactive: no attention layer is on a backend that the plugin adapts"]
