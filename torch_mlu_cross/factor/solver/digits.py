"""Whether float32 is enough to solve in, and to store a solution in."""

import numpy as np

from ..problem.problem import Problem
from .conditioning import condition_number
from .outcome import Outcome

# In sigmas. A residual that is off by this much adds a quarter of a percent to a typical cost.
_MATTERS = 0.05
# Beyond this condition number, float32's rounding of J starts to show in the fourth digit.
_ILL_CONDITIONED = 3e3


def too_coarse_for(problem: Problem, outcome: Outcome) -> str | None:
    """A factor whose noise may be finer than the rounding of its residual, if there is one."""
    if outcome.rounding is None:
        return None
    # That is a bound, and several times the usual error.
    coarse = problem.sum_by_factor(outcome.rounding.of_residuals > 4 * _MATTERS).any(0)
    return problem.describe(int(np.argmax(coarse))) if np.any(coarse) else None


def is_ill_conditioned(outcome: Outcome) -> bool:
    """Whether a float32 solution, its covariances or its gradients would gain from float64."""
    if outcome.solver is None or outcome.rounding is None:
        return False
    condition = condition_number(outcome.solver, outcome.rounding.evaluation)
    return bool((condition > _ILL_CONDITIONED).any())


def fits_in_float32(problem: Problem, outcome: Outcome) -> bool:
    """Whether rounding a float64 solution moves no residual by what matters against its noise."""
    if outcome.rounding is None:
        return True
    steps = {space: space.local(x, x.float().double()) for space, x in outcome.state.items()}
    changes = problem.times(outcome.rounding.evaluation, problem.structure.columns.join(steps))
    return not (np.abs(changes) > _MATTERS).any()
