"""What rounding hides: which changes of the residuals mean anything.

A state is stored to `epsilon |x|`, so a residual is known to `epsilon |J| |x|`, and its cost to
that times the residual. These differ by many orders between factors, as when one prior is tight, so
each row is held against its own.

An entry that should be zero can be stored ever more finely, but its steps come out of a solve with
its neighbours, and carry their rounding. So each residual has a floor too, from the largest number
in its part, the *reach*. That is capped in sigmas, as units may differ by any factor.
"""

import functools
import math

import numpy as np
import torch

from ..problem.problem import Evaluation, Problem
from ..sparse.compiled import Floats, helper, kernel, pointer
from ..sparse.products import Rows, rows_of
from ..sparse.threads import contiguous, read

# A residual's own arithmetic about doubles the error of its arguments.
_ARITHMETIC = 2


class Rounding:
    """At one evaluation.

    Args:
        reach: (graphs, parts), that of the descent which led here.
    """

    def __init__(
        self, problem: Problem, evaluation: Evaluation, reach: np.ndarray | float = 0.0
    ) -> None:
        self.problem, self.evaluation, self._reach = problem, evaluation, reach

    @functools.cached_property
    def of_residuals(self) -> np.ndarray:
        """(graphs, rows)."""
        problem, (state, _, residuals, jacobian) = self.problem, self.evaluation
        assert jacobian is not None
        magnitudes, (columns, rows, _) = problem.evaluator.measure(state), problem.parts
        bounds = np.empty(residuals.shape)
        bounds[:] = rows.spread(np.fmax(columns.max(magnitudes, 0.0), self._reach))
        arrays = *map(contiguous, (jacobian, residuals)), magnitudes, np.empty(bounds.shape), bounds
        epsilon = torch.finfo(problem.form.dtype).eps
        _bound_rows(rows_of(problem.structure.pattern).address, epsilon, *arrays)
        return bounds

    def beyond(self, changes: np.ndarray) -> np.ndarray:
        """By how much these changes of the residuals exceed their rounding."""
        return (np.abs(changes) - self.of_residuals).clip(min=0)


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
def _bound_rows(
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
