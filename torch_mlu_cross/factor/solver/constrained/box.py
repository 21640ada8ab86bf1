"""Bounds on single scalars, which the start and every step are clipped to.

So a function is not asked for its value outside them, and a solve that is cut short still keeps them.
"""

import math

import numpy as np

from ...sparse.calls import address_of, pointer_at
from ...sparse.compiled import Integers, helper, inlined, pointer
from ..unconstrained.work import block_rows
from .work import Part, Work


@helper
def find_box(work: Work) -> None:
    """From the affine rows that have one scalar in them."""
    rows = block_rows(work)
    for i in range(work.graphs * work.columns):
        work.floors[i], work.ceilings[i] = -math.inf, math.inf
    for item in range(work.graphs * work.box_count):
        graph, factor = item // work.box_count, work.boxes[item % work.box_count]
        height = np.int64(rows.heights[factor])
        for down in range(height):
            block = pointer(work.jacobian, graph * work.entries + rows.value_starts[factor])
            count, i, slope = 0, 0, 0.0
            for k in range(rows.block_starts[factor], rows.block_starts[factor + 1]):
                first, width = rows.column_starts[rows.columns[k]], rows.widths[rows.columns[k]]
                for across in range(width):
                    if block[down * width + across]:
                        count, slope = count + 1, block[down * width + across]
                        i = graph * work.columns + first + across
                block = pointer(block, height * width)
            if count == 1 and work.places[i] >= 0 and not work.still[i]:
                row = graph * work.rows + rows.row_starts[factor] + down
                offset = work.residuals[row] - slope * _scalar(work, work.state, i)
                one, other = (work.lower[row] - offset) / slope, (work.upper[row] - offset) / slope
                work.floors[i] = max(work.floors[i], min(one, other))
                work.ceilings[i] = min(work.ceilings[i], max(one, other))


@helper
def clip(work: Work, part: Part, state: Integers, is_strict: bool) -> bool:
    """Returns whether anything moved. Unless it `is_strict`, a scalar may stay as far out as it is."""
    has_moved = False
    for k in range(part.width if work.box_count else 0):
        i = part.columns[k]
        low, high = work.floors[i], work.ceilings[i]
        # Bounds that contradict each other are left to the restoration, which names them.
        if low <= high and (low > -math.inf or high < math.inf):
            if not is_strict:
                now = _scalar(work, work.state, i)
                low, high = min(low, now), max(high, now)
            value = _scalar(work, state, i)
            if value < low or value > high:
                has_moved, value = True, low if value < low else high
                if work.is_single:
                    pointer_at(address_of(state), np.float32)[work.places[i]] = value
                else:
                    pointer_at(address_of(state), np.float64)[work.places[i]] = value
    return has_moved


@inlined
def _scalar(work: Work, state: Integers, column: int) -> float:
    if work.is_single:
        return pointer_at(address_of(state), np.float32)[work.places[column]]
    return pointer_at(address_of(state), np.float64)[work.places[column]]
