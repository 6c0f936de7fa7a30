"""Word problems in GSM8K's format, from the user's own JSONL files."""

import json
from pathlib import Path

from vllm_kvslice.errors import UserError

_FIELDS = ("question", "answer")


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
    # The score compares what follows the mark letter for letter.
    answer = row["answer"].strip()
    if "#### " not in answer:
        raise UserError(f'{where}: the answer must end with "#### " and the number')
    return {"question": row["question"], "answer": answer}
