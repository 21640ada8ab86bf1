"""The result of elimination: a lower triangle L, with L L' the damped normal matrix."""

from dataclasses import dataclass
from typing import NamedTuple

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
        pivots: likewise, each pivot over its damped diagonal entry. It is 0 where elimination broke
            down, and 1 in a column that is not eliminated.
    """

    analysis: Analysis
    panels: np.ndarray
    diagonal: np.ndarray
    pivots: np.ndarray

    @classmethod
    def of(
        cls,
        analysis: Analysis,
        panels: np.ndarray,
        diagonal: np.ndarray,
        damped: np.ndarray,
        sound: np.ndarray | bool,
    ) -> "Triangle":
        """From the diagonal before and after damping, and the sound columns, in elimination order."""
        by_column = np.zeros((len(panels), analysis.pattern.column_starts[-1]))
        by_column[:, analysis.scalars] = diagonal
        pivots = np.ones(by_column.shape)
        with np.errstate(all="ignore"):
            ratios = panels[:, analysis.diagonal_entries] ** 2 / damped
        pivots[:, analysis.scalars] = np.where(sound & (ratios > 0), ratios, 0.0)
        return cls(analysis, panels, by_column, pivots)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """x with L L' x = `right`. Columns that are not eliminated get zero."""
        return self.substitute(right.take(self.analysis.scalars, 1), forward=True)

    def substitute(self, ordered: np.ndarray, forward: bool) -> np.ndarray:
        """Overwrite `ordered` by solving with L, if `forward`, and then L'. Returns it unordered."""
        _substitute(self.analysis.layout, self.analysis.tallest, self.panels, ordered, forward)
        solution = np.zeros(self.diagonal.shape)
        solution[:, self.analysis.scalars] = ordered
        return solution


class Damping(NamedTuple):
    """What is added to the diagonal: `relative` times each entry, or times 1 for a zero, and `absolute`.

    Both broadcast to (graphs, columns).
    """

    relative: np.ndarray
    absolute: np.ndarray

    def of(self, diagonal: np.ndarray) -> np.ndarray:
        return self.relative * np.where(diagonal > 0, diagonal, 1.0) + self.absolute

    def in_order(self, analysis: Analysis) -> "Damping":
        """For the columns in the order of their elimination."""
        return Damping(*(x if x.shape[1] == 1 else x.take(analysis.scalars, 1) for x in self))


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
