"""Runs lm-eval against a server, and sets two such runs side by side."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError
from vllm_kvslice.tools.server import Server

TASKS_FOLDER = Path(__file__).parent / "tasks"
TASKS = {
    "gsm8k": "kvslice_gsm8k",
    "manyshot": "kvslice_gsm8k_manyshot",
    "retrieval": "kvslice_retrieval",
}
FILTERS = {"strict": "strict-match", "flexible": "flexible-extract"}

_DAY = 86_400  # lm-eval counts a request's wait in the queue against its timeout


@dataclass(frozen=True)
class Outcome:
    """One task on one server."""

    scores: dict[str, dict[str, float | None]]  # by filter: "score" and "stderr"
    texts: dict[int, str]  # by question: what the model wrote
    answers: dict[int, dict[str, str]]  # by question, then filter: what was extracted from that


def load_task(name: str, options: Mapping[str, Any], shots: int | None = None) -> Any:
    """One of `TASKS` with its data, so that a bad file is found before a server starts."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=TASKS_FOLDER, include_defaults=False, metadata=dict(options))
    try:
        with _captured_log():
            task = manager.load(TASKS[name])["tasks"][TASKS[name]]
    except UserError:
        raise
    except Exception as error:  # the hub's clients share no base class
        reason = " ".join(str(error).split())
        raise UserError(f"cannot load {name} ({reason}); --data reads local files") from error
    if shots is not None:
        task.set_config("num_fewshot", shots)
    wanted = task.config.num_fewshot
    if wanted and wanted > (examples := len(task.training_docs())):
        raise UserError(f"{name} needs {wanted} worked examples, but there are only {examples}")
    return task


def score(server: Server, task: Any, limit: int | None, concurrency: int) -> Outcome:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    client = {
        "model": server.model_name,
        "base_url": f"{server.url}/v1/completions",
        # Prompts go as text. With a tokenizer, lm-eval would cut long ones short and carry on.
        "tokenizer_backend": None,
        "num_concurrent": concurrency,
        "max_retries": 1,
        "timeout": _DAY,
    }
    with _captured_log() as records:
        try:
            run = simple_evaluate(
                model="local-completions",
                model_args=client,
                tasks=[task],
                task_manager=TaskManager(include_defaults=False),
                limit=limit,
            )
        except Exception as error:  # from requests or aiohttp, depending on the concurrency
            # The server's reason for a refusal is in the log, not in the error.
            said = (record.getMessage().removesuffix(" Retrying...") for record in records)
            reason = next((line for line in said if "request failed" in line), repr(error))
            raise server.failure("lm-eval failed", reason) from error
    return outcome(run["results"][task.task_name], run["samples"][task.task_name])


def outcome(results: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> Outcome:
    """From lm-eval's results for a task, and its samples: one for each question and filter."""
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
    return Outcome(scores, {sample["doc_id"]: sample["resps"][0][0] for sample in samples}, answers)


def side_by_side(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """Both scores, and the questions, counted from 0, on which the two runs part."""
    one, other = outcomes.values()
    questions = sorted(one.texts)
    return {
        "questions": len(questions),
        "scores": {name: each.scores for name, each in outcomes.items()},
        "different_answers": [q for q in questions if one.answers[q] != other.answers[q]],
        "different_texts": [q for q in questions if one.texts[q] != other.texts[q]],
    }


@contextmanager
def _captured_log() -> Iterator[list[logging.LogRecord]]:
    """Keep lm-eval's warnings off the screen: they advise on flags that `kvslice eval` lacks."""
    logger, handler = logging.getLogger("lm_eval"), BufferingHandler(sys.maxsize)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
