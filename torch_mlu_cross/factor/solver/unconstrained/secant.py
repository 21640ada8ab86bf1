"""Speeds up the end of a slow descent, by L-BFGS on top of the Gauss-Newton matrix.

J'J misjudges the curvature under a robust loss, or where residuals stay large, and Gauss-Newton
then creeps. How the gradient changed over the last steps shows the true curvature along them.

`Work.secants` is a ring of the last steps, each with the change in gradient over it. For each of
those and each part, `Work.secant_weights` has one over their product, or 0 if it is unusable, and
then room for one number.
"""

import math

from ...sparse.compiled import Floats, helper, inlined, pointer
from .proposals import solve
from .work import Part, Work, dot, part_at

_MEMORY = 12
# One more place holds the step whose end has no gradient yet.
PLACES = _MEMORY + 1
# Secants describe the minimum only near it: where the decrement is below this share of the cost.
_CLOSE = 1e-2
# A descent creeps after so many steps in a row whose decrement is above this share of the last.
# One or two such steps are common on the way into a minimum where Gauss-Newton is fast.
_SLOW, _CREEPING_STEPS = 0.1, 3


@helper
def record(work: Work) -> None:
    """Note the undamped steps that were taken. A part with none forgets all its steps."""
    work.is_secant_pending = False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        part.has_secant = part.undamped and part.length > 0 and part.decrement < _CLOSE * part.cost
        if part.has_secant:
            work.is_secant_pending = True
        else:
            for age in range(min(work.secant_count, _MEMORY)):
                _weight(work, age, number)[0] = 0.0
    if work.is_secant_pending:
        change, gradient_change = _change(work, -1), _gradient_change(work, -1)
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            for k in range(part.width):
                i = part.columns[k]
                change[i] = part.length * work.change[i] if part.has_secant else 0.0
                gradient_change[i] = work.gradient[i]


@helper
def improve(work: Work) -> None:
    """Correct the Gauss-Newton step where the descent creeps."""
    if work.is_secant_pending:
        _complete(work)
    is_needed = False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        slow = part.slow_steps >= _CREEPING_STEPS or part.decrement > _SLOW * part.last_decrement
        part.slow_steps = part.slow_steps + 1 if slow and math.isfinite(part.last_decrement) else 0
        is_needed |= part.slow_steps >= _CREEPING_STEPS
    pairs = min(work.secant_count, _MEMORY)
    if not (is_needed and pairs):
        return

    # The two-loop recursion, with J'J as the first guess of the Hessian.
    right, direction = work.spare, work.other_spare
    for i in range(work.graphs * work.columns):
        right[i] = -work.gradient[i]
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        for age in range(pairs):
            weight = _weight(work, age, number)
            weight[1] = weight[0] * dot(part, _change(work, age), right)
            _add(part, -weight[1], _gradient_change(work, age), right)
    solve(work, right, direction)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        for age in range(pairs - 1, -1, -1):
            weight = _weight(work, age, number)
            share = weight[1] - weight[0] * dot(part, _gradient_change(work, age), direction)
            _add(part, share, _change(work, age), direction)
        predicted = -0.5 * dot(part, work.gradient, direction)
        if part.slow_steps >= _CREEPING_STEPS and predicted > 0:
            part.plain &= predicted == part.predicted
            # Whichever estimate of the gain is larger decides convergence.
            part.predicted, part.decrement = predicted, max(predicted, part.decrement)
            for k in range(part.width):
                work.change[part.columns[k]] = direction[part.columns[k]]
            work.has_image = False


@helper
def _complete(work: Work) -> None:
    work.secant_count, work.is_secant_pending = work.secant_count + 1, False
    gradient_change = _gradient_change(work, 0)
    for i in range(work.graphs * work.columns):
        difference = work.gradient[i] - gradient_change[i]
        gradient_change[i] = difference if math.isfinite(difference) else 0.0
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        product = dot(part, _change(work, 0), gradient_change)
        _weight(work, 0, number)[0] = 1 / product if part.has_secant and product > 0 else 0.0


@helper
def _add(part: Part, share: float, vector: Floats, total: Floats) -> None:
    for k in range(part.width):
        total[part.columns[k]] += share * vector[part.columns[k]]


@inlined
def _change(work: Work, age: int) -> Floats:
    """The newest pair is of age 0."""
    place = (work.secant_count - age) % PLACES
    return pointer(work.secants, 2 * place * work.graphs * work.columns)


@inlined
def _gradient_change(work: Work, age: int) -> Floats:
    return pointer(_change(work, age), work.graphs * work.columns)


@inlined
def _weight(work: Work, age: int, number: int) -> Floats:
    place = (work.secant_count - age) % PLACES
    return pointer(work.secant_weights, 2 * (place * work.part_count + number))
