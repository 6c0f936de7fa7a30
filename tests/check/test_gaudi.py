"""Each probe reports what the stand-in does, and fails when the stand-in is broken."""

import pytest

from tests.habana_standin import bridge, ops
from vllm_kvslice.check import gaudi
from vllm_kvslice.check.outcome import attempt

FAULTS = [
    ("row masks with statistics", {"row_mask": "ignored"}),
    ("row masks with statistics", {"row_mask": "refused"}),
    ("fully masked rows", {"empty_rows_spread": True}),
    ("the 128 factor", {"factor_varies": True}),
    ("causal statistics", {"causal_statistics_merge": False}),
    ("grouped heads", {"corrupts_groups": True}),
    ("fp8", {"fp8_ignores_value_scale": True}),
    ("fp8", {"row_mask": "ignored"}),
]


def probe(name, **card):
    with bridge.installed(), ops.using(**{"causal_statistics_merge": True, **card}):
        return attempt(gaudi.checks(causal_tiles=True)[name])


def test_every_probe_has_a_fault():
    assert {name for name, _ in FAULTS} == set(gaudi.checks(causal_tiles=True))


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_a_probe_passes_until_the_card_is_broken(name, fault):
    assert probe(name).passed
    broken = probe(name, **fault)
    assert not broken.passed
    assert broken.detail.startswith("raised") == (fault.get("row_mask") == "refused")


@pytest.mark.parametrize(
    ("name", "card", "words"),
    [
        ("fully masked rows", {"empty_row": "nan"}, "return nan with a log-sum-exp of nan"),
        ("fully masked rows", {"empty_row": "-inf"}, "return 0 with a log-sum-exp of -inf"),
        ("fully masked rows", {"empty_row": "zero reciprocal"}, "log-sum-exp of inf"),
        ("the 128 factor", {"bf16_fast_factor": 128}, "bf16 fast 128, bf16 fp32 1,"),
        ("the 128 factor", {"bf16_fast_factor": 1}, "bf16 fast 1, bf16 fp32 1,"),
        ("fp8", {"fp8_max": 240}, "tops out at 240"),
    ],
)
def test_a_probe_reports_which_harmless_answer_the_card_gives(name, card, words):
    finding = probe(name, **card)
    assert finding.passed and words in finding.detail
