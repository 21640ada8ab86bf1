"""The constraints that are active at a solution, as equalities of the linear problem there.

The constraints' rows A enter the elimination with heavy weights W, which gives K = H + A'W^2A the
pattern of an ordinary graph. A penalty alone would give way. The multipliers take that load off
it, and are found with the one factorisation of K, until the constraints hold to rounding error.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..problem.problem import Evaluation, Problem
from ..sparse import products
from ..sparse.block_rows import Pattern, spans
from .pivots import LEAST_CURVATURE, PENALTY_RATIO

# Each refinement wins back the digits that the penalty cost the last.
_REFINEMENTS = 3
_MOST_ROUNDS = 100

Operator = Callable[[np.ndarray], np.ndarray]


def row_weights(
    problem: Problem, jacobian: np.ndarray, ratio: float = PENALTY_RATIO
) -> tuple[np.ndarray, np.ndarray]:
    """W for the hard rows and 1 for the others, and the diagonal D of the cost's own J'J.

    `W^2 = ratio / (a D^-1 a')` for the row a.
    """
    pattern, hard, squares = problem.structure.pattern, problem.hard_rows, jacobian**2
    columns = problem.parts.columns
    diagonal = products.transposed_times(pattern, squares, np.tile(1.0 * ~hard, (len(squares), 1)))
    typical = columns.spread(columns.geometric_mean(diagonal))
    diagonal = np.where(diagonal > 0, np.maximum(diagonal, LEAST_CURVATURE * typical), typical)
    compliance = products.times(pattern, squares, 1 / diagonal)
    return np.where(hard & (compliance > 0), np.sqrt(ratio / compliance), 1.0), diagonal


def scale_rows(pattern: Pattern, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The `VAL` of the matrix with each scalar row multiplied."""
    rows, columns = pattern.blocks
    heights = pattern.heights[rows]
    lines = spans(pattern.row_starts[rows], heights)
    return values * np.repeat(scale[:, lines], np.repeat(pattern.widths[columns], heights), 1)


@dataclass
class KKTSystem:
    """`H x + A' y = -gradient` and `A x = -violation`.

    Attributes:
        weights: W, and zero for the rows that are no constraints.
        beyond: multiplies by what H has beyond the cost's J'J.
        inverse: multiplies by K^-1.
    """

    problem: Problem
    evaluation: Evaluation
    weights: np.ndarray
    beyond: Operator
    inverse: Operator

    def solve(self, gradient: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x and the multipliers. The hard rows of `residuals` are the violation."""
        x, y = np.zeros(gradient.shape), np.zeros(residuals.shape)
        for _ in range(_REFINEMENTS):
            gap = self.weights * residuals + self._times(x)
            x -= self.inverse(gradient + self._hessian(x) + self._transposed_times(y + gap))
            more_x, more_y = self._close(self.weights * residuals + self._times(x))
            x, y = x + more_x, y + more_y
        return x, self.weights * y

    def _close(self, gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Conjugate residuals on `WA K^-1 A'W y = gap`, whose eigenvalues are nearly all close to 1.

        Unlike conjugate gradients it settles on a compromise if constraints contradict each other.
        """
        columns, rows, _ = self.problem.parts
        x, y = np.zeros(self.problem.held.shape), np.zeros(gap.shape)
        direction, shift, image = y, x, y
        left = rows.dot(gap, gap)
        # Six digits in each refinement. An eigenvalue below 1e-9 belongs to a contradiction.
        goal, least_eigenvalue, previous = 1e-12 * left, 1e-9, np.ones(left.shape)
        for _ in range(_MOST_ROUNDS):
            if not (left > goal).any():
                break
            gap_shift = self.inverse(self._transposed_times(gap))
            gap_image = self._times(gap_shift)
            reach = rows.dot(gap, gap_image)
            going = (left > goal) & (reach > least_eigenvalue * left)
            if not going.any():
                break
            carried = np.where(going, reach / previous, 0.0)
            direction = gap + rows.spread(carried) * direction
            shift = gap_shift + columns.spread(carried) * shift
            image, previous = gap_image + rows.spread(carried) * image, reach
            length = np.where(going, reach / rows.dot(image, image), 0.0)
            x, y = x - columns.spread(length) * shift, y + rows.spread(length) * direction
            gap = gap - rows.spread(length) * image
            left = rows.dot(gap, gap)
        return x, y

    def _hessian(self, x: np.ndarray) -> np.ndarray:
        image = ~self.problem.hard_rows * self.problem.times(self.evaluation, x)
        return self.problem.transposed_times(self.evaluation, image) + self.beyond(x)

    def _times(self, x: np.ndarray) -> np.ndarray:
        return self.weights * self.problem.times(self.evaluation, x)

    def _transposed_times(self, y: np.ndarray) -> np.ndarray:
        return self.problem.transposed_times(self.evaluation, self.weights * y)
