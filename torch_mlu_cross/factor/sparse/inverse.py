"""The entries of (L L')^-1 that lie where L has entries, without the dense inverse."""

import numpy as np

from .analysis import Analysis, Layout
from .blas import LOWER, PLAIN, RIGHT, TRANSPOSED, dgemm, dpotri, dtrsm
from .compiled import Floats, Indices, inlined, kernel, one_blas_thread, pointer
from .signals import interrupted, listening
from .threads import read
from .tree import ranks
from .triangle import Triangle

# The known part of the inverse is gathered this many columns at a time.
_SLAB = 96


class SelectedInverse:
    """Holds every entry between variables that share a factor, by Takahashi's recurrence."""

    def __init__(self, triangle: Triangle) -> None:
        self._analysis: Analysis = triangle.analysis
        self._panels = np.empty_like(triangle.panels)
        layout, tallest = self._analysis.layout, self._analysis.tallest
        largest = np.diff(layout.panel_starts).max(initial=0)
        room = np.empty(largest), np.empty(tallest * _SLAB), np.empty(tallest + 1, np.int32)
        with one_blas_thread():
            listening(_invert, self._analysis.table.address, triangle.panels, self._panels, *room)

    def blocks(self, scalars: np.ndarray) -> np.ndarray:
        """(graphs, n, k, k) for n sets of k scalar columns, each of one variable or one factor.

        Columns that were not eliminated get zeros.
        """
        analysis = self._analysis
        position = ranks(analysis.scalars, analysis.pattern.column_starts[-1])
        out = np.zeros((len(self._panels), *scalars.shape, scalars.shape[1]))
        _read(analysis.table.address, self._panels, np.ascontiguousarray(position[scalars]), out)
        return out


@inlined
def _find(rows: Indices, low: int, high: int, row: int) -> int:
    """Where `row` is in the sorted `rows[low:high]`."""
    while rows[low] != row:
        middle = (low + high + 1) // 2 if high - low > 2 else low + 1
        if rows[middle] <= row:
            low = middle
        else:
            high = middle
    return low


@inlined
def _subtract(
    how: int,
    shape: tuple[int, int, int],
    a: Floats,
    lda: int,
    b: Floats,
    ldb: int,
    c: Floats,
    ldc: int,
) -> None:
    """Take A B, or A' B, from C. `shape` has C's rows and columns, and the terms of each sum."""
    dgemm((how, PLAIN, shape[0], shape[1], shape[2], -1.0, a, lda, b, ldb, 1.0, c, ldc))


@kernel
def _invert(
    address: int,
    factors: np.ndarray,
    inverses: np.ndarray,
    solved: np.ndarray,
    slab: np.ndarray,
    integers: np.ndarray,
    listener: np.ndarray,
) -> None:
    """From the root down. A panel [D; B] becomes [(D D')^-1 + U' Z U; -Z U], with U = B D^-1."""
    layout, u, known = read(Layout, address), pointer(solved, 0), pointer(slab, 0)
    status, place = pointer(integers, 0), pointer(integers, 1)
    for graph in range(len(factors)):
        inverse = pointer(inverses, graph * layout.entries)
        for node in range(layout.nodes - 1, -1, -1):
            width = layout.column_starts[node + 1] - layout.column_starts[node]
            height, start = layout.heights[node], layout.panel_starts[node]
            depth, below = height - width, pointer(layout.rows, layout.row_starts[node] + width)
            factor, top = pointer(factors, graph * layout.entries + start), pointer(inverse, start)
            z = pointer(top, width)
            for j in range(width):
                for i in range(width):
                    top[j * height + i] = factor[j * height + i]
                for i in range(depth):
                    u[j * depth + i], z[j * height + i] = factor[j * height + width + i], 0.0
            if depth:
                dtrsm((RIGHT, LOWER, PLAIN, PLAIN, depth, width, 1.0, top, height, u, depth))
            dpotri((LOWER, width, top, height, status))

            # Z is symmetric, so a slab of its columns, from the diagonal down, serves as rows too.
            above = -1
            for first in range(0, depth, _SLAB):
                wide, tall = min(_SLAB, depth - first), depth - first
                for j in range(first, first + wide):
                    if layout.node_of[below[j]] != above:
                        above = layout.node_of[below[j]]
                        rows = pointer(layout.rows, layout.row_starts[above])
                        at = below[j] - layout.column_starts[above]
                        for i in range(j, depth):
                            place[i] = at = _find(rows, at, layout.heights[above], below[i])
                            at += 1
                    column = layout.panel_starts[above] + place[j] * layout.heights[above]
                    for i in range(j, depth):
                        known[(j - first) * tall + i - first] = inverse[column + place[i]]
                    for i in range(first, j):
                        known[(j - first) * tall + i - first] = known[
                            (i - first) * tall + j - first
                        ]
                own, rest, out = pointer(u, first), pointer(u, first + wide), pointer(z, first)
                _subtract(PLAIN, (tall, width, wide), known, tall, own, depth, out, height)
                if tall > wide:
                    shape, lower = (wide, width, tall - wide), pointer(known, wide)
                    _subtract(TRANSPOSED, shape, lower, tall, rest, depth, out, height)
                if interrupted(pointer(listener, 0), (4 * width + 50) * wide * tall):
                    return
            if depth:
                _subtract(TRANSPOSED, (width, width, depth), u, depth, z, height, top, height)
            if interrupted(pointer(listener, 0), (4 * width + 50) * width * height + 50_000):
                return


@kernel
def _read(address: int, panels: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    layout = read(Layout, address)
    for n in range(len(positions)):
        for i in range(positions.shape[1]):
            for j in range(positions.shape[1]):
                left, top = positions[n, j], positions[n, i]
                if 0 <= left <= top:
                    node = layout.node_of[left]
                    across, height = left - layout.column_starts[node], layout.heights[node]
                    down = _find(pointer(layout.rows, layout.row_starts[node]), across, height, top)
                    at = layout.panel_starts[node] + across * height + down
                    for graph in range(len(panels)):
                        out[graph, n, i, j] = out[graph, n, j, i] = panels[graph, at]
