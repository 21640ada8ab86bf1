"""Gauss-Newton and Levenberg-Marquardt as one loop. Each graph of a batch goes its own way.

Gauss-Newton tries the full step, then shorter ones, and damps only if those fail: on badly
conditioned graphs damping stalls. A damped step is small wherever the damping is large, so
convergence is only ever declared on an undamped one.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..block_rows import starts_of
from ..problem import Point, Problem
from ..variables import State
from . import linear
from .options import Options

_DEFAULT_TOLERANCE = 1e-9
_HALVINGS = 6
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-4, 1e-12, 1e12
# A step must bring this share of the decrease that it predicts.
_SUFFICIENT = 0.01
# After a step that predicted less than this share of the cost, the Jacobian has barely moved.
_SETTLED = 1e-3
# The last factorisation then serves for steps that predict less than this share.
_REUSABLE = 1e-6


class Outcome(NamedTuple):
    """Where a descent ended. `reasons` and `messages` are object arrays, one entry for each graph."""

    point: Point
    history: list[np.ndarray]
    reasons: np.ndarray
    messages: np.ndarray
    factorization: linear.Factorization | None


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    return _Descent(problem, start, options).run()


class _Descent:
    def __init__(self, problem: Problem, start: State, options: Options) -> None:
        self.problem, self.options = problem, options
        self.tolerance = _DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        self.epsilon = torch.finfo(problem.form.dtype).eps
        self.point = problem.evaluate(start, jacobian=True)
        self.history = [self.point.cost]
        self.factorization: linear.Factorization | None = None

        graphs = problem.form.graphs
        self.running = np.ones(graphs, bool)
        self.reasons = np.full(graphs, "max_iterations", object)
        self.messages = np.full(graphs, f"stopped at {options.max_iterations} iterations", object)
        self.damping = np.full(graphs, 0.0 if options.method == "gauss-newton" else _FIRST_DAMPING)
        # Graphs whose damped steps have dwindled, so that the next is undamped to see if it is over.
        self.probing = np.zeros(graphs, bool)
        self.last_predicted = np.full(graphs, np.inf)

    def run(self) -> Outcome:
        while self._stop_where_not_finite().any():
            self._iterate(may_move=len(self.history) <= self.options.max_iterations)
        return Outcome(self.point, self.history, self.reasons, self.messages, self.factorization)

    def _iterate(self, may_move: bool) -> None:
        cost = self.point.cost
        damping = np.where(self.probing | (not may_move), 0.0, self.damping)
        step, reused = self._propose(damping)
        assert self.factorization
        floor = linear.rounding_cost(self.problem, self.point, self.factorization.triangle)
        rows = max(self.point.residuals.shape[1], 1)
        # How far the computed cost scatters between points that differ only by rounding.
        scatter = 8 * (self.epsilon * cost + np.sqrt(cost * floor / rows)) + 4 * floor

        undamped = damping <= self.factorization.least
        small = step.predicted <= np.maximum(self.tolerance * cost, floor)
        small |= np.abs(step.change).max(1, initial=0) <= self.options.step_tolerance
        last = self.running & small & undamped
        if not may_move:
            self._stop(last, "converged", "a further step would gain less than the tolerance")
            self.running[:] = False
            return

        moving = self.running & (last | ~small)
        unmeasurable = moving & undamped & (step.predicted <= scatter)
        # Only a caller who asks for more than the cost can show gets steps that it cannot confirm.
        on_trust = unmeasurable & (step.predicted < self.last_predicted) & (self.tolerance < 1e-14)
        patient = moving & undamped & ~last & ~unmeasurable & (not reused)
        length = self._search(step, moving, patient, last, on_trust * scatter)
        moved, gain = length > 0, cost - self.point.cost

        self._stop(last, "converged", "a further step would gain less than the tolerance")
        self._stop(unmeasurable & ~moved, "converged", "the cost has settled to rounding error")
        stuck = self.probing & (gain <= np.maximum(self.tolerance * cost, scatter))
        self._stop_where_stuck(stuck | (self.damping > _MOST_DAMPING), step, cost, scatter)
        self.probing = self.running & small
        self.last_predicted = np.where(moved & undamped, step.predicted, np.inf)
        if not reused:
            self._adapt_damping(moving, length, gain / step.predicted)

    def _propose(self, damping: np.ndarray) -> tuple[linear.Step, bool]:
        """The next step, and whether the last factorisation was good enough to give it."""
        cost, idle = self.point.cost, ~self.running
        if (
            self.factorization
            and (idle | (self.last_predicted < _SETTLED * cost) & (damping == 0)).all()
        ):
            step = linear.step(self.problem, self.point, self.factorization, damping)
            limit = np.minimum(_REUSABLE * cost, 0.25 * self.last_predicted)
            if (idle | (step.predicted < limit)).all():
                return step, True
        self.factorization = linear.factorize(
            self.problem, self.point, damping, self.options, self.factorization
        )
        return linear.step(self.problem, self.point, self.factorization, damping), False

    def _search(
        self,
        step: linear.Step,
        moving: np.ndarray,
        patient: np.ndarray,
        last: np.ndarray,
        slack: np.ndarray,
    ) -> np.ndarray:
        """Move by the share of `step` that is returned. The `patient` halve it until it helps."""
        origin, length = self.point, moving.astype(float)
        ceiling = np.minimum(origin.cost + slack, self.history[0])
        # The Jacobian at the full step is nearly always needed next, so it comes with the cost.
        jacobian = bool((self.running & ~last).any())
        for attempt in range(_HALVINGS + 2):
            if not length.any():
                return length
            change = np.where(length[:, None] > 0, length[:, None] * step.change, 0.0)
            state = self.problem.move(origin.state, change)
            trial = self.problem.evaluate(state, jacobian and attempt == 0)
            due = np.where(last | (slack > 0), 0.0, _SUFFICIENT * length * step.predicted)
            failed = (length > 0) & ~(trial.cost <= ceiling - due)
            if not failed.any():
                break
            length[failed] *= np.where(patient & (attempt < _HALVINGS), 0.5, 0.0)[failed]
        if jacobian and trial.values is None:
            trial = self.problem.evaluate(trial.state, jacobian=True)
        self.point = trial
        self.history.append(trial.cost)
        self.options.report(f"step {len(self.history) - 1}: cost {trial.cost.sum():.9g}")
        return length

    def _adapt_damping(self, moving: np.ndarray, length: np.ndarray, ratio: np.ndarray) -> None:
        eased = self.damping * np.where(ratio > 0.75, 0.1, np.where(ratio > 0.25, 0.5, 2.0))
        eased[eased < _LEAST_DAMPING] = 0.0
        raised = np.where(self.damping > 0, 10 * self.damping, _FIRST_DAMPING)
        self.damping = np.where(moving, np.where(length >= 0.125, eased, raised), self.damping)

    def _stop_where_stuck(
        self, stuck: np.ndarray, step: linear.Step, cost: np.ndarray, scatter: np.ndarray
    ) -> None:
        """No step helps. That is a minimum if the gradient has vanished, and otherwise a failure."""
        if not stuck.any():
            return
        assert self.factorization
        diagonal = self.factorization.triangle.diagonal
        free = (diagonal > 0) & ~self.problem.held
        slope = np.where(free, step.gradient**2 / diagonal, 0.0).sum(1)
        flat = slope <= np.maximum(max(self.tolerance, 1e-6) * cost, 10 * scatter)
        self._stop(stuck & flat, "converged", "no step, damped or not, lowers the cost further")
        self._stop(stuck, "failed", "no step lowers the cost, yet its gradient is not zero")

    def _stop_where_not_finite(self) -> np.ndarray:
        """Returns the graphs that are still running."""
        cost, residuals, values = self.point[1:]
        if values is not None:
            total = cost + residuals.sum(1) + linear.dot(values, values)
            for graph in np.flatnonzero(self.running & ~np.isfinite(total)):
                what, row = _first_not_finite(self.problem, residuals[graph], values[graph])
                message = f"the {what} of {self.problem.describe_row(row)} is not finite"
                self._stop(np.arange(len(cost)) == graph, "failed", message)
        return self.running

    def _stop(self, which: np.ndarray, reason: str, message: str) -> None:
        which = which & self.running
        self.reasons[which], self.messages[which] = reason, message
        self.running = self.running & ~which


def _first_not_finite(
    problem: Problem, residuals: np.ndarray, values: np.ndarray
) -> tuple[str, int]:
    """Whether a residual or a Jacobian is at fault, and a scalar row of its factor."""
    pattern = problem.structure.pattern
    rows, columns = pattern.blocks
    ends = np.cumsum(pattern.heights[rows] * pattern.widths[columns], dtype=np.int64)
    tops = starts_of(pattern.heights)
    largest = int(np.nan_to_num(np.abs(residuals), nan=np.inf).argmax())
    if np.isfinite(values**2).all() and np.isfinite(residuals).all():
        return "cost", largest
    if np.isfinite(values**2).all():
        return "residual", largest
    row = rows[np.searchsorted(ends, np.argmin(np.isfinite(values**2)), side="right")]
    own = residuals[tops[row] : tops[row + 1]]
    return "Jacobian" if np.isfinite(own).all() else "residual", int(tops[row])
