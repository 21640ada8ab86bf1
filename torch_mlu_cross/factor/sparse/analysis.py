"""Lays out the triangular factor of a pattern as supernodes, once for a structure.

A supernode is a range of scalar columns, in elimination order, that share their rows. It is stored
as one dense column-major panel, whose rows are its own columns and then the rows below them.
"""

import numpy as np
import scipy.sparse

from ..errors import GraphError
from . import tree
from .block_rows import Pattern, spans, starts_of
from .compiled import inlined, kernel
from .products import Arrays, read_row


class Analysis:
    """The layout for eliminating the block columns `order`. The others stay as they are.

    Attributes:
        scalars: for each scalar column in elimination order, its column in the matrix.
        position: for each block column, its first scalar in elimination order, or -1.
        layout: for each supernode where its columns, rows and panel start, each with a last entry
            for the end; then the rows, and the supernode of each scalar column.
        targets: for each pair of blocks in a row, where their product goes and the panel's height.
    """

    def __init__(
        self, pattern: Pattern, neighbours: scipy.sparse.csr_array, order: np.ndarray
    ) -> None:
        self.pattern = pattern
        parent, below = tree.of(neighbours, order, pattern.widths)
        if np.dot(below, pattern.widths[order]) > tree.MAX_ENTRIES:
            raise GraphError(
                f"eliminating this graph would fill in more than {tree.MAX_ENTRIES:,} entries, "
                "which is the limit: it has too many links between far-apart variables"
            )
        shuffle = tree.postorder(parent, np.argsort(below, kind="stable"))
        parent = np.append(tree.ranks(shuffle, len(order)), -1)[parent[shuffle]]
        order, below = order[shuffle], below[shuffle]
        widths = pattern.widths[order].astype(np.int64)
        first_scalar = starts_of(widths)

        begins = _supernode_begins(parent, below, widths)
        bounds = np.append(np.flatnonzero(begins), len(order))
        column_starts = first_scalar[bounds]
        own = np.diff(column_starts)
        heights = own + below[bounds[1:] - 1]
        row_starts, node_of_block = starts_of(heights), np.cumsum(begins) - 1
        node_parent = np.append(node_of_block, -1)[parent[bounds[1:] - 1]]
        rows = _rows(
            *tree.links(neighbours, order),
            first_scalar,
            node_of_block,
            node_parent,
            row_starts,
            own,
        )
        rows[spans(row_starts[:-1], own)] = np.arange(first_scalar[-1])
        node_of = np.repeat(node_of_block, widths)

        self.scalars = spans(pattern.column_starts[order], widths)
        self.position = np.append(first_scalar[:-1], -1)[tree.ranks(order, len(pattern.widths))]
        self.layout = (column_starts, row_starts, starts_of(own * heights), rows, node_of)
        across = np.arange(first_scalar[-1]) - column_starts[node_of]
        self.diagonal_entries = self.layout[2][node_of] + across * (heights[node_of] + 1)
        self.tallest = int(heights.max(initial=0))
        self.deepest = int((heights - own).max(initial=0))
        blocks_in_row = np.bincount(pattern.blocks[0])
        self.longest_row = int(blocks_in_row.max(initial=0))
        self.targets = np.empty((np.dot(blocks_in_row, blocks_in_row + 1) // 2, 2), np.int64)
        _find_targets(pattern.arrays, self.position, self.layout, self.longest_row, self.targets)

    @property
    def entries(self) -> int:
        """The size of all panels together."""
        return int(self.layout[2][-1])


@inlined
def find(rows: np.ndarray, low: int, high: int, row: int) -> int:
    """Where `row` is in the sorted `rows[low:high]`."""
    while rows[low] != row:
        middle = (low + high + 1) // 2 if high - low > 2 else low + 1
        if rows[middle] <= row:
            low = middle
        else:
            high = middle
    return low


@kernel
def _supernode_begins(parent: np.ndarray, below: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Join a column to its parent where the zeros that this stores cost less than a scatter."""
    begins = np.full(len(parent), 1)
    width, zeros = 0, 0
    for column in range(len(parent) - 1):
        width += widths[column]
        height = widths[column + 1] + below[column + 1]
        added = width * (height - below[column])
        allowed = 0.3 if width <= 16 else 0.15 if width <= 48 else 0.05
        cheap = added == 0 or zeros + added <= allowed * (width + widths[column + 1]) * height
        if parent[column] == column + 1 and cheap:
            begins[column + 1] = 0
            zeros += added
        else:
            width, zeros = 0, 0
    return begins


@kernel
def _rows(
    starts: np.ndarray,
    ends: np.ndarray,
    linked: np.ndarray,
    first_scalar: np.ndarray,
    node_of: np.ndarray,
    node_parent: np.ndarray,
    row_starts: np.ndarray,
    own: np.ndarray,
) -> np.ndarray:
    """The rows below each supernode, in rising order, after a gap for its own."""
    rows, seen_by, filled = np.full(row_starts[-1], 0), np.full(len(own), -1), np.full(len(own), 0)
    for block in range(len(node_of)):
        seen_by[node_of[block]] = block
        for link in range(starts[block], ends[block]):
            if 0 <= linked[link] < block:
                node = node_of[linked[link]]
                while seen_by[node] != block:
                    seen_by[node] = block
                    for scalar in range(first_scalar[block], first_scalar[block + 1]):
                        rows[row_starts[node] + own[node] + filled[node]] = scalar
                        filled[node] += 1
                    node = node_parent[node]
    return rows


@kernel
def _find_targets(
    pattern: Arrays, position: np.ndarray, layout: Arrays, longest_row: int, targets: np.ndarray
) -> None:
    col_ind, num_nz = pattern[0], pattern[1]
    column_starts, row_starts, panel_starts, rows, node_of = layout
    columns, run, pair = np.full(longest_row, 0), np.int64(0), 0
    while run < len(col_ind):
        count, run = read_row(col_ind, num_nz, run, columns)
        for p in range(count):
            for q in range(p + 1):
                left = min(position[columns[p]], position[columns[q]])
                top = max(position[columns[p]], position[columns[q]])
                targets[pair, 0] = -1
                if left >= 0:
                    node = node_of[left]
                    low, high = row_starts[node], row_starts[node + 1]
                    down, across = find(rows, low, high, top) - low, left - column_starts[node]
                    targets[pair, 0] = panel_starts[node] + across * (high - low) + down
                    targets[pair, 1] = high - low
                pair += 1
