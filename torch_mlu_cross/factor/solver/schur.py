"""Linear solvers that eliminate a scene's points, and solve the Schur complement for the rest.

`selection.py` chooses between these and the sparse Cholesky.
"""

import abc

import numpy as np
import scipy.linalg

from ..errors import GraphError
from ..problem.problem import Evaluation, Problem
from ..sparse import conjugate_gradients, schur
from ..sparse.compiled import one_blas_thread
from ..sparse.triangle import Damping
from .linear import LinearSolver
from .reduction import Reduction
from .step import Step
from .weak_points import WEAK_PARALLAX

# A dense complement of this many columns has 8 GiB.
_WIDEST = 2**15
# The most products with the complement that conjugate gradients get for a step.
_MOST_PRODUCTS = 5000
# A step's remainder, as a share of its gain: the gain's share of the cost, within these bounds. Far
# from a minimum a rough step does as well. The step that decides convergence has to be exact.
_EXACT, _ROUGH = 1e-6, 1e-3
# Recycled directions may have this share of the Jacobian's entries. Each is read four times a product.
_RECYCLED = 0.1
# A random vector's squared length along any one direction is below this once in a thousand draws.
_RECOVERED = 1e-6
# Reported as the weakest pivot if such a vector is not recovered: small, but not short of digits.
_DOUBTFUL = 1e-10


class _System(abc.ABC):
    """One graph's damped complement. `pivots` are those of the reduced columns, not yet as shares."""

    pivots: np.ndarray

    def __init__(self, complement: schur.Complement) -> None:
        self.complement = complement

    @abc.abstractmethod
    def solve(self, right: np.ndarray) -> np.ndarray: ...


class _Dense(_System):
    def __init__(self, complement: schur.Complement) -> None:
        super().__init__(complement)
        size = len(complement.added)
        complement.blocks[:: size + 1] += complement.added
        with one_blas_thread():
            self._factor, broken = scipy.linalg.lapack.dpotrf(
                complement.blocks.reshape(size, size).T, lower=True, clean=False, overwrite_a=True
            )
        self.pivots = self._factor.diagonal() ** 2
        if broken:
            # Those after it are not known yet, and more damping will tell.
            self.pivots[broken - 1], self.pivots[broken:] = 0.0, np.inf

    def solve(self, right: np.ndarray) -> np.ndarray:
        if not len(right):
            return right
        with one_blas_thread():
            return scipy.linalg.lapack.dpotrs(self._factor, right, lower=True)[0]


class _Iterative(_System):
    """Preconditioned by the clusters' own blocks. `most` is how many products a solve may take.

    Attributes:
        earlier: the directions and images of the last steps' iterations, as `recycling` takes them.
    """

    def __init__(
        self, complement: schur.Complement, labels: np.ndarray, parts: int, most: int
    ) -> None:
        super().__init__(complement)
        self.earlier: list[np.ndarray] = []
        self._entries = 2 * int(complement.plan.tracks.layout.spans.sum())
        self._labels, self._parts, self._most = labels, parts, most
        self._inverse, self.pivots = conjugate_gradients.block_inverse(
            complement.plan.bounds, complement.blocks, complement.added
        )

    def solve(self, right: np.ndarray) -> np.ndarray:
        iteration = self._iteration(right)
        self._run(iteration, np.inf)
        return iteration.x

    def solve_for_step(self, right: np.ndarray, cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As exactly as is worth while at each part's `cost`. With it, the parts that fell short."""
        # Directions that span several parts would tie their systems together.
        room = 0 if self._labels.any() else _RECYCLED * self._entries // (len(right) + 1)
        iteration = self._iteration(right, int(room))
        stalled = self._run(iteration, cost)
        if iteration.directions:
            self.earlier = [*self.earlier, np.stack(iteration.directions, 1)]
            while sum(x.shape[1] for x in self.earlier) > room:
                del self.earlier[0]
        return iteration.x, stalled

    def _run(
        self, iteration: conjugate_gradients.Iteration, cost: np.ndarray | float
    ) -> np.ndarray:
        def is_done() -> np.ndarray:
            share = np.clip(np.nan_to_num(iteration.gain / cost), _EXACT, _ROUGH)
            return iteration.remainder <= share * iteration.gain

        return iteration.run(is_done, self._most)

    def loses_a_direction(self, free: np.ndarray) -> np.ndarray:
        """The parts in which a random vector is not found again from its product."""
        diagonal = self.complement.diagonal[self.complement.plan.tracks.scalars]
        scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
        hidden = np.random.default_rng(0).standard_normal(len(scale)) * free / scale
        iteration = self._iteration(self._times(hidden))

        def is_found() -> np.ndarray:
            error = (iteration.x - hidden) * scale
            return iteration.dot(error, error) < _RECOVERED

        # It takes about three times the digits of a step.
        iteration.run(
            lambda: is_found() | (iteration.remainder < _EXACT**4 * iteration.gain), 3 * self._most
        )
        return ~is_found()

    def _times(self, x: np.ndarray) -> np.ndarray:
        return self.complement.times(x) + self.complement.added * x

    def _iteration(self, right: np.ndarray, room: int = 0) -> conjugate_gradients.Iteration:
        precondition = conjugate_gradients.recycling(self._inverse.dot, self.earlier)
        return conjugate_gradients.Iteration(
            self._times, precondition, right, self._labels, self._parts, room
        )


class _Blocks:
    """A system for each graph, which together stand for a `Triangle`. They read the Jacobian."""

    def __init__(self, systems: list[_System]) -> None:
        self.systems = systems
        for system in systems:
            own, at = system.complement, system.complement.plan.tracks.scalars
            shares = system.pivots / (own.diagonal[at] + own.added)
            own.pivots[at] = np.where(shares > 0, np.minimum(shares, 1.0), 0.0)
        self.diagonal, self.pivots, self.gradient, self.weak = (
            _stacked([getattr(system.complement, name) for system in systems])
            for name in ("diagonal", "pivots", "gradient", "weak")
        )

    def solve(self, right: np.ndarray) -> np.ndarray:
        return _stacked(
            [
                system.complement.completed(system.solve(system.complement.reduced(own)), own)
                for system, own in zip(self.systems, right, strict=True)
            ]
        )


class Schur(LinearSolver[_Blocks]):
    reusable = False

    def __init__(
        self,
        problem: Problem,
        evaluation: Evaluation,
        damping: np.ndarray | float = 0.0,
        spent: LinearSolver | None = None,
    ) -> None:
        self._reduction = Reduction.of(problem)
        super().__init__(problem, evaluation, damping)
        self.added += np.where(problem.still, 0.0, self.triangle.weak)

    def step(self, evaluation: Evaluation) -> Step:
        gradient = self.triangle.gradient
        with self.problem.stopwatch("elimination"):
            return self._step_from(gradient, *self._minimum(evaluation, gradient))

    def _weak_damping(self, evaluation: Evaluation) -> np.ndarray | float:
        """The pass that eliminates the points finds the weak ones on its way."""
        return 0.0 if self._reduction.has_all_points else super()._weak_damping(evaluation)

    def _eliminate(
        self, jacobian: np.ndarray, residuals: np.ndarray, damping: Damping, spent: object
    ) -> _Blocks:
        relative, absolute = (np.broadcast_to(x, self.problem.held.shape) for x in damping)
        each = zip(jacobian, residuals, relative, absolute, strict=True)
        plan, parallax = self._plan(), WEAK_PARALLAX * self._reduction.has_all_points
        return _Blocks([self._system(schur.Complement(plan, *own, parallax)) for own in each])

    def _minimum(
        self, evaluation: Evaluation, gradient: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        pairs = zip(self.triangle.systems, self._reduced_solutions(), gradient, strict=True)
        change = -_stacked([system.complement.completed(x, own) for system, x, own in pairs])
        change[self.problem.held] = 0.0
        return change, -self.problem.parts.columns.dot(gradient, change)

    def _reduced_solutions(self) -> list[np.ndarray]:
        """For the gradient."""
        return [x.solve(x.complement.reduced_gradient) for x in self.triangle.systems]

    @abc.abstractmethod
    def _plan(self) -> schur.Plan: ...

    @abc.abstractmethod
    def _system(self, complement: schur.Complement) -> _System: ...


class DenseSchur(Schur):
    """Forms the complement in one pass over the points, and factorises it as a dense matrix."""

    name = "Cholesky"

    def _plan(self) -> schur.Plan:
        if (size := self._reduction.size) > _WIDEST:
            raise GraphError(
                f"the elimination 'schur' takes up to {_WIDEST:,} unknowns beside the points, and "
                f"this graph has {size:,}; use 'iterative-schur'"
            )
        return self._reduction.whole

    def _system(self, complement: schur.Complement) -> _System:
        return _Dense(complement)


class IterativeSchur(Schur):
    """Conjugate gradients, which only multiply by the complement. It is unsure where they stall."""

    name = "conjugate gradients"

    def __init__(
        self,
        problem: Problem,
        evaluation: Evaluation,
        damping: np.ndarray | float = 0.0,
        spent: LinearSolver | None = None,
    ) -> None:
        super().__init__(problem, evaluation, damping)
        if isinstance(spent, IterativeSchur):
            for system, last in zip(self._systems, spent._systems, strict=True):
                system.earlier = last.earlier
        found = [
            system.solve_for_step(system.complement.reduced_gradient, cost)
            for system, cost in zip(self._systems, problem.cost_by_part(evaluation), strict=True)
        ]
        self._solutions = [x for x, _ in found]
        self.weakest = np.where([stalled for _, stalled in found], 0.0, self.weakest)

    def examined(self, reasons: np.ndarray) -> np.ndarray:
        """The pivots are only the clusters', and say nothing of a motion that several share."""
        if "converged" not in reasons:
            return self.weakest
        free = ~self.problem.held[:, self._reduction.tracks.scalars]
        with self.problem.stopwatch("elimination"):
            lost = [x.loses_a_direction(own) for x, own in zip(self._systems, free, strict=True)]
        return np.where(lost, np.minimum(self.weakest, _DOUBTFUL), self.weakest)

    @property
    def _systems(self) -> list[_Iterative]:
        return [x for x in self.triangle.systems if isinstance(x, _Iterative)]

    def _reduced_solutions(self) -> list[np.ndarray]:
        return self._solutions

    def most_products(self) -> int:
        return _MOST_PRODUCTS

    def _plan(self) -> schur.Plan:
        return self._reduction.by_clusters

    def _system(self, complement: schur.Complement) -> _System:
        labels, parts = self._reduction.labels, self.problem.parts.number
        return _Iterative(complement, labels, parts, self.most_products())


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    return rows[0][None] if len(rows) == 1 else np.stack(rows)
