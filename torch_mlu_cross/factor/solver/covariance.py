"""Marginal covariances at a solution, from the sparse factor of J'J."""

import functools

import numpy as np

from ..errors import GraphError
from ..problem.problem import Problem
from ..sparse.compiled import one_blas_thread
from ..sparse.inverse import SelectedInverse
from .descent import Outcome
from .linear import Cholesky


class Covariances:
    """Both methods take scalar columns, and put an axis for the graphs first."""

    def __init__(self, problem: Problem, outcome: Outcome) -> None:
        here, method = outcome.evaluation, type(outcome.solver) if outcome.solver else Cholesky
        if problem.is_constrained:
            raise GraphError("covariances are not available for a graph with hard constraints")
        with one_blas_thread(), np.errstate(all="ignore"):
            if here.jacobian is None:
                here = problem.evaluate(here.state, jacobian=True)
            solver = method(problem, here)
        if solver.forced_damping.any():
            raise GraphError(
                "there is no covariance at these values: the linearisation is singular"
            )
        self._triangle, self._free = solver.triangle, ~problem.held

    def of_each(self, scalars: np.ndarray) -> np.ndarray:
        """For (variables, size) columns."""
        return self._without_held(self._inverse.blocks(scalars), scalars)

    def joint(self, scalars: np.ndarray) -> np.ndarray:
        """For any columns, at the price of a solve each."""
        rows = np.zeros((len(self._free), len(scalars), len(scalars)))
        for row, column in enumerate(scalars):
            unit = np.zeros(self._free.shape)
            unit[:, column] = 1
            rows[:, row] = self._triangle.solve(unit)[:, scalars]
        return self._without_held(0.5 * (rows + rows.swapaxes(1, 2)), scalars)

    @functools.cached_property
    def _inverse(self) -> SelectedInverse:
        with one_blas_thread():
            return SelectedInverse(self._triangle)

    def _without_held(self, blocks: np.ndarray, scalars: np.ndarray) -> np.ndarray:
        free = self._free[:, scalars]
        return np.where(free[..., None] & free[..., None, :], blocks, 0.0)
