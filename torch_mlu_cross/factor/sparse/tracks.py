"""A Jacobian's rows, regrouped by the point that each has.

A point's rows are its *track*, and a row with no point is a track by itself. The other free columns
are the *reduced* ones. So that the loops over a track have no shapes to tell apart, block rows are
cut into *pairs* of scalar rows, and a pair's reduced blocks into *pieces* that fit a vector.
"""

from typing import NamedTuple

import numpy as np

from . import dense
from .block_rows import Pattern, spans, starts_of
from .compiled import Floats, Indices, Integers, inlined, kernel, pointer
from .emitter import LANES, Code, Value
from .products import Rows, rows_of
from .threads import Table, read

# A pair's entries: where in the values its point's block is, or with no point its block row; its
# first scalar row; 1 if it has a second, and otherwise 0; and its first piece.
BASE, ROW, SECOND, FIRST_PIECE, PAIR = range(5)
# A piece's entries: where it is from the pair's base, and its second row from there; its first
# reduced column; its width; and its place among the distinct reduced columns of the track.
OFFSET, PITCH, POSITION, WIDTH, SLOT, PIECE = range(6)
# The pairs may lie anywhere in the values, so each is fetched this many turns early.
_AHEAD = 8


class Layout(NamedTuple):
    """
    Attributes:
        size: the number of reduced scalar columns.
        track_starts: each track's first pair, and then their number.
        point_columns: each track's first scalar column of the matrix, or -1.
        spans: how many distinct reduced scalar columns each track has.
        pairs, pieces: see above. One more pair marks the end.
    """

    size: int
    track_starts: Integers
    point_columns: Integers
    spans: Integers
    pairs: Integers
    pieces: Indices


class Tracks:
    """
    Args:
        points: the block columns that are eliminated. They are 3 wide, and no row has two.
        reduced: the other free block columns. Both are in the order that they are to have.

    Attributes:
        scalars: for each reduced scalar column, the matrix's own.
        of_row: the track of each block row.
    """

    def __init__(self, pattern: Pattern, points: np.ndarray, reduced: np.ndarray) -> None:
        self.pattern, rows = pattern, rows_of(pattern)
        widths = pattern.widths[reduced]
        self.scalars = spans(pattern.column_starts[reduced], widths)
        track_of, position = np.full((2, len(pattern.widths)), -1)
        track_of[points], position[reduced] = np.arange(len(points)), starts_of(widths)[:-1]
        self.of_row = np.empty(len(pattern.heights), np.int64)
        pair_counts, piece_counts = np.zeros((2, len(points) + len(self.of_row)), np.int64)
        column_counts = np.zeros(len(self.scalars), np.int64)
        places = rows.address, track_of, position, self.of_row
        count = _count(*places, len(points), pair_counts, piece_counts, column_counts)
        track_starts, piece_starts = starts_of(pair_counts[:count]), starts_of(piece_counts[:count])
        self.layout = Layout(
            len(self.scalars),
            track_starts,
            np.append(pattern.column_starts[points], np.full(count - len(points), -1)),
            np.zeros(count, np.int64),
            np.zeros((track_starts[-1] + 1, PAIR), np.int64),
            np.empty((piece_starts[-1], PIECE), np.int32),
        )
        self.layout.pairs[-1, FIRST_PIECE] = piece_starts[-1]
        self.table = Table(self.layout)
        room = np.empty((piece_starts[-1], 2), np.int32), np.full(count, -1)
        filled = track_starts.copy(), piece_starts, starts_of(column_counts)
        _fill(*places, self.table.address, *filled, *room)

    def __len__(self) -> int:
        return len(self.layout.spans)

    def chunks(self, work: np.ndarray, count: int) -> np.ndarray:
        """The bounds of `count` ranges of tracks, which share each track's `work` evenly."""
        total = np.append(0, np.cumsum(work))
        return np.append(np.searchsorted(total, np.arange(count) * total[-1] / count), len(self))


@inlined
def prefetch_ahead(values: Floats, pairs: Integers, pair: int, last: int) -> None:
    """The values of a later pair. A pose's block comes before the point's, and a lens's after it."""
    base = pairs[PAIR * min(pair + _AHEAD, last) + BASE]
    dense.prefetch((pointer(values, base - 12), 32))


def load_piece(code: Code, base: Value, piece: Value) -> tuple[Value, Value, object]:
    """Write code that loads a piece's two rows as vectors. With them, the mask of its width."""
    mask, first = code.mask(piece[WIDTH]), base + piece[OFFSET]
    return code.load(first, mask), code.load(first + piece[PITCH], mask), mask


@kernel
def _count(
    address: int,
    track_of: np.ndarray,
    position: np.ndarray,
    of_row: np.ndarray,
    tracks: int,
    pair_counts: np.ndarray,
    piece_counts: np.ndarray,
    column_counts: np.ndarray,
) -> int:
    """Give each row its track. Count pairs and pieces by track, and pieces by their first column."""
    rows = read(Rows, address)
    for row in range(rows.size):
        track, pairs, pieces = tracks, (rows.heights[row] + 1) // 2, 0
        for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
            column = rows.columns[block]
            if track_of[column] >= 0:
                track = track_of[column]
            elif position[column] >= 0:
                for first in range(0, rows.widths[column], LANES):
                    column_counts[position[column] + first] += pairs
                    pieces += pairs
        of_row[row] = track
        pair_counts[track] += pairs
        piece_counts[track] += pieces
        tracks += track == tracks
    return tracks


@kernel
def _fill(
    address: int,
    track_of: np.ndarray,
    position: np.ndarray,
    of_row: np.ndarray,
    layout_address: int,
    next_pair: np.ndarray,
    next_piece: np.ndarray,
    next_by_column: np.ndarray,
    by_column: np.ndarray,
    last_position: np.ndarray,
) -> None:
    rows, layout = read(Rows, address), read(Layout, layout_address)
    for row in range(rows.size):
        track, height = of_row[row], rows.heights[row]
        for top in range(0, height, 2):
            pair, second = pointer(layout.pairs, PAIR * next_pair[track]), min(height - top - 1, 1)
            next_pair[track] += 1
            base = start = rows.value_starts[row]
            pair[ROW], pair[SECOND] = rows.row_starts[row] + top, second
            pair[FIRST_PIECE] = next_piece[track]
            for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
                if track_of[rows.columns[block]] >= 0:
                    base = start + 3 * top
                start += height * rows.widths[rows.columns[block]]
            pair[BASE], start = base, rows.value_starts[row]
            for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
                column = rows.columns[block]
                width = rows.widths[column]
                for first in range(0, width if position[column] >= 0 else 0, LANES):
                    piece, at = (
                        pointer(layout.pieces, PIECE * next_piece[track]),
                        position[column] + first,
                    )
                    piece[OFFSET], piece[PITCH] = start + top * width + first - base, second * width
                    piece[POSITION], piece[WIDTH] = at, min(width - first, LANES)
                    listed = pointer(by_column, 2 * next_by_column[at])
                    listed[0], listed[1] = next_piece[track], track
                    next_by_column[at] += 1
                    next_piece[track] += 1
                start += height * width
    # Taken by rising columns, each track's pieces come sorted.
    for k in range(len(by_column)):
        listed = pointer(by_column, 2 * k)
        piece, track = pointer(layout.pieces, PIECE * listed[0]), np.int64(listed[1])
        if last_position[track] != piece[POSITION]:
            last_position[track] = piece[POSITION]
            layout.spans[track] += piece[WIDTH]
        piece[SLOT] = layout.spans[track] - piece[WIDTH]
