"""Finds in a server's log why it failed."""

import re
import signal
from collections.abc import Sequence

_DECORATION = re.compile(
    r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\)(?:\x1b\[[0-9;]*m)? |\[rank\d+\]: "
    r"|(?:INFO|ERROR) [\d-]+ [\d:]+ \[\S+:\d+\] "  # a warning's traceback is no cause
)
_ERROR = re.compile(
    r"(?:[\w.]+(?:Error|Exception):|[\w. -]+: error:|Fatal Python error:|\s+what\(\):"
    r"|\s+Value error,|\s+(?=.* \[type=)) (.+)"
)
# These only say that another error came first, or is about to be named.
_ENGINE_ENDED = re.compile(r"See root cause|See stack trace")
_ECHO = re.compile(rf"{_ENGINE_ENDED.pattern}|\d+ validation errors? for")
_EXIT_CODE = re.compile(r"(?:Failed core proc\(s\): \{'\w+':|unexpectedly \(exit code:) (-?\d+)")
_NOT_A_HUB_NAME = re.compile(r"Repo id must.*: '(.*)'\.")
# What Python says at exit, whatever went wrong.
_NOISE = re.compile(r"resource_tracker|warnings\.warn\(")


def lines_of(text: str) -> list[str]:
    return [line for line in _DECORATION.sub("", text).splitlines() if line.strip()]


def cause(lines: Sequence[str], exit_code: int | None) -> str | None:
    """The first error in the log, which is the cause of any later ones, or how a process ended."""
    if exit_code is not None and exit_code < 0:
        return f"it {_ending(exit_code)}"
    for line in lines:
        if ended := _EXIT_CODE.search(line):
            return f"its engine {_ending(int(ended[1]))}"
        if (error := _ERROR.match(line)) and not _ECHO.search(line):
            missing = _NOT_A_HUB_NAME.match(error[1])
            return f"there is no folder {missing[1]}" if missing else error[1].split(" [type=")[0]
    if any(map(_ENGINE_ENDED.search, lines)):  # vLLM often misses the exit code
        return (
            "its engine ended without any message, which points to SIGKILL, "
            "perhaps for lack of memory"
        )
    return None


def last_words(lines: Sequence[str]) -> str:
    return next((line for line in reversed(lines) if not _NOISE.search(line)), "no output")


def _ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"ended with status {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    hint = ", perhaps for lack of memory" if exit_code == -signal.SIGKILL else ""
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}{hint}"
