"""This module reads word problems in GSM8K's format from the user's own JSON Lines files."""

import re
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import jsonl

_FIELDS = ("question", "answer")
_MARK = "####"
_NUMBER = re.compile(
    r"(?:\+|(?P<minus>[-\u2212]))?\$?"
    r"(?P<digits>(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+|(?=\.[0-9]))(?:\.[0-9]+)?)\.?"
)
_QUOTED_CHARACTERS = 40


def read_splits(folder: Path) -> dict[str, list[dict[str, str]]]:
    """Read the problems to solve from `test`, and the worked examples from `train`."""
    paths = {split: folder / f"{split}.jsonl" for split in ("test", "train")}
    for path in paths.values():
        if not path.is_file():
            raise UserError(f"{path} is missing: the data folder needs test.jsonl and train.jsonl")
    return {split: read(path) for split, path in paths.items()}


def read(path: Path) -> list[dict[str, str]]:
    rows = jsonl.objects(path, path.read_bytes(), 'Each line needs a "question" and an "answer"')
    problems = [_problem(row, f"{path}, line {number}") for number, row in rows]
    if not problems:
        raise UserError(f"{path} is empty")
    return problems


def _problem(row: dict[str, Any], where: str) -> dict[str, str]:
    for field in _FIELDS:
        if not (isinstance(row.get(field), str) and row[field].strip()):
            raise UserError(f'{where}: expected an object with text under "{field}"')
    return {"question": row["question"], "answer": _answer(row["answer"], where)}


def _answer(text: str, where: str) -> str:
    """Normalise the final number, because lm-eval's exact match compares it as a string."""
    steps, mark, ending = text.strip().rpartition(_MARK)
    number = _NUMBER.fullmatch(ending.strip())
    if not (mark and number):
        found = f", not with {(mark + ending)[:_QUOTED_CHARACTERS]!r}" if mark else ""
        raise UserError(
            f'{where}: the answer must end with "#### " and a number alone, '
            f'as in "#### 18" or "#### -1,250.5"{found}'
        )
    digits = re.sub(r"\.0+$", "", re.sub(r"^\.", "0.", number["digits"]))
    return f"{steps}{_MARK} {'-' if number['minus'] else ''}{digits}"
