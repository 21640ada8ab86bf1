"""Speeds up the end of a slow descent, by L-BFGS on top of the Gauss-Newton matrix.

J'J misjudges the curvature under a robust loss, or where residuals stay large, and Gauss-Newton
then creeps. How the gradient changed over the last steps shows the true curvature along them.
"""

import collections

import numpy as np

from ..problem.parts import Segments
from .linear import LinearSolver
from .step import Step

_MEMORY = 12
# Secants describe the minimum only near it: where the decrement is below this share of the cost.
_CLOSE = 1e-2
# A descent creeps after so many steps in a row whose decrement is above this share of the last.
# One or two such steps are common on the way into a minimum where Gauss-Newton is fast.
_SLOW, _CREEPING_STEPS = 0.1, 3


class Secants:
    def __init__(self, columns: Segments) -> None:
        self._columns, self._slow_steps = columns, np.zeros((1, 1), int)
        # Each step, the change in gradient over it, and one over their product, or 0 if unusable.
        self._pairs: collections.deque[tuple[np.ndarray, ...]] = collections.deque(maxlen=_MEMORY)
        self._pending: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def record(self, step: Step, length: np.ndarray, cost: np.ndarray) -> None:
        """Note that `length` of an undamped step was taken. A part with none forgets all its steps."""
        usable, spread = (length > 0) & (step.decrement < _CLOSE * cost), self._columns.spread
        for *_, weight in self._pairs:
            weight[~usable] = 0
        self._pending = None
        if usable.any():
            change = np.where(spread(usable), spread(length) * step.change, 0.0)
            self._pending = change, step.gradient, usable

    def improve(self, step: Step, solver: LinearSolver, last_decrement: np.ndarray) -> Step:
        """The Gauss-Newton `step`, corrected where the descent creeps.

        `last_decrement` is infinite where the last step was not taken, or either step is damped.
        """
        dot, spread = self._columns.dot, self._columns.spread
        slow = (self._slow_steps >= _CREEPING_STEPS) | (step.decrement > _SLOW * last_decrement)
        self._slow_steps = (self._slow_steps + 1) * (slow & np.isfinite(last_decrement))
        creeping = self._slow_steps >= _CREEPING_STEPS
        if self._pending:
            change, gradient, usable = self._pending
            turn = np.nan_to_num(step.gradient - gradient)
            product = dot(change, turn)
            self._pairs.append((change, turn, np.where(usable & (product > 0), 1 / product, 0.0)))
            self._pending = None
        if not creeping.any() or not self._pairs:
            return step

        # The two-loop recursion, with J'J as the first guess of the Hessian.
        direction, shares = -step.gradient, []
        for change, turn, weight in reversed(self._pairs):
            shares.append(weight * dot(change, direction))
            direction = direction - spread(shares[-1]) * turn
        direction = solver.solve(direction)
        for (change, turn, weight), share in zip(self._pairs, reversed(shares), strict=True):
            direction += spread(share - weight * dot(turn, direction)) * change
        predicted = -0.5 * dot(step.gradient, direction)
        better = creeping & (predicted > 0)
        predicted = np.where(better, predicted, step.predicted)
        # Whichever estimate of the gain is larger decides convergence.
        decrement = np.maximum(predicted, step.decrement)
        change = np.where(spread(better), direction, step.change)
        return Step(change, decrement, predicted, step.gradient)
