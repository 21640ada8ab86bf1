"""The quadratic program of a step: the linear problem's minimum within the linearised constraints.

It is solved by the method of multipliers. For fixed multipliers y the augmented Lagrangian

    cost + sum of penalty / 2 * distance(c + a step + y / penalty, [lower, upper])^2

is convex and piecewise quadratic, with a piece for each set of rows that are held at a bound.

*Minimising* it is Newton's method. At first it takes whole steps from the last set, as a primal-dual
active-set method does, and mostly needs one or two factorisations. That can cycle, so once the count
of rows on the wrong side stops falling, the steps get an exact line search. The inequalities'
penalties then start soft and are raised, which lets many rows change sides at once.

*Closing* the gaps that the penalties leave moves the multipliers, by conjugate residuals with the one
factorisation. It stops where a multiplier would change its sign. Gaps that cannot be closed, and
along which no multiplier reaches zero, prove that the linearised constraints are in conflict (Farkas'
lemma). The part then restores: with no cost and no multipliers, minimising is all that there is.
"""

import math

from ...sparse.calls import nanoseconds
from ...sparse.compiled import helper, inlined
from ...sparse.signals import ENTRY, STEP, interrupted
from ..unconstrained.resolution import beyond
from ..unconstrained.work import RUNNING, dot
from .matrix import factorize, find_second_force, respond
from .work import (
    CLOSING,
    IDLE,
    MINIMIZING,
    Part,
    Work,
    allowance,
    part_at,
    past_bound,
    switch_goal,
    violation,
)

# After these a step is tried as it is, and the next program goes on from there.
_MOST_FACTORIZATIONS, _MOST_SOLVES = 200, 1000
# How many whole steps may fail to lower the count of rows on the wrong side.
_PATIENCE = 3
# The share of their penalty with which inequalities start again, and what multiplies it after a
# minimum that needed line searches, and after one that needed none.
_SOFTEST, _FIRMER, _MUCH_FIRMER = 1e-8, 10, 300
# A row comes to be held once it is past its bound by this share of the allowance.
_MARGIN = 0.1
# Gaps are closed to this share of the tolerance. Curvature opens new ones anyway, and then it is
# enough to leave the second share, of the tolerance or of the violation.
_CLOSED, _FORCING = 1e-3, 3e-2
# Gaps that stay open are a conflict if they are over this share of the violation.
_CONFLICTING = 1e-4
# The eigenvalues of `penalty A K^-1 A'` lie in [0, 1], nearly all close to 1. Below this one is 0.
_LEAST_EIGENVALUE = 1e-9
# Each refinement wins back the digits that a pivot of about this size has cost.
_ONE_REFINEMENT, _TWO_REFINEMENTS = 1e-8, 1e-11


@helper
def solve_programs(work: Work) -> None:
    """Each running part's step in `change`, with its `image`, `multipliers` and `sides`."""
    start, factorizations, solves, is_busy = nanoseconds(), 0, 0, False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if part.verdict == RUNNING:
            _begin(work, part)
            is_busy = True
    while is_busy:
        if work.is_stale:
            if factorizations == _MOST_FACTORIZATIONS or nanoseconds() > work.deadline:
                break
            factorize(work)
            factorizations += 1
        effort = 20 * STEP + ENTRY * work.graphs * work.entries
        if interrupted(work.listener, effort) or solves == _MOST_SOLVES:
            break
        find_second_force(work)
        for number in range(work.part_count):
            _load(work, part_at(work.parts, number))
        respond(work)
        is_busy, solves = False, solves + 1
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            if part.phase == MINIMIZING:
                _minimize(work, part)
            elif part.phase == CLOSING:
                _close(work, part)
            is_busy |= part.phase != IDLE
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if part.verdict == RUNNING:
            part.solved, part.phase = part.phase == IDLE, IDLE
            _update_multipliers(work, part)
    find_second_force(work)
    work.eliminating_ns += nanoseconds() - start


@helper
def _begin(work: Work, part: Part) -> None:
    """From the rows that were held last. A restoration holds those that are violated."""
    part.phase, part.takes_whole_steps, part.softness, part.refinements = MINIMIZING, True, 1.0, 0
    part.fewest, part.patience, work.is_stale = part.hard_count + 1, _PATIENCE, True
    for k in range(part.width):
        work.change[part.columns[k]] = 0.0
    for k in range(part.height):
        row = part.rows[k]
        work.image[row], work.weights[row] = 0.0, not part.is_restoring
        if k < part.hard_count:
            if work.lower[row] == work.upper[row]:
                work.sides[row] = 1.0
            elif part.is_restoring:
                off = violation(work, row, work.residuals[row])
                work.sides[row] = 1.0 if off > 0 else -1.0 if off < 0 else 0.0
            if work.penalties[row] == 0:
                work.sides[row] = 0.0
            if part.is_restoring or not work.sides[row]:
                work.multipliers[row] = 0.0
            work.weights[row] = work.penalties[row] if work.sides[row] else 0.0


@inlined
def _gap(work: Work, row: int) -> float:
    return past_bound(work, row) + work.image[row]


@inlined
def _is_inequality(work: Work, row: int) -> bool:
    return work.lower[row] < work.upper[row] and work.penalties[row] > 0


@helper
def _load(work: Work, part: Part) -> None:
    """The augmented Lagrangian's gradient or, while closing, the gaps' share of it."""
    forces, weights, rows = work.forces, work.weights, part.rows
    is_minimizing = part.phase == MINIMIZING
    for k in range(part.hard_count):
        row, force = rows[k], 0.0
        if work.sides[row] and part.phase != IDLE:
            force = weights[row] * _gap(work, row) + (work.multipliers[row] if is_minimizing else 0)
        forces[row] = force
    residuals, image = work.residuals, work.image
    for k in range(part.hard_count, part.height):
        row = rows[k]
        forces[row] = weights[row] * (residuals[row] + image[row]) if is_minimizing else 0.0
    for k in range(part.width):
        i = part.columns[k]
        pull = work.added[i] * work.change[i] + (work.second_force[i] if work.has_second else 0.0)
        work.spare[i] = pull if is_minimizing else 0.0


@helper
def _minimize(work: Work, part: Part) -> None:
    """After Newton's step has been found."""
    wrong, length = _assign_sides(work, part, 1.0, False), 1.0
    if wrong and part.takes_whole_steps:
        part.patience -= wrong >= part.fewest
        part.fewest = min(part.fewest, wrong)
    elif wrong:
        length, part.searches = _exact_length(work, part), part.searches + 1
    change, shift, image, shift_image = work.change, work.shift, work.image, work.shift_image
    for k in range(part.width):
        change[part.columns[k]] += length * shift[part.columns[k]]
    for k in range(part.height):
        image[part.rows[k]] += length * shift_image[part.rows[k]]

    if part.takes_whole_steps and part.patience < 0:
        part.takes_whole_steps, part.searches = False, 0
        part.softness = 1.0 if part.is_restoring else _SOFTEST
        for k in range(part.hard_count):
            if _is_inequality(work, part.rows[k]):
                work.multipliers[part.rows[k]] = 0.0
    elif not wrong and part.softness < 1:
        _update_multipliers(work, part)
        part.softness = min(part.softness * (_FIRMER if part.searches else _MUCH_FIRMER), 1.0)
        part.searches = 0
    elif not wrong:
        part.phase, part.closings = IDLE if part.is_restoring else CLOSING, 0
        if not part.is_restoring:
            for k in range(part.hard_count):
                if not work.sides[part.rows[k]]:
                    work.multipliers[part.rows[k]] = 0.0
            left = _left_open(work, part)
            # A linear problem's first step is its last but for a check, so that is exact.
            forced = _FORCING * _FORCING * 2 * part.infeasibility * work.is_curved
            part.goal = max(forced, 1e-20 * left)
            if left <= part.goal:
                _end_closing(work, part)
        return
    _assign_sides(work, part, 0.0, True)


@helper
def _force(work: Work, part: Part, row: int, length: float) -> float:
    """The slope of an inequality's term, after this share of the shift."""
    penalty, side = part.softness * work.penalties[row], work.sides[row]
    moved, margin = work.image[row] + length * work.shift_image[row], _MARGIN * allowance(work, row)
    above = work.residuals[row] - work.upper[row] + moved - (0.0 if side > 0 else margin)
    below = work.residuals[row] - work.lower[row] + moved + (0.0 if side < 0 else margin)
    multiplier = work.multipliers[row]
    return max(multiplier + penalty * above, 0.0) + min(multiplier + penalty * below, 0.0)


@helper
def _assign_sides(work: Work, part: Part, length: float, is_applied: bool) -> int:
    """How many inequalities are on the wrong side after this share of the shift."""
    wrong = 0
    for k in range(part.hard_count if part.has_inequalities else 0):
        row = part.rows[k]
        if _is_inequality(work, row):
            force = _force(work, part, row, length)
            side = 1.0 if force > 0 else -1.0 if force < 0 else 0.0
            wrong += side != work.sides[row]
            weight = part.softness * work.penalties[row] if side else 0.0
            if is_applied:
                work.is_stale |= weight != work.weights[row]
                work.sides[row], work.weights[row] = side, weight
    return wrong


@helper
def _exact_length(work: Work, part: Part) -> float:
    """Where the slope along the shift is zero, by Newton's method within a bracket.

    That slope is the present piece's, `(length - 1) shift' K shift`, corrected for each row that
    changes sides.
    """
    stiffness, low, high, length = -dot(part, work.gradient, work.shift), 0.0, 1.0, 1.0
    for _ in range(60):
        slope, curvature = (length - 1) * stiffness, stiffness
        for k in range(part.hard_count):
            row = part.rows[k]
            if _is_inequality(work, row):
                force, rate = _force(work, part, row, length), work.shift_image[row]
                if force * work.sides[row] > 0:
                    continue
                if force:
                    slope += force * rate
                    curvature += part.softness * work.penalties[row] * rate * rate
                if work.sides[row]:
                    slope -= (work.forces[row] + work.weights[row] * length * rate) * rate
                    curvature -= work.weights[row] * rate * rate
        if abs(slope) <= 1e-9 * stiffness or (length == 1 and not slope > 0):
            break
        low, high = (low, length) if slope > 0 else (length, high)
        length -= slope / curvature
        if not low < length < high:
            length = 0.5 * (low + high)
    return length


@helper
def _update_multipliers(work: Work, part: Part) -> None:
    """To the forces on the rows, which balance the cost's gradient."""
    for k in range(part.hard_count):
        row, force = part.rows[k], 0.0
        if work.sides[row]:
            force = work.multipliers[row] + work.weights[row] * _gap(work, row)
        is_pulling = _is_inequality(work, row) and force * work.sides[row] < 0
        work.multipliers[row] = 0.0 if is_pulling else force


@helper
def _left_open(work: Work, part: Part) -> float:
    """The sum of the squared gaps, each times its penalty, beyond what does not matter."""
    total, enough = 0.0, (_FORCING if work.is_curved else _CLOSED) * work.tolerance
    for k in range(part.hard_count):
        row = part.rows[k]
        if work.sides[row]:
            rounding = 0.5 * work.residual_rounding[row] + 4e-16 * abs(work.image[row])
            gap = beyond(_gap(work, row), max(rounding, enough))
            total += work.weights[row] * gap * gap
    return total


@helper
def _close(work: Work, part: Part) -> None:
    """One round of conjugate residuals. `forces` has the gaps times their penalties."""
    rows, forces, weights, rate = part.rows, work.forces, work.weights, work.direction_image
    left = reach = squares = 0.0
    for k in range(part.hard_count):
        if work.sides[rows[k]]:
            left += forces[rows[k]] * forces[rows[k]] / weights[rows[k]]
            reach -= forces[rows[k]] * work.shift_image[rows[k]]
    is_stalled = not reach > _LEAST_EIGENVALUE * left
    carried = reach / part.last_reach if part.closings and not is_stalled else 0.0
    part.closings, part.last_reach = part.closings + 1, reach
    for k in range(part.width):
        i = part.columns[k]
        work.direction_shift[i] = work.shift[i] + carried * work.direction_shift[i]
    for k in range(part.height):
        rate[rows[k]] = work.shift_image[rows[k]] + carried * rate[rows[k]]

    # How far the multipliers can go before one reaches zero.
    room = math.inf
    for k in range(part.hard_count):
        row = rows[k]
        work.direction[row] = forces[row] + carried * work.direction[row]
        squares += weights[row] * rate[row] * rate[row]
        fall = -work.sides[row] * (work.direction[row] + weights[row] * rate[row])
        # Of gaps that cannot be closed, the least are only what is left of those that could.
        is_real = not is_stalled or forces[row] * forces[row] > 1e-6 * left * weights[row]
        if fall > 0 and is_real and _is_inequality(work, row):
            room = min(room, work.sides[row] * (work.multipliers[row] + forces[row]) / fall)
    if is_stalled and not room * _LEAST_EIGENVALUE < 1:
        if _is_in_conflict(work, part, left):
            switch_goal(work, part)
            _begin(work, part)
        else:
            _end_closing(work, part)
        return
    # A length of 1 is the method of multipliers' own step, which is always safe.
    wanted, limit = math.inf if is_stalled else reach / squares, max(1.001 * room, 1.0)
    length = min(wanted, limit)
    for k in range(part.width):
        work.change[part.columns[k]] += length * work.direction_shift[part.columns[k]]
    for k in range(part.height):
        work.image[rows[k]] += length * rate[rows[k]]
    for k in range(part.hard_count):
        work.multipliers[rows[k]] += length * work.direction[rows[k]]
    if length >= room:
        _assign_sides(work, part, 0.0, True)
        part.phase = MINIMIZING
    elif _left_open(work, part) <= part.goal:
        _end_closing(work, part)


@helper
def _is_in_conflict(work: Work, part: Part, left: float) -> bool:
    """Not if the gaps are small beside the violation, as where curved constraints repeat others."""
    for k in range(part.hard_count if left > _CONFLICTING**2 * part.infeasibility else 0):
        row = part.rows[k]
        if work.sides[row] and abs(_gap(work, row)) > allowance(work, row):
            return part.mendable
    return False


@helper
def _end_closing(work: Work, part: Part) -> None:
    wanted = (part.weakest < _ONE_REFINEMENT) + (part.weakest < _TWO_REFINEMENTS)
    if part.closings and _assign_sides(work, part, 0.0, True):
        part.phase = MINIMIZING
    elif part.refinements < wanted:
        part.phase, part.refinements = MINIMIZING, part.refinements + 1
    else:
        part.phase = IDLE
