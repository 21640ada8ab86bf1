"""What rounding hides: which changes of the residuals and of the cost mean anything.

A state is stored to `epsilon |x|`, so a residual is known to `epsilon |J| |x|`, and its cost to
that times the residual. These differ by many orders between factors, as when one prior is tight, so
each factor is held against its own. That takes passes over J, which a bound on their sum spares
until it is no longer small beside the step.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ..problem.problem import Evaluation, Problem
from .step import Step

# A residual's own arithmetic about doubles the error of its arguments.
_ARITHMETIC = 2
# A sum of independent errors stays within so many times the root of the sum of their squares.
_SPREAD = 2
# Rounding is ignored while it is below this share of what a step predicts.
_NEGLIGIBLE = 1e-3


class Gain(NamedTuple):
    """By how much the merit fell in each part, and how far off that may be."""

    value: np.ndarray
    error: np.ndarray


class Rounding:
    """At one evaluation. `of_state` is (graphs, columns), and `of_residuals` (graphs, rows)."""

    def __init__(self, problem: Problem, evaluation: Evaluation) -> None:
        self.problem, self.evaluation = problem, evaluation
        self.epsilon = torch.finfo(problem.form.dtype).eps
        magnitudes = {space: space.magnitudes(x) for space, x in evaluation.state.items()}
        self._magnitudes = problem.structure.columns.join(magnitudes)
        self.of_state = self.epsilon * self._magnitudes

    @functools.cached_property
    def scales(self) -> np.ndarray:
        """`|J| |x| + |r|`, the size of the terms that each residual is made of."""
        here = self.evaluation
        assert here.jacobian is not None
        absolute = here._replace(jacobian=np.abs(here.jacobian))
        return self.problem.times(absolute, self._magnitudes) + np.abs(here.residuals)

    @functools.cached_property
    def of_residuals(self) -> np.ndarray:
        return _ARITHMETIC * self.epsilon * self.scales

    def beyond(self, changes: np.ndarray) -> np.ndarray:
        """By how much these changes of the residuals exceed their rounding."""
        return (np.abs(changes) - self.of_residuals).clip(min=0)


class Resolution:
    """How much of a step, and of its gain, is more than rounding. `curvature` is J'J's diagonal.

    Attributes:
        step: the step, without what rounding alone asks for.
        of_cost: (graphs, parts), a bound on the cost's rounding.
    """

    def __init__(self, rounding: Rounding, step: Step, curvature: np.ndarray) -> None:
        problem, self.rounding = rounding.problem, rounding
        floor = problem.parts.columns.dot(curvature, rounding.of_state**2)
        cost = problem.parts.factors.sum(rounding.evaluation.costs)
        # Cauchy-Schwarz bounds `|r| . of_residuals`.
        self.of_cost = floor + np.sqrt(cost * floor) + rounding.epsilon * cost
        self._matters = (self.of_cost > _NEGLIGIBLE * step.predicted) | problem.is_constrained
        self.step = self._resolved(step) if self._matters.any() else step

    def gain(self, trial: Evaluation) -> Gain:
        """Of a trial of the step. A change within a factor's own rounding counts as none."""
        step, rounding, problem = self.step, self.rounding, self.rounding.problem
        origin, factors = rounding.evaluation, problem.parts.factors
        falls = step.merits(problem, origin) - step.merits(problem, trial)
        if not self._matters.any():
            return Gain(factors.sum(falls), np.zeros(self._matters.shape))
        slopes = np.abs(origin.residuals) + rounding.of_residuals
        if step.penalties is not None:
            slopes = np.where(problem.hard_rows, step.penalties, slopes)
        errors = problem.sum_by_factor(slopes * rounding.of_residuals)
        errors = (errors + rounding.epsilon * origin.costs) * factors.spread(self._matters)
        real = ~(np.abs(falls) <= errors)
        error = _SPREAD * np.sqrt(factors.sum(real * errors**2))
        # With no real change there is no telling.
        return Gain(factors.sum(real * falls), np.where(factors.any(real), error, np.inf))

    def _resolved(self, step: Step) -> Step:
        rounding, problem = self.rounding, self.rounding.problem
        rows = problem.parts.rows
        image = ~problem.hard_rows * problem.times(rounding.evaluation, step.change)
        whole, beyond = rows.dot(image, image), rounding.beyond(image)
        share = np.where(self._matters & (whole > 0), rows.dot(beyond, beyond) / whole, 1.0)
        return step._replace(
            decrement=share * step.decrement,
            predicted=step.predicted if problem.is_constrained else share * step.predicted,
        )
