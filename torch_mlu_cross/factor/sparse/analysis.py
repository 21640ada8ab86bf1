"""Lays out the triangular factor of a pattern, once for a structure.

A *front* is a range of scalar columns, in elimination order, that share their rows: its own columns
and then the rows below them. A wide front is cut into several *nodes*. Each node is stored as one
dense column-major panel, whose rows are the front's from the node's first column on.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse

from . import dense, tree
from .block_rows import Pattern, spans, starts_of
from .compiled import Indices, Integers, kernel, pointer
from .signals import STEP, interrupted, listening
from .threads import Table

# A front is cut, between variables, into nodes of about this many columns at most. That is enough
# for a product to run at full speed, and lets several threads work on one front.
_WIDEST = 48


class Layout(NamedTuple):
    """
    Attributes:
        column_starts, panel_starts: for each node, with a last entry for the end.
        row_starts, heights: the part of `rows` that is each node's.
        node_of, scalars: for each scalar column in elimination order, its node and its column in
            the matrix.
        position: for each block column, its first scalar in elimination order, or -1.
        entries: the length of one graph's panels together.
    """

    nodes: int
    entries: int
    column_starts: Integers
    panel_starts: Integers
    row_starts: Integers
    heights: Integers
    rows: Indices
    node_of: Indices
    scalars: Integers
    position: Integers


class Analysis:
    """The `Layout` for eliminating the block columns `order`. The others stay as they are.

    Attributes:
        table: the layout, for compiled code.
        fronts: the first node of each, and then the number of nodes.
        tallest: the height of the tallest panel.
    """

    def __init__(
        self, pattern: Pattern, neighbours: scipy.sparse.csr_array, order: np.ndarray
    ) -> None:
        self.pattern = pattern
        order, parent, below = tree.of(neighbours, order, pattern.widths)
        widths = pattern.widths[order].astype(np.int64)
        if np.dot(below, widths) > tree.MAX_ENTRIES:
            raise tree.too_much_fill()
        first_scalar = starts_of(widths)

        front_of = np.zeros(len(order), np.int64)
        _find_fronts(parent, below, widths, front_of)
        bounds = _bounds(front_of)
        front_starts, last = first_scalar[bounds], bounds[1:] - 1
        own = np.diff(front_starts)
        front_rows = starts_of(own + below[last])
        rows = np.empty(front_rows[-1], np.int32)
        rows[spans(front_rows[:-1], own)] = np.arange(first_scalar[-1])
        front_parent = np.append(front_of, -1)[parent[last]]
        links, filled = tree.links(neighbours, order), front_rows[:-1] + own
        listening(_find_rows, *links, first_scalar, front_of, front_parent, filled, rows)

        # Each front is cut evenly. A node begins with the first variable past a cut.
        across, pieces = first_scalar[:-1] - front_starts[front_of], -(-own // _WIDEST)
        piece = starts_of(pieces)[front_of] + across * pieces[front_of] // own[front_of]
        node_bounds = _bounds(piece)
        column_starts, first = first_scalar[node_bounds], node_bounds[:-1]
        row_starts = front_rows[front_of[first]] + across[first]
        heights = front_rows[front_of[first] + 1] - row_starts
        panel_starts = starts_of(np.diff(column_starts) * heights)

        self.scalars = spans(pattern.column_starts[order], widths)
        self.position = np.append(first_scalar[:-1], -1)[tree.ranks(order, len(pattern.widths))]
        self.entries = int(panel_starts[-1]) + dense.PADDING
        self.fronts = np.searchsorted(node_bounds, bounds)
        self.tallest = int(heights.max(initial=0))
        node_of = np.repeat(np.arange(len(first), dtype=np.int32), np.diff(column_starts))
        self.layout = Layout(
            len(first),
            self.entries,
            column_starts,
            panel_starts,
            row_starts,
            heights,
            rows,
            node_of,
            self.scalars,
            self.position,
        )
        self.table = Table(self.layout)

    @property
    def parents(self) -> np.ndarray:
        """For each node that of its first row below, or for a root the number of nodes."""
        layout = self.layout
        widths = np.diff(layout.column_starts)
        first_below = layout.rows.take(layout.row_starts + widths, mode="clip")
        return np.where(
            layout.heights > widths, layout.node_of[first_below], np.int64(layout.nodes)
        )

    @functools.cached_property
    def diagonal_entries(self) -> np.ndarray:
        """Where in the panels each scalar column, in elimination order, has its pivot."""
        layout, node = self.layout, self.layout.node_of
        across = np.arange(len(node)) - layout.column_starts[node]
        return layout.panel_starts[node] + across * (layout.heights[node] + 1)


def _bounds(labels: np.ndarray) -> np.ndarray:
    """Where each run of equal labels starts, and then their length."""
    changes = np.ones(len(labels) + 1, bool)
    changes[1:-1] = labels[1:] != labels[:-1]
    return np.flatnonzero(changes)


@kernel
def _find_fronts(
    parent: np.ndarray, below: np.ndarray, widths: np.ndarray, front_of: np.ndarray
) -> None:
    """Join a column to its parent where the zeros that this stores cost less than a scatter."""
    width = zeros = front = 0
    for column in range(len(parent) - 1):
        width += widths[column]
        height = widths[column + 1] + below[column + 1]
        added = width * (height - below[column])
        allowed = 0.3 if width <= 16 else 0.15 if width <= 48 else 0.05
        cheap = added == 0 or zeros + added <= allowed * (width + widths[column + 1]) * height
        if parent[column] == column + 1 and cheap:
            zeros += added
        else:
            width, zeros, front = 0, 0, front + 1
        front_of[column + 1] = front


@kernel
def _find_rows(
    starts: np.ndarray,
    ends: np.ndarray,
    linked: np.ndarray,
    first_scalar: np.ndarray,
    front_of: np.ndarray,
    front_parent: np.ndarray,
    filled: np.ndarray,
    rows: np.ndarray,
    listener: np.ndarray,
) -> None:
    """Put the rows below each front in rising order, from where `filled` says that they start."""
    for block in range(len(front_of)):
        first, end, steps = first_scalar[block], first_scalar[block + 1], 0
        for link in range(starts[block], ends[block]):
            if 0 <= linked[link] < block:
                # A row is filled all the way up the tree from each of its earlier neighbours.
                front = front_of[linked[link]]
                while front != front_of[block] and rows[filled[front] - 1] < first:
                    scalar, room = first, pointer(rows, filled[front] - first)
                    while scalar < end:
                        room[scalar] = scalar
                        scalar += 1
                    filled[front] += end - first
                    front, steps = front_parent[front], steps + 1
        if interrupted(pointer(listener, 0), STEP * steps):
            return
