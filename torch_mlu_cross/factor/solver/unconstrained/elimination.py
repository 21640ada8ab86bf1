"""The linear solver of a descent.

The loop does a plain Cholesky by itself. It asks here for any other `LinearSolver`, and from the
moment that Cholesky is unsure.
"""

import numpy as np

from ....backends.cpu import system
from ...compiler.kernel import address
from ...problem.problem import Problem
from ...sparse import native
from ...sparse.calls import array_at
from .. import linear, selection
from ..linear import LinearSolver
from ..options import Options
from .memory import Memory
from .proposals import FACTORIZE, STEP
from .work import RUNNING


class Elimination:
    """With none named, each solver gives way to a slower and surer one once it is unsure.

    A solver is made from views of the loop's arrays, so one that is `reusable` must not keep those.

    Attributes:
        fields: those of a `Work` that are about elimination.
        work: the descent's, to be set before it runs.
    """

    work: np.ndarray

    def __init__(self, problem: Problem, memory: Memory, options: Options) -> None:
        self._problem, self._memory, self._may_switch = problem, memory, not options.elimination
        self._method, self._is_chosen = selection.method_for(problem, options), options.is_open
        self._solver: LinearSolver | None = None
        # The damping of weak points is worked out in Python.
        self._is_compiled = self._method is linear.Cholesky and not problem.has_points
        self.fields = {"elimination": id(self), "in_python": not self._is_compiled}
        if self._is_compiled:
            analysis, graphs = problem.analysis, problem.form.graphs
            self._eliminator = problem.structure.shared(
                ("eliminator",),
                (analysis, graphs, system.thread_count()),
                lambda: native.eliminator(analysis, graphs),
            )
            self._triangle = np.empty(self._eliminator.record.memory)
            self.fields["eliminator"] = self._eliminator.address
            self.fields["triangle"] = address(self._triangle)

    @property
    def solver(self) -> LinearSolver | None:
        """The one that gave the last step, once there has been one."""
        if self._solver is None and self._is_compiled:
            problem, memory = self._problem, self._memory
            triangle = native.triangle_in(self._triangle, problem.analysis, self._eliminator.record)
            added, weakest = memory.vector("added").copy(), memory.parts["weakest"].copy()
            self._solver = linear.Cholesky.factorized(problem, triangle, added, weakest)
        return self._solver

    def __call__(self, request: int, right: int, solution: int) -> None:
        memory, parts, shape = self._memory, self._memory.parts, self._problem.held.shape
        if request == FACTORIZE:
            return self._factorize()
        assert self._solver
        if request == STEP:
            step = self._solver.step(memory.evaluation(self.work["side"][0], jacobian=True))
            memory.vector("change")[:], memory.vector("gradient")[:] = step.change, step.gradient
            parts["predicted"], parts["decrement"] = step.predicted, step.decrement
        else:
            array_at(solution, shape)[:] = self._solver.solve(array_at(right, shape))
        return None

    def _factorize(self) -> None:
        problem, memory, parts = self._problem, self._memory, self._memory.parts
        here = memory.evaluation(self.work["side"][0], jacobian=True)
        damping = parts["asked"].copy()
        solver = self._method(problem, here, damping, spent=self.solver)

        def is_unsure(solver: LinearSolver) -> bool:
            return bool((solver.is_unsure & (parts["verdict"] == RUNNING)).any())

        while self._is_chosen and is_unsure(solver) and (surer := selection.successor(solver)):
            solver, self._method = surer(problem, here, damping), surer
        if self._may_switch and self._method is linear.Cholesky and is_unsure(solver):
            # If QR fares no better then J is singular, and Cholesky's damping serves as well.
            by_qr, self._may_switch = linear.QR(problem, here, damping), False
            if (solver.is_unsure & ~by_qr.is_unsure).any():
                solver, self._method = by_qr, linear.QR
        self._solver, self.work["reusable"] = solver, solver.reusable
        parts["forced"] = solver.forced_damping
        memory.vector("curvature")[:], memory.vector("added")[:] = solver.curvature, solver.added
