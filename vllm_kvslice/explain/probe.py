"""The process in which vLLM builds the model: `python -m ... ANSWER_FILE GPU MODEL FLAG...`.

It is a process of its own because vLLM settles on a platform once, and the GPU is mocked for good.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_kvslice import plugin, settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import engine, failures, layers, mocked, survey
from vllm_kvslice.explain.gpus import Gpu
from vllm_kvslice.tools.engine_config import configure


def ask(
    model: str, flags: Sequence[str], gpu: Gpu | None, note: Callable[[str], object] = print
) -> dict[str, Any]:
    """With no GPU, the platform is this machine's own."""
    try:
        if gpu:
            mocked.install(*gpu)
        plugin.register()
        config = configure(model, flags)
        target = survey.build(config)
        if gpu:
            survey.require_kernels(config)
        try:
            survey.build_draft(config, target)
        except Exception as error:
            if failures.is_refusal(error):
                raise
            note(failures.describe(error, "the draft model") + " Its layers are not listed.")
        found = layers.describe(config, settings.load())
        return {"layers": found, "engine": engine.describe(config, target)}
    except (UserError, settings.SettingsError):
        raise
    except Exception as error:
        raise UserError(failures.describe(error, model)) from error


def _main(answer_file: str, gpu_json: str, model: str, *flags: str) -> None:
    gpu = json.loads(gpu_json)
    answer: dict[str, Any]
    notes: list[str] = []
    try:
        answer = ask(model, flags, gpu and Gpu(*gpu), notes.append) | {"notes": notes}
    except (UserError, settings.SettingsError) as error:
        answer = {"error": str(error)}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    _main(*sys.argv[1:])
