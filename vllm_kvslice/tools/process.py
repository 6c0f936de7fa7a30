"""This module runs a child process that never outlives this one, with its output in a file."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_kvslice import settings
from vllm_kvslice.tools import interrupts, secrets

_STOP_SECONDS = 15
# The shell starts a watcher in the new process group, and then executes the program. The watcher
# reads a pipe that closes when this process ends, even by SIGKILL, and then stops the group.
_WATCHED = f"""
exec 3<&0 </dev/null
({{
    read -r _ <&3
    kill -TERM $$
    waited=0
    while kill -0 $$ && [ $((waited += 1)) -le {_STOP_SECONDS} ]; do sleep 1; done
    kill -KILL 0
}} >/dev/null 2>&1 &)
exec "$@" 3<&-
"""
_logs_to_keep: set[Path] = set()


def keep(log_file: Path) -> None:
    """Leave this log in place, because an error message names it."""
    _logs_to_keep.add(log_file)


@contextmanager
def child(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Run a program, with its output in a file, in a process group that ends with the block."""
    variables = settings.child_environment(environment)
    variables.pop("PROMETHEUS_MULTIPROC_DIR", None)  # Servers that share it mix their counters.
    hidden = secrets.among(variables, command)
    # An exception lets the caller report and tidy up after `kill`.
    with interrupts.as_keyboard_interrupt():
        with tempfile.NamedTemporaryFile(prefix="kvslice-", suffix=".log", delete=False) as output:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, "kvslice", *command],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        log_file = Path(output.name)
        try:
            yield process, log_file
        except Exception:
            keep(log_file)
            raise
        finally:
            if log_file not in _logs_to_keep:
                log_file.unlink(missing_ok=True)
            try:
                _stop(process)
            finally:
                with suppress(FileNotFoundError):  # A log that is kept ends up in bug reports.
                    text = log_file.read_text("utf-8", "replace")
                    log_file.write_text(secrets.scrub(text, hidden), "utf-8")


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:  # Leaving the block closes the pipe and waits for the process.
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        finally:  # This also runs after a second Ctrl-C.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
