"""Our tasks in real lm-eval, against a server with scripted replies."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.evaluation.data import save_problems
from vllm_kvslice.errors import UserError
from vllm_kvslice.evaluation import compare, logbook
from vllm_kvslice.tools.server import Server


@contextmanager
def scripted(reply, folder, status=200):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"index": 0, "text": reply(prompt)}]}).encode()
            )

    (folder / "log").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            server = Server(None, listener.server_port, folder / "log")
            server.model_name = "scripted"
            yield server
        finally:
            listener.shutdown()


def run(task, reply, folder, *, limit=None, concurrency=2, status=200):
    with scripted(reply, folder, status) as server:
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


@pytest.mark.parametrize(
    ("name", "shots", "expected"), [("gsm8k", None, 5), ("manyshot", None, 64), ("manyshot", 7, 7)]
)
def test_both_runs_get_the_same_whole_prompt(name, shots, expected, tmp_path):
    task = compare.load_task(name, {"data": str(save_problems(tmp_path, 70))}, shots)
    first, second = (run(task, lambda prompt: prompt, tmp_path, limit=1) for _ in range(2))
    assert first.texts == second.texts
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


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_refused_request_gives_the_servers_reason(concurrency, tmp_path):
    task = compare.load_task("retrieval", {"context_tokens": 50, "documents": 3})
    with pytest.raises(UserError, match="the prompt is too long"):
        run(task, lambda _: "the prompt is too long", tmp_path, concurrency=concurrency, status=400)


def test_too_few_worked_examples(tmp_path):
    with pytest.raises(UserError, match="manyshot needs 64 worked examples, but there are only 8"):
        compare.load_task("manyshot", {"data": str(save_problems(tmp_path))})
