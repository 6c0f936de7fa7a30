"""Many questions for `explain` in one process, since importing vLLM takes most of the time."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.explain.families import save
from tests.processes import run_python
from vllm_kvslice import settings
from vllm_kvslice.check import plain_layer, setup
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import mocked, probe
from vllm_kvslice.explain.gpus import GPUS

TIMES = {"ours": 1.0, "stock": 2.0}


class Layers(list):
    engine: dict
    whole: dict  # all that the probe answered


def ask_all(questions):
    """Each is (config, GPU, flags, environment[, caches]). An answer is the layers or an error.

    With no config, the answer is `kvslice check`'s paths on that GPU, timed if there are `Flags`.
    `$MODEL` in a flag stands for the config's folder.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.json")
        file.write_text(json.dumps(list(questions.values())))
        environment = {"VLLM_CACHE_ROOT": folder, "HF_HUB_OFFLINE": "1"}
        unset = dict.fromkeys(settings.VARIABLES, "")
        run_python(["-m", "tests.explain.asking", file], mocked.ENVIRONMENT | environment | unset)
        answers = dict(zip(questions, json.loads(file.read_text()), strict=True))
    for name, answer in answers.items():
        if isinstance(answer, dict) and "engine" in answer:
            answers[name] = Layers(answer["layers"])
            answers[name].engine, answers[name].whole = answer["engine"], answer
    return answers


def states(layer, key="active"):
    return {name: path[key] for name, path in layer["paths"].items() if name != "share"}


@contextmanager
def _timing_nothing():
    """The speed check runs up to its launches, on vLLM's own builder and its metadata."""
    from vllm.v1.attention.backends import flash_attn

    from vllm_kvslice.backends.cuda import speedcheck

    with (
        mock.patch.multiple(speedcheck, _CACHE_BYTES=2**20, DecodeCall=mock.DEFAULT),
        mock.patch.object(speedcheck, "partial", lambda *_: lambda: None),
        mock.patch.object(speedcheck.timing, "replay_in_turns", lambda *_, **__: TIMES),
        mock.patch.multiple(
            flash_attn, create=True, PIN_MEMORY=False, get_scheduler_metadata=lambda **_: None
        ),
    ):
        yield


def _answer(folder, config, gpu, flags, environment, caches=()):
    with mock.patch.dict(os.environ, environment):
        if config is None:
            mocked.install(*GPUS[gpu])
            with mock.patch.multiple(plain_layer, _DEVICE="cpu"), _timing_nothing():
                asked = Flags(64, 8192, 32768, **dict(flags))
                paths = setup.paths(settings.load(), "cuda", asked, is_timed=bool(flags))
            return {path.key: [path.active, path.why, path.microseconds] for path in paths}
        model = save(config, folder)
        try:
            flags = [flag.replace("$MODEL", model) for flag in flags]
            return probe.ask(model, flags, GPUS[gpu], None, caches)
        except UserError as error:
            return str(error)


if __name__ == "__main__":
    job = Path(sys.argv[1])
    asked = enumerate(json.loads(job.read_text()))
    job.write_text(json.dumps([_answer(job.with_name(str(n)), *each) for n, each in asked]))
