"""Gauss-Newton and Levenberg-Marquardt as one loop.

Gauss-Newton tries the full step, then shorter ones, and damps only if those fail: on badly
conditioned graphs damping stalls. From a poor guess, though, a long step can land in a worse basin,
so a `wary` descent turns to damping at the first that is not as predicted.

A damped step is small wherever the damping is large, so convergence is only ever declared on an
undamped one.
"""

import math

from ...sparse.calls import nanoseconds
from ...sparse.compiled import helper, kernel
from ...sparse.signals import ENTRY, EXCEPTION, STEP, interrupted
from . import secant
from .points import advance, linearize, record_cost
from .proposals import find_step
from .resolution import resolve
from .step_control import adapt_damping, search
from .stopping import is_negligible, require_finite, stop_where_over
from .work import (
    BELOW_TOLERANCE,
    OUT_OF_STEPS,
    OUT_OF_TIME,
    RUNNING,
    Work,
    cost_of,
    part_at,
    stop,
    work_at,
)


@kernel
def run(address: int) -> bool:
    """Descend until the history has no more room, or until it is over, and then return True."""
    work = work_at(address, 0)
    work.recorded = 0
    if work.iterations < 0:
        _begin(work)
    while _is_running(work):
        if work.recorded == work.room:
            return False
        if nanoseconds() > work.deadline:
            for number in range(work.part_count):
                stop(part_at(work.parts, number), OUT_OF_TIME)
            break
        is_last = work.iterations >= work.max_iterations
        _propose(work, is_last)
        if is_last:
            _stop_without_moving(work)
        elif not work.listener[EXCEPTION]:
            has_moved, has_jacobian = search(work)
            stop_where_over(work)
            _learn(work)
            if has_moved:
                advance(work, has_jacobian)
    return True


@helper
def _begin(work: Work) -> None:
    linearize(work)
    record_cost(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        part.ceiling, part.damping = cost_of(part, work.costs), work.first_damping
        part.wary = work.wary and part.damping == 0
        part.last_decrement = part.last_predicted = math.inf


@helper
def _is_running(work: Work) -> bool:
    """If so, the point has its Jacobian."""
    effort = 20 * STEP + ENTRY * work.graphs * work.entries
    if interrupted(work.listener, effort) or not _any_running(work):
        return False
    if not work.is_linearized:
        linearize(work)
    require_finite(work)
    return _any_running(work) and not work.listener[EXCEPTION]


@helper
def _propose(work: Work, is_last: bool) -> None:
    """A step, and what holds of it before it is tried. The last is only a check, and undamped."""
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        part.cost = cost_of(part, work.costs)
        part.asked = 0.0 if is_last or part.probing else part.damping
        if part.asked > 0:
            part.last_decrement = math.inf
    work.proposed_at = work.side
    find_step(work)
    for number in range(work.part_count):
        part_at(work.parts, number).plain = not work.reused
    secant.improve(work)
    resolve(work)
    tolerance = work.required if is_last else work.target
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        part.undamped = part.asked <= part.forced
        part.negligible = part.verdict == RUNNING and is_negligible(work, part, tolerance)


@helper
def _stop_without_moving(work: Work) -> None:
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        stop(part, BELOW_TOLERANCE if part.negligible and part.undamped else OUT_OF_STEPS)


@helper
def _learn(work: Work) -> None:
    secant.record(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        is_running, was_taken = part.verdict == RUNNING, part.length > 0 and part.undamped
        part.probing = is_running and (part.negligible or (part.unconfirmed and not part.undamped))
        part.last_decrement = part.decrement if was_taken else math.inf
        part.last_predicted = part.predicted if was_taken else math.inf
        if is_running and part.plain and not part.negligible:
            adapt_damping(part)
        part.wary &= part.damping == 0


@helper
def _any_running(work: Work) -> bool:
    number = 0
    while number < work.part_count and part_at(work.parts, number).verdict != RUNNING:
        number += 1
    return number < work.part_count
