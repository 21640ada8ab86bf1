"""The linear solve of the backward pass, with an estimate of its error.

It solves `(J'J + S) x + A' m = -upstream` and `A x = 0`, where S is the rest of the Hessian. The
gradients follow from y = J x, which refinement keeps apart from x: so it can have digits that x has
no room for. Errors are measured as forces on the variables, `|J|' |y|`, the units of a gradient.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..problem.problem import Evaluation, Problem
from ..sparse import cholesky, products
from ..sparse.triangle import Damping
from . import augmented, hessians, linear, weak_points
from .conditioning import TOLERANCE, cure, perturbed
from .outcome import Outcome
from .rounding import Rounding

# Refinement goes this far below the tolerance, and a rough bound has to be, to spare a second solve.
_MARGIN = 1e-2
_MOST_ROUNDS = 60
# A pivot of the Hessian below this share of its diagonal entry has no sign that can be trusted.
_LEAST_PIVOT = 1e-14
# With no pivot of J'J below this share, rounding cannot have made the Hessian indefinite.
_SMALL_PIVOT = 1e-6

# From what is left of the two equations' right sides to corrections of x and m.
_Approximate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _Adjoint(NamedTuple):
    """x; y in the rows of costs and m in those of constraints; and each graph's relative error."""

    step: np.ndarray
    rows: np.ndarray
    error: np.ndarray


class Sensitivity:
    """Minus the inverse of the KKT matrix. It is factorised at the first backward pass."""

    def __init__(
        self, problem: Problem, outcome: Outcome, multipliers: list[Tensor | None]
    ) -> None:
        # The outcome's factorisation is large, and of no more use.
        self._problem, self._outcome = problem, outcome._replace(solver=None, rounding=None)
        self._multipliers, solver = multipliers, outcome.solver
        self._weakest = solver.weakest.min(1) * ~solver.is_unsure.any(1) if solver else np.ones(1)
        if problem.is_constrained:
            # The constraints' weights make the pivots small.
            self._weakest = np.zeros(1)
        if problem.is_opaque:
            # By the backward pass a user's closure may have moved on, as to the next turn of a loop.
            _ = self._system

    def __call__(self, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives by the Lagrangian's gradient, and by each row's force or violation."""
        used, outcome = np.asarray(upstream.any(1)), self._outcome
        for graph in np.flatnonzero(used & (outcome.reasons != "converged")):
            raise GraphError(
                f"{self._name(graph)} did not converge ({outcome.messages[graph]}), so it has no "
                "gradient"
            )
        adjoint = self._system.solve(upstream, used, self._weakest < _SMALL_PIVOT)
        for graph in np.flatnonzero(used & ~(adjoint.error <= self._system.tolerance)):
            raise GraphError(
                f"{self._name(graph)} has no gradient{self._why(adjoint.error[graph])}"
            )
        by_gradient, by_rows = (np.where(used[:, None], x, 0.0) for x in adjoint[:2])
        return by_gradient, by_rows

    def _name(self, graph: object) -> str:
        return f"the solve of graph {graph}" if self._problem.form.batched else "the solve"

    def _why(self, error: float) -> str:
        if error == np.inf:
            return (
                ": its Hessian is not positive definite, so it is at a saddle, or too badly "
                f"conditioned; start elsewhere, or {cure(self._problem)}"
            )
        return (
            f" that can be trusted: its relative error is about {error:.1g}; {cure(self._problem)}"
        )

    @functools.cached_property
    def _system(self) -> "_System":
        problem, here = self._problem, self._outcome.evaluation
        with torch.no_grad(), np.errstate(all="ignore"):
            if here.jacobian is None:
                here = problem.evaluate(here.state, jacobian=True)
            pairs = zip(problem.batches, self._multipliers, strict=True)
            blocks = [hessians.of_batch(batch, here.state, own) for batch, own in pairs]
            return _System(problem, here, blocks, self._outcome.multipliers)


class _System:
    """`blocks` has each batch's S, and `multipliers` are the solution's."""

    def __init__(
        self,
        problem: Problem,
        here: Evaluation,
        blocks: list[Tensor],
        multipliers: np.ndarray | None,
    ) -> None:
        self._problem, self._here, self._hard = problem, here, problem.hard_rows
        self.tolerance = TOLERANCE[problem.form.dtype]
        self._epsilon, self._rounding = torch.finfo(problem.form.dtype).eps, Rounding(problem, here)
        self._forces = np.where(
            self._hard, 0.0 if multipliers is None else multipliers, here.residuals
        )
        self._weak = weak_points.damping(problem, here)
        self._pattern, self._identity = hessians.square_rows(problem)
        self._entries = self._pattern.heights.astype(np.int64) ** 2
        self._second = hessians.as_values(problem, blocks)
        # A residual that is only rounding stands for zero, and then S is zero too.
        real = problem.sum_by_factor(self._rounding.beyond(here.residuals) + self._hard) > 0
        if not real.all():
            self._second *= np.repeat(real, self._entries, 1)

    def solve(self, upstream: np.ndarray, used: np.ndarray, weak: np.ndarray) -> _Adjoint:
        """By Cholesky, or for the graphs that it fails, by QR. The error is infinite if both do.

        Only where J'J is `weak` can a Hessian that is not definite be the work of rounding.
        """
        upstream = upstream * ~self._problem.still
        used, (approximate, definite) = used & upstream.any(1), self._by_cholesky
        adjoint = self._checked(upstream, approximate, used & definite)
        if (failed := used & (adjoint.error == np.inf) & (definite | weak)).any():
            again = self._checked(upstream, self._by_qr, failed)
            adjoint = _Adjoint(
                *(np.where(failed, a.T, b.T).T for a, b in zip(again, adjoint, strict=True))
            )
        return adjoint._replace(error=np.where(used, adjoint.error, 0.0))

    def _checked(
        self, upstream: np.ndarray, approximate: _Approximate, wanted: np.ndarray
    ) -> _Adjoint:
        """Refine, and where a rough bound leaves doubt, solve again with J and S off by their errors."""
        adjoint = self._refine(upstream, self._here, self._second, approximate, wanted)
        wanted = wanted & (adjoint.error < np.inf)
        if (wanted & ~(self._rough_error(upstream, adjoint) < _MARGIN * self.tolerance)).any():
            twin = self._refine(upstream, *self._perturbed(approximate), approximate, wanted)
            change = self._relative(twin.rows - adjoint.rows, upstream, adjoint.rows)
            return adjoint._replace(
                error=np.where(wanted, np.fmin(change + adjoint.error, 1), np.inf)
            )
        return adjoint

    def _refine(
        self,
        upstream: np.ndarray,
        here: Evaluation,
        second: np.ndarray,
        approximate: _Approximate,
        wanted: np.ndarray,
    ) -> _Adjoint:
        problem, hard = self._problem, self._hard
        step, rows, drift = np.zeros(upstream.shape), *np.zeros((2, *here.residuals.shape))
        left, going, error = upstream, wanted, np.full(len(upstream), np.inf)
        for done in range(_MOST_ROUNDS):
            if not going.any():
                break
            change, multipliers = (
                np.where(going[:, None], x, 0.0) for x in approximate(left, drift)
            )
            image = problem.times(here, change)
            more = np.where(hard, multipliers, image)
            step, rows, drift = step + change, rows + more, drift + hard * image
            last, error = error, np.where(going, self._relative(more, upstream, rows), error)
            # The first round is the whole solution, and the second may undo as much.
            going = going & (error > _MARGIN * self.tolerance) & ((error < last) | (done < 2))
            left = (
                upstream + problem.transposed_times(here, rows) + self._second_times(second, step)
            )
        return _Adjoint(step, rows, np.where(error <= self.tolerance, error, np.inf))

    def _relative(self, change: np.ndarray, upstream: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The largest force that a change of the rows makes, over that of the rows or of `upstream`."""
        problem = self._problem
        made, whole = (problem.transposed_times(self._absolute, np.abs(y)) for y in (change, rows))
        return (made / np.maximum(whole, np.abs(upstream).max(1, keepdims=True))).max(1)

    def _rough_error(self, upstream: np.ndarray, adjoint: _Adjoint) -> np.ndarray:
        """The forces that J's rounding and the leftover gradient could make of x, at unit curvature."""
        problem, size = self._problem, np.abs(adjoint.step)
        rounding = self._epsilon * ~self._hard * problem.times(self._absolute, size)
        starts = problem.structure.columns.starts[:-1]
        slopes, steps = (np.maximum.reduceat(x, starts, 1) for x in (np.abs(self._gradient), size))
        leftover = (slopes * steps).max(1) / np.abs(upstream).max(1)
        return self._relative(rounding, upstream, adjoint.rows) + leftover

    def _perturbed(self, approximate: _Approximate) -> tuple[Evaluation, np.ndarray]:
        """J and S with random errors: rounding, and for S that of the residuals, which it goes with."""
        problem, here, random = self._problem, self._here, np.random.default_rng(0)
        assert here.jacobian is not None

        step, multipliers = approximate(self._gradient, self._hard * here.residuals)
        unsettled = np.abs(problem.times(here, step)) + 0.25 * self._rounding.of_residuals
        off, sizes = (
            problem.sum_by_factor(np.abs(x))
            for x in (np.where(self._hard, multipliers, unsettled), self._forces)
        )
        shares = perturbed(np.ones(off.shape), np.fmin(off / sizes, 1.0), random)
        second = perturbed(
            self._second * np.repeat(shares, self._entries, 1), self._epsilon, random
        )
        return here._replace(jacobian=perturbed(here.jacobian, self._epsilon, random)), second

    def _second_times(self, second: np.ndarray, x: np.ndarray) -> np.ndarray:
        image = products.times(self._pattern, second, x)
        return products.transposed_times(self._pattern, self._identity, image) + self._weak * x

    @functools.cached_property
    def _absolute(self) -> Evaluation:
        assert self._here.jacobian is not None
        return self._here._replace(jacobian=np.abs(self._here.jacobian))

    @functools.cached_property
    def _gradient(self) -> np.ndarray:
        """The Lagrangian's, which would be zero at the exact solution."""
        return self._problem.transposed_times(self._here, self._forces) * ~self._problem.still

    @functools.cached_property
    def _by_cholesky(self) -> tuple[_Approximate, np.ndarray]:
        """With the whole Hessian, and the graphs for which that is definite."""
        problem, jacobian, weights = self._problem, self._here.jacobian, np.ones((1, 1))
        assert jacobian is not None
        pattern = problem.structure.pattern
        if problem.is_constrained:
            weights = augmented.row_weights(problem, jacobian)[0]
            jacobian = augmented.scale_rows(pattern, jacobian, weights)
        terms = [(pattern, jacobian, jacobian), (self._pattern, self._identity, self._second)]
        damping = Damping(np.zeros((1, 1)), problem.held * cholesky.HELD + self._weak)
        triangle = cholesky.factorize_sum(problem.analysis, terms, damping)

        def inverse(x: np.ndarray) -> np.ndarray:
            return np.where(problem.held, 0.0, triangle.solve(x))

        definite = triangle.pivots.min(1) > _LEAST_PIVOT
        return self._approximation(inverse, weights, self._second), definite

    @functools.cached_property
    def _by_qr(self) -> _Approximate:
        """With J'J alone. At a saddle the refinement then diverges."""
        solver = linear.QR(self._problem, self._here)
        return self._approximation(solver.solve, solver.row_weights, 0 * self._second)

    def _approximation(
        self, inverse: augmented.Operator, weights: np.ndarray, second: np.ndarray
    ) -> _Approximate:
        problem, here, hard = self._problem, self._here, self._hard
        if not problem.is_constrained:
            return lambda gradient, rows: (-inverse(gradient), rows)
        beyond = functools.partial(self._second_times, second)
        return augmented.KKTSystem(problem, here, hard * weights, beyond, inverse).solve
