"""Python in a process of its own: vLLM settles on a platform once, when it is first imported."""

import subprocess
import sys
from pathlib import Path

from vllm_kvslice import settings

ROOT = Path(__file__).parents[1]
CPU = {"VLLM_KVSLICE_CPU": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def python(arguments, environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=settings.child_environment(environment),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )


def run_python(arguments, environment):
    """The standard output of a program that must succeed."""
    done = python(arguments, environment)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
