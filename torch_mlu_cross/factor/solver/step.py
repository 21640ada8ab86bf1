"""A step that the linear problem proposes."""

from typing import NamedTuple

import numpy as np

from ..problem.problem import Evaluation, Problem


class Step(NamedTuple):
    """
    Attributes:
        change: (graphs, columns).
        decrement: half its squared length by the cost's curvature, `change' J'J change / 2`. With
            no constraints or damping, that is by how much it would lower the cost.
        predicted: by how much it would lower the merit if the residuals were linear.
        gradient: of the cost, or of the Lagrangian.
        multipliers, penalties: an entry for each row, zero unless it is a constraint.
    """

    change: np.ndarray
    decrement: np.ndarray
    predicted: np.ndarray
    gradient: np.ndarray
    multipliers: np.ndarray | None = None
    penalties: np.ndarray | None = None

    def merit(self, problem: Problem, evaluation: Evaluation) -> np.ndarray:
        """Each part's cost, with the l1 penalty on its constraints under which this step descends."""
        cost = problem.cost_by_part(evaluation)
        if self.penalties is None:
            return cost
        return cost + problem.parts.rows.dot(self.penalties, np.abs(evaluation.residuals))
