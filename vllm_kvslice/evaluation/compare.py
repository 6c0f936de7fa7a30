"""This module runs lm-eval against a server, and compares two such runs."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError
from vllm_kvslice.evaluation.logprobs import Token
from vllm_kvslice.servers.server import Server

TASKS_FOLDER = Path(__file__).parent / "tasks"
TASKS = {
    "gsm8k": "kvslice_gsm8k",
    "manyshot": "kvslice_gsm8k_manyshot",
    "retrieval": "kvslice_retrieval",
    "shared": "kvslice_gsm8k_shared",
}
FILTERS = {"strict": "strict-match", "flexible": "flexible-extract"}

_FEWSHOT_SEED = 1234  # lm-eval's default


@dataclass(frozen=True)
class Outcome:
    """This holds the results of one task on one server."""

    # Each of lm-eval's answer filters has a "score" and a "stderr".
    scores: dict[str, dict[str, float | None]]
    texts: dict[int, str]  # This maps each question to the text that the model wrote.
    # This maps each question to the answer that each filter extracted from that text.
    answers: dict[int, dict[str, str]]
    # For each filter, this says which questions were answered correctly.
    correct: dict[str, dict[int, bool]] = field(default_factory=dict)
    # This maps each question to the generated tokens.
    tokens: Mapping[int, Sequence[Token]] = field(default_factory=dict)


def load_task(name: str, options: Mapping[str, Any], shots: int | None = None) -> Any:
    """Load one of `TASKS` with its data, so that a bad file is found before a server starts."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=TASKS_FOLDER, include_defaults=False, metadata=dict(options))
    try:
        with _quiet():
            task = manager.load(TASKS[name])["tasks"][TASKS[name]]
    except UserError:
        raise
    except Exception as error:  # The hub's clients share no base class for errors.
        reason = " ".join(str(error).split())
        raise UserError(f"cannot load {name} ({reason}); --data reads local files") from error
    if shots is not None:
        task.set_config("num_fewshot", shots)
    wanted = task.config.num_fewshot
    if wanted and wanted > (examples := len(task.training_docs())):
        raise UserError(f"{name} needs {wanted} worked examples, but there are only {examples}")
    return task


def score(
    server: Server,
    task: Any,
    limit: int | None,
    concurrency: int,
    salt: str | None = None,
    show: Callable[[str], object] = lambda line: None,
) -> Outcome:
    """Run a task. A new `salt` keeps the server from reusing what earlier runs have cached."""
    from lm_eval.evaluator import evaluate

    from vllm_kvslice.evaluation.model import ServedModel

    model = ServedModel(server, concurrency, salt, show)
    task.set_fewshot_seed(_FEWSHOT_SEED)
    with _quiet():
        run = evaluate(lm=model, task_dict={"tasks": {task.task_name: task}}, limit=limit)
    # There is one sample for each question and filter.
    results, samples = run["results"][task.task_name], run["samples"][task.task_name]
    scores = {}
    for short, name in FILTERS.items():
        error = results[f"exact_match_stderr,{name}"]  # "N/A" for a single question
        scores[short] = {
            "score": float(results[f"exact_match,{name}"]),
            "stderr": None if isinstance(error, str) else float(error),
        }
    answers: dict[int, dict[str, str]] = {}
    for sample in samples:
        answers.setdefault(sample["doc_id"], {})[sample["filter"]] = sample["filtered_resps"][0]
    texts = {sample["doc_id"]: sample["resps"][0][0] for sample in samples}
    correct = {
        short: {s["doc_id"]: bool(s.get("exact_match")) for s in samples if s["filter"] == name}
        for short, name in FILTERS.items()
    }
    return Outcome(scores, texts, answers, correct, model.tokens)


def side_by_side(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """Return both scores, and the questions on which the runs differ, counted from 0."""
    one, other = outcomes.values()
    questions = sorted(one.texts.keys() & other.texts.keys())
    return {
        "questions": len(questions),
        "scores": {name: each.scores for name, each in outcomes.items()},
        "different_answers": [q for q in questions if one.answers[q] != other.answers[q]],
        "different_texts": [q for q in questions if one.texts[q] != other.texts[q]],
    }


def _quiet() -> AbstractContextManager[object]:
    """Hide lm-eval's progress bars, and its warnings, which name flags that we do not have."""
    logging.getLogger("lm_eval").setLevel(logging.CRITICAL)
    return redirect_stderr(io.StringIO())
