"""Finds the variables that a graph leaves undetermined.

A tiny pivot does not prove it: a long chain has those too. So a direction that the matrix barely
resists is worked out, and tried on J itself, which is twice as exact as J'J.
"""

import numpy as np
import torch

from ..elimination import products
from ..errors import UnderconstrainedError, listed
from ..problem import Point, Problem
from ..variables import State
from . import linear
from .descent import Outcome
from .options import Options

_SUSPICIOUS_PIVOT = 1e-8
_ROUNDS = 30


def require_enough_rows(problem: Problem, state: State) -> None:
    """Refuse at once a graph that has fewer residuals than unknowns, or a variable with no factor."""
    structure, columns = problem.structure, problem.structure.columns
    lonely = (np.diff(structure.neighbours.indptr) == 0) & ~structure.fixed
    if lonely.any():
        names = columns.labels(np.flatnonzero(lonely))
        raise UnderconstrainedError(f"no factor constrains {listed(names)}", tuple(names))
    rows = int(structure.pattern.heights.sum())
    unknowns = int(columns.widths[~structure.fixed].sum() - problem.held[0].sum())
    if rows < unknowns:
        names = _undetermined(problem, problem.evaluate(state, jacobian=True), None)
        raise UnderconstrainedError(
            f"the graph has fewer residuals ({rows}) than unknowns ({unknowns}), "
            f"which leaves {listed(names) or 'some variables'} undetermined",
            tuple(names),
        )


def check(problem: Problem, outcome: Outcome) -> list[str]:
    """Raise `UnderconstrainedError` if the solution is not the only one nearby."""
    if outcome.factorization is None:
        return []
    triangle, least = outcome.factorization
    # In float32 the noise in J lifts a zero pivot to about the square of its precision.
    suspicious = ((triangle.weakest < _SUSPICIOUS_PIVOT) | (least > 0)) & (
        outcome.reasons != "failed"
    )
    if suspicious.any():
        with problem.stopwatch("elimination"):
            point = outcome.point
            if point.values is None:
                point = problem.evaluate(point.state, jacobian=True)
            names = _undetermined(problem, point, suspicious)
        if names:
            raise UnderconstrainedError(
                f"the factors do not determine {listed(names)}: "
                "add a measurement or a prior, or fix a variable",
                tuple(names),
            )
    return []


def _undetermined(problem: Problem, point: Point, graphs: np.ndarray | None) -> list[str]:
    """The variables that move along a random direction in which no residual changes."""
    assert point.values is not None
    pattern, columns = problem.structure.pattern, problem.structure.columns
    triangle = linear.factorize(problem, point, np.zeros(len(point.cost)), Options()).triangle
    scale = np.sqrt(np.where(triangle.diagonal > 0, triangle.diagonal, 1.0))
    free = np.repeat(~problem.structure.fixed, columns.widths) & ~problem.held
    direction = np.random.default_rng(0).standard_normal(scale.shape) * free / scale
    # One solve brings the weak directions forward. Each round then removes what J can see.
    direction = triangle.solve(direction * scale**2) * free
    exact = (100 * torch.finfo(problem.form.dtype).eps) ** 2
    found, resisted = np.zeros(scale.shape, bool), np.full(len(scale), np.inf)
    for _ in range(_ROUNDS):
        direction /= np.sqrt(linear.dot(direction * scale, direction * scale))[:, None]
        change = products.times(pattern, point.values, direction)
        before, resisted = resisted, linear.dot(change, change)
        null = (resisted < exact) & (True if graphs is None else graphs)
        found[null] = np.abs(direction * scale)[null] > 1e-6
        if not (resisted < 0.5 * before).any():
            break
        direction -= triangle.solve(products.transposed_times(pattern, point.values, change)) * free
    return columns.labels(np.flatnonzero(np.add.reduceat(found.any(0), columns.starts[:-1])))
