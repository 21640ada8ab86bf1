"""What rounding hides: which changes of the residuals mean anything.

A state is stored to `epsilon |x|`, so a residual is known to `epsilon |J| |x|`, and its cost to
that times the residual. These differ by many orders between factors, as when one prior is tight, so
each row is held against its own.

An entry that should be zero can be stored ever more finely, but its steps come out of a solve with
its neighbours, and carry their rounding. So each residual has a floor too, from the largest number
in its part, the *reach*. That is capped in sigmas, as units may differ by any factor.
"""

import functools

import numpy as np
import torch

from ..problem.problem import Evaluation, Problem
from ..sparse.products import rows_of
from ..sparse.threads import contiguous
from .row_rounding import bound_arrays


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
        bound_arrays(rows_of(problem.structure.pattern).address, epsilon, *arrays)
        return bounds

    def beyond(self, changes: np.ndarray) -> np.ndarray:
        """By how much these changes of the residuals exceed their rounding."""
        return (np.abs(changes) - self.of_residuals).clip(min=0)
