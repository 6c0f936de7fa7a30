"""The process in which vLLM builds the model: `python -m ... QUESTION ANSWER_FILE`.

It is a process of its own because vLLM settles on a platform once, and the GPU is mocked for good.
"""

import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_kvslice import plugin, settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import layers, mocked, survey
from vllm_kvslice.explain.gpus import Gpu


def ask(model: str, flags: Sequence[str], gpu: Gpu | None) -> list[dict[str, Any]]:
    """With no GPU, the platform is this machine's own."""
    if gpu:
        mocked.install(*gpu)
    plugin.register()
    try:
        config = survey.configure(model, flags)
        survey.build(config)
    except (UserError, settings.SettingsError):
        raise
    except Exception as error:
        raise UserError(f"vLLM cannot set up {model}: {_cause(error)}") from error
    return layers.describe(config, settings.load())


def _cause(error: Exception) -> str:
    if callable(getattr(error, "errors", None)):  # pydantic's
        text = error.errors()[0]["msg"].removeprefix("Value error, ")  # type: ignore[attr-defined]
    else:
        text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or repr(error)
    return " ".join(text.split())


def _main(question: str, answer_file: str) -> None:
    model, flags, gpu = json.loads(question)
    answer: dict[str, Any]
    try:
        answer = {"layers": ask(model, flags, gpu and Gpu(*gpu))}
    except (UserError, settings.SettingsError) as error:
        answer = {"error": str(error)}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    _main(*sys.argv[1:])
