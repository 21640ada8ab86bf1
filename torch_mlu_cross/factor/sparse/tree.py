"""The elimination tree of an ordering. Columns here are block columns, numbered in that order."""

import numpy as np
import scipy.sparse

from .compiled import kernel

# 16 GiB of float64.
MAX_ENTRIES = 2**31


def of(
    neighbours: scipy.sparse.csr_array, order: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's parent, or -1, and its scalar rows below the diagonal block.

    Counting stops once the factor has passed `MAX_ENTRIES`.
    """
    return _tree(*links(neighbours, order), widths[order].astype(np.int64))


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
def _tree(
    starts: np.ndarray, ends: np.ndarray, linked: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    count = len(widths)
    parent, seen_by = np.full(count, -1), np.full(count, -1)
    below, entries = np.full(count, 0), 0
    for row in range(count):
        seen_by[row] = row
        for link in range(starts[row], ends[row]):
            # A row is filled all the way up the tree from each of its earlier neighbours.
            column = linked[link]
            while 0 <= column < row and seen_by[column] != row:
                seen_by[column] = row
                below[column] += widths[row]
                entries += widths[row] * widths[column]
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]
        if entries > MAX_ENTRIES:
            break
    return parent, below


@kernel
def postorder(parent: np.ndarray, by_weight: np.ndarray) -> np.ndarray:
    """An order with the same fill in which subtrees are contiguous, the heaviest child last."""
    count = len(parent)
    size, heaviest = np.full(count, 1), np.full(count, -1)
    for column in range(count):
        if parent[column] >= 0:
            size[parent[column]] += size[column]
    for column in by_weight:
        if parent[column] >= 0:
            heaviest[parent[column]] = column
    order, place, unused, roots_end = np.full(count, 0), np.full(count, 0), np.full(count, 0), count
    for column in range(count - 1, -1, -1):
        above = parent[column]
        if above < 0:
            place[column] = roots_end - 1
            roots_end -= size[column]
        elif heaviest[above] == column:
            place[column] = place[above] - 1
        else:
            place[column] = unused[above]
            unused[above] -= size[column]
        order[place[column]] = column
        unused[column] = (
            place[column] - 1 - (size[heaviest[column]] if heaviest[column] >= 0 else 0)
        )
    return order
