"""A whole solve: fix the gauge, find a start, descend, and check that the answer is determined."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from .. import autograd
from . import starts
from .errors import GraphError
from .model.table import State
from .model.values import Snapshot
from .problem.contents import Contents
from .problem.problem import Problem
from .solver import diagnosis, gauge, implicit, linear
from .solver.descent import Outcome, descend
from .solver.options import Options
from .sparse.compiled import one_blas_thread
from .starts.choice import mix


class Solution(NamedTuple):
    """`rejected` has, for each such factor, the number of its `add`, its place there and its graph."""

    problem: Problem
    state: State
    outcome: Outcome
    initial_cost: np.ndarray
    notes: list[str]
    rejected: list[tuple[int, int, int]]


def solve(
    contents: Contents,
    start: Snapshot | None,
    options: Options,
    initialize: bool,
    robust: bool,
) -> Solution:
    if autograd.is_transforming():
        raise GraphError(
            "a solve is differentiated by backward(), and cannot run in forward mode or under "
            "torch.func; for many graphs at once, use Graph(batch=...)"
        )
    recording = torch.is_grad_enabled()
    # Autograd makes the Jacobians of custom factors, and inference mode would switch it off.
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        problem, given = contents.problem(), contents.start(start)
        differentiable = recording and implicit.is_wanted(problem, given)
        options = replace(options, differentiable=differentiable)
        constant = {space: values.detach().clone() for space, values in given.items()}
        with torch.no_grad(), one_blas_thread(), np.errstate(all="ignore"):
            with problem.stopwatch("set-up"):
                gauged, notes = gauge.fix(problem, constant)
            solution = _solve(gauged, notes, constant, options, initialize, robust)
            if gauge.rests_on_a_trial(gauged, problem):
                # A factor that is idle at the guess, such as a wall, can anchor the solution.
                checked, notes = gauge.fix(problem, constant, solution.state)
                if checked.held.sum() < gauged.held.sum():
                    solution = _solve(checked, notes, constant, options, initialize, robust)
        if not differentiable:
            return solution
        with problem.stopwatch("recording the gradient"):
            state = implicit.attach(solution.problem, solution.outcome, given, problem.held)
        return solution._replace(state=state)


def _solve(
    problem: Problem,
    notes: list[str],
    given: State,
    options: Options,
    initialize: bool,
    robust: bool,
) -> Solution:
    if not robust:
        with problem.stopwatch("ordering and analysis"):
            _ = problem.analysis, problem.parts
    diagnosis.require_enough_rows(problem, given)

    start = given
    rejected: list[tuple[int, int, int]] = []
    if robust:
        with problem.stopwatch("outliers"):
            found = starts.without_false(problem, given, options, initialize)
        problem, start, rejected, remarks = found
        notes += remarks
    elif initialize:
        with problem.stopwatch("initialisation"):
            start = starts.find(problem, given, options)
    outcome = descend(problem, start, options)

    initial_cost = outcome.history[0]
    if start is not given:
        initial_cost = problem.evaluate(given, jacobian=False).cost
        outcome = _no_worse_than_given(problem, outcome, given, initial_cost, options)
    diagnosis.check(problem, outcome)
    if isinstance(outcome.solver, linear.QR) and options.elimination is None:
        notes.append("went on by QR, as the normal equations were too badly conditioned")
    notes += diagnosis.scene_notes(problem, outcome.state)
    if problem.is_opaque and not problem.is_constrained and outcome.evaluation.jacobian is None:
        # For a covariance. By the time one is asked for, a user's closure may have moved on.
        outcome = outcome._replace(evaluation=problem.evaluate(outcome.state, jacobian=True))
    return Solution(problem, outcome.state, outcome, initial_cost, notes, rejected)


def _no_worse_than_given(
    problem: Problem, outcome: Outcome, given: State, given_cost: np.ndarray, options: Options
) -> Outcome:
    """Where our start led to a higher cost than the caller's values have, descend from those."""
    worse = ~(outcome.evaluation.cost <= given_cost) & np.isfinite(given_cost)
    if not worse.any() or problem.is_constrained:
        return outcome
    return descend(problem, mix(problem, worse[:, None], given, outcome.state), options)
