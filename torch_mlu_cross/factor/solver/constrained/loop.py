"""Sequential quadratic programming, with a restoration phase.

Each step solves a quadratic program (`program.py`) and is searched along (`search.py`). The Hessian
is Gauss-Newton's until steps have been slow. Then it gets the second-order term S too, without which
a curved constraint that the cost pulls hard against is followed only by heavily damped steps.

Where the linearised constraints are in conflict, or steps keep failing short of them, a part sets its
cost aside and minimises their violation alone. It returns once that has fallen well. A minimum above
zero means that the constraints cannot be met, or for curved ones not from here.
"""

import math

from ...sparse.calls import call_python, nanoseconds
from ...sparse.compiled import helper, kernel
from ...sparse.signals import EXCEPTION
from ..unconstrained.points import advance, copy_state, linearize, record_cost
from ..unconstrained.work import BELOW_TOLERANCE, FLAT, OUT_OF_STEPS, OUT_OF_TIME, RUNNING, stop
from .box import clip, find_box
from .matrix import scale_rows
from .program import solve_programs
from .scales import find_scales
from .search import search
from .steering import SLOW_STEPS, appraise, conclude, steer
from .work import (
    EXACT,
    GAUSS_NEWTON,
    WEAK_POINTS,
    Part,
    Work,
    allowance,
    part_at,
    past_bound,
    violation,
    work_at,
)

# Steps that fail are no iterations. There may be this many proposals for each, and some more.
_PROPOSALS, _SPARE_PROPOSALS = 4, 60
# A row is in a conflict if it has this share of the largest term of the infeasibility.
_INVOLVED = 1e-8


@kernel
def run(address: int) -> bool:
    """Descend until the history has no more room, or until it is over, and then return True."""
    work = work_at(address, 0)
    work.recorded = 0
    if work.iterations < 0:
        _begin(work)
    while _any_running(work):
        if work.recorded == work.room:
            return False
        if nanoseconds() > work.deadline:
            for number in range(work.part_count):
                stop(part_at(work.parts, number), OUT_OF_TIME)
            break
        spent = (work.proposals - _SPARE_PROPOSALS) // _PROPOSALS
        is_last = max(work.iterations, spent) >= work.max_iterations
        _propose(work, is_last)
        if is_last or work.listener[EXCEPTION]:
            continue
        has_moved, has_jacobian = search(work)
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            if part.verdict == RUNNING:
                steer(work, part)
        if has_moved:
            advance(work, has_jacobian)
    if not work.listener[EXCEPTION]:
        _end(work)
    return True


@helper
def _begin(work: Work) -> None:
    """The rows that are held first are those with a multiplier, and those at or past a bound."""
    copy_state(work, work.outcome_state, work.state)
    for i in range(work.graphs * work.columns):
        work.curvature[i] = work.direction_shift[i] = 0.0
    work.proposals = work.evaluating_ns = work.eliminating_ns = 0
    work.has_second = False
    linearize(work)
    for graph in range(work.graphs):
        work.start_costs[graph] = 0.0
        for i in range(graph * work.factors, (graph + 1) * work.factors):
            work.start_costs[graph] += work.costs[i]
    find_box(work)
    _project(work)
    record_cost(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        part.damping, part.last_predicted, part.weakest = work.first_damping, math.inf, 1.0
        for k in range(part.height):
            row = part.rows[k]
            work.prices[row] = work.direction[row] = work.direction_image[row] = 0.0
            work.residual_rounding[row] = work.sides[row] = 0.0
            if k < part.hard_count and work.lower[row] < work.upper[row]:
                part.has_inequalities = True
                value, force = work.residuals[row], work.multipliers[row]
                if force > 0 and work.upper[row] < math.inf:
                    work.sides[row] = 1.0
                elif force < 0 and work.lower[row] > -math.inf:
                    work.sides[row] = -1.0
                elif value >= work.upper[row] - work.tolerance:
                    work.sides[row] = 1.0
                elif value <= work.lower[row] + work.tolerance:
                    work.sides[row] = -1.0


@helper
def _project(work: Work) -> None:
    """Onto the bounds on single scalars. Afterwards the point has its Jacobian."""
    work.was_projected = False
    for number in range(work.part_count):
        work.was_projected |= clip(work, part_at(work.parts, number), work.state, True)
    if work.was_projected or not work.is_linearized:
        linearize(work)


@helper
def _propose(work: Work, is_last: bool) -> None:
    """A step, and what holds of it before it is tried. The last is only a check, and undamped."""
    if not work.is_linearized:
        linearize(work)
    find_scales(work)
    if work.has_points:
        call_python(work.listener, work.services, (WEAK_POINTS,))
    work.proposals, work.is_second_stale = work.proposals + 1, True
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        is_slow = part.slow_steps >= SLOW_STEPS and part.verdict == RUNNING
        part.asked = 0.0 if is_last or part.probing else part.damping
        part.model = EXACT if is_slow else GAUSS_NEWTON
        if part.verdict == RUNNING:
            part.forced = 0.0
    solve_programs(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if part.verdict == RUNNING:
            appraise(work, part, work.required if is_last else work.target)
            if is_last and part.negligible:
                conclude(part, BELOW_TOLERANCE)
            elif is_last:
                stop(part, OUT_OF_STEPS)


@helper
def _end(work: Work) -> None:
    """Write the outcome, in which the rows that are held are equalities and the others are zero."""
    for number in range(work.part_count):
        _settle_sides(work, part_at(work.parts, number))
    _project(work)
    work.weakest = 1.0
    for graph in range(work.graphs):
        work.violations[graph], work.met[graph], work.verdicts[graph] = 0.0, True, RUNNING
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        graph = part.graph
        work.verdicts[graph] = max(work.verdicts[graph], part.verdict)
        work.weakest = min(work.weakest, 0.0 if part.forced else part.weakest)
        for k in range(part.height):
            row = part.rows[k]
            value, is_kept = work.residuals[row], k >= part.hard_count or work.sides[row] != 0
            if k < part.hard_count:
                off = abs(violation(work, row, value))
                work.met[graph] &= off <= allowance(work, row)
                if off > work.violations[graph] or math.isnan(off):
                    work.violations[graph] = off
                value = past_bound(work, row) if is_kept else 0.0
            work.outcome_residuals[row], work.weights[row] = value, is_kept
            work.outcome_multipliers[row] = work.multipliers[row]
            work.outcome_sides[row] = work.sides[row]
    scale_rows(work, work.weights, work.outcome_jacobian)
    copy_state(work, work.state, work.outcome_state)
    for i in range(work.graphs * work.factors):
        work.outcome_costs[i] = work.costs[i]


@helper
def _settle_sides(work: Work, part: Part) -> None:
    """In a conflict they mark its rows. An equality's is the side to which its multiplier points."""
    largest, is_converged = 0.0, part.verdict <= FLAT
    for k in range(part.hard_count if part.in_conflict else 0):
        off = violation(work, part.rows[k], work.residuals[part.rows[k]])
        largest = max(largest, work.penalties[part.rows[k]] * off * off)
    for k in range(part.hard_count):
        row = part.rows[k]
        off = violation(work, row, work.residuals[row])
        if part.is_restoring or not math.isfinite(work.multipliers[row]):
            work.multipliers[row] = 0.0
        if part.in_conflict:
            is_large = not 0 < work.penalties[row] * off * off < _INVOLVED * largest
            is_involved = is_large and abs(off) > (0 if largest else allowance(work, row))
            is_involved &= work.penalties[row] > 0 or abs(off) > allowance(work, row)
            work.sides[row] = math.copysign(1.0, off) if is_involved else 0.0
        elif work.lower[row] == work.upper[row]:
            work.sides[row] = -1.0 if work.multipliers[row] < 0 else 1.0
        elif not is_converged and not work.multipliers[row]:
            work.sides[row] = 0.0


@helper
def _any_running(work: Work) -> bool:
    number = 0
    while number < work.part_count and part_at(work.parts, number).verdict != RUNNING:
        number += 1
    return number < work.part_count and not work.listener[EXCEPTION]
