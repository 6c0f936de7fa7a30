import pytest

from vllm_kvslice import settings
from vllm_kvslice.settings import GaudiMode, SliceSettings
from vllm_kvslice.slicing.policy import choose_prefill, resolve

PAD = {settings.STRATEGY: "pad"}
FORCED = {settings.SLICE_ENABLED: "1"}
SLICING = SliceSettings(enabled=True, threshold=2048, chunk_size=1024, graph_breaks=False)
BUCKETS = [(batch, 256, blocks) for batch in (1, 2) for blocks in (0, 8, 16, 32)]


@pytest.mark.parametrize(
    ("environ", "mode", "reason"),
    [
        (PAD, {}, None),
        (FORCED | {settings.STRATEGY: "exp"}, {}, None),
        (FORCED, {"bucketing": False}, None),
        ({}, {}, "neither"),
        (PAD | {settings.ENABLED: "0"}, {}, "VLLM_KVSLICE_ENABLED is off"),
        (PAD | {settings.SLICE_ENABLED: "0"}, {}, "SLICE_ENABLED is off"),
        (FORCED | {settings.SLICE_THRESHOLD: "-1"}, {}, "THLD is -1"),
        (PAD, {"bucketing": False}, "bucketing is off"),
        (PAD | FORCED, {"merged_prefill": True}, "merged prefill"),
        (PAD | FORCED, {"fused_sdpa": False}, "does not use FusedSDPA"),
    ],
)
def test_when_an_engine_slices(environ, mode, reason):
    slicing, why = resolve(settings.load(environ), GaudiMode(**mode), 8192)
    assert slicing.enabled == (reason is None)
    assert why is None if reason is None else reason in why


@pytest.mark.parametrize(
    ("padded", "lens", "proven"),
    [
        ((1, 256, 4096), [2049], 2048),
        ((1, 256, 4096), [2047], 0),
        ((2, 256, 4096), [4000, 2048], 2048),
        ((2, 256, 4096), [4000, 100], 0),
        ((2, 256, 4096), [4000], 0),  # the second row is padding, with no context at all
        ((1, 288, 4096), [4000], 0),  # a fallback bucket has nothing below it
        ((1, 256, 1792), [1792], 1024),  # exactly at the threshold
    ],
)
def test_context_counts_as_real_only_where_true_lengths_prove_it(padded, lens, proven):
    assert (
        choose_prefill(settings.Settings(), SLICING, padded, lens, BUCKETS, 128).min_context
        == proven
    )


@pytest.mark.parametrize("padded", [(1, 8192, 0), (1, 255, 1792)])
def test_no_context_or_a_short_prefill_stays_unsliced(padded):
    assert choose_prefill(settings.Settings(), SLICING, padded, [padded[2]], BUCKETS, 128) is None
