"""The entries of (L L')^-1 that lie where L has entries, without the dense inverse."""

import numpy as np

from .analysis import Analysis, find
from .compiled import LOWER, PLAIN, RIGHT, TRANSPOSED, dgemm, dpotri, dtrsm, kernel
from .products import Arrays
from .triangle import Triangle


class SelectedInverse:
    """Holds every entry between variables that share a factor, by Takahashi's recurrence."""

    def __init__(self, triangle: Triangle) -> None:
        self._analysis: Analysis = triangle.analysis
        self._panels = triangle.panels.copy()
        _invert(self._analysis.layout, self._analysis.deepest, self._panels)

    def blocks(self, scalars: np.ndarray) -> np.ndarray:
        """(graphs, n, k, k) for n sets of k scalar columns, each of one variable or one factor.

        Columns that were not eliminated get zeros.
        """
        analysis = self._analysis
        position = np.full(analysis.pattern.column_starts[-1], -1)
        position[analysis.scalars] = np.arange(len(analysis.scalars))
        out = np.zeros((len(self._panels), *scalars.shape, scalars.shape[1]))
        _read(analysis.layout, self._panels, np.ascontiguousarray(position[scalars]), out)
        return out


@kernel
def _invert(layout: Arrays, deepest: int, panels: np.ndarray) -> None:
    """From the root down. A panel [D; B] becomes [(D D')^-1 + U' Z U; -Z U], with U = B D^-1."""
    column_starts, row_starts, panel_starts, rows, node_of = layout
    known, status = np.empty(deepest * deepest), np.full(1, np.int32(0))
    for graph in range(len(panels)):
        factor = panels[graph]
        for node in range(len(column_starts) - 2, -1, -1):
            start, width = panel_starts[node], column_starts[node + 1] - column_starts[node]
            height = row_starts[node + 1] - row_starts[node]
            depth, below = height - width, row_starts[node] + width
            top, rest = factor[start:], factor[start + width :]
            if depth:
                dtrsm((RIGHT, LOWER, PLAIN, PLAIN, depth, width, 1.0, top, height, rest, height))
            dpotri((LOWER, width, top, height, status))
            if not depth:
                continue
            for j in range(depth):
                above = node_of[rows[below + j]]
                first, end = row_starts[above], row_starts[above + 1]
                across = rows[below + j] - column_starts[above]
                at, column = first + across, panel_starts[above] + across * (end - first) - first
                for i in range(j, depth):
                    at = find(rows, at, end, rows[below + i])
                    known[j * depth + i] = known[i * depth + j] = factor[column + at]
                    at += 1
            z = np.empty(depth * width)
            dgemm(
                (PLAIN, PLAIN, depth, width, depth, -1.0, known, depth, rest, height, 0.0, z, depth)
            )
            dgemm(
                (
                    TRANSPOSED,
                    PLAIN,
                    width,
                    width,
                    depth,
                    -1.0,
                    rest,
                    height,
                    z,
                    depth,
                    1.0,
                    top,
                    height,
                )
            )
            for j in range(width):
                for i in range(depth):
                    rest[j * height + i] = z[j * depth + i]


@kernel
def _read(layout: Arrays, panels: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    column_starts, row_starts, panel_starts, rows, node_of = layout
    for n in range(len(positions)):
        for i in range(positions.shape[1]):
            for j in range(positions.shape[1]):
                left, top = positions[n, j], positions[n, i]
                if 0 <= left <= top:
                    node = node_of[left]
                    first, end = row_starts[node], row_starts[node + 1]
                    column = panel_starts[node] + (left - column_starts[node]) * (end - first)
                    at = column + find(rows, first, end, top) - first
                    for graph in range(len(panels)):
                        out[graph, n, i, j] = out[graph, n, j, i] = panels[graph, at]
