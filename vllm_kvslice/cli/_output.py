"""This module prints the commands' results on stdout and their progress on stderr."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, track
from rich.table import Column, Table

Item = TypeVar("Item")
_QUIET_SECONDS = 15


def plain_console(*, stderr: bool = False) -> Console:
    """Return a console that never reads a model's name, an answer or a log line as markup."""
    # The stream is bound here, because `eval` later redirects stderr to silence lm-eval.
    file = sys.stderr if stderr else sys.stdout
    return Console(file=file, markup=False, highlight=False, emoji=False)


def print_result(args: argparse.Namespace, report: Any, print_text: Callable[[Any], None]) -> None:
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)


def as_json(figure: Any) -> dict[str, Any]:
    """Return a figure's fields. JSON has no infinity, so an error that is not finite is null."""
    return asdict(figure) | {"error": figure.error if math.isfinite(figure.error) else None}


def table(labels: Sequence[str], figures: Sequence[str]) -> Table:
    """Return an empty table, with the labels aligned left and the figures aligned right."""
    columns = [Column(name, overflow="fold") for name in labels]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def with_progress(items: Sequence[Item], description: str = "Measuring") -> Iterable[Item]:
    return track(items, description, console=plain_console(stderr=True), transient=True)


class Status(Progress):
    """This shows a spinner in a terminal. If stderr is redirected, it prints occasional lines."""

    def __init__(self) -> None:
        console, text = plain_console(stderr=True), Column(no_wrap=True, ratio=1)
        super().__init__(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=text),
            console=console,
            transient=True,
            expand=True,
            disable=not console.is_terminal,
        )
        self._task, self._last_said = self.add_task(""), time.monotonic()

    def say(self, line: str) -> None:
        """Print a permanent line above the spinner."""
        self.console.print(line, soft_wrap=True)
        self._last_said = time.monotonic()

    def show(self, line: str) -> None:
        """Show a line that the next one replaces."""
        self.update(self._task, description=line)
        if line and self.disable and time.monotonic() - self._last_said > _QUIET_SECONDS:
            self.say(f"  ... {line[:120]}")
