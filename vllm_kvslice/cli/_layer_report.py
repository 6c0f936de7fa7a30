"""This module prints the results of `kvslice bench layer`, each as soon as it is measured."""

import json
import math
import sys
from dataclasses import asdict
from typing import Any

from vllm_kvslice import formats
from vllm_kvslice.bench.layer_steps import ALTERNATIVE, PEER, Case, Figure
from vllm_kvslice.cli._output import as_json

_ROW = "  {:<13}{:<30}{:>9}{:>8}{:>10}{:>8}{:>10}"
_HELD_OUT = " (held out, not for tuning)"
_NOTES = """\
The limit is the time to read the step's distinct bytes at a copy's rate, or the tensor cores' time
if that is longer. The plan is made once a step, for all layers. The cache write is not timed.
A kernel in brackets is not the one that a server picks for that step."""


class Report:
    """A report is a table on stdout. With JSON there instead, the table goes to stderr.

    The JSON is one document with a line for each case, so an interrupted run loses none of them.
    """

    def __init__(self, is_json: bool) -> None:
        self._json = sys.stdout if is_json else None
        self._text = sys.stderr if is_json else sys.stdout
        self._separator = ""

    def _say(self, *lines: str) -> None:
        print(*lines, sep="\n", file=self._text, flush=True)

    def _dump(self, line: str) -> None:
        if self._json:
            print(line, file=self._json, flush=True)

    def begin(self, setup: dict[str, Any]) -> None:
        self._dump(json.dumps(setup).removesuffix("}") + ', "results": [')
        self._say("{device}, torch {torch}; blocks of {block_size}".format(**setup))
        self._say(_ROW.format("Cache", "Kernel", "us", "Speed", "Of limit", "Error", "Plan, us"))

    def add(self, case: Case, figures: list[Figure]) -> None:
        result = asdict(case) | {"figures": [as_json(figure) for figure in figures]}
        self._dump(self._separator + json.dumps(result))
        self._separator = ","
        layer = f"{case.layer}, {case.shape}" if case.layer else case.shape
        self._say(f"{case.step} on {layer}{_HELD_OUT * case.is_held_out}", *map(_row, figures))

    def end(self, summary: dict[str, list[dict[str, Any]]] | None) -> None:
        self._dump(f'], "summary": {json.dumps(summary)}}}')
        self._say("", _NOTES)
        if summary and summary["means"]:
            self._say("", "Geometric means over the layers without a window:")
            for mean in sorted(summary["means"], key=_group):
                self._say(_line("{step:<14}{speed:.2f}x over {layers} layer(s)", mean))
        if summary and summary["worst_decodes"]:
            self._say("", "The worst decode:")
            for worst in sorted(summary["worst_decodes"], key=_group):
                self._say(_line("{speed:.2f}x in {step} on {layer}, of {cases} case(s)", worst))


def _group(entry: dict[str, Any]) -> tuple[bool, str]:
    return entry["is_held_out"], entry["cache"]


def _line(template: str, entry: dict[str, Any]) -> str:
    held_out = _HELD_OUT * entry["is_held_out"]
    return f"  {_short(entry['cache']):<14}{template.format(**entry)}{held_out}"


def _short(cache: str) -> str:
    return "fp8" if cache == formats.FP8_E4M3.name else cache


def _row(figure: Figure) -> str:
    time, limit = figure.microseconds, figure.limit_microseconds
    names = {PEER: f"stock {figure.kernel}", ALTERNATIVE: f"({figure.kernel})"}
    row = _ROW.format(
        _short(figure.cache),
        names.get(figure.role, figure.kernel),
        f"{time:.1f}" if time else "",
        f"{figure.speed:.2f}x" if figure.speed else "",
        f"{limit / time:.0%}" if limit and time else "",
        f"{figure.error:.4f}" if math.isfinite(figure.error) else "",
        f"{figure.planner_microseconds:.1f}" if figure.planner_microseconds else "",
    ).rstrip()
    return f"{row}  Failed: {figure.failure}" if figure.failure else row
