"""The matrix `K = J'WJ + S + damping` of a quadratic program, and its response to forces.

W is 1 for the cost's rows, the penalty for a constraint that is held, and 0 for one that is not. So
K has the pattern of an ordinary graph whichever are held, and one analysis serves them all.
"""

import numpy as np

from ...sparse import dense, native
from ...sparse.calls import call_python, on_stack
from ...sparse.cholesky import HELD, Term
from ...sparse.compiled import Floats, helper, pointer
from ...sparse.native import Multiplier
from ...sparse.signals import EXCEPTION
from ...sparse.threads import read
from ..pivots import FEW_DIGITS, PENALTY_RATIO
from ..unconstrained.work import block_rows
from .work import (
    CONVEX,
    EXACT,
    FACTORIZE_BY_QR,
    GAUSS_NEWTON,
    IDLE,
    SECOND_ORDER,
    TRY_QR,
    Part,
    Work,
    part_at,
)

# The damping that is forced on a singular matrix, as a share of the cost's curvature.
_FIRST_FORCED, _GROWTH, _MOST_FORCED = 1e-8, 30, 1e8
# A restoration has no cost to make its step unique. This share of the penalties' curvature does.
_RESTORING_DAMPING = 1e-10


@helper
def factorize(work: Work) -> None:
    """Where K is not definite, S gives way first, then Cholesky to QR, and then damping is forced."""
    scale_rows(work, work.weights, work.weighted_jacobian)
    size, is_sound = work.graphs * work.columns, False
    while not is_sound and not work.listener[EXCEPTION]:
        _eliminate(work)
        is_sound, wants_qr = True, False
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            if part.phase == IDLE:
                continue
            part.weakest = 1.0
            for k in range(part.width):
                part.weakest = min(part.weakest, work.triangle[size + part.columns[k]])
            least = FEW_DIGITS * FEW_DIGITS if work.by_qr else FEW_DIGITS
            if part.weakest >= least or part.forced > _MOST_FORCED:
                continue
            is_sound = False
            if part.model == EXACT:
                part.model, work.is_second_stale = CONVEX, True
            # The first guess at which inequalities to hold often leaves something free.
            elif work.may_try_qr and (part.solved or not part.has_inequalities):
                wants_qr = True
            else:
                part.forced = max(_GROWTH * part.forced, _FIRST_FORCED)
        if wants_qr:
            work.may_try_qr = False
            call_python(work.listener, work.services, (TRY_QR,))
    work.is_stale = False


@helper
def respond(work: Work) -> None:
    """`shift = -K^-1 (J' forces + spare)` and its image. That right side is left in `gradient`."""
    size, right, shift, more = work.graphs * work.columns, work.gradient, work.shift, work.spare
    native.transposed_times(work.multiplier, work.jacobian, work.forces, right)
    for i in range(size):
        right[i] += more[i]
    native.substitute(work.eliminator, work.triangle, right, shift, work.listener)
    held = work.held
    for i in range(size):
        shift[i] = 0.0 if held[i] else -shift[i]
    native.times(work.multiplier, work.jacobian, shift, work.shift_image)


@helper
def find_second_force(work: Work) -> None:
    if work.has_second:
        native.times(work.second_multiplier, work.second, work.change, work.second_image)
        native.transposed_times(
            work.second_multiplier, work.selection, work.second_image, work.second_force
        )


@helper
def scale_rows(work: Work, scales: Floats, target: Floats) -> None:
    """J, with each row multiplied."""
    rows, source = block_rows(work), work.jacobian
    for _ in range(work.graphs):
        for row in range(rows.size):
            for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
                width = rows.widths[rows.columns[block]]
                for down in range(rows.heights[row]):
                    dense.scale((target, source, scales[down], np.int64(width)))
                    source, target = pointer(source, width), pointer(target, width)
            scales = pointer(scales, rows.heights[row])


@helper
def _eliminate(work: Work) -> None:
    relative, absolute, wants_second = work.spare, work.other_spare, False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if work.by_qr:
            part.model = GAUSS_NEWTON
        wants_second |= part.model != GAUSS_NEWTON
        damping = _damping(part)
        for k in range(part.width):
            i = part.columns[k]
            work.added[i] = 0.0 if work.still[i] else damping * work.curvature[i] + work.weak[i]
            relative[i], absolute[i] = 0.0, HELD if work.held[i] else work.added[i]
    if wants_second and work.is_second_stale:
        call_python(work.listener, work.services, (SECOND_ORDER,))
    work.has_second, work.is_second_stale = wants_second and not work.listener[EXCEPTION], False
    if work.by_qr:
        call_python(work.listener, work.services, (FACTORIZE_BY_QR,))
        return
    second = on_stack(Term(work.second_rows, work.selection, work.second, 0))
    rows, following = read(Multiplier, work.multiplier).rows, second if work.has_second else 0
    first = on_stack(Term(rows, work.weighted_jacobian, work.jacobian, following))
    native.factorize_terms(work.eliminator, work.triangle, first, relative, absolute, work.listener)


@helper
def _damping(part: Part) -> float:
    """As a share of the cost's curvature."""
    if part.is_restoring:
        return PENALTY_RATIO * max(part.asked, _RESTORING_DAMPING) + part.forced
    return part.asked + part.forced
