"""Start-up stops, in one line with a way out, unless a window, sinks or a cap will be exact."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice.backends.hpu import corrections
from vllm_kvslice.backends.hpu.corrections import LayerFacts
from vllm_kvslice.backends.hpu.selftest import LayerShape
from vllm_kvslice.errors import UserError
from vllm_kvslice.slicing.reference import reference_attention


def attention(spoil=lambda step: step):
    def run(step):
        step, length = spoil(step), step.query.shape[1]
        rows = [
            reference_attention(
                step.query[i, None].transpose(1, 2),
                *(x[i, None, : start + length].transpose(1, 2) for x in (step.key, step.value)),
                scale=step.scale,
                window=step.window,
                sinks=step.sinks,
                softcap=step.softcap,
            )
            for i, start in enumerate(step.starts)
        ]
        return torch.cat(rows).transpose(1, 2).bfloat16()

    return run


def layer(window=300, sinks=False, capped=False, step=attention(), **facts):  # noqa: B008
    shape = LayerShape(4, 2, 32, bool(window), sinks, "bf16", None, None, capped=capped, step=step)
    return LayerFacts(shape, window=window, **facts)


def verify(*layers, **changes):
    given = {"prefill_impl": "fsdpa_impl", "own_mask": None, "missing_hook": None}
    corrections.verify(layers, softmax_mode="fast", device=torch.device("cpu"), **given | changes)


def test_exact_layers_pass(monkeypatch):
    monkeypatch.setattr(corrections.log, "info_once", (said := []).append)
    verify(layer(), layer(None), layer(None, sinks=True, capped=True))
    assert said == [
        "exact on Gaudi: 2 layers with a sliding window and sinks and capped logits, "
        "self-test passed"
    ]


@pytest.mark.parametrize(("length", "name"), [(256, "a first"), (128, "context"), (1, "a decode")])
@pytest.mark.parametrize(
    ("features", "change"),
    [
        ({}, lambda step: {"window": step.window + 1}),
        ({}, lambda step: {"window": step.window - 1}),
        ({"window": None, "sinks": True}, lambda step: {"sinks": step.sinks + 0.7}),  # twice
        ({"window": None, "capped": True}, lambda step: {"softcap": None}),
    ],
)
def test_the_self_test_sees_each_fault_in_each_kind_of_step(features, change, length, name):
    def spoil(step):
        return step._replace(**change(step)) if step.query.shape[1] == length else step

    with pytest.raises(UserError, match=f"SELF-TEST FAILED .*{name}.* differs from") as stopped:
        verify(layer(**features, step=attention(spoil)))
    assert ("--max-model-len 300 or less" in str(stopped.value)) == (not features)


@pytest.mark.parametrize(
    ("layers", "changes", "words"),
    [
        ([layer()], {"missing_hook": "no _x"}, r"lacks a hook.*\(no _x\).* 300 .*install vllm-g"),
        ([layer()], {"prefill_impl": "flex_impl"}, "Unset VLLM_PROMPT_USE_FLEX_ATTENTION"),
        ([layer(chunked=True)], {}, "chunked attention.* --max-model-len 300"),
        ([layer(alibi=True)], {}, "ALiBi"),
        ([layer(None, sinks=True, step=None)], {}, "sinks with MLA.* another kind of device"),
        ([layer(), layer(200)], {"own_mask": "images"}, "own mask.* --max-model-len 200"),
        ([layer(), LayerFacts(None, window=300)], {}, "two attention backends"),
        ([layer(step=lambda _: 1 / 0)], {}, "raised ZeroDivisionError"),
    ],
)
def test_what_cannot_be_exact_stops_the_start(layers, changes, words):
    with pytest.raises(UserError, match=f"^kvslice: cannot start: .*{words}.*$"):
        verify(*layers, **changes)


@pytest.mark.parametrize(
    ("window", "sinks", "cap", "stops"),
    [
        (300, False, None, True),
        (None, True, None, True),
        (None, False, 50.0, True),
        (4096, False, None, False),
    ],
)
def test_without_our_backend_only_a_plain_model_is_served(window, sinks, cap, stops):
    config = SimpleNamespace(
        get_sliding_window=lambda: window,
        max_model_len=4096,
        hf_text_config=SimpleNamespace(attn_logit_softcapping=cap),
    )
    with pytest.raises(UserError, match="lacks a hook") if stops else nullcontext():
        corrections.require_none(config, sinks, "no _x")
