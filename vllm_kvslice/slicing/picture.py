"""This module draws a plan as text or SVG, with queries down and keys across, without torch."""

from bisect import bisect_right
from collections.abc import Iterable
from html import escape
from itertools import pairwise

from vllm_kvslice.slicing.plan import Kind, Plan, Span, Tile

# Each kind has a letter, a colour and a meaning. Letters keep the picture readable without colour.
LEGEND = {
    Kind.FULL: (".", "#4daf7c", "no mask"),
    Kind.CAUSAL: ("c", "#56a5e0", "causal mode"),
    Kind.TRIANGLE: ("t", "#f0b429", "triangular mask"),
    Kind.ROW: ("r", "#e8794a", "one-row mask"),
    Kind.WINDOW: ("w", "#b784d6", "window mask"),
    Kind.UNSLICED: ("m", "#d9534f", "full mask"),
}

_MAX_TEXT_ROWS = 12
_SVG_WIDTH, _SVG_MAX_HEIGHT, _SVG_MIN_HEIGHT = 760, 380, 60
_MARGIN, _TOP, _BOTTOM = 60, 64, 64
_LABEL_WIDTH = 44


def text_grid(plan: Plan, width: int) -> list[list[Kind | None]]:
    """Return the kind of tile for each character. Tiles are to scale, with gaps if they fit."""
    calls = plan.calls
    queries, ranges = (_between_edges(spans) for spans in zip(*(c[:2] for c in calls), strict=True))
    if ranges[0].start > 0:
        ranges.insert(0, Span(0, ranges[0].start))
    columns = _cells(ranges, width, gaps=True)
    # A character is about twice as tall as it is wide.
    height = round(width * plan.query_len / (plan.context_len + plan.query_len) / 2)
    rows = _cells(queries, min(max(height, len(queries)), _MAX_TEXT_ROWS), gaps=False)
    grid = []
    for query in filter(None, rows):
        in_row = [call for call in calls if call.query.start <= query.start < call.query.stop]
        grid.append([_kind_at(in_row, kv.start) if kv else None for kv in columns])
    return grid


def _between_edges(spans: Iterable[Span]) -> list[Span]:
    """Split the spans at every point where one of them starts or stops."""
    return [Span(*pair) for pair in pairwise(sorted({edge for span in spans for edge in span}))]


def _kind_at(calls: list[Tile], key: int) -> Kind | None:
    return next((call.kind for call in calls if call.kv.start <= key < call.kv.stop), None)


def _cells(spans: list[Span], count: int, *, gaps: bool) -> list[Span | None]:
    """Return the span that each of at most `count` cells shows, skipping some if cells are few."""
    total, gap = spans[-1].stop, int(gaps and 3 * len(spans) <= count)
    spare = count - len(spans) * (1 + gap)
    if spare < 0:
        starts = [span.start for span in spans]
        return [spans[bisect_right(starts, (i + 0.5) * total / count) - 1] for i in range(count)]
    cells: list[Span | None] = []
    for span in spans:
        cells += [span] * (1 + spare * span.size // total) + [None] * gap
    return cells[: len(cells) - gap]


def svg(plan: Plan, title: str) -> str:
    keys = plan.context_len + plan.query_len
    x_scale = _SVG_WIDTH / keys
    height = min(max(plan.query_len * x_scale, _SVG_MIN_HEIGHT), _SVG_MAX_HEIGHT)
    y_scale, bottom = height / plan.query_len, _TOP + height
    parts = [_text(_MARGIN, 24, title, "start", size=15)]
    parts.append(_box(_MARGIN, _TOP, _SVG_WIDTH, height, "#eeeeee"))
    for tile in plan.calls:
        left, top = _MARGIN + tile.kv.start * x_scale, _TOP + tile.query.start * y_scale
        colour = LEGEND[tile.kind][1]
        parts.append(_box(left, top, tile.kv.size * x_scale, tile.query.size * y_scale, colour))

    query_start = _MARGIN + plan.context_len * x_scale
    if plan.context_len:
        parts.append(_text(_MARGIN, _TOP - 8, "context", "start"))
        parts.append(f'<path d="M{query_start:.1f} {_TOP - 20}V{bottom:.1f}" stroke="#222222"/>')
    parts.append(_text(_MARGIN + _SVG_WIDTH, _TOP - 8, "query", "end"))
    for key in _spaced({0, keys, *(tile.kv.start for tile in plan.tiles)}, _LABEL_WIDTH / x_scale):
        parts.append(_text(_MARGIN + key * x_scale, bottom + 16, str(key), "middle"))
    for row in _spaced({plan.query_len, *(tile.query.start for tile in plan.tiles)}, 14 / y_scale):
        parts.append(_text(_MARGIN - 6, _TOP + row * y_scale + 4, str(row), "end"))

    used = {tile.kind for tile in plan.calls}
    entries = [(colour, meaning) for kind, (_, colour, meaning) in LEGEND.items() if kind in used]
    for i, (colour, meaning) in enumerate([*entries, ("#eeeeee", "skipped")]):
        parts.append(_box(_MARGIN + 150 * i, bottom + 34, 14, 14, colour))
        parts.append(_text(_MARGIN + 150 * i + 20, bottom + 46, meaning, "start"))
    size = f'width="{_SVG_WIDTH + 2 * _MARGIN}" height="{round(bottom) + _BOTTOM}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([head, f'<rect {size} fill="#ffffff"/>', *parts, "</svg>\n"])


def _spaced(positions: set[int], least: float) -> list[int]:
    """Return as many positions as can be labelled without overlap, always including the last."""
    kept: list[int] = []
    for position in sorted(positions, reverse=True):
        if not kept or kept[-1] - position >= least:
            kept.append(position)
    return kept


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" '
        f'fill="{colour}" stroke="#ffffff"/>'
    )


def _text(x: float, y: float, text: str, anchor: str, size: int = 12) -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}" '
        f'fill="#222222">{escape(text)}</text>'
    )
