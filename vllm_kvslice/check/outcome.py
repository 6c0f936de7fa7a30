"""This module runs one check and holds its result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Finding:
    passed: bool
    detail: str


Check = Callable[[], Finding]


def within(error: float, limit: float, remark: str = "") -> Finding:
    return Finding(error <= limit, f"{remark}error {error:.2g}, limit {limit:g}")


def attempt(check: Check) -> Finding:
    """Run a check. An exception counts as a failure, so that the other checks still run."""
    try:
        return check()
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        return Finding(False, without_home(f"raised {type(error).__name__}: {lines[0]}"))


def without_home(text: str) -> str:
    """Hide the home directory, which would put the user's name into a bug report."""
    home = str(Path.home())
    return text.replace(home, "~") if len(home) > 1 else text
