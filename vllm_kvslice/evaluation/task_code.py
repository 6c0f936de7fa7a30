"""This module holds the code that the task files in `tasks/` call.

Its options arrive through lm-eval's `--metadata`.
"""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask

from vllm_kvslice.evaluation import logbook, problems

_DEPTHS = (0.0, 0.5, 0.25, 0.75, 1.0)


class Gsm8k(ConfigurableTask):
    """This is lm-eval's gsm8k with our file's overrides. It reads local files if `data` is set."""

    def __init__(self, config: dict[str, Any]) -> None:
        stock = yaml.safe_load(files("lm_eval").joinpath("tasks/gsm8k/gsm8k.yaml").read_text())
        merged = stock | config
        merged.pop("class", None)
        if merged["metadata"].get("data"):
            merged["custom_dataset"] = _local_problems
        super().__init__(config=merged)


def _local_problems(data: str, **_metadata: object) -> DatasetDict:
    splits = problems.read_splits(Path(data))
    return DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})


def logbooks(context_tokens: int, documents: int, **_metadata: object) -> DatasetDict:
    books = (
        logbook.write(context_tokens, _DEPTHS[seed % len(_DEPTHS)], seed)
        for seed in range(documents)
    )
    return DatasetDict({"test": Dataset.from_list([vars(book) for book in books])})
