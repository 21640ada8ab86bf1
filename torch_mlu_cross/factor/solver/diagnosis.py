"""Finds the variables that a graph leaves undetermined.

A tiny pivot does not prove it: a long chain has those too. So a direction that the matrix barely
resists is worked out, and tried on J itself, which is twice as exact as J'J.
"""

import numpy as np
import torch

from ..errors import UnderconstrainedError, listed
from ..model.table import State
from ..problem.problem import Evaluation, Problem
from . import selection, weak_points
from .free_motions import free_motions
from .options import Options
from .outcome import Outcome
from .pivots import SUSPICIOUS

# The constraints' weights lower every pivot's share, by up to `pivots.PENALTY_RATIO`.
SUSPICIOUS_UNDER_CONSTRAINTS = 1e-12
_ROUNDS = 30
# A variable takes part in a null direction of length 1 if one of its entries is above this.
_INVOLVED = 1e-6


def require_enough_rows(problem: Problem, state: State) -> None:
    """Refuse at once a graph that has fewer residuals than unknowns, or a variable with no factor."""
    structure, columns = problem.structure, problem.structure.columns

    def find_lonely() -> np.ndarray:
        mentions = np.bincount(structure.pattern.blocks[1], minlength=len(columns))
        return np.flatnonzero((mentions == 0) & ~structure.fixed)

    lonely = structure.shared("lonely", None, find_lonely)
    if len(lonely):
        names = columns.labels(lonely)
        raise UnderconstrainedError(f"no factor constrains {listed(names)}", tuple(names))
    rows = structure.batch_starts[-1][1]
    if rows < problem.held.shape[1] and rows < (unknowns := np.count_nonzero(~problem.still[0])):
        here = problem.evaluate(state, jacobian=True)
        loose = _undetermined(problem, here, np.ones((1, 1), bool))[0]
        names = columns.labels(np.flatnonzero(columns.any_of(loose)))
        raise UnderconstrainedError(
            f"the graph has fewer residuals ({rows}) than unknowns ({unknowns}), which leaves "
            f"{listed(names) or 'some variables'} undetermined{free_motions(problem, here, 0, loose)}",
            tuple(names),
        )


def check(problem: Problem, outcome: Outcome) -> None:
    """Mark as failed the graphs whose solution is not the only one nearby, or cannot be trusted.

    Raises:
        UnderconstrainedError: no graph of the batch is determined.
    """
    solver, columns = outcome.solver, problem.structure.columns
    if solver is None:
        return
    limit = SUSPICIOUS_UNDER_CONSTRAINTS if problem.is_constrained else SUSPICIOUS
    suspicious = (solver.forced_damping > 0) | (solver.examined(outcome.reasons) < limit)
    if not np.count_nonzero(suspicious):
        return
    suspicious &= np.isfinite(problem.cost_by_part(outcome.evaluation))
    suspicious &= np.isfinite(problem.parts.columns.sum(solver.triangle.diagonal))
    if not suspicious.any():
        return
    unsure = (suspicious & solver.is_unsure).any(1)
    outcome.reasons[unsure] = "failed"
    outcome.messages[unsure] = f"the problem is too badly conditioned for {solver.name}"
    with problem.stopwatch("elimination"):
        if problem.is_constrained and outcome.rounding:
            here = outcome.rounding.evaluation
        else:
            here = problem.evaluate(outcome.state, jacobian=True)
        loose = _undetermined(problem, here, suspicious)
    for graph in np.flatnonzero(loose.any(1)).tolist():
        names = columns.labels(np.flatnonzero(columns.any_of(loose[graph])))
        message = (
            f"the factors do not determine {listed(names)}: add a measurement or a prior, or fix a "
            f"variable{free_motions(problem, here, graph, loose[graph])}"
        )
        if any(batch.loss for batch in problem.batches):
            message += ". A loss may have left their factors no weight; if so, start nearer"
        if loose.any(1).all():
            raise UnderconstrainedError(message, tuple(names))
        outcome.reasons[graph], outcome.messages[graph] = "failed", message


def _undetermined(problem: Problem, here: Evaluation, among: np.ndarray) -> np.ndarray:
    """(graphs, columns): what moves along a random direction in which no residual changes.

    Only the parts `among` are searched.
    """
    columns, rows, _ = problem.parts
    solver = selection.method_for(problem, Options())(problem, here)
    weak = weak_points.damping(problem, here)
    scale = np.sqrt(np.where(solver.triangle.diagonal > 0, solver.triangle.diagonal, 1.0))
    direction = np.random.default_rng(0).standard_normal(scale.shape) * ~problem.still / scale
    # One solve brings the weak directions forward. Each round then removes what J can see.
    direction = solver.solve(direction * scale**2)
    exact = (100 * torch.finfo(problem.form.dtype).eps) ** 2
    found, resisted = np.zeros(scale.shape, bool), np.full((1, 1), np.inf)
    for _ in range(_ROUNDS):
        length = np.sqrt(columns.dot(direction * scale, direction * scale))
        direction /= columns.spread(np.where(length > 0, length, 1.0))
        image = solver.row_weights * problem.times(here, direction)
        before, resisted = (
            resisted,
            rows.dot(image, image) + columns.dot(weak * direction, direction),
        )
        null = columns.spread((resisted < exact) & among)
        found = np.where(null, np.abs(direction * scale) > _INVOLVED, found)
        if not (among & (resisted < 0.5 * before)).any():
            break
        seen = problem.transposed_times(here, solver.row_weights * image) + weak * direction
        direction -= solver.solve(seen)
    return found
