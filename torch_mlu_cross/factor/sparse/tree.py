"""The elimination tree of an ordering. Columns here are block columns, numbered in that order.

The time taken grows with the graph's edges, and not with the fill.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from ..errors import GraphError
from .compiled import kernel, pointer

# 16 GiB of float64.
MAX_ENTRIES = 2**31


class Tree(NamedTuple):
    """
    Attributes:
        order: one with the same fill as that given, in which each subtree is contiguous.
        parent: of each column in that order, or -1.
        below: its scalar rows below the diagonal block.
    """

    order: np.ndarray
    parent: np.ndarray
    below: np.ndarray


def of(neighbours: scipy.sparse.csr_array, order: np.ndarray, widths: np.ndarray) -> Tree:
    columns = np.full((8, len(order)), -1)
    _find(*links(neighbours, order), widths[order].astype(np.int64), columns)
    parent, below, place = columns[:3]
    shuffle = ranks(place, len(order))
    return Tree(order[shuffle], np.append(place, -1)[parent[shuffle]], below[shuffle])


def too_much_fill() -> GraphError:
    return GraphError(
        f"eliminating this graph would fill in more than {MAX_ENTRIES:,} entries, "
        "which is the limit: it has too many links between far-apart variables"
    )


def links(neighbours: scipy.sparse.csr_array, order: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each column, the start and end of its neighbours in the third array, which has ranks."""
    starts = neighbours.indptr.astype(np.int64)
    return starts[order], starts[order + 1], ranks(order, len(starts) - 1)[neighbours.indices]


def ranks(order: np.ndarray, count: int) -> np.ndarray:
    """The inverse of `order`, with -1 for the columns that it leaves out."""
    rank = np.full(count, -1, np.int64)
    rank[order] = np.arange(len(order))
    return rank


@kernel
def _find(
    starts: np.ndarray, ends: np.ndarray, links: np.ndarray, widths: np.ndarray, columns: np.ndarray
) -> None:
    """Liu's tree, a postorder, and Gilbert, Ng and Peyton's counts. `columns` comes as all -1."""
    count, linked, width = len(widths), pointer(links, 0), pointer(widths, 0)
    parent, below = pointer(columns, 0), pointer(columns, count)
    place, in_place = pointer(columns, 2 * count), pointer(columns, 3 * count)
    ancestor, size = pointer(columns, 4 * count), pointer(columns, 5 * count)
    heaviest, last = pointer(columns, 6 * count), pointer(columns, 7 * count)
    for row in range(count):
        size[row], below[row] = 1, 0
        for link in range(starts[row], ends[row]):
            column = linked[link]
            while 0 <= column < row:
                further, ancestor[column] = ancestor[column], row
                if further < 0:
                    parent[column] = row
                    size[row] += size[column]
                    if heaviest[row] < 0 or size[column] > size[heaviest[row]]:
                        heaviest[row] = column
                column = further

    # The largest subtree goes just before its parent, where the two can form a supernode.
    unused, roots_end = ancestor, count - 1
    for column in range(count - 1, -1, -1):
        above = parent[column]
        if above < 0:
            place[column] = roots_end
            roots_end -= size[column]
        elif heaviest[above] == column:
            place[column] = place[above] - 1
        else:
            place[column] = unused[above]
            unused[above] -= size[column]
        in_place[place[column]] = column
        if heaviest[column] >= 0:
            unused[column] = place[column] - 1 - size[heaviest[column]]

    # A row is filled on the paths from its earlier neighbours up to itself. So its width is added
    # at each neighbour, and taken off where that path meets the last one, and at the row itself.
    # The sum over a subtree is then the count at its root.
    for column in range(count):
        ancestor[column] = column
    for turn in range(count):
        column = in_place[turn]
        for link in range(starts[column], ends[column]):
            row = linked[link]
            if row > column:
                meeting = row if last[row] < 0 else last[row]
                while ancestor[meeting] != meeting:
                    ancestor[meeting] = ancestor[ancestor[meeting]]
                    meeting = ancestor[meeting]
                below[column] += width[row]
                below[meeting] -= width[row]
                last[row] = column
        if parent[column] >= 0:
            below[parent[column]] += below[column]
            ancestor[column] = parent[column]
