import pytest

from vllm_kvslice.bench import layer_models
from vllm_kvslice.bench.layer_steps import ALTERNATIVE, ROUTED, Figure


def test_ten_layers_and_ten_steps_are_for_tuning_and_others_are_held_out():
    cases = layer_models.cases(layer_models.LAYERS, list(layer_models.STEPS), 64)
    tuned = [case for case in cases if not case.is_held_out]
    assert len(tuned) == 100 < len(cases)
    assert sum(case.batch.is_decode for case in tuned) == 70
    assert sum(not case.shape.window for case in tuned) == 80


@pytest.mark.parametrize("step", layer_models.STEPS.values(), ids=layer_models.STEPS)
def test_no_fixed_length_is_aligned(step):
    prefill = step.query_len, step.longest, step.longest - step.query_len
    assert all(n % 16 for n in ([step.prefix_len] if step.is_decode else prefill) if n)
    assert step.shortest < step.longest or not step.is_decode


def test_the_summary_counts_routed_figures_and_keeps_windows_and_held_out_cases_apart():
    def result(layer, step, speed):
        (case,) = layer_models.cases([layer], [step], 64)
        other = Figure("c", "", ALTERNATIVE, speed=0.01)
        return case, [Figure("c", "", ROUTED, speed=speed), other]

    summary = layer_models.summary(
        [
            result("qwen3-4b", "8x64K", 1.0),
            result("gpt-oss", "8x64K", 4.0),
            result("minimax-tp4", "8x64K", None),
            result("gpt-oss-window", "8x64K", 0.5),
            result("qwen2.5-7b", "8x64K", 0.25),
            result("qwen3-4b", "4K+12K", 0.125),
        ]
    )
    assert [(x["step"], x["is_held_out"], x["layers"], x["speed"]) for x in summary["means"]] == [
        ("8x64K", False, 2, pytest.approx(2.0)),
        ("8x64K", True, 1, pytest.approx(0.25)),
        ("4K+12K", False, 1, pytest.approx(0.125)),
    ]
    assert [(x["layer"], x["speed"], x["cases"]) for x in summary["worst_decodes"]] == [
        ("gpt-oss-window", 0.5, 3),
        ("qwen2.5-7b", 0.25, 1),
    ]
