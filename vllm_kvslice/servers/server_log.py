"""This module strips colours, prefixes and stack frames from a server's log."""

import re
from collections.abc import Sequence

_DECORATION = re.compile(
    r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\)(?:\x1b\[[0-9;]*m)? |\[rank\d+\]: "
    r"|(?:INFO|ERROR) [\d-]+ [\d:]+ \[\S+:\d+\] "
)
# Each process that fails adds a traceback. The stack frames are dropped, or they would push the
# first error out of the lines that `end_of` keeps.
_FRAMES = re.compile(r'^(?:Traceback \(.*|  File ".*(?:\n    .*)*)\n', re.MULTILINE)
_LINES, _WIDTH = 20, 500


def lines_of(text: str) -> list[str]:
    """Return the non-blank lines, without colours and the prefixes that vLLM and torch add."""
    return [line for line in _DECORATION.sub("", text).splitlines() if line.strip()]


def end_of(lines: Sequence[str]) -> list[str]:
    """Return the last distinct lines without stack frames, for quoting in an error message."""
    text = _FRAMES.sub("", "".join(f"{line}\n" for line in lines))
    return [line[:_WIDTH] for line in dict.fromkeys(text.splitlines())][-_LINES:]
