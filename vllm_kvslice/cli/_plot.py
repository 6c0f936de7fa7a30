"""The options that save a picture."""

import argparse
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError

_SUFFIXES = (".png", ".svg", ".pdf")
_PICTURE = re.compile(rb"\x89PNG|%PDF|[^<{]{0,9}(<[?!][^>]*>\s*)*<svg")


def add_argument(parser: argparse.ArgumentParser) -> None:
    note = f"draw the result in a {' or '.join(_SUFFIXES)} file"
    parser.add_argument("--plot", type=Path, metavar="FILE", help=note)


def check(path: Path | None) -> None:
    """Call this before measuring, so that a bad name costs no run."""
    if path is None:
        return
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"--plot {path} must end in {' or '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise UserError(f"--plot {path}: there is no folder {path.parent}")
    refuse_to_overwrite("--plot", path)
    if not find_spec("matplotlib"):
        raise UserError("--plot needs matplotlib, which is not installed")


def refuse_to_overwrite(option: str, path: Path) -> None:
    """Only a picture may be replaced, so no slip can cost a config, a trace or any other input."""
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(1024)) and not _PICTURE.match(start):
                raise UserError(f"{option} {path} would overwrite a file that is not a picture")


def save(draw: Callable[[Any, Path], None], report: Any, path: Path | None) -> None:
    if path is None:
        return
    try:
        draw(report, path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
