"""Strips colours, prefixes and stack frames from a server's log."""

import re
from collections.abc import Sequence

_DECORATION = re.compile(
    r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\)(?:\x1b\[[0-9;]*m)? |\[rank\d+\]: "
    r"|(?:INFO|ERROR) [\d-]+ [\d:]+ \[\S+:\d+\] "
)
# Each process that fails adds a traceback, and their frames would push the first error out.
_FRAMES = re.compile(r'^(?:Traceback \(.*|  File ".*(?:\n    .*)*)\n', re.MULTILINE)
_LINES, _WIDTH = 20, 500


def lines_of(text: str) -> list[str]:
    return [line for line in _DECORATION.sub("", text).splitlines() if line.strip()]


def end_of(lines: Sequence[str]) -> list[str]:
    text = _FRAMES.sub("", "".join(f"{line}\n" for line in lines))
    return [line[:_WIDTH] for line in dict.fromkeys(text.splitlines())][-_LINES:]
