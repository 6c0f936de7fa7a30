"""The verdict on a tiny real model, with faults and rounding put into its attention."""

from dataclasses import replace

import pytest
import torch

from tests import tiny_model
from tests.mock_server import scripted
from vllm_kvslice.evaluation import verdict
from vllm_kvslice.evaluation.compare import Outcome
from vllm_kvslice.evaluation.logprobs import TOP, Fork, Token, drift, tokens_of


def outcome(tokens, right=()):
    texts = {question: " ".join(t.name for t in each) for question, each in tokens.items()}
    correct = {"strict": {question: question in right for question in tokens}}
    return Outcome({}, texts, {question: {} for question in tokens}, correct, tokens)


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """The model's greedy tokens along fixed texts, with a function applied in each layer."""
    from transformers import AttentionInterface

    model = tiny_model.save(tmp_path_factory.mktemp("tiny"))
    prompts = torch.tensor([tiny_model.random_prompt(96, seed) for seed in range(12)])

    def generate(dtype, *, cache=None, query=None, seed=0, window=32, heads=4):
        generator = torch.Generator().manual_seed(seed)

        def attention(module, q, k, v, mask, **options):
            q, k, v = (t.to(to or dtype).float() for t, to in ((q, query), (k, cache), (v, cache)))
            seen = torch.ones(q.shape[2], q.shape[2]).tril().triu(1 - window).bool()
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
            out[:, heads:] = 0
            # Each seed stands for another order of summation.
            out *= 1 + torch.finfo(dtype).eps / 2 * torch.randn(out.shape, generator=generator)
            return out.to(dtype).float().transpose(1, 2), None

        AttentionInterface.register("changed", attention)
        model.config._attn_implementation = "changed"
        with torch.no_grad():
            top = model(prompts).logits[:, -24:].to(dtype).float().log_softmax(-1).topk(TOP)
        names = [[list(map(str, row)) for row in each] for each in top.indices.tolist()]
        return outcome(
            {
                question: [
                    Token(n[0], dict(zip(n, p, strict=True))) for n, p in zip(ns, ps, strict=True)
                ]
                for question, (ns, ps) in enumerate(zip(names, top.values.tolist(), strict=True))
            }
        )

    return generate


FP8 = torch.float8_e4m3fn
STOCK = {
    "float32": {"dtype": torch.float32},
    "bfloat16": {"dtype": torch.bfloat16},
    "fp8": {"dtype": torch.bfloat16, "cache": FP8, "query": FP8},
}


@pytest.mark.parametrize(
    ("precision", "change", "result"),
    [
        ("float32", {"seed": 0}, "identical"),
        ("float32", {}, "rounding"),
        ("bfloat16", {}, "rounding"),
        ("fp8", {"query": None}, "rounding"),
        ("float32", {"heads": 3}, "different"),
        ("bfloat16", {"heads": 3}, "different"),
        ("fp8", {"heads": 3}, "different"),
        ("float32", {"window": 31}, "different"),
        ("bfloat16", {"window": 31}, "different"),
        ("bfloat16", {"window": 33}, "different"),
    ],
)
def test_rounding_passes_and_faults_fail(precision, change, result, answer):
    stock = STOCK[precision]
    runs = answer(**stock), answer(**stock, seed=1), answer(**stock | {"seed": 2} | change)
    judged = verdict.judge_task(*runs, precision)
    assert judged["result"] == result, judged["logprobs"]


def steady(shift=0.0, questions=20, right=()):
    token = Token("a", {"a": -0.5 - shift, "b": -4 - shift})
    return outcome({question: [token] * 50 for question in range(questions)}, right)


def test_the_measured_noise_raises_the_limit_and_its_absence_does_not_lower_it():
    def result(noise, change):
        return verdict.judge_task(steady(), steady(noise, 5), steady(change), "bfloat16")["result"]

    assert [result(0, 0.1), result(0, 0.2)] == ["rounding", "different"]
    assert [result(0.1, 0.2), result(0.1, 0.4)] == ["rounding", "different"]


def test_one_clear_fork_fails_though_the_mean_is_small():
    plugin = steady()
    plugin.tokens[3] = [*plugin.tokens[3][:9], Token("b", {"b": -0.5, "a": -4})]
    judged = verdict.judge_task(steady(), steady(), plugin, "bfloat16")
    assert judged["faults"] == ["1 of 20 texts diverge where there is no near tie"]
    assert judged["logprobs"]["partings"] == [
        {"question": 3, "token": 9, "gap": 7, "near_tie": False}
    ]


@pytest.mark.parametrize(
    ("before", "after", "p", "result"),
    [
        (range(8), (), 1 / 256, "different"),
        (range(7), (), 1 / 128, "identical"),
        ((), range(8), 1, "identical"),
        (range(10), range(3, 11), 5 / 16, "identical"),
    ],
)
def test_a_lower_score_fails_when_chance_does_not_explain_it(before, after, p, result):
    judged = verdict.judge_task(steady(right=before), steady(), steady(right=after), "float32")
    assert (judged["paired"]["strict"]["p"], judged["result"]) == (p, result)


def test_without_logprobs_there_is_no_pass():
    bare = replace(steady(), tokens={})
    assert verdict.judge_task(bare, bare, bare, "float32")["result"] == "unknown"


def test_nothing_after_a_fork_is_compared_and_an_unlisted_candidate_counts():
    one = [Token("a", {"a": -1, "b": -3}), Token("x", {"x": -9})]
    other = [Token("c", {"c": -1, "b": -2}), Token("y", {"y": 0})]
    found = drift({0: one, 1: one}, {0: other})
    assert found.differences == [pytest.approx((1 + 1 + 2) / 3)]
    assert found.forks == [Fork(question=0, token=0, gap=3)]


def test_a_logprob_that_is_not_a_number_fails():
    broken = tokens_of({"tokens": ["a"], "top_logprobs": [{"a": float("nan"), "b": -4}]})
    judged = verdict.judge_task(steady(0, 1), steady(0, 1), outcome({0: broken}), "fp8")
    assert judged["result"] == "different"


@pytest.mark.parametrize(
    ("dtype", "cache", "precision"),
    [("float16", "auto", "float16"), ("bfloat16", "fp8_e4m3", "fp8")],
)
def test_the_precision_is_the_servers_own(dtype, cache, precision, tmp_path):
    info = f'vllm:cache_config_info{{cache_dtype="{cache}"}} 1\n'
    with scripted(None, tmp_path, lambda: info) as server:
        server.log_file.write_text(f"Initializing a V1 LLM engine: a=1, dtype=torch.{dtype}, b=2")
        assert verdict.precision_of(server) == precision
