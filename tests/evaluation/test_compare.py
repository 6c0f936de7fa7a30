"""Our tasks in real lm-eval, against a server with scripted replies."""

import re

import pytest

from tests.evaluation.data import save_problems
from tests.mock_server import Refusal, scripted
from vllm_kvslice.errors import UserError
from vllm_kvslice.evaluation import compare, logbook


def run(task, reply, folder, *, limit=None, concurrency=2):
    with scripted(lambda body: {"choices": [{"text": reply(body["prompt"])}]}, folder) as server:
        return compare.score(server, task, limit, concurrency)


def asked(prompt):
    return int(re.findall(r"What is (\d+)", prompt)[-1])


def test_scores_and_differences(tmp_path):
    task = compare.load_task("gsm8k", {"data": str(save_problems(tmp_path))})
    right = run(task, lambda prompt: f"#### {asked(prompt) + 1}", tmp_path)
    mixed = run(task, lambda prompt: ["So\n#### 1", "It is 2", "#### 9"][asked(prompt)], tmp_path)
    both = compare.side_by_side({"right": right, "mixed": mixed})
    assert both["questions"] == 3
    assert both["scores"]["right"]["strict"] == {"score": 1, "stderr": 0}
    assert both["scores"]["mixed"]["strict"] == pytest.approx({"score": 1 / 3, "stderr": 1 / 3})
    assert both["scores"]["mixed"]["flexible"]["score"] == pytest.approx(2 / 3)
    assert both["different_answers"] == [1, 2]
    assert both["different_texts"] == [0, 1, 2]
    assert mixed.correct["flexible"] == {0: True, 1: True, 2: False}


@pytest.mark.parametrize(
    ("name", "shots", "expected"), [("gsm8k", None, 5), ("manyshot", None, 64), ("manyshot", 7, 7)]
)
def test_both_runs_get_the_same_whole_prompt(name, shots, expected, tmp_path):
    task = compare.load_task(name, {"data": str(save_problems(tmp_path, 70))}, shots)
    first, second = (run(task, lambda prompt: prompt, tmp_path, limit=n) for n in (1, 3))
    assert first.texts[0] == second.texts[0]
    assert first.texts[0].count("#### ") == expected
    assert first.scores["strict"]["stderr"] is None


def test_retrieval_is_solved_by_reading(tmp_path):
    def code(prompt):
        return re.search(r"is (\d{5})\.", prompt)[1]

    task = compare.load_task("retrieval", {"context_tokens": 200, "documents": 5})
    for reply, expected in [(" {}.", [1, 1]), (" surely {}", [0, 1]), (" {}0", [0, 0])]:
        outcome = run(task, lambda prompt, reply=reply: reply.format(code(prompt)), tmp_path)
        assert [each["score"] for each in outcome.scores.values()] == expected
        assert len(set(outcome.texts.values())) == 5


@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_the_fact_lies_at_its_depth(depth):
    book = logbook.write(3000, depth, seed=1)
    assert book.text.count(book.answer) == 1
    assert book.text.index(book.answer) / len(book.text) == pytest.approx(depth, abs=0.02)


def test_only_the_shared_task_repeats_its_worked_examples(tmp_path):
    for name, distinct in (("manyshot", 3), ("shared", 1)):
        task = compare.load_task(name, {"data": str(save_problems(tmp_path))}, 6)
        prompts = run(task, lambda prompt: prompt, tmp_path).texts.values()
        assert len({prompt.rpartition("Question:")[0] for prompt in prompts}) == distinct


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_refused_request_gives_the_servers_reason_and_nothing_else(concurrency, tmp_path, capfd):
    def refuse(prompt):
        raise Refusal("the prompt is too long")

    task = compare.load_task("retrieval", {"context_tokens": 50, "documents": 9})
    with pytest.raises(UserError, match="failed: the prompt is too long"):
        run(task, refuse, tmp_path, concurrency=concurrency)
    assert capfd.readouterr() == ("", "")


def test_a_run_outside_a_git_repository_prints_nothing(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(compare.load_task("gsm8k", {"data": str(save_problems(tmp_path))}), str, tmp_path)
    assert capfd.readouterr() == ("", "")


def test_too_few_worked_examples(tmp_path):
    with pytest.raises(UserError, match="manyshot needs 64 worked examples, but there are only 8"):
        compare.load_task("manyshot", {"data": str(save_problems(tmp_path))})
