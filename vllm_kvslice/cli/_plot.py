"""This module checks the options that save a picture, and draws the benchmarks' bar chart."""

import argparse
import re
from collections.abc import Mapping, Sequence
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
    """Refuse a bad file name before the benchmark runs."""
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
    """Allow only a picture to be replaced, so that a typo cannot destroy a config or a trace."""
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(1024)) and not _PICTURE.match(start):
                raise UserError(f"{option} {path} would overwrite a file that is not a picture")


def save_bars(
    path: Path, title: str, axis: str, baseline: str, rows: Sequence[tuple[str, Mapping[str, Any]]]
) -> None:
    """Draw each row's ratios to the baseline as bars. A string is shown in place of a bar."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for _, bars in rows for name in bars))
    with rc_context({"text.parse_math": False}):  # A name may hold dollar signs.
        figure = Figure((9, 1.3 + 0.16 * (len(names) + 1) * len(rows)), layout="constrained")
        axes, thickness = figure.subplots(), 0.8 / max(len(names), 1)
        marks: list[Any] = [axes.axvline(1, color="black", linestyle="--", linewidth=1)]
        for order, name in enumerate(names):
            offset = (order + 0.5) * thickness - 0.4
            values = {i + offset: bars[name] for i, (_, bars) in enumerate(rows) if name in bars}
            lengths = [0 if isinstance(each, str) else each for each in values.values()]
            texts = [each if isinstance(each, str) else f"{each:.2f}x" for each in values.values()]
            marks.append(axes.barh(list(values), lengths, thickness))
            axes.bar_label(marks[-1], texts, padding=3, size=8)
        axes.set_yticks(range(len(rows)), [label for label, _ in rows], size=8)
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=axis, xmargin=0.12)
        figure.suptitle(title)
        labels = [baseline, *names]
        figure.legend(marks, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None
