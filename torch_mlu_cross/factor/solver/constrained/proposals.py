"""Finds each step: which linear solver gives it, and whether an old factorisation will do."""

import numpy as np

from ...problem.problem import Evaluation, Problem
from .. import constraints, linear
from ..linear import LinearSolver
from ..step import Step

# After a step whose decrement was below this share of the cost, the Jacobian has barely moved.
_SETTLED = 1e-3
# The last factorisation then serves for steps below this share, if they still shrink this fast.
_REUSABLE, _CONTRACTION = 1e-6, 0.25


class Proposals:
    """`elimination` names the linear solver. Left out, QR takes over once Cholesky is unsure.

    Attributes:
        solver: the one that gave the last step.
        reused: whether that had been factorised at an earlier point.
    """

    def __init__(self, problem: Problem, elimination: str | None) -> None:
        self._problem, self._method = problem, linear.BY_NAME[elimination or "cholesky"]
        self._may_switch = elimination is None
        self.solver: LinearSolver | None = None
        self.reused = False

    def next(
        self, here: Evaluation, damping: np.ndarray, running: np.ndarray, last_decrement: np.ndarray
    ) -> Step:
        step = self._by_the_old_solver(here, running, last_decrement)
        self.reused = step is not None
        if step is not None:
            return step
        problem = self._problem
        solver = self._method(problem, here, damping, spent=self.solver)
        if self._may_switch and (running & solver.is_unsure).any():
            # If QR fares no better then J is singular, and Cholesky's damping serves as well.
            by_qr, self._may_switch = linear.QR(problem, here, damping), False
            if (solver.is_unsure & ~by_qr.is_unsure).any():
                solver, self._method = by_qr, linear.QR
        self.solver = solver
        return (
            constraints.step(problem, here, solver) if problem.is_constrained else solver.step(here)
        )

    def _by_the_old_solver(
        self, here: Evaluation, running: np.ndarray, last_decrement: np.ndarray
    ) -> Step | None:
        problem, solver = self._problem, self.solver
        if not solver or not solver.reusable or problem.is_constrained:
            return None
        cost = problem.cost_by_part(here)
        if not (last_decrement < _SETTLED * cost)[running].all():
            return None
        step = solver.step(here)
        usable = step.decrement < np.minimum(_REUSABLE * cost, _CONTRACTION * last_decrement)
        if not usable[running].all():
            return None
        # A stiff factor that has since let go, such as a wall, would make the step look negligible.
        image, (columns, rows, _) = problem.times(here, step.change), problem.parts
        curvature = rows.dot(image, image) + 2 * columns.dot(
            step.change * solver.added, step.change
        )
        return step if (curvature >= step.decrement)[running].all() else None
