"""Linear solvers: the linear problem at a point, factorised in one of two ways."""

import abc
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np

from ..problem.problem import Evaluation, Problem
from ..sparse import cholesky, qr
from ..sparse.triangle import Damping, Triangle
from . import augmented, weak_points
from .pivots import FEW_DIGITS, PENALTY_RATIO
from .step import Step

_EPSILON = np.finfo(np.float64).eps


class _Factorization(Protocol):
    """What a solver needs of a `Triangle`."""

    diagonal: np.ndarray
    pivots: np.ndarray

    def solve(self, right: np.ndarray) -> np.ndarray: ...


_T = TypeVar("_T", bound=_Factorization)


class LinearSolver(abc.ABC, Generic[_T]):
    """`J'J + damping * diag(J'J)` at one evaluation, factorised, with more damping if it takes that.

    Args:
        damping: (graphs, parts).
        spent: a solver of the same problem whose memory may be taken over.
        penalty_ratio: of constraints, as in `augmented.row_weights`.

    Attributes:
        forced_damping: that below which elimination broke down: zero unless J is singular.
        weakest: the least ratio of a pivot to its diagonal entry, in each part.
        curvature: the diagonal of the cost's own J'J.
        added: what was added to the diagonal, in all.
        row_weights: by what the rows were multiplied: 1, unless they are constraints.
    """

    name: ClassVar[str]
    # Whether `step` may be asked at a later evaluation, with this one's curvature.
    reusable: ClassVar[bool]
    # As shares of the diagonal entry: a pivot that is rounding error, and one with few digits.
    _LOST_PIVOT, _UNSURE_PIVOT = 4 * _EPSILON, FEW_DIGITS

    def __init__(
        self,
        problem: Problem,
        evaluation: Evaluation,
        damping: np.ndarray | float = 0.0,
        spent: "LinearSolver | None" = None,
        penalty_ratio: float = PENALTY_RATIO,
    ) -> None:
        assert evaluation.jacobian is not None
        self.problem, columns = problem, problem.parts.columns
        self.forced_damping: np.ndarray = np.zeros((problem.form.graphs, columns.parts))
        damping, triangle = damping + self.forced_damping, spent.triangle if spent else None
        with problem.stopwatch("elimination"):
            jacobian, self.row_weights = evaluation.jacobian, np.ones((1, 1))
            absolute = problem.held * cholesky.HELD + self._weak_damping(evaluation)
            if problem.is_constrained:
                self.row_weights, curvature = augmented.row_weights(
                    problem, jacobian, penalty_ratio
                )
                pattern = problem.structure.pattern
                jacobian = augmented.scale_rows(pattern, jacobian, self.row_weights)
                # The constraints' heavy rows must not set the scale of the damping.
                absolute, damping = absolute + columns.spread(damping) * curvature, 0 * damping
            while True:
                relative = np.maximum(damping, self.forced_damping)
                total = Damping(columns.spread(relative), absolute)
                triangle = self._eliminate(jacobian, evaluation.residuals, total, triangle)
                self.weakest = -columns.max(-triangle.pivots, -1.0)
                # No damping mends a NaN, which a failed graph of a batch may have.
                broke = (self.weakest < self._LOST_PIVOT) & (relative < 1)
                if not (broke := broke & np.isfinite(columns.sum(triangle.diagonal))).any():
                    break
                raised = np.maximum(100 * relative, FEW_DIGITS)
                self.forced_damping = np.where(broke, raised, self.forced_damping)
        self.triangle: _T = triangle
        self.added = np.where(problem.still, 0.0, total.of(triangle.diagonal))
        self.curvature = curvature if problem.is_constrained else triangle.diagonal

    @property
    def is_unsure(self) -> np.ndarray:
        """The parts in which some direction has too few digits left to judge convergence by."""
        return (self.forced_damping > 0) | (self.weakest < self._UNSURE_PIVOT)

    def examined(self, reasons: np.ndarray) -> np.ndarray:
        """`weakest`, after whatever work it takes to be sure of that if a graph has converged."""
        return self.weakest

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The matrix's inverse times `right`. Columns that stay still get zero."""
        return np.where(self.problem.held, 0.0, self.triangle.solve(right))

    def step(self, evaluation: Evaluation) -> Step:
        """The step to the minimum of the damped linear problem, which has no constraints."""
        problem = self.problem
        with problem.stopwatch("elimination"):
            gradient = problem.transposed_times(evaluation, evaluation.residuals)
            return self._step_from(gradient, *self._minimum(evaluation, gradient))

    def _weak_damping(self, evaluation: Evaluation) -> np.ndarray | float:
        return weak_points.damping(self.problem, evaluation)

    def _step_from(self, gradient: np.ndarray, change: np.ndarray, descent: np.ndarray) -> Step:
        predicted = 0.5 * (descent + self.problem.parts.columns.dot(change * self.added, change))
        return Step(change, predicted, predicted, gradient)

    @abc.abstractmethod
    def _eliminate(
        self, jacobian: np.ndarray, residuals: np.ndarray, damping: Damping, spent: _T | None
    ) -> _T: ...

    @abc.abstractmethod
    def _minimum(
        self, evaluation: Evaluation, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The step, and `-gradient' step` for each part."""


class Cholesky(LinearSolver[Triangle]):
    """By the normal equations: fast, at the price of squaring J's condition number."""

    name, reusable = "Cholesky", True

    @classmethod
    def factorized(
        cls, problem: Problem, triangle: Triangle, added: np.ndarray, weakest: np.ndarray
    ) -> "Cholesky":
        """One that compiled code has made, with no damping forced on it."""
        solver = cls.__new__(cls)
        solver.problem, solver.triangle, solver.curvature = problem, triangle, triangle.diagonal
        solver.added, solver.weakest = added, weakest
        solver.forced_damping, solver.row_weights = np.zeros(weakest.shape), np.ones((1, 1))
        return solver

    def _eliminate(
        self, jacobian: np.ndarray, residuals: np.ndarray, damping: Damping, spent: Triangle | None
    ) -> Triangle:
        return cholesky.factorize(self.problem.analysis, jacobian, damping, spent)

    def _minimum(
        self, evaluation: Evaluation, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        change = self.solve(-gradient)
        return change, -self.problem.parts.columns.dot(gradient, change)


class QR(LinearSolver[Triangle]):
    """By Householder reflections of J and the residuals, which keeps twice the digits."""

    name, reusable = "QR", False
    _LOST_PIVOT, _UNSURE_PIVOT = (30 * _EPSILON) ** 2, FEW_DIGITS**2

    def _eliminate(
        self, jacobian: np.ndarray, residuals: np.ndarray, damping: Damping, spent: Triangle | None
    ) -> Triangle:
        triangle, self._change = qr.factorize(self.problem.analysis, jacobian, residuals, damping)
        return triangle

    def _minimum(
        self, evaluation: Evaluation, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # Where QR is needed, the gradient is swamped by the rounding of the heaviest rows.
        columns, rows, _ = self.problem.parts
        change = np.where(self.problem.held, 0.0, self._change)
        image = self.problem.times(evaluation, change)
        return change, rows.dot(image, image) + columns.dot(change * self.added, change)


BY_NAME: dict[str, type[LinearSolver]] = {"cholesky": Cholesky, "qr": QR}
