"""What a descent returns."""

from typing import NamedTuple

import numpy as np

from ..model.table import State
from ..problem.problem import Evaluation
from .linear import LinearSolver
from .rounding import Rounding


class Outcome(NamedTuple):
    """Where a descent ended. `reasons` and `messages` are object arrays, one entry for each graph.

    `solver` and `rounding` are those of the last step, and None if the start was not even finite.

    Under constraints, `evaluation` is that of the `active` rows as equalities: their residuals are
    counted from their bounds, and the other constraints' rows are zero. `active` is (graphs, rows),
    with -1 at a lower bound and 1 at an upper one. `met` and `violation` are for each graph, and
    so is `start_cost`, from before the start was clipped to its bounds. There is a `solver` only if
    the solution has to be checked.
    """

    evaluation: Evaluation
    history: list[np.ndarray]
    reasons: np.ndarray
    messages: np.ndarray
    solver: LinearSolver | None
    rounding: Rounding | None
    multipliers: np.ndarray | None
    active: np.ndarray | None = None
    met: np.ndarray | None = None
    violation: np.ndarray | None = None
    start_cost: np.ndarray | None = None

    @property
    def state(self) -> State:
        return self.evaluation.state
