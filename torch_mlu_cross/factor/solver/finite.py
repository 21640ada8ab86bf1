"""Names the factor that has a NaN or an infinity."""

import numpy as np

from ..model.table import State
from ..problem.problem import Problem


def what_is_not_finite(problem: Problem, state: State, graphs: np.ndarray) -> list[str]:
    """A message for each graph of a mask."""
    here, found = problem.evaluate(state, jacobian=True), []
    assert here.jacobian is not None
    squares = problem.times(here._replace(jacobian=here.jacobian**2), np.ones(problem.held.shape))
    terms = [problem.sum_by_factor(here.residuals), problem.sum_by_factor(squares), here.costs]
    for sums in np.stack(terms, 1)[graphs]:
        # The first that is not finite or, if only their sum overflows, the largest.
        sizes = np.where(np.isfinite(sums), np.abs(sums), np.inf)
        what, factor = divmod(int(sizes.argmax()), here.costs.shape[1])
        name = ("residual", "Jacobian", "cost")[what]
        found.append(f"the {name} of {problem.describe(factor)} is not finite")
    return found
