"""Finds the variables that a graph leaves undetermined.

A tiny pivot does not prove it: a long chain has those too. So a direction that the matrix barely
resists is worked out, and tried on J itself, which is twice as exact as J'J.
"""

import numpy as np
import torch

from .. import rigid
from ..elimination import products
from ..errors import UnderconstrainedError, listed
from ..problem import Point, Problem
from ..variables import State
from . import constraints, linear
from .constraints import dot
from .descent import Outcome

# As a share of the diagonal. In float32 the noise in J lifts a zero pivot well above float64's.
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
        names = _undetermined(problem, problem.evaluate(state, jacobian=True), True)
        raise UnderconstrainedError(
            f"the graph has fewer residuals ({rows}) than unknowns ({unknowns}), "
            f"which leaves {listed(names) or 'some variables'} undetermined",
            tuple(names),
        )


def check(problem: Problem, outcome: Outcome) -> np.ndarray:
    """Raise `UnderconstrainedError` if the solution is not the only one nearby.

    Returns the graphs that are determined, but too badly conditioned for the elimination used.
    """
    if outcome.factorization is None:
        return np.zeros(problem.form.graphs, bool)
    triangle, least = outcome.factorization[:2]
    weakest = np.where(least > 0, 0.0, triangle.weakest)
    # The constraints' springs lower every pivot's share by their stiffness.
    suspicious = weakest < _SUSPICIOUS_PIVOT * (1e-4 if problem.is_constrained else 1)
    suspicious &= np.isfinite(outcome.point.cost) & np.isfinite(triangle.diagonal).all(1)
    if suspicious.any():
        with problem.stopwatch("elimination"):
            names = _undetermined(problem, problem.evaluate(outcome.point.state, True), suspicious)
        if names:
            raise UnderconstrainedError(
                f"the factors do not determine {listed(names)}: "
                "add a measurement or a prior, or fix a variable",
                tuple(names),
            )
    return suspicious & outcome.factorization.is_unsure


def scene_notes(problem: Problem, state: State) -> list[str]:
    """What a user should know of a scene's points."""
    structure, columns = problem.structure, problem.structure.columns
    if not structure.points.any():
        return []
    # Only the weak points are damped, so any of a point's three scalars tells.
    damping = linear.weak_point_damping(problem, problem.evaluate(state, jacobian=True))
    weak, behind = damping[:, columns.starts[:-1]].any(0), np.zeros(len(columns), bool)
    for group, own in zip(problem.groups, structure.group_columns, strict=True):
        if group.model.symmetry == "similarity":
            depth = rigid.to_local(*group.gather(state)[:2])[2]
            behind[own[(depth <= 0).any(0).cpu().numpy(), 1]] = True
    findings = {"seen too weakly to have a depth": weak, "behind a camera that sees it": behind}
    return [
        f"{finding}: {listed(columns.labels(np.flatnonzero(which)))}"
        for finding, which in findings.items()
        if which.any()
    ]


def _undetermined(problem: Problem, point: Point, graphs: np.ndarray | bool) -> list[str]:
    """The variables that move along a random direction in which no residual changes."""
    assert point.values is not None
    pattern, columns = problem.structure.pattern, problem.structure.columns
    factorization, weak = (
        linear.factorize(problem, point),
        linear.weak_point_damping(problem, point),
    )
    triangle, values = factorization.triangle, point.values
    if factorization.row_scale is not None:
        values = constraints.scale_rows(pattern, values, factorization.row_scale)
    scale = np.sqrt(np.where(triangle.diagonal > 0, triangle.diagonal, 1.0))
    free = np.repeat(~problem.structure.fixed, columns.widths) & ~problem.held
    direction = np.random.default_rng(0).standard_normal(scale.shape) * free / scale
    # One solve brings the weak directions forward. Each round then removes what J can see.
    direction = triangle.solve(direction * scale**2) * free
    exact = (100 * torch.finfo(problem.form.dtype).eps) ** 2
    found, resisted = np.zeros(scale.shape, bool), np.full(len(scale), np.inf)
    for _ in range(_ROUNDS):
        direction /= np.sqrt(dot(direction * scale, direction * scale))[:, None]
        change = products.times(pattern, values, direction)
        before, resisted = resisted, dot(change, change) + dot(weak * direction, direction)
        null = (resisted < exact) & graphs
        found[null] = np.abs(direction * scale)[null] > 1e-6
        if not (resisted < 0.5 * before).any():
            break
        seen = products.transposed_times(pattern, values, change) + weak * direction
        direction -= triangle.solve(seen) * free
    return columns.labels(np.flatnonzero(np.add.reduceat(found.any(0), columns.starts[:-1])))
