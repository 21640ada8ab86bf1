"""Marginal covariances at a solution, from a sparse triangular factor, with their error checked.

Cholesky's error is about epsilon times the square of J's condition number. Where that is too much
the factor comes from QR, twice: once from J, and once from J with its entries off by their rounding.
A covariance is returned only if the two agree.

Active constraints are rows with heavy weights. The inverse is then off by a term in the reciprocal of
the weight, which two weights eliminate (Richardson's extrapolation).
"""

import functools

import numpy as np
import torch

from ..errors import GraphError, listed
from ..problem.problem import Evaluation, Problem
from ..sparse.inverse import SelectedInverse
from .conditioning import TOLERANCE, condition_number, cure, perturbed
from .linear import QR, Cholesky, LinearSolver
from .outcome import Outcome

# The bound on Cholesky's error has to be this far below the tolerance, being only a rough one.
_MARGIN = 0.3
# The heaviest penalty ratio. Beyond it the rounding of constraints that repeat would hold things.
_HEAVIEST = {torch.float64: 1e14, torch.float32: 1e8}
# Between the two weights of an extrapolation.
_LIGHTER = 100
# A variance is zero if all but this share of it came from the constraints giving way.
_PINNED = 1e-3


class Covariances:
    """Both methods take scalar columns, and put an axis for the graphs first.

    In a batch, a graph whose linearisation is singular or not finite gets NaN.
    """

    def __init__(self, problem: Problem, outcome: Outcome) -> None:
        self._problem, self._tolerance = problem, TOLERANCE[problem.form.dtype]
        with np.errstate(all="ignore"):
            here = outcome.evaluation
            if here.jacobian is None:
                here = problem.evaluate(here.state, jacobian=True)
            self._inverses = self._inverses_at(here)
        solver = self._inverses[0].solver
        self._singular = (solver.forced_damping > 0).any(1) | (solver.weakest == 0).any(1)
        if self._singular.all():
            raise GraphError(
                "there is no covariance at these values: the linearisation is singular"
            )

    def of_each(self, scalars: np.ndarray) -> np.ndarray:
        """For (variables, size) columns."""
        found = [inverse.selected(scalars) for inverse in self._inverses]
        # The selected inverse cancels digits that a solve for each column keeps.
        for variable in np.flatnonzero(self._disagreement(found).any(0)):
            for blocks, inverse in zip(found, self._inverses, strict=True):
                blocks[:, variable] = inverse.by_solves(scalars[variable])
        return self._checked(found, scalars)

    def joint(self, scalars: np.ndarray) -> np.ndarray:
        """For any columns, at the price of a solve each."""
        found = [inverse.by_solves(scalars)[:, None] for inverse in self._inverses]
        return self._checked(found, scalars[None])[:, 0]

    def _inverses_at(self, here: Evaluation) -> list["_Inverse"]:
        problem, epsilon = self._problem, torch.finfo(self._problem.form.dtype).eps
        if not problem.is_constrained:
            solver = Cholesky(problem, here)
            condition = condition_number(solver, here)
            error = np.finfo(np.float64).eps * condition**2 + epsilon * condition
            if not ((error > _MARGIN * self._tolerance) | solver.is_unsure.any(1)).any():
                return [_Inverse(solver)]
        assert here.jacobian is not None
        off = here._replace(jacobian=perturbed(here.jacobian, epsilon, np.random.default_rng(0)))
        if not problem.is_constrained:
            return [_Inverse(QR(problem, here)), _Inverse(QR(problem, off))]
        ratio = _HEAVIEST[problem.form.dtype]
        return [_Extrapolated(problem, here, ratio), _Extrapolated(problem, off, 0.1 * ratio)]

    def _disagreement(self, found: list[np.ndarray]) -> np.ndarray:
        """(graphs, variables): where the two differ by more than the tolerance, as correlations."""
        if len(found) == 1:
            return np.zeros(found[0].shape[:2], bool)
        sigmas = np.sqrt(np.einsum("gvii->gvi", found[0]).clip(min=0))
        close = (
            np.abs(found[0] - found[1]) <= self._tolerance * sigmas[..., None] * sigmas[:, :, None]
        )
        return ~close.all((2, 3)) & ~self._singular[:, None]

    def _checked(self, found: list[np.ndarray], scalars: np.ndarray) -> np.ndarray:
        problem, columns = self._problem, self._problem.structure.columns
        if (wrong := self._disagreement(found)).any():
            blocks = np.searchsorted(columns.starts, scalars[wrong.any(0)], side="right") - 1
            where = f" in graph {wrong.any(1).argmax()}" if problem.form.batched else ""
            raise GraphError(
                f"the covariance of {listed(columns.labels(blocks))}{where} is lost to rounding, "
                f"even by QR; {cure(problem)}"
            )
        found[0][self._singular] = np.nan
        return found[0]


class _Inverse:
    """Blocks of a solver's inverse, with zeros for the columns that stay still."""

    def __init__(self, solver: LinearSolver) -> None:
        self.solver = solver

    def selected(self, scalars: np.ndarray) -> np.ndarray:
        """(graphs, variables, size, size)."""
        free = ~self.solver.problem.held[:, scalars]
        return np.where(free[..., None] & free[..., None, :], self._selected.blocks(scalars), 0.0)

    def by_solves(self, scalars: np.ndarray) -> np.ndarray:
        """(graphs, columns, columns)."""
        free = ~self.solver.problem.held
        rows = np.zeros((len(free), len(scalars), len(scalars)))
        for row, column in enumerate(scalars):
            unit = np.zeros(free.shape)
            unit[:, column] = free[:, column]
            rows[:, row] = self.solver.solve(unit)[:, scalars]
        return 0.5 * (rows + rows.swapaxes(1, 2))

    @functools.cached_property
    def _selected(self) -> SelectedInverse:
        return SelectedInverse(self.solver.triangle)


class _Extrapolated(_Inverse):
    """The same in the limit of infinite weights on the constraints."""

    def __init__(self, problem: Problem, here: Evaluation, ratio: float) -> None:
        super().__init__(QR(problem, here, penalty_ratio=ratio))
        self._lighter = _Inverse(QR(problem, here, penalty_ratio=ratio / _LIGHTER))

    def selected(self, scalars: np.ndarray) -> np.ndarray:
        return self._limit(super().selected(scalars), self._lighter.selected(scalars))

    def by_solves(self, scalars: np.ndarray) -> np.ndarray:
        return self._limit(super().by_solves(scalars), self._lighter.by_solves(scalars))

    @staticmethod
    def _limit(heavy: np.ndarray, light: np.ndarray) -> np.ndarray:
        limit = heavy - (light - heavy) / (_LIGHTER - 1)
        left, whole = (np.einsum("...ii->...i", x) for x in (limit, heavy))
        pinned = np.abs(left) < _PINNED * whole
        return np.where(pinned[..., None] | pinned[..., None, :], 0.0, limit)
