"""How far to go: a backtracking line search on a merit that prices each constraint's violation v.

    merit = cost + sum of (price |v| + penalty / PENALTY_RATIO * v^2 / 2)

Any price above the multiplier makes the program's step a descent. The square is for rows that have
no multiplier, such as an obstacle that the step runs into. A restoration's merit is its infeasibility.
"""

import math

from ...problem import native
from ...sparse.calls import address_of, nanoseconds
from ...sparse.compiled import Floats, Integers, helper, inlined
from ...sparse.signals import EXCEPTION
from ..pivots import PENALTY_RATIO
from ..unconstrained.points import copy_state, evaluate_trial, scale_step
from ..unconstrained.resolution import SPREAD, factor_rounding
from ..unconstrained.step_control import CONTRACTION
from ..unconstrained.work import RUNNING, block_rows
from .box import clip
from .matrix import respond
from .work import Part, Work, allowance, part_at, violation

# Armijo's condition: a step must bring this share of the decrease that it predicts.
_SUFFICIENT = 0.1
# Damping does not shorten what a step does for the constraints, so the search goes a long way down.
_SHORTEST = 1e-9
# A shorter step is not worth a correction, nor worth trying if its program was cut short.
_WORTHWHILE = 0.05


@inlined
def price(work: Work, part: Part, row: int, off: float) -> float:
    """A constraint's term of the merit."""
    curvature = work.penalties[row] * (1.0 if part.is_restoring else 1 / PENALTY_RATIO)
    return abs(off) * (work.prices[row] + 0.5 * curvature * abs(off))


@helper
def search(work: Work) -> tuple[bool, bool]:
    """Along the step. Returns whether the trial is to be taken, and whether it has a Jacobian."""
    is_moving, with_jacobian = False, True
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        is_tried = part.verdict == RUNNING and (part.undamped or not part.negligible)
        part.length, part.final = 1.0 if is_tried else 0.0, part.negligible and part.undamped
        part.shortest = 1.0 if part.final else _SHORTEST if part.solved else _WORTHWHILE
        part.unconfirmed, part.gain = False, 0.0
        is_moving |= is_tried
    while is_moving and not work.listener[EXCEPTION]:
        for number in range(work.part_count):
            scale_step(work, part_at(work.parts, number))
        has_failed, needs_correction = _try(work, work.state, work.spare, with_jacobian)
        if needs_correction:
            _correct_to_second_order(work)
            has_failed, _ = _try(work, work.spare_state, work.shift, with_jacobian)
        if not has_failed:
            return True, with_jacobian
        is_moving = with_jacobian = False
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            if part.failed:
                _shorten(part)
            is_moving |= part.length > 0
    return False, False


@helper
def _shorten(part: Part) -> None:
    """To the top of the parabola through what was predicted and what was gained."""
    due = part.length * part.predicted
    share = 0.5 * due / (due - part.gain)
    part.length *= min(share, 0.5) if share > 0.1 else 0.1
    if part.length < part.shortest or part.open:
        part.length = 0.0
    part.unconfirmed, part.gain = part.open, 0.0


@helper
def _try(work: Work, origin: Integers, change: Floats, with_jacobian: bool) -> tuple[bool, bool]:
    """Returns whether any part fails, and whether one does that a correction could help."""
    start, trial = nanoseconds(), address_of(work.trial_state)
    native.move(work.evaluator, address_of(origin), change, trial, work.listener)
    for number in range(work.part_count):
        if not part_at(work.parts, number).is_restoring:
            clip(work, part_at(work.parts, number), work.trial_state, False)
    evaluate_trial(work, with_jacobian)
    work.evaluating_ns += nanoseconds() - start

    has_failed = needs_correction = False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        part.failed = part.length > 0 and not _passes(work, part)
        has_failed |= part.failed
        needs_correction |= _needs_correction(part)
    return has_failed, needs_correction


@helper
def _passes(work: Work, part: Part) -> bool:
    """Whether the trial gains enough. A term that has not changed brings no rounding error."""
    row_starts = block_rows(work).row_starts
    rounding, gain, variance, is_feasible = work.residual_rounding, 0.0, 0.0, True
    for k in range(part.factor_count):
        factor = part.factors[k]
        fall = work.costs[factor] - work.trial_costs[factor]
        if part.is_restoring:
            # The cost does not count, but has to stay finite.
            gain += 0 * fall
        elif fall:
            error = factor_rounding(work, part, row_starts, factor)
            gain, variance = gain + fall, variance + error * error
    for k in range(part.hard_count):
        row = part.rows[k]
        before = violation(work, row, work.residuals[row])
        after = violation(work, row, work.trial_residuals[row])
        is_feasible &= abs(after) <= allowance(work, row)
        if before != after:
            paid = price(work, part, row, before)
            error = price(work, part, row, abs(before) + rounding[row]) - paid
            gain, variance = gain + paid - price(work, part, row, after), variance + error * error

    part.has_landed = is_feasible
    part.gain, part.gain_error = gain, SPREAD * math.sqrt(variance) if variance else math.inf
    if not variance and gain:
        part.gain_error = 0.0
    due = _SUFFICIENT * part.length * max(part.predicted, 0.0)
    confirmed = gain >= due and gain > part.gain_error
    part.open = part.unconfirmed = not confirmed and gain + part.gain_error >= due
    if part.final:
        return is_feasible and gain + part.gain_error >= 0
    is_shrinking = part.predicted < CONTRACTION * part.last_predicted
    is_trusted = part.length == 1 and (is_shrinking or (is_feasible and not part.feasible))
    return confirmed or (part.open and is_trusted and part.solved)


@inlined
def _needs_correction(part: Part) -> bool:
    return part.failed and part.solved and not part.final and part.length > _WORTHWHILE


@helper
def _correct_to_second_order(work: Work) -> None:
    """Find what undoes the curvature of the rows over the trial's step, at the old Jacobian.

    A straight step leaves a curved constraint, which can make a good step raise the merit (Maratos'
    effect). The correction goes to `shift`, and the state to which it applies to `spare_state`.
    """
    start = nanoseconds()
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        # Under a loss the cost's rows are scaled anew at each point.
        count = part.hard_count if work.weighted else part.height
        count *= _needs_correction(part)
        for k in range(part.height):
            row = part.rows[k]
            bend = work.trial_residuals[row] - work.residuals[row] - part.length * work.image[row]
            is_used = k < count and math.isfinite(bend)
            work.forces[row] = work.weights[row] * bend if is_used else 0.0
        for k in range(part.width):
            work.spare[part.columns[k]] = 0.0
    respond(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        for k in range(0 if _needs_correction(part) else part.width):
            work.shift[part.columns[k]] = 0.0
    copy_state(work, work.trial_state, work.spare_state)
    work.eliminating_ns += nanoseconds() - start
