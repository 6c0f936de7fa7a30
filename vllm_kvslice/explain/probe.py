"""This module builds the model in a child process: `python -m ... FILE MODEL FLAG...`.

FILE holds the question as JSON, and receives the answer. A child is needed because vLLM chooses
its platform once in a process, and because the mocked GPU cannot be undone.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import engine, failures, layers, mocked, survey
from vllm_kvslice.explain.gpus import Gpu
from vllm_kvslice.tools.engine_config import configure


def ask(
    model: str,
    flags: Sequence[str],
    gpu: Gpu | None,
    obstacle: str | None = None,
    caches: Sequence[str] = (),
) -> dict[str, Any]:
    """Describe the model's layers and engine, or raise the error that would stop its server.

    Without `gpu`, the platform is this machine's own. `obstacle` is why the plugin would be
    inactive on the real device. The model is built again with each cache type in `caches`.
    """
    notes = []
    try:
        if gpu:
            mocked.install(*gpu, obstacle=obstacle)
        config = configure(model, flags)  # vLLM loads the plugin here, if a server would.
        target = survey.build(config)
        if gpu:
            survey.require_kernels(config)
        try:
            survey.build_draft(config, target)
        except Exception as error:
            if failures.is_refusal(error):
                raise
            cause = failures.describe(error, "the draft model")
            notes.append(f"{cause} Its layers are not listed.")
        notes += survey.settle_cache(config)
        found = layers.describe(config, settings.load())
        answer = {"layers": found, "engine": engine.describe(config, target), "notes": notes}
    except (UserError, settings.SettingsError):
        raise
    except Exception as error:
        raise UserError(failures.describe(error, model)) from error
    others = {name: [*flags, "--kv-cache-dtype", name] for name in caches}
    return answer | {"caches": {n: _answer(model, f, gpu, obstacle) for n, f in others.items()}}


def _answer(*question: Any) -> dict[str, Any]:
    try:
        return ask(*question)
    except (UserError, settings.SettingsError) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    file, model, *flags = sys.argv[1:]
    question = json.loads(Path(file).read_text())
    Path(file).write_text(json.dumps(_answer(model, flags, *question)))
