"""How much of a step, and of its gain, is more than rounding. `solver/rounding.py` has the model.

Each row is held against its own rounding. That takes passes over J, which a bound on their sum
spares until it is no longer small beside the step.
"""

import math

from ...problem import native
from ...sparse.calls import address_of
from ...sparse.compiled import Integers, helper, inlined
from ...sparse.native import Multiplier
from ...sparse.threads import read
from ..row_rounding import bound_rows
from .work import Part, Work, block_rows, find_image, part_at

# A sum of independent errors stays within so many times the root of the sum of their squares.
SPREAD = 2
# Rounding is ignored while it is below this share of what a step predicts.
_NEGLIGIBLE = 1e-3


@helper
def resolve(work: Work) -> None:
    """Take from each step's predictions what rounding alone asks for."""
    native.measure(work.evaluator, address_of(work.state), work.magnitudes, work.listener)
    work.has_bounds, epsilon = False, work.epsilon
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        own = trace = 0.0
        reach = part.reach
        for k in range(part.width):
            magnitude, curvature = work.magnitudes[part.columns[k]], work.curvature[part.columns[k]]
            own += curvature * (epsilon * magnitude) * (epsilon * magnitude)
            trace, reach = trace + curvature, magnitude if magnitude > reach else reach
        floor = min(trace * (epsilon * reach) * (epsilon * reach), epsilon * work.rows)
        # Cauchy-Schwarz bounds `|r| . residual_rounding`.
        part.cost_rounding = own + floor + math.sqrt(part.cost * own) + epsilon * part.cost
        part.reach, part.rounding_matters = reach, part.cost_rounding > _NEGLIGIBLE * part.predicted
    for number in range(work.part_count):
        part = part_at(work.parts, number)
        if part.rounding_matters:
            find_image(work)
            find_bounds(work)
            whole = real = 0.0
            for k in range(part.height):
                change = work.image[part.rows[k]]
                excess = beyond(change, work.residual_rounding[part.rows[k]])
                whole, real = whole + change * change, real + excess * excess
            if whole > 0:
                part.decrement *= real / whole
                part.predicted *= real / whole


@helper
def find_bounds(work: Work) -> None:
    if not work.has_bounds:
        for number in range(work.part_count):
            part = part_at(work.parts, number)
            for k in range(part.height):
                work.residual_rounding[part.rows[k]] = part.reach
        bound_residuals(work)
        work.has_bounds = True


@inlined
def bound_residuals(work: Work) -> None:
    """`residual_rounding` comes with each row's reach, and gets its rounding. It sets `scales` too."""
    bound_rows(
        read(Multiplier, work.multiplier).rows,
        work.graphs,
        work.epsilon,
        work.jacobian,
        work.residuals,
        work.magnitudes,
        work.scales,
        work.residual_rounding,
    )


@inlined
def beyond(change: float, rounding: float) -> float:
    """By how much a change of a residual exceeds its rounding."""
    excess = abs(change) - rounding
    return 0.0 if excess < 0 else excess


@helper
def find_gain(work: Work, part: Part) -> None:
    """Of the trial. A change within a row's own rounding counts as none.

    Under a loss only whole factors have a cost, and those stand in for the rows.
    """
    gain = variance = 0.0
    is_real = not part.rounding_matters
    if not part.rounding_matters:
        for k in range(part.factor_count):
            gain += work.costs[part.factors[k]] - work.trial_costs[part.factors[k]]
    else:
        row_starts = block_rows(work).row_starts
        for k in range(part.factor_count if work.weighted else part.height):
            if work.weighted:
                factor = part.factors[k]
                fall = work.costs[factor] - work.trial_costs[factor]
                error = factor_rounding(work, part, row_starts, factor)
            else:
                row = part.rows[k]
                before, after = abs(work.residuals[row]), abs(work.trial_residuals[row])
                fall, error = (before - after) * 0.5 * (before + after), _cost_error(work, row)
            if not abs(fall) <= error:
                gain, variance, is_real = gain + fall, variance + error * error, True
    # With no real change there is no telling.
    part.gain, part.gain_error = gain, SPREAD * math.sqrt(variance) if is_real else math.inf


@inlined
def factor_rounding(work: Work, part: Part, row_starts: Integers, factor: int) -> float:
    """Of a factor's cost: `epsilon cost + sum of e (|r| + e)`, for the rounding e of each row."""
    error, own = work.epsilon * work.costs[factor], factor - part.graph * work.factors
    for row in range(row_starts[own], row_starts[own + 1]):
        error += _cost_error(work, part.graph * work.rows + row)
    return error


@inlined
def _cost_error(work: Work, row: int) -> float:
    return work.residual_rounding[row] * (abs(work.residuals[row]) + work.residual_rounding[row])
