"""The rounding of each residual, as compiled code. `rounding.py` has the reasons."""

import math

import numpy as np

from ..sparse.compiled import Floats, helper, kernel, pointer
from ..sparse.products import Rows
from ..sparse.threads import read

# A residual's own arithmetic about doubles the error of its arguments.
_ARITHMETIC = 2


@helper
def bound_rows(
    address: int,
    graphs: int,
    epsilon: float,
    jacobian: Floats,
    residuals: Floats,
    magnitudes: Floats,
    scales: Floats,
    bounds: Floats,
) -> None:
    """For the `Rows` at `address`. `bounds` come with each row's reach, and get its rounding.

    `scales` get `|J| |x| + |r|`, the size of the terms that each residual is made of.
    """
    rows, cap, i = read(Rows, address), math.sqrt(epsilon), 0
    for graph in range(graphs):
        x = pointer(magnitudes, graph * rows.scalars)
        for row in range(rows.size):
            height = np.int64(rows.heights[row])
            first = pointer(jacobian, graph * rows.value_starts[rows.size] + rows.value_starts[row])
            for down in range(height):
                scale, slope, block = abs(residuals[i]), 0.0, first
                for k in range(rows.block_starts[row], rows.block_starts[row + 1]):
                    start, width = rows.column_starts[rows.columns[k]], rows.widths[rows.columns[k]]
                    for across in range(width):
                        entry = abs(block[down * width + across])
                        scale, slope = scale + entry * x[start + across], slope + entry
                    block = pointer(block, height * width)
                floor = min(epsilon * bounds[i] * slope, cap)
                scales[i], bounds[i] = scale, max(_ARITHMETIC * epsilon * scale, floor)
                i += 1


@kernel
def bound_arrays(
    address: int,
    epsilon: float,
    jacobian: np.ndarray,
    residuals: np.ndarray,
    magnitudes: np.ndarray,
    scales: np.ndarray,
    bounds: np.ndarray,
) -> None:
    bound_rows(
        address,
        len(bounds),
        epsilon,
        pointer(jacobian, 0),
        pointer(residuals, 0),
        pointer(magnitudes, 0),
        pointer(scales, 0),
        pointer(bounds, 0),
    )
