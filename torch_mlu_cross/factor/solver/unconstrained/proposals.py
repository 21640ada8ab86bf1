"""Finds each step: which linear solver gives it, and whether an old factorisation will do."""

import math

from ...sparse import native
from ...sparse.calls import address_of, call_python, nanoseconds
from ...sparse.cholesky import HELD
from ...sparse.compiled import Floats, helper
from ..pivots import FEW_DIGITS
from .work import RUNNING, Part, Work, dot, find_image, part_at

# What an `Elimination` is asked for.
FACTORIZE, STEP, SOLVE = range(3)
# After a step whose decrement was below this share of the cost, the Jacobian has barely moved.
_SETTLED = 1e-3
# The last factorisation then serves for steps below this share, if they still shrink this fast.
_REUSABLE, _CONTRACTION = 1e-6, 0.25


@helper
def find_step(work: Work) -> None:
    """The minimum of the linear problem, under the damping that each part has `asked` for."""
    start = nanoseconds()
    if not work.in_python:
        native.transposed_times(work.multiplier, work.jacobian, work.residuals, work.gradient)
    work.reused = work.reusable and _old_factorization_serves(work)
    if not work.reused:
        if not work.in_python:
            work.reusable, work.in_python = True, not _factorize(work)
        if work.in_python:
            call_python(work.listener, work.elimination, (FACTORIZE, 0, 0))
        _step(work)
    work.eliminating_ns += nanoseconds() - start


@helper
def solve(work: Work, right: Floats, solution: Floats) -> None:
    """The last matrix's inverse times `right`. Columns that stay still get zero."""
    if work.in_python:
        request = SOLVE, address_of(right), address_of(solution)
        call_python(work.listener, work.elimination, request)
        return
    native.substitute(work.eliminator, work.triangle, right, solution, work.listener)
    for i in range(work.graphs * work.columns):
        if work.held[i]:
            solution[i] = 0.0


@helper
def _factorize(work: Work) -> bool:
    """By Cholesky. False if that leaves some direction too few digits."""
    relative, absolute, size = work.spare, work.other_spare, work.graphs * work.columns
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        for k in range(part.width):
            i = part.columns[k]
            relative[i], absolute[i] = part.asked, HELD if work.held[i] else 0.0
    jacobian, triangle = work.jacobian, work.triangle
    native.factorize(
        work.eliminator, triangle, jacobian, jacobian, relative, absolute, work.listener
    )
    is_sure = True
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        weakest, total = 1.0, 0.0
        for k in range(part.width):
            i = part.columns[k]
            diagonal = work.curvature[i] = triangle[i]
            added = part.asked * (diagonal if diagonal > 0 else 1.0)
            work.added[i], total = 0.0 if work.still[i] else added, total + diagonal
            weakest = min(weakest, triangle[size + i])
        part.weakest = weakest
        # Nothing mends a NaN, which a failed graph of a batch may have.
        if weakest < FEW_DIGITS and math.isfinite(total):
            is_sure = False
    return is_sure


@helper
def _step(work: Work) -> None:
    work.has_image = False
    if work.in_python:
        call_python(work.listener, work.elimination, (STEP, 0, 0))
        return
    solve(work, work.gradient, work.change)
    for i in range(work.graphs * work.columns):
        work.change[i] = -work.change[i]
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        descent = -dot(part, work.gradient, work.change)
        part.predicted = part.decrement = 0.5 * (descent + _damped_square(work, part))


@helper
def _old_factorization_serves(work: Work) -> bool:
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if part.verdict == RUNNING and not part.last_decrement < _SETTLED * part.cost:
            return False
    _step(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        limit = min(_REUSABLE * part.cost, _CONTRACTION * part.last_decrement)
        if part.verdict == RUNNING and not part.decrement < limit:
            return False
    # A stiff factor that has since let go, such as a wall, would make the step look negligible.
    find_image(work)
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        curvature = 2 * _damped_square(work, part)
        for k in range(part.height):
            curvature += work.image[part.rows[k]] * work.image[part.rows[k]]
        if part.verdict == RUNNING and not curvature >= part.decrement:
            return False
    return True


@helper
def _damped_square(work: Work, part: Part) -> float:
    total = 0.0
    for k in range(part.width):
        i = part.columns[k]
        total += work.change[i] * work.added[i] * work.change[i]
    return total
