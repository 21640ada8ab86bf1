"""Chooses the linear solver for a problem: a sparse factorisation, or one of `schur.py`."""

import numpy as np

from ..errors import GraphError
from ..problem.problem import Problem
from . import linear
from .linear import Cholesky, LinearSolver
from .options import Options
from .reduction import Reduction
from .schur import DenseSchur, IterativeSchur, Schur

# With fewer rows than this a factorisation takes milliseconds, and compiling Schur's is not repaid.
_LEAST_ROWS = 20_000
# The complement of this many columns has 128 MiB, which each thread needs for itself.
_WIDEST_CHOSEN = 4096
# 4 GiB. With a larger factor, conjugate gradients go on however slow they are.
_MOST_ENTRIES = 2**29
# The products that conjugate gradients take for a step where cameras are well connected.
_USUAL_PRODUCTS = 40


class _BudgetedSchur(IterativeSchur):
    """Gives up once it has taken twice as long as a factorisation would."""

    def most_products(self) -> int:
        return min(int(2 * _direct(Reduction.of(self.problem))[1]), super().most_products())


_BY_NAME: dict[str, type[LinearSolver]] = {"schur": DenseSchur, "iterative-schur": IterativeSchur}


def method_for(problem: Problem, options: Options) -> type[LinearSolver]:
    """The one that is named, or else the one that should be fastest."""
    if options.elimination in _BY_NAME and problem.is_constrained:
        raise GraphError(f"the elimination {options.elimination!r} cannot take hard constraints")
    if options.elimination and not options.is_open:
        return (linear.BY_NAME | _BY_NAME)[options.elimination]
    if not problem.has_points or problem.is_constrained:
        return Cholesky
    if problem.structure.pattern.row_starts[-1] < _LEAST_ROWS:
        return Cholesky
    method, work = _direct(Reduction.of(problem))
    if method is None:
        return IterativeSchur
    return _BudgetedSchur if work > _USUAL_PRODUCTS else method


def successor(solver: LinearSolver) -> type[LinearSolver] | None:
    """What takes over from a Schur solver that was chosen by itself, once it is unsure."""
    if not isinstance(solver, Schur):
        return None
    method = _direct(Reduction.of(solver.problem))[0]
    return Cholesky if isinstance(solver, DenseSchur) else method


def _direct(reduction: Reduction) -> tuple[type[LinearSolver] | None, float]:
    """The faster of the factorisations that fit, and its work."""
    dense = reduction.dense_work if reduction.size <= _WIDEST_CHOSEN else np.inf
    if dense < reduction.least_sparse_work or dense < reduction.sparse_work:
        return DenseSchur, dense
    if reduction.sparse_entries > _MOST_ENTRIES:
        return None, np.inf
    return Cholesky, reduction.sparse_work
