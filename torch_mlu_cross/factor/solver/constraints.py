"""Equality constraints in a linear problem, by an augmented Lagrangian.

The constraints' rows A enter the elimination as stiff springs, which gives K = H + A'A the pattern
of an ordinary graph. Springs alone would give way. The multipliers take that load off them, and
are found with the one factorisation of K, until the constraints hold to rounding error.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..block_rows import Pattern, spans
from ..elimination import products
from ..elimination.triangle import Triangle
from ..problem import Problem

# How much stiffer a spring is than the cost around it. More needs fewer rounds, and loses digits.
STIFFNESS = 1e6
_REFINEMENTS, _MOST_ROUNDS = 3, 100


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each graph."""
    return np.einsum("gi,gi->g", a, b)


def row_scale(problem: Problem, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factors that make springs of the hard rows and leave the others, and the cost's diagonal."""
    pattern, hard, squares = problem.structure.pattern, problem.hard_rows, values**2
    diagonal = products.transposed_times(pattern, squares, np.tile(1.0 * ~hard, (len(values), 1)))
    # A variable with little or no cost of its own is given a typical one.
    logs = np.log(diagonal, where=diagonal > 0, out=np.zeros(diagonal.shape))
    typical = np.exp(logs.sum(1) / np.maximum((diagonal > 0).sum(1), 1))[:, None]
    diagonal = np.where(diagonal > 0, np.maximum(diagonal, 1e-3 * typical), typical)
    compliance = products.times(pattern, squares, 1 / diagonal)
    return np.where(hard & (compliance > 0), np.sqrt(STIFFNESS / compliance), 1.0), diagonal


def scale_rows(pattern: Pattern, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The `VAL` of the matrix with each scalar row multiplied."""
    rows, columns = pattern.blocks
    heights = pattern.heights[rows]
    lines = spans(np.cumsum(pattern.heights)[rows] - heights, heights)
    return values * np.repeat(scale[:, lines], np.repeat(pattern.widths[columns], heights), 1)


@dataclass
class System:
    """`H x + A' y = -gradient` and `A x = -violation`, where `triangle` factorises K."""

    problem: Problem
    values: np.ndarray
    row_scale: np.ndarray
    triangle: Triangle
    curvature: Callable[[np.ndarray], np.ndarray]

    def solve(self, gradient: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x and the multipliers. The hard rows of `residuals` are the violation."""
        self._springs = self.problem.hard_rows * self.row_scale
        x, y = np.zeros(gradient.shape), np.zeros(residuals.shape)
        for _ in range(_REFINEMENTS):
            gap = self._springs * residuals + self._stretch(x)
            x -= self._inverse(gradient + self.curvature(x) + self._pull(y + gap))
            more_x, more_y = self._close(self._springs * residuals + self._stretch(x))
            x, y = x + more_x, y + more_y
        return x, self._springs * y

    def _close(self, gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Conjugate residuals on `A K^-1 A' y = gap`, whose eigenvalues are nearly all close to 1.

        Unlike conjugate gradients it settles on a compromise if constraints contradict each other.
        """
        x, y = np.zeros(self.problem.held.shape), np.zeros(gap.shape)
        direction, shift, image = y, x, y
        goal, previous = 1e-12 * dot(gap, gap), np.ones(len(gap))
        for _ in range(_MOST_ROUNDS):
            if not (dot(gap, gap) > goal).any():
                break
            gap_shift = self._inverse(self._pull(gap))
            gap_image = self._stretch(gap_shift)
            reach = dot(gap, gap_image)
            going = (dot(gap, gap) > goal) & (reach > 1e-9 * dot(gap, gap))
            if not going.any():
                break
            carried = np.where(going, reach / previous, 0.0)[:, None]
            direction, shift = gap + carried * direction, gap_shift + carried * shift
            image, previous = gap_image + carried * image, reach
            length = np.where(going, reach / dot(image, image), 0.0)[:, None]
            x, y, gap = x - length * shift, y + length * direction, gap - length * image
        return x, y

    def _inverse(self, right: np.ndarray) -> np.ndarray:
        return np.where(self.problem.held, 0.0, self.triangle.solve(right))

    def _stretch(self, x: np.ndarray) -> np.ndarray:
        return self._springs * products.times(self.problem.structure.pattern, self.values, x)

    def _pull(self, y: np.ndarray) -> np.ndarray:
        return products.transposed_times(
            self.problem.structure.pattern, self.values, self._springs * y
        )
