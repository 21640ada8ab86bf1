"""Gauss-Newton and Levenberg-Marquardt as one loop. Each graph of a batch goes its own way.

Gauss-Newton tries the full step, then shorter ones, and damps only if those fail: on badly
conditioned graphs damping stalls. A damped step is small wherever the damping is large, so
convergence is only ever declared on an undamped one. With constraints it is the same loop, on
steps that keep to their linearisation and on a merit that prices their violation.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..block_rows import starts_of
from ..elimination import products
from ..problem import Point, Problem
from ..variables import State
from . import linear
from .constraints import dot
from .options import Options
from .secant import Secants

_DEFAULT_TOLERANCE = 1e-9
# A gradient is that of the exact solution, so while iterations last the solve goes closer to it.
_GRADIENT_TOLERANCE = 1e-14
_HALVINGS = 6
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-4, 1e-12, 1e12
# A step must bring this share of the decrease that it predicts.
_SUFFICIENT = 0.2
# After a step that predicted less than this share of the cost, the Jacobian has barely moved.
_SETTLED = 1e-3
# The last factorisation then serves for steps that predict less than this share.
_REUSABLE = 1e-6
# L-BFGS learns from steps that predict less than this share of the cost.
_CLOSE = 1e-2
# It takes over after so many steps in a row that predict more than this share of what the last did.
# One or two such steps are common on the way into a minimum where Gauss-Newton is fast.
_SLOW, _CREEPING_STEPS = 0.1, 3


class Outcome(NamedTuple):
    """Where a descent ended. `reasons` and `messages` are object arrays, one entry for each graph."""

    point: Point
    history: list[np.ndarray]
    reasons: np.ndarray
    messages: np.ndarray
    factorization: linear.Factorization | None
    multipliers: np.ndarray | None


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    return _Descent(problem, start, options).run()


class _Descent:
    def __init__(self, problem: Problem, start: State, options: Options) -> None:
        self.problem, self.options = problem, options
        self.required = _DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        polishing = options.differentiable and options.tolerance is None
        self.tolerance = _GRADIENT_TOLERANCE if polishing else self.required
        self.epsilon = torch.finfo(problem.form.dtype).eps
        self.point = problem.evaluate(start, jacobian=True)
        self.history = [self.point.cost]
        self.factorization: linear.Factorization | None = None
        self.multipliers: np.ndarray | None = None
        self.elimination, self.may_switch = (
            options.elimination or "cholesky",
            not options.elimination,
        )

        graphs = problem.form.graphs
        self.running = np.ones(graphs, bool)
        self.reasons = np.full(graphs, "max_iterations", object)
        self.messages = np.full(graphs, f"stopped at {options.max_iterations} iterations", object)
        self.damping = np.full(graphs, 0.0 if options.method == "gauss-newton" else _FIRST_DAMPING)
        # Graphs whose damped steps have dwindled, so that the next is undamped to see if it is over.
        self.probing = np.zeros(graphs, bool)
        self.last_size = np.full(graphs, np.inf)
        self.secants, self.slow_steps = Secants(), np.zeros(graphs, int)

    def run(self) -> Outcome:
        while self._stop_where_not_finite().any():
            self._iterate(may_move=len(self.history) <= self.options.max_iterations)
        return Outcome(
            self.point,
            self.history,
            self.reasons,
            self.messages,
            self.factorization,
            self.multipliers,
        )

    def _iterate(self, may_move: bool) -> None:
        origin, cost = self.point, self.point.cost
        damping = np.where(self.probing | (not may_move), 0.0, self.damping)
        step, reused = self._propose(damping)
        assert self.factorization
        plain, self.multipliers = step, step.multipliers
        if not self.problem.is_constrained:
            slow = (self.slow_steps >= _CREEPING_STEPS) | (step.size > _SLOW * self.last_size)
            self.slow_steps = (self.slow_steps + 1) * (slow & np.isfinite(self.last_size))
            slow = (self.slow_steps >= _CREEPING_STEPS) & (damping == 0)
            step = self.secants.improve(step, self.factorization.triangle, self.problem.held, slow)
        floor, scatter, feasible = self._precision(step)

        undamped = damping <= self.factorization.least
        small = step.size <= np.maximum(
            (self.tolerance if may_move else self.required) * cost, floor
        )
        small |= np.abs(step.change).max(1, initial=0) <= self.options.step_tolerance
        small &= feasible
        last = self.running & small & undamped
        if not may_move:
            self._stop(last, "converged", "a further step would gain less than the tolerance")
            self.running[:] = False
            return

        moving = self.running & (last | ~small)
        unmeasurable = moving & undamped & (step.predicted <= scatter)
        # Steps that the cost cannot confirm are taken only for a caller or a constraint that needs them.
        on_trust = (
            unmeasurable & (step.size < self.last_size) & (~feasible | (self.tolerance < 1e-13))
        )
        patient = moving & undamped & ~last & ~unmeasurable & (not reused)
        length = self._search(step, moving, patient, last, on_trust * scatter)
        moved, gain = length > 0, step.merit(origin) - step.merit(self.point)

        self._stop(last, "converged", "a further step would gain less than the tolerance")
        settled = unmeasurable & (~moved | ~on_trust & (gain <= 0))
        stuck = self.probing & (gain <= np.maximum(self.tolerance * cost, scatter))
        stuck |= self.damping > _MOST_DAMPING
        self._stop(
            (settled | stuck) & ~feasible,
            "failed",
            "no step brings the constraints closer to being met",
        )
        self._stop(settled, "converged", "the cost has settled to rounding error")
        self._stop_where_stuck(stuck, step, cost, scatter)
        self.probing = self.running & small
        self.last_size = np.where(moved & undamped, step.size, np.inf)
        self.secants.record(step, length, moved & undamped & (step.size < _CLOSE * cost))
        if not reused:
            # A corrected step that failed is followed by a plain one, not by a damped one.
            self._adapt_damping(
                moving & (step.predicted == plain.predicted), length, gain / step.predicted
            )

    def _propose(self, damping: np.ndarray) -> tuple[linear.Step, bool]:
        """The next step, and whether the last factorisation was good enough to give it."""
        problem, point, old, idle = self.problem, self.point, self.factorization, ~self.running
        settled = (self.last_size < _SETTLED * point.cost) & (damping == 0)
        if old and old.solution is None and not problem.is_constrained and (idle | settled).all():
            step = linear.step(problem, point, old)
            if (
                idle | (step.size < np.minimum(_REUSABLE * point.cost, 0.25 * self.last_size))
            ).all():
                return step, True
        self.factorization = linear.factorize(problem, point, damping, self.elimination, old)
        if self.may_switch and (self.running & self.factorization.is_unsure).any():
            # If QR fares no better then J is singular, and Cholesky's damping serves as well.
            by_qr, self.may_switch = linear.factorize(problem, point, damping, "qr"), False
            if (self.factorization.is_unsure & ~by_qr.is_unsure).any():
                self.factorization, self.elimination = by_qr, "qr"
        return linear.step(problem, point, self.factorization), False

    def _precision(self, step: linear.Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cost of rounding the state, how far that scatters the merit, and who is feasible."""
        assert self.factorization and self.point.values is not None
        problem, cost, residuals = self.problem, self.point.cost, self.point.residuals
        rounding = linear.rounding(problem, self.point)
        floor = 0.5 * dot(self.factorization.curvature, rounding**2)
        scatter = (
            8 * (self.epsilon * cost + np.sqrt(cost * floor / max(residuals.shape[1], 1)))
            + 4 * floor
        )
        if step.penalties is None:
            return floor, scatter, np.ones(len(cost), bool)
        blur = 4 * products.times(problem.structure.pattern, np.abs(self.point.values), rounding)
        allowed = np.maximum(self.options.constraint_tolerance, 4 * blur)
        feasible = (np.abs(residuals) <= allowed)[:, problem.hard_rows].all(1)
        return floor, scatter + dot(step.penalties, blur), feasible

    def _search(
        self,
        step: linear.Step,
        moving: np.ndarray,
        patient: np.ndarray,
        last: np.ndarray,
        slack: np.ndarray,
    ) -> np.ndarray:
        """Move by the share of `step` that is returned. The `patient` halve it until it helps."""
        problem, origin, length = self.problem, self.point, moving.astype(float)
        ceiling = step.merit(origin) + slack
        if not problem.is_constrained:
            ceiling = np.minimum(ceiling, self.history[0])
        # The Jacobian at the full step is nearly always needed next, so it comes with the cost.
        jacobian = bool((self.running & ~last).any())
        for attempt in range(_HALVINGS + 2):
            if not length.any():
                return length
            change = np.where(length[:, None] > 0, length[:, None] * step.change, 0.0)
            trial = problem.evaluate(problem.move(origin.state, change), jacobian and attempt == 0)
            due = np.where(
                last | (slack > 0), 0.0, _SUFFICIENT * length * step.predicted.clip(min=0)
            )
            failed = (length > 0) & ~(step.merit(trial) <= ceiling - due)
            if problem.is_constrained and (failed & ~last).any():
                trial = self._back_to_constraints(origin, trial, length, failed)
                failed &= ~(step.merit(trial) <= ceiling - due)
            if not failed.any():
                break
            length[failed] *= np.where(patient & (attempt < _HALVINGS), 0.5, 0.0)[failed]
        if jacobian and trial.values is None:
            trial = problem.evaluate(trial.state, jacobian=True)
        self.point = trial
        self.history.append(trial.cost)
        self.options.report(f"step {len(self.history) - 1}: cost {trial.cost.sum():.9g}")
        return length

    def _back_to_constraints(
        self, origin: Point, trial: Point, length: np.ndarray, which: np.ndarray
    ) -> Point:
        """Undo what the constraints' curvature did, which can make a good step look bad."""
        assert self.factorization
        bent = np.nan_to_num(trial.residuals - (1 - length[:, None]) * origin.residuals)
        change = linear.correction(self.problem, origin, self.factorization, bent)
        state = self.problem.move(trial.state, np.where(which[:, None], change, 0.0))
        return self.problem.evaluate(state, jacobian=False)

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
        diagonal = self.factorization.curvature
        free = (diagonal > 0) & ~self.problem.held
        slope = np.where(free, step.gradient**2 / diagonal, 0.0).sum(1)
        flat = slope <= np.maximum(max(self.tolerance, 1e-6) * cost, 10 * scatter)
        self._stop(stuck & flat, "converged", "no step, damped or not, lowers the cost further")
        self._stop(stuck, "failed", "no step lowers the cost, yet its gradient is not zero")

    def _stop_where_not_finite(self) -> np.ndarray:
        """Returns the graphs that are still running."""
        cost, residuals, values = self.point[1:]
        if values is not None:
            total = cost + residuals.sum(1) + dot(values, values)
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
