"""Gauss-Newton and Levenberg-Marquardt as one loop.

Gauss-Newton tries the full step, then shorter ones, and damps only if those fail: on badly
conditioned graphs damping stalls. From a poor guess, though, a long step can land in a worse basin,
so a `wary` descent turns to damping at the first that is not as predicted.

A damped step is small wherever the damping is large, so convergence is only ever declared on an
undamped one. With constraints it is the same loop, on steps that keep to their linearisation and on
a merit that prices their violation.
"""

from typing import NamedTuple

import numpy as np

from ...model.table import State
from ...problem.problem import Problem
from ..linear import LinearSolver
from ..options import Options
from ..outcome import Outcome
from ..step import Step
from .proposals import Proposals
from .rounding import Resolution, Rounding
from .step_control import POOR_LENGTH, SHORTEST, DampingSchedule, Move, Search, line_search
from .stopping import Stopping

# A step too small for the cost to confirm is trusted if it predicts under this share of the last.
_CONTRACTION = 0.9
# A minimum is far off while a step expects to remove this share of the cost.
_FAR = 0.5
# The last step's gain is usually this far below the tolerance.
_OVERSHOOT = 1e-2
_BELOW_TOLERANCE = "a further step would gain less than the tolerance"


class _Proposal(NamedTuple):
    """A step, and for each part what holds of it before it is tried."""

    step: Step
    solver: LinearSolver
    resolution: Resolution
    cost: np.ndarray
    undamped: np.ndarray
    # L-BFGS has not changed it, and its factorisation is new. Only then does it speak of damping.
    plain: np.ndarray
    feasible: np.ndarray
    negligible: np.ndarray


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    return _Descent(problem, start, options).run()


class _Descent:
    def __init__(self, problem: Problem, start: State, options: Options) -> None:
        self.problem, self.options = problem, options
        self.here = problem.evaluate(start, jacobian=True)
        self.history = [self.here.cost]
        # Rounding must not take the cost above the start's. Constraints may.
        start_cost = problem.cost_by_part(self.here)
        self.ceiling = start_cost + (np.inf if problem.is_constrained else 0.0)
        self.multipliers: np.ndarray | None = None
        self.rounding: Rounding | None = None

        shape = (problem.form.graphs, problem.parts.number)
        self.stopping = Stopping(problem, options)
        self.proposals = Proposals(problem, options.elimination)
        self.damping = DampingSchedule(shape, options.method == "levenberg-marquardt")
        # Parts whose damped steps have dwindled, so that the next is undamped to see if it is over.
        self.probing = np.zeros(shape, bool)
        self.wary = options.wary & (self.damping.values == 0)
        # Of the last step, where that was undamped and was taken.
        self.last_decrement = self.last_predicted = np.full(shape, np.inf)

    def run(self) -> Outcome:
        while self._is_running():
            if len(self.history) > self.options.max_iterations:
                self._check_without_moving()
                break
            self._iterate()
        verdicts, solver = self.stopping.verdicts(), self.proposals.solver
        return Outcome(self.here, self.history, *verdicts, solver, self.rounding, self.multipliers)  # type: ignore[arg-type]

    def _is_running(self) -> bool:
        if self.stopping.running.any():
            if self.here.jacobian is None:
                self.here = self.problem.evaluate(self.here.state, jacobian=True)
            self.stopping.require_finite(self.here)
        return bool(self.stopping.running.any())

    def _iterate(self) -> None:
        proposal = self._propose(self.damping.values * ~self.probing, self.options.target)
        move = self._search(proposal)
        self._stop_where_over(proposal, move)
        self._learn(proposal, move)
        self._advance(move)

    def _check_without_moving(self) -> None:
        proposal = self._propose(0 * self.damping.values, self.options.required)
        self.stopping.stop(proposal.negligible & proposal.undamped, "converged", _BELOW_TOLERANCE)

    def _propose(self, damping: np.ndarray, tolerance: float) -> _Proposal:
        problem, here, stopping = self.problem, self.here, self.stopping
        last_decrement = np.where(damping == 0, self.last_decrement, np.inf)
        step = self.proposals.next(here, damping, stopping.running, last_decrement)
        solver, predicted, self.multipliers = (
            self.proposals.solver,
            step.predicted,
            step.multipliers,
        )
        assert solver
        plain = (step.predicted == predicted) & (not self.proposals.reused)
        rounding = self.rounding = Rounding(problem, here, self.rounding)
        resolution = Resolution(rounding, step, solver.curvature)
        step, feasible = resolution.step, stopping.is_feasible(rounding)
        return _Proposal(
            step,
            solver,
            resolution,
            cost=problem.cost_by_part(here),
            undamped=damping <= solver.forced_damping,
            plain=plain,
            feasible=feasible,
            negligible=feasible & stopping.is_negligible(step, rounding, tolerance),
        )

    def _search(self, proposal: _Proposal) -> Move:
        undamped, negligible = proposal.undamped, proposal.negligible
        step, resolution = proposal.step, proposal.resolution
        # A negligible step is taken unconfirmed only for a tolerance that reaches down to rounding.
        wanted = ~negligible | (
            _OVERSHOOT * self.options.target * proposal.cost < resolution.of_cost
        )
        # A probe may be the last step, so it must not break constraints for no gain.
        wanted &= ~(self.probing & proposal.feasible & self.problem.is_constrained)
        demanding = self.wary & (step.decrement > _FAR * proposal.cost)
        is_whole = negligible | demanding | self.proposals.reused
        # Half a step leaves half of a violation, where more damping would leave none.
        is_whole |= ~undamped & self.problem.is_constrained
        search = Search(
            moving=self.stopping.running & (undamped | ~negligible),
            final=negligible & undamped,
            demanding=demanding,
            shortest=np.where(is_whole, 1.0, np.where(undamped, SHORTEST, POOR_LENGTH)),
            trusted=wanted & (step.predicted < _CONTRACTION * self.last_predicted),
            ceiling=self.ceiling,
        )
        return line_search(proposal.solver, resolution, search)

    def _stop_where_over(self, proposal: _Proposal, move: Move) -> None:
        stopping, stayed = self.stopping, move.length == 0
        stopping.stop(proposal.negligible & proposal.undamped, "converged", _BELOW_TOLERANCE)
        settled = move.unconfirmed & stayed & proposal.undamped & (not self.proposals.reused)
        stuck = (self.probing & stayed) | self.damping.is_exhausted
        unmet = (settled | stuck) & ~proposal.feasible
        if unmet.any():
            # If the linearised constraints can be met, a well damped step may yet do only that.
            mended = stopping.is_feasible(proposal.resolution.rounding, proposal.step)
            unmet &= ~mended | self.damping.is_exhausted
        stopping.stop(unmet, "failed", "no step brings the constraints closer to being met")
        settled, stuck = settled & proposal.feasible, stuck & proposal.feasible
        stopping.stop(settled, "converged", "the cost has settled to rounding error")

        stalled = self.probing & (move.gain.value <= self.options.target * proposal.cost)
        if ((stuck | stalled) & stopping.running).any():
            step, solver, rounding = proposal.step, proposal.solver, proposal.resolution.rounding
            flat = proposal.feasible & stopping.is_flat(step, rounding, solver.curvature)
            message = "no step, damped or not, lowers the cost further"
            stopping.stop((stuck | stalled) & flat, "converged", message)
            stopping.stop(stuck, "failed", "no step lowers the cost, yet its gradient is not zero")

    def _learn(self, proposal: _Proposal, move: Move) -> None:
        step, taken = proposal.step, move.length * proposal.undamped
        dwindled = proposal.negligible | (move.unconfirmed & ~proposal.undamped)
        self.probing = self.stopping.running & dwindled
        self.last_decrement = np.where(taken > 0, step.decrement, np.inf)
        self.last_predicted = np.where(taken > 0, step.predicted, np.inf)
        self.damping.adapt(
            self.stopping.running & proposal.plain & ~proposal.negligible, move, step
        )
        self.wary &= self.damping.values == 0

    def _advance(self, move: Move) -> None:
        if move.length.any():
            self.here = move.evaluation
            self.history.append(self.here.cost)
            self.options.report(f"step {len(self.history) - 1}: cost {self.history[-1].sum():.9g}")
