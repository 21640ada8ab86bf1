"""The result of elimination: a lower triangle L, with L L' the damped normal matrix."""

from dataclasses import dataclass

import numpy as np

from .analysis import Analysis
from .compiled import kernel, unsigned
from .products import Arrays


@dataclass
class Triangle:
    """
    Attributes:
        panels: L, as `analysis` lays it out.
        diagonal: that of the undamped normal matrix, by the matrix's own columns.
        weakest: the least ratio of a pivot to its diagonal entry. It is 0 if elimination broke down.
    """

    analysis: Analysis
    panels: np.ndarray
    diagonal: np.ndarray
    weakest: np.ndarray

    @classmethod
    def of(
        cls,
        analysis: Analysis,
        panels: np.ndarray,
        diagonal: np.ndarray,
        damped: np.ndarray,
        complete: np.ndarray | bool,
    ) -> "Triangle":
        """From the diagonal before and after damping, both in elimination order."""
        by_column = np.zeros((len(panels), analysis.pattern.column_starts[-1]))
        by_column[:, analysis.scalars] = diagonal
        with np.errstate(all="ignore"):
            ratios = (panels[:, analysis.diagonal_entries] ** 2 / damped).min(1, initial=1.0)
        return cls(analysis, panels, by_column, np.where(complete & (ratios > 0), ratios, 0.0))

    def solve(self, right: np.ndarray) -> np.ndarray:
        """x with L L' x = `right`. Columns that are not eliminated get zero."""
        return self.substitute(right.take(self.analysis.scalars, 1), forward=True)

    def substitute(self, ordered: np.ndarray, forward: bool) -> np.ndarray:
        """Overwrite `ordered` by solving with L, if `forward`, and then L'. Returns it unordered."""
        _substitute(self.analysis.layout, self.analysis.tallest, self.panels, ordered, forward)
        solution = np.zeros(self.diagonal.shape)
        solution[:, self.analysis.scalars] = ordered
        return solution


def damping_of(diagonal: np.ndarray, relative: np.ndarray, absolute: np.ndarray) -> np.ndarray:
    """What damping adds to a diagonal. `relative` is for each graph, and takes a zero for a 1."""
    return relative[:, None] * np.where(diagonal > 0, diagonal, 1.0) + absolute


@kernel
def _substitute(
    layout: Arrays, tallest: int, panels: np.ndarray, vectors: np.ndarray, forward: bool
) -> None:
    column_starts, row_starts, panel_starts, rows, _ = layout
    nodes, front = len(column_starts) - 1, np.empty(tallest)
    for graph in range(len(panels)):
        factor, x = panels[graph], vectors[graph]
        for turn in range(0 if forward else nodes, 2 * nodes):
            node = turn if turn < nodes else 2 * nodes - 1 - turn
            first, width = row_starts[node], column_starts[node + 1] - column_starts[node]
            height = row_starts[node + 1] - first
            for i in range(height):
                front[i] = x[unsigned(rows[unsigned(first + i)])]
            if turn < nodes:
                for j in range(width):
                    column = panel_starts[node] + j * height
                    front[j] = known = front[j] / factor[column + j]
                    for i in range(j + 1, height):
                        front[unsigned(i)] -= factor[unsigned(column + i)] * known
            else:
                for j in range(width - 1, -1, -1):
                    column, rest = panel_starts[node] + j * height, front[j]
                    for i in range(j + 1, height):
                        rest -= factor[unsigned(column + i)] * front[unsigned(i)]
                    front[j] = rest / factor[column + j]
            for i in range(height if turn < nodes else width):
                x[unsigned(rows[unsigned(first + i)])] = front[i]
