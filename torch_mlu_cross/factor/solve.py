"""A whole solve: fix the gauge, find a start, descend, and check that the answer is determined."""

from typing import NamedTuple

import numpy as np
import torch

from .. import autograd
from . import starts
from .copies import changed
from .errors import GraphError, UnderconstrainedError
from .model.feed import Format
from .model.table import State
from .model.values import Snapshot
from .problem.contents import Contents
from .problem.problem import Problem
from .solver import diagnosis, digits, fit, gauge, implicit, linear, selection, unrolled
from .solver.descent import Outcome, descend
from .solver.options import Options
from .solver.safety import Safety
from .solver.scene_notes import scene_notes
from .starts.choice import mix
from .starts.detours import past_collisions
from .starts.geometric import understands
from .starts.restarts import past_doubt


class Solution(NamedTuple):
    """
    Attributes:
        state: the outcome's, in the result's `dtype` and with its gradient.
        rejected: for each such factor, the number of its `add`, its place there and its graph.
        constraints_met: for each graph.
        path: under `unroll`, the start and the steps from it, until their gradient is recorded.
        safety: None unless it is a plan with obstacles or limits.
    """

    problem: Problem
    state: State
    dtype: torch.dtype
    outcome: Outcome
    initial_cost: np.ndarray
    constraints_met: np.ndarray
    notes: list[str]
    rejected: list[tuple[int, int, int]]
    path: tuple[State, list[unrolled.Taken]] | None = None
    safety: Safety | None = None


def solve(contents: Contents, start: Snapshot | None, options: Options) -> Solution:
    if autograd.is_transforming():
        raise GraphError(
            "a solve is differentiated by backward(), and cannot run in forward mode or under "
            "torch.func; for many graphs at once, use Graph(batch=...)"
        )
    recording = torch.is_grad_enabled()
    # Autograd makes the Jacobians of custom factors, and inference mode would switch it off.
    with torch.inference_mode(False), torch.set_grad_enabled(recording), np.errstate(all="ignore"):
        attempt = _Attempt(contents, contents.working_format(start), start, options)
        solution = attempt.run_with_enough_digits()
        state = solution.state
        if attempt.options.differentiable:
            with solution.problem.stopwatch("recording the gradient"):
                state = attempt.with_gradient(solution)
        if solution.dtype != solution.problem.form.dtype:
            state = {space: x.to(solution.dtype) for space, x in state.items()}
        return solution if state is solution.state else solution._replace(state=state, path=None)


class _Attempt:
    """The graph as it is now, in the format in which it is solved."""

    def __init__(
        self, contents: Contents, form: Format, start: Snapshot | None, options: Options
    ) -> None:
        self._contents, self._start = contents, start
        self.problem, self.given = contents.problem(form), contents.start(start, form)
        wanted = torch.is_grad_enabled() and implicit.is_wanted(self.problem, self.given)
        self.options = changed(options, differentiable=True) if wanted else options

    def run_with_enough_digits(self) -> Solution:
        """A float32 solve that is short of digits is done again in float64, if that can be."""
        if self.problem.form.dtype == torch.float64:
            return self._narrowed(self._run())
        try:
            solution = self._run()
        except UnderconstrainedError:
            # Rounding may have put distinct points in one place.
            if not self._widen():
                raise
            return self._narrowed(self._run())
        coarse = digits.too_coarse_for(solution.problem, solution.outcome)
        if (coarse or digits.is_ill_conditioned(solution.outcome)) and self._widen():
            return self._narrowed(self._run())
        if not coarse and self._contents.store.needs_float64:
            solution.notes.append("float32 has rounded some of the data by over 0.01; use float64")
        elif coarse:
            solution.notes.append(
                f"float32 may be too coarse for the noise of {coarse}; use float64"
            )
        return solution

    def with_gradient(self, solution: Solution) -> State:
        problem, outcome, fixed = solution.problem, solution.outcome, self.problem.held
        if solution.path is None:
            return implicit.attach(problem, outcome, self.given, fixed)
        start, steps = self.given, solution.path[1]
        if self.options.initialize or self.options.robust:
            start = implicit.with_inputs(problem, solution.path[0], self.given, fixed)
        return unrolled.attach(problem, outcome, start, steps)

    def _widen(self) -> bool:
        if self._contents.precision.is_chosen:
            return False
        try:
            form = self.problem.form._replace(dtype=torch.float64)
            wide = _Attempt(self._contents, form, self._start, self.options)
            with torch.no_grad():
                wide.problem.evaluate(wide.given, jacobian=False)
        except (RuntimeError, TypeError):  # A float32 network, device or back end refuses.
            return False
        self.problem, self.given = wide.problem, wide.given
        return True

    def _narrowed(self, solution: Solution) -> Solution:
        """A graph of float32 tensors gets a float32 result, unless that loses what matters."""
        if self._contents.precision.format().dtype == torch.float32:
            with torch.no_grad():
                if digits.fits_in_float32(solution.problem, solution.outcome):
                    return solution._replace(dtype=torch.float32)
        return solution

    def _run(self) -> Solution:
        problem, given = self.problem, self.given
        # The graph may keep its guess for the next solve, so the starts get a copy.
        if self.options.initialize or self.options.robust or self.options.differentiable:
            given = {space: values.detach().clone() for space, values in given.items()}
        with torch.no_grad():
            with problem.stopwatch("set-up"):
                gauged, notes = gauge.fix(problem, given)
            solution = _solve(gauged, notes, given, self.options)
            if gauge.rests_on_a_trial(gauged, problem):
                # A factor that is idle at the guess, such as a wall, can anchor the solution.
                checked, notes = gauge.fix(problem, given, solution.state)
                if checked.held.sum() < gauged.held.sum():
                    return _solve(checked, notes, given, self.options)
        return solution


def _solve(problem: Problem, notes: list[str], given: State, options: Options) -> Solution:
    with problem.stopwatch("ordering and analysis"):
        if selection.method_for(problem, options) in linear.BY_NAME.values() and not options.robust:
            _ = problem.analysis
        _ = problem.parts
    diagnosis.require_enough_rows(problem, given)

    start = given
    rejected: list[tuple[int, int, int]] = []
    if options.robust:
        with problem.stopwatch("outliers"):
            found = starts.without_false(problem, given, options, options.initialize)
        problem, start, rejected, remarks = found
        notes += remarks
    elif options.initialize:
        with problem.stopwatch("initialisation"):
            start = starts.find(problem, given, options)
    # A pose graph is better served by whole steps, and one step is to be Gauss-Newton's own.
    is_general = fit.is_estimation(problem) and not all(map(understands, problem.batches))
    if is_general and options.max_iterations > 1:
        options = changed(options, wary=True)
    path = None
    if options.unroll:
        outcome, steps = unrolled.take_steps(problem, start, options)
        path = start, steps
    else:
        outcome = descend(problem, start, options)

    initial_cost = outcome.history[0] if outcome.start_cost is None else outcome.start_cost
    if options.initialize and not (options.robust or path) and options.max_iterations:
        outcome = past_doubt(problem, given, start, outcome, options)
    if start is not given:
        initial_cost = problem.evaluate(given, jacobian=False).cost
        if not path:
            outcome = _no_worse_than_given(problem, outcome, given, initial_cost, options)
    safety = Safety.of(problem, outcome)
    if safety and options.initialize and options.max_iterations and not path:
        outcome, safety = past_collisions(problem, outcome, safety, options, notes)
    notes += sorted(safety.notes) if safety else []
    diagnosis.check(problem, outcome)
    if isinstance(outcome.solver, linear.QR) and options.elimination is None:
        notes.append("went on by QR, as the normal equations were too badly conditioned")
    notes += scene_notes(problem, outcome.evaluation)
    if problem.is_opaque and outcome.evaluation.jacobian is None:
        # For a covariance. By the time one is asked for, a user's closure may have moved on.
        outcome = outcome._replace(evaluation=problem.evaluate(outcome.state, jacobian=True))
    met = np.ones(problem.form.graphs, bool) if outcome.met is None else outcome.met
    dtype = problem.form.dtype
    return Solution(
        problem,
        outcome.state,
        dtype,
        outcome,
        initial_cost,
        met,
        notes,
        rejected,
        path,
        safety,
    )


def _no_worse_than_given(
    problem: Problem, outcome: Outcome, given: State, given_cost: np.ndarray, options: Options
) -> Outcome:
    """Where our start led to a higher cost than the caller's values have, descend from those."""
    worse = ~(outcome.evaluation.cost <= given_cost) & np.isfinite(given_cost)
    if not worse.any() or problem.is_constrained:
        return outcome
    return descend(problem, mix(problem, worse[:, None], given, outcome.state), options)
