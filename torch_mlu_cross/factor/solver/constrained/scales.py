"""The scales of a linearisation: each row's rounding, the cost's curvature and the penalties.

A constraint has no sigma, so its units are the user's affair. It is weighed against the cost around
it: for the row a, and the diagonal D of the cost's J'J, `penalty = PENALTY_RATIO / (a D^-1 a')`.
"""

import math

from ...problem import native
from ...sparse.calls import address_of
from ...sparse.compiled import helper
from ...sparse.native import times, transposed_times
from ..pivots import LEAST_CURVATURE, PENALTY_RATIO
from ..unconstrained.resolution import bound_residuals
from ..unconstrained.work import NOT_FINITE, RUNNING, cost_of, stop
from .work import Part, Work, part_at, survey, switch_goal, violation

# A restoration is over once it has left this share of the infeasibility.
_RESTORED = 1e-2
# A column's scale falls by no more than this in a step, as the cost's slope may pass through zero.
_FADING = 0.1
# A step is short if its stride is under this share of the cost.
_SHORT = 1e-3
# Below this a row counts as having no slope, so that its penalty stays finite.
_LEAST_COMPLIANCE = 1e-200


@helper
def find_scales(work: Work) -> None:
    """At a new point. A part that restores keeps its penalties, as those define its goal."""
    if _still_hold(work):
        return
    _find_rounding(work)
    squares, jacobian, size = work.weighted_jacobian, work.jacobian, work.graphs * work.entries
    for i in range(size):
        squares[i] = jacobian[i] * jacobian[i]
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        for k in range(part.height):
            work.forces[part.rows[k]] = k >= part.hard_count
        if part.is_restoring and part.verdict == RUNNING:
            survey(work, part)
            is_small = part.infeasibility <= _RESTORED * part.entered_at
            if part.feasible or (is_small and part.leftover <= 0.5 * part.infeasibility):
                switch_goal(work, part)
    transposed_times(work.multiplier, squares, work.forces, work.spare)
    for number in range(work.part_count):
        _find_curvature(work, part_at(work.parts, number))
    times(work.multiplier, squares, work.spare, work.spare_rows)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        total = part.cost = cost_of(part, work.costs)
        for k in range(part.height):
            row = part.rows[k]
            compliance = work.spare_rows[row]
            total += compliance + work.residuals[row]
            is_kept = part.is_restoring and work.penalties[row] > 0
            if k < part.hard_count and not is_kept:
                has_slope = compliance > _LEAST_COMPLIANCE
                work.penalties[row] = PENALTY_RATIO / compliance if has_slope else 0.0
        if not math.isfinite(total):
            stop(part, NOT_FINITE)
        survey(work, part)


@helper
def _still_hold(work: Work) -> bool:
    """After a short whole step. They are only orders of magnitude, and a fifth of an iteration's work."""
    holds = work.proposals > 0 and not work.is_single
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if holds and part.verdict == RUNNING:
            part.cost = cost_of(part, work.costs)
            survey(work, part)
            holds = part.length == 1 and part.stride < _SHORT * part.cost and not part.is_restoring
            # A row that had no slope may have one now.
            for k in range(part.hard_count):
                row = part.rows[k]
                holds &= work.penalties[row] > 0 or not violation(work, row, work.residuals[row])
    return holds


@helper
def _find_rounding(work: Work) -> None:
    native.measure(work.evaluator, address_of(work.state), work.magnitudes, work.listener)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        reach = part.reach
        for k in range(part.width):
            reach = max(reach, work.magnitudes[part.columns[k]])
        part.reach = reach
        for k in range(part.height):
            work.residual_rounding[part.rows[k]] = reach
    bound_residuals(work)


@helper
def _find_curvature(work: Work, part: Part) -> None:
    """D, from the diagonal in `spare`, where its inverse is left. What has no cost gets the usual."""
    diagonal, curvature, columns = work.spare, work.curvature, part.columns
    logs, count = 0.0, 0
    for k in range(part.width):
        if diagonal[columns[k]] > 0:
            logs, count = logs + math.log(diagonal[columns[k]]), count + 1
    typical = math.exp(logs / max(count, 1))
    for k in range(part.width):
        i = columns[k]
        if not part.is_restoring:
            own = max(diagonal[i], LEAST_CURVATURE * typical) if diagonal[i] > 0 else typical
            curvature[i] = max(own, _FADING * curvature[i])
        diagonal[i] = 0.0 if work.still[i] else 1 / curvature[i]
