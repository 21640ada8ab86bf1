"""When a descent is over, and why.

A step is negligible if it would gain less than `tolerance` of the cost. One huge cost could hide all
the rest from that test, so the step must also be negligible for the rows one by one, each against
its own residual.
"""

import math

from ...sparse import dense, native
from ...sparse.compiled import Floats, helper, inlined, pointer
from .resolution import beyond, find_bounds
from .step_control import MOST_DAMPING
from .work import (
    BELOW_TOLERANCE,
    FLAT,
    NOT_FINITE,
    RUNNING,
    SETTLED,
    STUCK,
    Part,
    Work,
    find_image,
    part_at,
    stop,
)

# Rows or factors one by one get this many times the tolerance: their squares scatter far about their mean.
SCATTER = 30
# Where no step helps, a gradient step that would gain less than this share counts as none.
FLAT_SHARE = 1e-6


@helper
def is_negligible(work: Work, part: Part, tolerance: float) -> bool:
    """Of the step."""
    if part.decrement <= tolerance * part.cost:
        if not work.each_row:
            return True
        find_image(work)
        if _relative_change(work, part, work.image) <= SCATTER * tolerance:
            return True
    return is_within_step_tolerance(work, part)


@inlined
def is_within_step_tolerance(work: Work, part: Part) -> bool:
    k = 0
    while k < part.width and abs(work.change[part.columns[k]]) <= work.step_tolerance:
        k += 1
    return k == part.width


@helper
def stop_where_over(work: Work) -> None:
    """After a search."""
    has_gradient_step = False
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        stayed = part.length == 0
        if part.negligible and part.undamped:
            stop(part, BELOW_TOLERANCE)
        if part.unconfirmed and stayed and part.undamped and not work.reused:
            stop(part, SETTLED)
        is_stuck = (part.probing and stayed) or part.damping > MOST_DAMPING
        has_stalled = part.probing and part.gain <= work.target * part.cost
        if part.verdict == RUNNING and (is_stuck or has_stalled):
            if not has_gradient_step:
                has_gradient_step = True
                _image_of_gradient_step(work)
            tolerance = max(work.target, FLAT_SHARE)
            if _relative_change(work, part, work.spare_rows) <= SCATTER * tolerance:
                stop(part, FLAT)
            elif is_stuck:
                stop(part, STUCK)


@helper
def require_finite(work: Work) -> None:
    """Stop the graphs that have a NaN or an infinity."""
    parts = work.part_count // work.graphs
    for graph in range(work.graphs):
        blocks = pointer(work.jacobian, graph * work.entries)
        total = dense.dot((blocks, blocks, work.entries))
        for i in range(graph * work.factors, (graph + 1) * work.factors):
            total += work.costs[i]
        for i in range(graph * work.rows, (graph + 1) * work.rows):
            total += work.residuals[i]
        for number in range(0 if math.isfinite(total) else parts):
            stop(part_at(work.parts, graph * parts + number), NOT_FINITE)


@helper
def _image_of_gradient_step(work: Work) -> None:
    """J times the step that each scalar would take alone, in `spare_rows`."""
    for i in range(work.graphs * work.columns):
        is_free = work.curvature[i] > 0 and not work.held[i]
        work.spare[i] = -work.gradient[i] / work.curvature[i] if is_free else 0.0
    native.times(work.multiplier, work.jacobian, work.spare, work.spare_rows)


@helper
def _relative_change(work: Work, part: Part, image: Floats) -> float:
    """The mean over the part's rows of `image^2 / r^2`, less what rounding explains.

    A row that happens to fit is held against a typical residual instead: the geometric mean, which
    a few huge ones cannot move far. That is capped at the row's own scale, `|J| |x|`.
    """
    find_bounds(work)
    rounding, logs, product, count = work.residual_rounding, 0.0, 1.0, 0
    for k in range(part.height):
        size = beyond(work.residuals[part.rows[k]], rounding[part.rows[k]])
        if size > 0:
            # One logarithm serves many rows, so long as their product stays in range.
            if not (1e-100 < product < 1e100 and 1e-100 < size < 1e100):
                logs, product = logs + math.log(product), 1.0
            product, count = product * size, count + 1
    typical, total = math.exp((logs + math.log(product)) / max(count, 1)), 0.0
    for k in range(part.height):
        row = part.rows[k]
        change = beyond(image[row], rounding[row])
        if change > 0:
            usual = min(typical, work.scales[row])
            ratio = change / max(beyond(work.residuals[row], rounding[row]), usual)
            total += ratio * ratio
    return total / max(part.height, 1)
