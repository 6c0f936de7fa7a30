"""Word problems in GSM8K's format, from the user's own JSONL files."""

import json
import re
from pathlib import Path

from vllm_kvslice.errors import UserError

_FIELDS = ("question", "answer")
_MARK = "####"
_NUMBER = re.compile(
    r"(?:\+|(?P<minus>[-\u2212]))?\$?"
    r"(?P<digits>(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+|(?=\.[0-9]))(?:\.[0-9]+)?)\.?"
)
_QUOTED_CHARACTERS = 40


def read_splits(folder: Path) -> dict[str, list[dict[str, str]]]:
    """`test` holds the problems to solve, and `train` the worked examples."""
    paths = {split: folder / f"{split}.jsonl" for split in ("test", "train")}
    for path in paths.values():
        if not path.is_file():
            raise UserError(f"{path} is missing: the data folder needs test.jsonl and train.jsonl")
    return {split: read(path) for split, path in paths.items()}


def read(path: Path) -> list[dict[str, str]]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not Unicode (byte {error.start}): save it as UTF-8") from None
    # Not str.splitlines, which also breaks at separators that JSON allows inside a string.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    problems = [
        _problem(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not problems:
        raise UserError(f"{path} is empty")
    return problems


def _problem(line: str, where: str) -> dict[str, str]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{where}: expected one JSON object on each line ({error.msg})") from None
    for field in _FIELDS:
        if not (isinstance(row, dict) and isinstance(row.get(field), str) and row[field].strip()):
            raise UserError(f'{where}: expected an object with text under "{field}"')
    return {"question": row["question"], "answer": _answer(row["answer"], where)}


def _answer(text: str, where: str) -> str:
    """The score compares what follows the mark letter for letter, so that gets one spelling."""
    steps, mark, ending = text.strip().rpartition(_MARK)
    number = _NUMBER.fullmatch(ending.strip())
    if not (mark and number):
        found = f", not with {(mark + ending)[:_QUOTED_CHARACTERS]!r}" if mark else ""
        raise UserError(
            f'{where}: the answer must end with "#### " and a number alone, '
            f'as in "#### 18" or "#### -1,250.5"{found}'
        )
    digits = re.sub(r"\.00?$", "", re.sub(r"^\.", "0.", number["digits"]))
    return f"{steps}{_MARK} {'-' if number['minus'] else ''}{digits}"
