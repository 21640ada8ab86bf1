"""Speeds up the end of a slow descent, by L-BFGS on top of the Gauss-Newton matrix.

J'J misjudges the curvature under a robust loss, or where residuals stay large, and Gauss-Newton
then creeps. How the gradient changed over the last steps shows the true curvature along them.
"""

import collections

import numpy as np

from ..elimination.triangle import Triangle
from .constraints import dot
from .linear import Step

_MEMORY = 12


class Secants:
    def __init__(self) -> None:
        # Each step, the change in gradient over it, and one over their product, or 0 if unusable.
        self._pairs: collections.deque[tuple[np.ndarray, ...]] = collections.deque(maxlen=_MEMORY)
        self._pending: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def record(self, step: Step, length: np.ndarray, usable: np.ndarray) -> None:
        """Note the step just taken. A graph for which it is not `usable` forgets all its steps."""
        for *_, weight in self._pairs:
            weight[~usable] = 0
        change = np.where(usable[:, None], length[:, None] * step.change, 0.0)
        self._pending = (change, step.gradient, usable) if usable.any() else None

    def improve(self, step: Step, triangle: Triangle, held: np.ndarray, slow: np.ndarray) -> Step:
        """The Gauss-Newton `step`, corrected for the graphs that are `slow`."""
        if self._pending:
            change, gradient, usable = self._pending
            turn = np.nan_to_num(step.gradient - gradient)
            product = dot(change, turn)
            self._pairs.append((change, turn, np.where(usable & (product > 0), 1 / product, 0.0)))
            self._pending = None
        if not slow.any() or not self._pairs:
            return step
        direction, shares = -step.gradient, []
        for change, turn, weight in reversed(self._pairs):
            shares.append(weight * dot(change, direction))
            direction = direction - shares[-1][:, None] * turn
        direction = np.where(held, 0.0, triangle.solve(direction))
        for (change, turn, weight), share in zip(self._pairs, reversed(shares), strict=True):
            direction += (share - weight * dot(turn, direction))[:, None] * change
        predicted = -0.5 * dot(step.gradient, direction)
        better = slow & (predicted > 0)
        predicted = np.where(better, predicted, step.predicted)
        # Whichever estimate of the gain is larger decides convergence.
        size = np.maximum(predicted, step.size)
        return Step(
            np.where(better[:, None], direction, step.change), size, predicted, step.gradient
        )
