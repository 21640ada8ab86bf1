"""What rounding hides: which changes of the residuals and of the cost mean anything.

A state is stored to `epsilon |x|`, so a residual is known to `epsilon |J| |x|`, and its cost to
that times the residual. These differ by many orders between factors, as when one prior is tight, so
each row is held against its own. That takes passes over J, which a bound on their sum spares
until it is no longer small beside the step.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch

from ...problem.problem import Evaluation, Problem
from ..step import Step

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
    """At one evaluation. `of_state` is (graphs, columns), and `of_residuals` (graphs, rows).

    An entry that should be zero can be stored ever more finely, but its steps come out of a solve
    with its neighbours, and carry their rounding. So each residual has a floor too, from the largest
    number in its part, the `reach`. That is capped in sigmas, as units may differ by any factor.

    Args:
        earlier: at the last point of a descent, whose reach is kept.
    """

    def __init__(
        self, problem: Problem, evaluation: Evaluation, earlier: "Rounding | None" = None
    ) -> None:
        self.problem, self.evaluation = problem, evaluation
        self.epsilon = torch.finfo(problem.form.dtype).eps
        magnitudes = {space: space.magnitudes(x) for space, x in evaluation.state.items()}
        self._magnitudes = problem.structure.columns.join(magnitudes)
        self.of_state, self.floor_cap = self.epsilon * self._magnitudes, self.epsilon**0.5
        reach = problem.parts.columns.max(self._magnitudes, 0.0)
        self.reach: np.ndarray = np.fmax(reach, earlier.reach) if earlier else reach

    @property
    def scales(self) -> np.ndarray:
        """`|J| |x| + |r|`, the size of the terms that each residual is made of."""
        return self._bounds[0]

    @property
    def of_residuals(self) -> np.ndarray:
        return self._bounds[1]

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        problem, here = self.problem, self.evaluation
        assert here.jacobian is not None
        absolute = here._replace(jacobian=np.abs(here.jacobian))
        scales = problem.times(absolute, self._magnitudes) + np.abs(here.residuals)
        slopes = problem.times(absolute, np.ones(self._magnitudes.shape))
        floor = np.minimum(
            self.epsilon * problem.parts.rows.spread(self.reach) * slopes, self.floor_cap
        )
        return scales, np.maximum(_ARITHMETIC * self.epsilon * scales, floor)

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
        columns, cost = problem.parts.columns, problem.cost_by_part(rounding.evaluation)
        own = columns.dot(curvature, rounding.of_state**2)
        floor = np.minimum(
            columns.sum(curvature) * (rounding.epsilon * rounding.reach) ** 2,
            rounding.floor_cap**2 * rounding.evaluation.residuals.shape[1],
        )
        # Cauchy-Schwarz bounds `|r| . of_residuals`.
        self.of_cost = own + floor + np.sqrt(cost * own) + rounding.epsilon * cost
        self._matters = (self.of_cost > _NEGLIGIBLE * step.predicted) | problem.is_constrained
        self.step = self._resolved(step) if self._matters.any() else step

    def gain(self, trial: Evaluation) -> Gain:
        """Of a trial of the step. A change within a row's own rounding counts as none.

        Under a loss only whole factors have a cost, and those stand in for the rows. So they do
        beside a constraint, along which one large row's fall pays for a small one's rise.
        """
        step, rounding, problem = self.step, self.rounding, self.rounding.problem
        origin, (_, terms, factors) = rounding.evaluation, problem.parts
        if not self._matters.any():
            return Gain(factors.sum(origin.costs - trial.costs), np.zeros(self._matters.shape))
        hard, before, after = problem.hard_rows, np.abs(origin.residuals), np.abs(trial.residuals)
        penalties = 0.0 if step.penalties is None else step.penalties
        falls = (before - after) * np.where(hard, penalties, 0.5 * (before + after))
        errors = rounding.of_residuals * np.where(hard, penalties, before + rounding.of_residuals)
        if problem.is_weighted or problem.is_constrained:
            falls = origin.costs - trial.costs + problem.sum_by_factor(hard * falls)
            errors, terms = problem.sum_by_factor(errors) + rounding.epsilon * origin.costs, factors
        errors *= terms.spread(self._matters)
        real = ~(np.abs(falls) <= errors)
        error = _SPREAD * np.sqrt(terms.sum(real * errors**2))
        # With no real change there is no telling.
        return Gain(terms.sum(real * falls), np.where(terms.any(real), error, np.inf))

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
