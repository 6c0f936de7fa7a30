"""What the commands that start a server share: arguments, progress and parts of reports."""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from vllm_kvslice import settings
from vllm_kvslice.servers import variants
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.servers.server_arguments import VLLM_SERVE

_QUIET_SECONDS = 15


class _VllmArguments(argparse.Action):
    """A `vllm serve` that is asked for help prints it and ends, so the command does too."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        if asked := [word for word in values if word.partition("=")[0] in ("-h", "--help")]:
            variables = variants.plugin(variants.best_device()).environment
            command = [*VLLM_SERVE, asked[0]]
            done = subprocess.run(
                command,
                env=settings.child_environment(variables),
                stdout=subprocess.PIPE,
                text=True,
            )
            print(done.stdout, end="")
            parser.exit(done.returncode)


def add_vllm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vllm",
        nargs=argparse.REMAINDER,
        action=_VllmArguments,
        default=[],
        help="pass everything after this to vllm serve",
    )


def plain_console(*, stderr: bool = False) -> Console:
    """Model names, answers and log lines are text, never rich's markup."""
    file = sys.stderr if stderr else sys.stdout  # as it is now: lm-eval runs with stderr redirected
    return Console(file=file, markup=False, highlight=False, emoji=False)


def describe(variant: Mapping[str, Any]) -> list[str]:
    """Lines that say what ran in a report's variant."""
    paths = Paths(**variant["paths"])
    first, *others = paths.lines()
    others = others if paths.active else []
    if flags := variant["vllm_arguments"]:
        others.insert(0, f"flags: {shlex.join(flags)}")
    return [f"{variant['name']}: {first}", *(f"  {line}" for line in others)]


class Status:
    """Progress on stderr: a spinner in a terminal, and a line now and then in a file."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        text = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._progress = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=text),
            console=self._console,
            transient=True,
            expand=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("")
        self._last_said = time.monotonic()

    def __enter__(self) -> "Status":
        self._progress.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._progress.stop()

    def say(self, line: str) -> None:
        """A line that stays."""
        self._console.print(line, soft_wrap=True)
        self._last_said = time.monotonic()

    def show(self, line: str) -> None:
        """A line that the next one replaces."""
        self._progress.update(self._task, description=line)
        overdue = time.monotonic() - self._last_said > _QUIET_SECONDS
        if line and overdue and not self._console.is_terminal:
            self.say(f"  ... {line[:120]}")
