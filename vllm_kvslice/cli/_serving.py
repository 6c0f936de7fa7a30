"""What the commands that start a server share: arguments and progress."""

import argparse
import time
from types import TracebackType

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

_QUIET_SECONDS = 15


def add_vllm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vllm",
        nargs=argparse.REMAINDER,
        default=[],
        help="pass everything after this to vllm serve",
    )


def plain_console(*, stderr: bool = False) -> Console:
    """Model names, answers and log lines are text, never rich's markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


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
