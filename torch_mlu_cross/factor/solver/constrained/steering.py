"""What a step promises, what follows from how it went, and when a descent is over.

Convergence is declared on an undamped step that is negligible, both in sum and for the cost's factors
one by one. The constraints must be met where it starts, or else where it lands.
"""

import math

from ...sparse.compiled import helper
from ..pivots import PENALTY_RATIO
from ..unconstrained.resolution import beyond
from ..unconstrained.step_control import MOST_DAMPING, adapt_damping
from ..unconstrained.stopping import FLAT_SHARE, SCATTER, is_within_step_tolerance
from ..unconstrained.work import (
    BELOW_TOLERANCE,
    FLAT,
    RUNNING,
    SETTLED,
    STUCK,
    block_rows,
    dot,
    stop,
)
from .search import price
from .work import GAUSS_NEWTON, Part, Work, allowance, past_bound, switch_goal, violation

# A price is this much above its multiplier, and keeps this share of itself from step to step.
_MARKUP, _MEMORY = 1.5, 0.3
# A restoration is at a minimum if a step would remove less than this share of the infeasibility.
_STATIONARY = 1e-9
# A step is slow if it predicts over this share of the last. After so many, S is worth its price.
_SLOW, SLOW_STEPS = 0.3, 4
# So many steps in a row that each expect to remove nearly all the cost mark a root at which J is
# singular, as that of x^2. Each only halves the distance, so it is over once the cost is all rounding.
_NEARLY_ALL, _MULTIPLE_ROOT = 0.9, 8
# A step that had to be shorter than this is a failure. After so many, or as many stalls, it is over.
_POOR_LENGTH, _CHANCES = 0.05, 3


@helper
def appraise(work: Work, part: Part, tolerance: float) -> None:
    """Set the prices, and find what the step predicts and whether it is negligible."""
    saved = slack = violated = load = leftover = 0.0
    for k in range(part.hard_count):
        row = part.rows[k]
        value, force = work.residuals[row], abs(work.multipliers[row])
        if not part.is_restoring:
            work.prices[row] = max(_MARKUP * force, _MEMORY * work.prices[row])
        after = violation(work, row, value + work.image[row])
        saved += price(work, part, row, violation(work, row, value)) - price(work, part, row, after)
        leftover += 0.5 * work.penalties[row] * after * after
        if force:
            # |y| times the distance to its bound is by how much reaching that changes the cost.
            gap = force * beyond(past_bound(work, row), allowance(work, row))
            if violation(work, row, value):
                violated += gap
            else:
                slack += gap
            load += force * force / work.penalties[row]
    slope = whole = real = noise = 0.0
    for k in range(part.hard_count, 0 if part.is_restoring else part.height):
        row = part.rows[k]
        change, excess = work.image[row], beyond(work.image[row], work.residual_rounding[row])
        slope += work.residuals[row] * change
        whole, real = whole + change * change, real + excess * excess
        noise += 0.5 * work.residual_rounding[row] * work.residual_rounding[row]
    bend = 0.0
    if part.model != GAUSS_NEWTON:
        bend = max(dot(part, work.change, work.second_force), -whole)
    part.predicted, part.leftover = saved - slope - 0.5 * (whole + bend), leftover
    part.decrement = 0.5 * (whole + bend) * (real / whole if whole else 1.0) + slack
    # S goes with the last multipliers. If those were far too large, it has cut this step short.
    is_steady = part.model == GAUSS_NEWTON or part.load <= 100 * load + part.cost / PENALTY_RATIO
    part.undamped, part.load = part.asked == 0, load
    part.negligible = part.may_land = False
    # In the same measure, the length of the step that only mends the violation.
    part.stride = max(part.decrement, 0.5 * real) + part.infeasibility / PENALTY_RATIO
    if part.solved and part.is_restoring:
        part.negligible = is_steady and saved <= _STATIONARY * part.infeasibility
    elif part.solved and is_steady and part.mendable:
        if part.undamped and part.stride <= tolerance * part.cost:
            part.may_land = not work.each_row or _relative_change(work, part) <= SCATTER * tolerance
    elif part.solved and is_steady:
        is_small = part.decrement + violated <= tolerance * part.cost
        if is_small and work.each_row:
            is_small = _relative_change(work, part) <= SCATTER * tolerance
        is_small |= part.vanishing >= _MULTIPLE_ROOT and part.cost <= noise
        part.negligible = is_small or is_within_step_tolerance(work, part)


@helper
def conclude(part: Part, verdict: int) -> None:
    """Stop a part that can get no further, with this verdict if it meets its constraints."""
    part.in_conflict = not part.feasible
    stop(part, verdict if part.feasible else STUCK)


@helper
def steer(work: Work, part: Part) -> None:
    """After a search."""
    if part.negligible and part.undamped:
        return conclude(part, BELOW_TOLERANCE)
    if part.may_land and part.length == 1 and part.has_landed:
        return stop(part, BELOW_TOLERANCE)
    goal = FLAT_SHARE * part.infeasibility if part.is_restoring else work.target * part.cost
    is_hidden = part.unconfirmed and part.length == 0
    is_stalled = not part.gain > goal and (part.is_restoring or part.probing or is_hidden)
    if not part.negligible:
        part.stalls = part.stalls + 1 if is_stalled else 0 if part.gain > goal else part.stalls
        part.failures = part.failures + 1 if part.length < _POOR_LENGTH else 0
        is_whole = part.length == 1 and part.predicted > _NEARLY_ALL * part.cost
        part.vanishing = part.vanishing + 1 if is_whole else 0
        part.slow_steps += part.length < 1 or part.predicted > _SLOW * part.last_predicted
    if is_stalled and part.slow_steps < SLOW_STEPS:
        # It may be Gauss-Newton's step that is at fault, so Newton's gets its chance.
        part.slow_steps, part.stalls = SLOW_STEPS, 0
    elif not part.negligible and not is_hidden:
        adapt_damping(part)

    is_stuck = part.damping > MOST_DAMPING or part.stalls >= _CHANCES
    if part.is_restoring:
        if is_stuck:
            conclude(part, STUCK)
    elif part.mendable:
        if is_stuck or part.failures >= _CHANCES:
            part.damping = min(part.damping, 1.0)
            return switch_goal(work, part)
    elif is_stuck or (part.stalls and is_stalled and part.undamped):
        if part.solved and part.undamped and _relative_change(work, part) <= SCATTER * FLAT_SHARE:
            conclude(part, SETTLED if is_hidden else FLAT)
        elif is_stuck:
            conclude(part, STUCK)
    part.probing = part.verdict == RUNNING and (part.negligible or part.unconfirmed)
    part.probing &= not part.undamped or part.damping == 0
    part.last_predicted = part.predicted if part.length > 0 or is_hidden else math.inf
    return None


@helper
def _relative_change(work: Work, part: Part) -> float:
    """The mean over the cost's factors of `|J step|^2 / |r|^2`, less what rounding explains.

    Whole factors stand in for rows, which a constraint's price ties together. One that happens to fit
    is held against the geometric mean of all, capped at its own scale `|J| |x|`.
    """
    row_starts = block_rows(work).row_starts
    first, logs, count, total = part.graph * work.rows, 0.0, 0, 0.0
    for turn in range(2 * part.factor_count):
        own = part.factors[turn % part.factor_count] - part.graph * work.factors
        change = size = scale = 0.0
        for row in range(first + row_starts[own], first + row_starts[own + 1]):
            if not work.hard[row - first]:
                change += beyond(work.image[row], work.residual_rounding[row]) ** 2
                size += beyond(work.residuals[row], work.residual_rounding[row]) ** 2
                scale += work.scales[row] * work.scales[row]
        if turn < part.factor_count:
            if size > 0:
                logs, count = logs + math.log(size), count + 1
        elif change > 0:
            total += change / max(size, min(math.exp(logs / max(count, 1)), scale))
    return total / max(part.factor_count, 1)
