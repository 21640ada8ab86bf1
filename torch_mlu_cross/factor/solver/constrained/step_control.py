"""How far to go: a backtracking line search, and Levenberg-Marquardt's damping."""

from typing import NamedTuple

import numpy as np

from ...problem.problem import Evaluation
from .. import constraints
from ..linear import LinearSolver
from ..step import Step
from .rounding import Gain, Resolution

# Armijo's condition: a step must bring this share of the decrease that it predicts.
_SUFFICIENT = 0.2
# A trust region's usual bounds on the gain ratio, for a poor linear model and a good one.
_POOR, _GOOD = 0.25, 0.75
# An undamped direction that fails at this length is given up for a damped one.
SHORTEST = 2.0**-6
# A step that had to be shorter than this counts as a failure, so a damped one is cut no further.
POOR_LENGTH = 2.0**-3
# As shares of the diagonal: where damping starts (as in Ceres), and where it no longer acts.
_FIRST_DAMPING, _LEAST_DAMPING = 1e-4, 1e-12
# By now a step is a trillionth of a gradient step.
_MOST_DAMPING = 1e12


class Move(NamedTuple):
    """Where a search ended.

    Attributes:
        length: the share of the step that was taken, which is 0 if none helped.
        unconfirmed: the parts whose gain was within rounding, whether or not they moved.
    """

    evaluation: Evaluation
    length: np.ndarray
    gain: Gain
    unconfirmed: np.ndarray


class Search(NamedTuple):
    """What each part is to do with its step.

    Attributes:
        moving: try it at all.
        final: it is negligible, so take it if it does no harm.
        demanding: take it only if it brings nearly all that it predicts.
        shortest: halve it until it helps, down to this length.
        trusted: take it even if rounding hides its gain, so long as the cost stays under `ceiling`.
    """

    moving: np.ndarray
    final: np.ndarray
    demanding: np.ndarray
    shortest: np.ndarray
    trusted: np.ndarray
    ceiling: np.ndarray


def line_search(solver: LinearSolver, resolution: Resolution, search: Search) -> Move:
    """Along the resolution's step, from its evaluation."""
    origin, step = resolution.rounding.evaluation, resolution.step
    problem, columns = solver.problem, solver.problem.parts.columns
    length, unconfirmed = search.moving.astype(float), np.zeros(search.moving.shape, bool)
    merit = step.merit(problem, origin)
    sufficient = np.where(search.demanding, _GOOD, _SUFFICIENT)

    def judge(trial: Evaluation) -> tuple[Gain, np.ndarray, np.ndarray]:
        """The gain, the parts that fail, and those where rounding leaves it open."""
        gain, due = resolution.gain(trial), sufficient * length * step.predicted.clip(min=0)
        confirmed = (gain.value >= due) & (gain.value >= gain.error)
        open_ = ~confirmed & (gain.value + gain.error >= due)
        reached = step.merit(problem, trial)
        passes = np.where(search.final, reached <= merit, confirmed)
        passes |= open_ & search.trusted & (reached <= search.ceiling)
        return gain, (length > 0) & ~passes, (length > 0) & open_

    # The Jacobian at the full step is nearly always needed next, so it comes with the cost.
    with_jacobian = bool((search.moving & ~search.final).any())
    while length.any():
        change = np.where(columns.spread(length) > 0, columns.spread(length) * step.change, 0.0)
        trial = problem.evaluate(problem.move(origin.state, change), with_jacobian)
        gain, failed, open_ = judge(trial)
        bent = failed & ~search.final & ~search.demanding
        if bent.any() and (problem.is_constrained or not problem.is_weighted):
            back = _second_order_correction(solver, origin, trial, change)
            state = problem.move(trial.state, np.where(columns.spread(bent), back, 0.0))
            trial = problem.evaluate(state, jacobian=False)
            gain, failed, open_ = judge(trial)
        unconfirmed |= open_
        if not failed.any():
            return Move(trial, length, gain, unconfirmed)
        again = ~open_ & (length > search.shortest)
        length, with_jacobian = np.where(failed, 0.5 * length * again, length), False
    return Move(origin, length, Gain(length, length), unconfirmed)


def _second_order_correction(
    solver: LinearSolver, origin: Evaluation, trial: Evaluation, change: np.ndarray
) -> np.ndarray:
    """The change that best undoes what the residuals' curvature did over `change`, at the old J.

    A straight step leaves a curved constraint (Maratos' effect) or a curved valley, as when a large
    rigid part has to turn. That can make a good direction look bad at all but tiny lengths.
    """
    problem = solver.problem
    with problem.stopwatch("elimination"):
        bend = np.nan_to_num(trial.residuals - origin.residuals - problem.times(origin, change))
        if problem.is_constrained:
            return constraints.least_change(solver, origin, bend)
        return solver.solve(-problem.transposed_times(origin, bend))


class DampingSchedule:
    """The multiple of J'J's diagonal that is added to it, in each part."""

    def __init__(self, shape: tuple[int, int], from_the_start: bool) -> None:
        self.values = np.full(shape, _FIRST_DAMPING * from_the_start)

    @property
    def is_exhausted(self) -> np.ndarray:
        return self.values > _MOST_DAMPING

    def adapt(self, which: np.ndarray, move: Move, step: Step) -> None:
        """By the gain ratio. A step that had to be cut leaves the damping as it is."""
        ratio = np.where(move.unconfirmed, 1.0, move.gain.value / step.predicted)
        factor = np.where(ratio > _GOOD, 0.1, np.where(ratio > _POOR, 0.5, 2.0))
        eased = self.values * np.where(move.length < 1, 1.0, factor)
        eased[eased < _LEAST_DAMPING] = 0.0
        raised = np.where(self.values > 0, 10 * self.values, _FIRST_DAMPING)
        adapted = np.where(move.length >= POOR_LENGTH, eased, raised)
        self.values = np.where(which, adapted, self.values)
