"""The planner cuts a prefill into tiles, and chooses each tile's mask. It does not need torch.

Keys are laid out `[real context | context padding | real query | query padding]`. Query padding
needs no mask, since causality hides it from every real row.
"""

from collections.abc import Hashable
from enum import Enum
from operator import index
from typing import NamedTuple

MAX_MASK_BYTES = 2**31  # FusedSDPA returns NaN if one sequence's mask reaches this size.
# This is the largest multiple of 1024 whose square float32 mask is smaller than that.
_MAX_MASKED_CHUNK = 22 * 1024
MIN_SUBTILE = 1024  # vllm-gaudi itself never makes a tile smaller than this.
_MAX_SUBTILES = 4  # More along one side would add many calls and skip few scores.
_FAST_MULTIPLE = 128  # FusedSDPA is reported to be 30% slower on other lengths.


class Kind(Enum):
    """A tile's kind says which mask its kernel call needs."""

    FULL = "full"  # every key is visible: no mask
    CAUSAL = "causal"  # the kernel's causal mode: no mask
    TRIANGLE = "triangle"  # on the diagonal: a mask shared by all tiles of its size
    ROW = "row"  # may hold context padding: a mask [B, 1, 1, KV]
    WINDOW = "window"  # crosses the edge of a window: a mask [B or 1, 1, Q, KV]
    UNSLICED = "unsliced"  # the whole prefill with its full mask, shown only for comparison


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Tile(NamedTuple):
    query: Span
    kv: Span
    kind: Kind

    @property
    def masked(self) -> bool:
        return self.kind not in (Kind.FULL, Kind.CAUSAL)

    @property
    def shape(self) -> tuple[int, int]:
        return self.query.size, self.kv.size

    @property
    def scores(self) -> int:
        """Return the number of scores for one head. A causal call skips the masked ones."""
        rows, columns = self.shape
        return rows * columns - (rows * (rows - 1) // 2 if self.kind is Kind.CAUSAL else 0)


class Plan(NamedTuple):
    """A plan lists the tiles in the order that they run, grouped by KV range.

    The first tile of each query range must have no empty row. So the KV ranges normally run from
    the last key to the first, which starts on the diagonal. If the plan has subtiles and its first
    KV range is unmasked, they run forward instead. The device then works on large calls while the
    host launches the small subtiles.
    """

    query_len: int
    context_len: int
    min_context: int  # Every sequence has at least this many real context tokens.
    window: int | None
    tiles: tuple[Tile, ...]
    min_subtile: int | None = None  # With None, each triangular tile is one call.

    @property
    def calls(self) -> list[Tile]:
        """Return one tile for each kernel call, with triangular tiles cut into their subtiles."""
        return [subtile for tile in self.tiles for subtile in self.subtiles(tile)]

    def subtiles(self, tile: Tile) -> list[Tile]:
        """Cut a triangular tile into equal squares, and drop those above the diagonal.

        Only the squares on the diagonal need the mask, and all of them have one shape.
        """
        if tile.kind is not Kind.TRIANGLE or self.min_subtile is None:
            return [tile]
        side = _subtile_side(tile.query.size, self.min_subtile)
        columns = cut(*tile.kv, side)
        return [
            Tile(rows, columns[j], Kind.TRIANGLE if i == j else Kind.FULL)
            for i, rows in enumerate(cut(*tile.query, side))
            for j in range(i + 1)
        ]

    def may_hold_padding(self, kv: Span) -> bool:
        return max(kv.start, self.min_context) < min(kv.stop, self.context_len)

    def depends_on_lengths(self, tile: Tile) -> bool:
        """Return whether the tile's mask depends on each sequence's true context length."""
        padded = self.min_context < self.context_len
        return tile.masked and padded and tile.kv.start < self.context_len

    def mask_key(self, tile: Tile) -> Hashable:
        """Return a key that is equal for tiles that can share one mask."""
        if tile.kind is Kind.ROW:
            return (tile.kv.start,)
        if self.depends_on_lengths(tile):
            return (tile.kv.start, tile.query.start)
        return (self.context_len + tile.query.start - tile.kv.start, *tile.shape)

    def mask_bytes(self, batch: int = 1, itemsize: int = 2) -> int:
        """Return the total size of the masks that one run builds."""
        elements = {
            self.mask_key(tile): (batch if self.depends_on_lengths(tile) else 1)
            * (1 if tile.kind is Kind.ROW else tile.query.size)
            * tile.kv.size
            for tile in self.calls
            if tile.masked
        }
        return sum(elements.values()) * itemsize

    def describe(self) -> str:
        calls = self.calls
        masked = sum(tile.masked for tile in calls)
        return (
            f"query {self.query_len}, context {self.context_len}, "
            f"{len(calls)} tiles, {masked} masked"
        )


def plan_tiles(
    query_len: int,
    context_len: int,
    chunk_size: int,
    *,
    causal_tiles: bool,
    min_context: int | None = None,
    window: int | None = None,
    min_subtile: int | None = None,
) -> Plan:
    """Plan `query_len` new tokens against `context_len` cached positions.

    The first `min_context` context positions are known to be real, and None means that all are.
    With `window`, a token attends to that many real tokens, itself included. With `min_subtile`,
    triangular tiles are cut into subtiles whose side is at least that long.

    With `causal_tiles`, diagonal tiles use the kernel's causal mode instead of a triangular mask.
    """
    # `index` makes torch.compile specialise on a size that it was treating as dynamic.
    query_len, context_len, chunk_size = index(query_len), index(context_len), index(chunk_size)
    min_context = context_len if min_context is None else index(min_context)
    window = None if window is None else index(window)
    min_subtile = None if min_subtile is None else index(min_subtile)
    if query_len < 1 or chunk_size < 1 or not 0 <= min_context <= context_len:
        raise ValueError(
            f"cannot plan a query of {query_len} on a context of {context_len}, "
            f"{min_context} of it proven real, in chunks of {chunk_size}"
        )
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    if min_subtile is not None and min_subtile < 1:
        raise ValueError(f"min_subtile must be at least 1, not {min_subtile}")
    if window is not None and window >= context_len + query_len:
        window = None
    plan = Plan(query_len, context_len, min_context, window, ())

    if window is None and causal_tiles and context_len == 0:
        whole = Span(0, query_len)
        return Plan(query_len, 0, 0, None, (Tile(whole, whole, Kind.CAUSAL),))
    tiles = _grid_tiles(plan, tile_side(chunk_size, causal_tiles, window), causal_tiles)
    if min_subtile is not None and window is None and tiles[-1].kind is Kind.FULL:
        tiles = tiles[::-1]
    return Plan(query_len, context_len, min_context, window, tiles, min_subtile)


def tile_side(chunk_size: int, causal_tiles: bool, window: int | None) -> int:
    """Return the chunk size, lowered if needed so that no mask reaches `MAX_MASK_BYTES`."""
    has_masks = window is not None or not causal_tiles
    return min(chunk_size, _MAX_MASKED_CHUNK) if has_masks else chunk_size


def mask_overflows(query_len: int, key_len: int, itemsize: int) -> bool:
    return query_len * key_len * itemsize >= MAX_MASK_BYTES


def safe_rows(query_len: int, key_len: int, itemsize: int) -> list[Span]:
    """Split a masked call's rows evenly, into the fewest parts below `MAX_MASK_BYTES`."""
    query_len = index(query_len)
    most = max((MAX_MASK_BYTES - 1) // (index(key_len) * itemsize), 1)
    size = -(-query_len // -(-query_len // most))
    aligned = size + -size % _FAST_MULTIPLE
    return cut(0, query_len, aligned if aligned <= most else size)


def cut(start: int, stop: int, size: int) -> list[Span]:
    """Split [start, stop) into spans of `size`. The last may be shorter."""
    return [Span(first, min(first + size, stop)) for first in range(start, stop, size)]


def _subtile_side(side: int, smallest: int) -> int:
    multiple = min(smallest, _FAST_MULTIPLE)
    counts = range(2, min(side // smallest, _MAX_SUBTILES) + 1)
    return side // max([1, *(count for count in counts if side % (count * multiple) == 0)])


def _grid_tiles(plan: Plan, chunk_size: int, causal_tiles: bool) -> tuple[Tile, ...]:
    # Cutting from the start puts the short last range where the padding is.
    first = 0
    if plan.window is not None and plan.min_context == plan.context_len:
        first = max(0, plan.context_len - plan.window + 1)
    context = cut(first, plan.context_len, chunk_size)
    own = cut(plan.context_len, plan.context_len + plan.query_len, chunk_size)
    tiles = []
    for kv in reversed(context + own):
        for query in cut(0, plan.query_len, chunk_size):
            if kv.start < plan.context_len:
                kind = _context_kind(plan, query, kv)
            else:
                kind = _own_kind(plan, query, kv, causal_tiles)
            if kind is not None:
                tiles.append(Tile(query, kv, kind))
    return tuple(tiles)


def _context_kind(plan: Plan, query: Span, kv: Span) -> Kind | None:
    """Return the kind of a context tile, or None if it lies wholly outside the window.

    Query row i is `real + i - j` tokens after context key j. The true context length `real` can be
    anything from `min_context` to `context_len`.
    """
    if plan.window is not None:
        nearest = query.start + max(plan.min_context - kv.stop, 0) + 1
        farthest = plan.context_len + query.stop - 1 - kv.start
        if nearest >= plan.window:
            return None
        if farthest >= plan.window:
            return Kind.WINDOW
    return Kind.ROW if plan.may_hold_padding(kv) else Kind.FULL


def _own_kind(plan: Plan, query: Span, kv: Span, causal_tiles: bool) -> Kind | None:
    """Return the kind of a tile over the query's own keys, or None if it is fully masked."""
    offset = plan.context_len + query.start - kv.start
    if offset < 0:
        return None
    if plan.window is not None:
        if offset - kv.size + 1 >= plan.window:
            return None
        if offset + query.size - 1 >= plan.window:
            return Kind.WINDOW
    if offset > 0:
        return Kind.FULL
    return Kind.CAUSAL if causal_tiles else Kind.TRIANGLE
