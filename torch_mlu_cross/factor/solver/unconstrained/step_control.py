"""How far to go: a backtracking line search, and Levenberg-Marquardt's damping.

A part is told what to do with its step by these fields:
    final: it is negligible, so take it if it does no harm.
    demanding: take it only if it brings nearly all that it predicts.
    shortest: halve it until it helps, down to this length.
    trusted: take it even if rounding hides its gain, so long as the cost stays under the ceiling.

After a trial it has `failed` or not, and `open` says that rounding leaves that open.
"""

import math

from ...problem import native
from ...sparse.calls import address_of, nanoseconds
from ...sparse.compiled import Floats, Integers, helper
from ...sparse.native import times, transposed_times
from ...sparse.signals import EXCEPTION
from .points import copy_state, evaluate_trial, scale_step
from .proposals import solve
from .resolution import find_gain
from .work import RUNNING, Part, Work, cost_of, part_at

# Armijo's condition: a step must bring this share of the decrease that it predicts.
_SUFFICIENT = 0.2
# A trust region's usual bounds on the gain ratio, for a poor linear model and a good one.
_POOR, _GOOD = 0.25, 0.75
# An undamped direction that fails at this length is given up for a damped one.
_SHORTEST = 2.0**-6
# A step that had to be shorter than this counts as a failure, so a damped one is cut no further.
_POOR_LENGTH = 2.0**-3
# As shares of the diagonal: where damping starts (as in Ceres), and where it no longer acts.
FIRST_DAMPING, _LEAST_DAMPING = 1e-4, 1e-12
# By now a step is a trillionth of a gradient step.
MOST_DAMPING = 1e12
# A step too small for the cost to confirm is trusted if it predicts under this share of the last.
CONTRACTION = 0.9
# A minimum is far off while a step expects to remove this share of the cost.
_FAR = 0.5
# The last step's gain is usually this far below the tolerance.
_OVERSHOOT = 1e-2


@helper
def search(work: Work) -> tuple[bool, bool]:
    """Along the step. Returns whether the trial is to be taken, and whether it has a Jacobian."""
    # The Jacobian at the full step is nearly always needed next, so it comes with the cost.
    is_moving = with_jacobian = False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        _instruct(work, part)
        is_moving |= part.length > 0
        with_jacobian |= part.length > 0 and not part.final
    while is_moving and not work.listener[EXCEPTION]:
        for number in range(work.part_count):
            scale_step(work, part_at(work.parts, number))
        has_failed, needs_correction = _try(work, work.state, work.spare, with_jacobian)
        if needs_correction and not work.weighted:
            _correct_to_second_order(work)
            with_jacobian = False
            has_failed, _ = _try(work, work.spare_state, work.other_spare, with_jacobian)
        is_moving = False
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            part.unconfirmed |= part.open
            if part.failed:
                again = not part.open and part.length > part.shortest
                part.length = 0.5 * part.length if again else 0.0
            is_moving |= part.length > 0
        if not has_failed:
            return True, with_jacobian
        with_jacobian = False
    for number in range(work.part_count):
        part_at(work.parts, number).gain = 0.0
    return False, False


@helper
def adapt_damping(part: Part) -> None:
    """By the gain ratio. A step that had to be cut leaves the damping as it is."""
    if part.length < _POOR_LENGTH:
        part.damping = 10 * part.damping if part.damping > 0 else FIRST_DAMPING
    elif part.length == 1:
        ratio = 1.0 if part.unconfirmed else part.gain / part.predicted
        eased = part.damping * (0.1 if ratio > _GOOD else 0.5 if ratio > _POOR else 2.0)
        part.damping = 0.0 if eased < _LEAST_DAMPING else eased


@helper
def _instruct(work: Work, part: Part) -> None:
    part.length = 1.0 if part.verdict == RUNNING and (part.undamped or not part.negligible) else 0.0
    part.final, part.unconfirmed = part.negligible and part.undamped, False
    part.demanding = part.wary and part.decrement > _FAR * part.cost
    is_whole = part.negligible or part.demanding or work.reused
    part.shortest = 1.0 if is_whole else _SHORTEST if part.undamped else _POOR_LENGTH
    # A negligible step is taken unconfirmed only for a tolerance that reaches down to rounding.
    is_wanted = not part.negligible or _OVERSHOOT * work.target * part.cost < part.cost_rounding
    part.trusted = is_wanted and part.predicted < CONTRACTION * part.last_predicted


@helper
def _try(work: Work, origin: Integers, change: Floats, with_jacobian: bool) -> tuple[bool, bool]:
    """Returns whether any part fails, and whether one does that a correction could help."""
    start, trial = nanoseconds(), address_of(work.trial_state)
    native.move(work.evaluator, address_of(origin), change, trial, work.listener)
    evaluate_trial(work, with_jacobian)
    work.evaluating_ns += nanoseconds() - start

    has_failed = needs_correction = False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        find_gain(work, part)
        predicted = 0.0 if part.predicted < 0 else part.predicted
        due = (_GOOD if part.demanding else _SUFFICIENT) * part.length * predicted
        confirmed = part.gain >= due and part.gain >= part.gain_error
        part.open = part.length > 0 and not confirmed and part.gain + part.gain_error >= due
        reached = cost_of(part, work.trial_costs)
        passes = reached <= part.cost if part.final else confirmed
        passes |= part.open and part.trusted and reached <= part.ceiling
        part.failed = part.length > 0 and not passes
        has_failed |= part.failed
        needs_correction |= _needs_correction(part)
    return has_failed, needs_correction


@helper
def _needs_correction(part: Part) -> bool:
    return part.failed and not part.final and not part.demanding


@helper
def _correct_to_second_order(work: Work) -> None:
    """Find what best undoes what the residuals' curvature did over the trial's step, at the old J.

    A straight step leaves a curved valley, as when a large rigid part has to turn. That can make a
    good direction look bad at all but tiny lengths. The step is in `spare`. The correction goes to
    `other_spare`, and the state to which it applies to `spare_state`.
    """
    start, bend, back = nanoseconds(), work.spare_rows, work.other_spare
    times(work.multiplier, work.jacobian, work.spare, bend)
    for i in range(work.graphs * work.rows):
        difference = work.trial_residuals[i] - work.residuals[i] - bend[i]
        bend[i] = -difference if math.isfinite(difference) else 0.0
    transposed_times(work.multiplier, work.jacobian, bend, work.spare)
    solve(work, work.spare, back)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        for k in range(0 if _needs_correction(part) else part.width):
            back[part.columns[k]] = 0.0
    copy_state(work, work.trial_state, work.spare_state)
    work.eliminating_ns += nanoseconds() - start
