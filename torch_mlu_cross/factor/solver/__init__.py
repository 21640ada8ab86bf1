"""A whole solve: fix the gauge, find a start, descend, and check that the answer is determined."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ... import autograd
from ..elimination.compiled import one_blas_thread
from ..errors import GraphError
from ..problem import Problem
from ..variables import State
from . import diagnosis, gauge, implicit, outliers, starts
from .descent import Outcome, descend
from .options import Options

__all__ = ["Options", "Solution", "solve"]


class Solution(NamedTuple):
    """`rejected` has, for each such factor, the number of its `add`, its place there and its graph."""

    problem: Problem
    state: State
    outcome: Outcome
    initial_cost: np.ndarray
    notes: list[str]
    rejected: list[tuple[int, int, int]]


def solve(
    make_problem: Callable[[], Problem],
    given: State,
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
        problem = make_problem()
        differentiable = recording and implicit.is_wanted(problem, given)
        options = replace(options, differentiable=differentiable)
        constant = {kind: values.detach().clone() for kind, values in given.items()}
        with torch.no_grad(), one_blas_thread(), np.errstate(all="ignore"):
            with problem.stopwatch("set-up"):
                gauged, notes = gauge.fix(problem, constant)
            solution = _solve(gauged, notes, constant, options, initialize, robust)
            if gauge.rests_on_a_trial(gauged):
                # A factor that is idle at the guess, such as a wall, can anchor the solution.
                checked, notes = gauge.fix(problem, constant, solution.state)
                if checked.held.sum() < gauged.held.sum():
                    solution = _solve(checked, notes, constant, options, initialize, robust)
        if not differentiable:
            return solution
        with problem.stopwatch("recording the gradient"):
            return solution._replace(
                state=implicit.attach(solution.problem, solution.outcome, given)
            )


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
            _ = problem.structure.analysis
    diagnosis.require_enough_rows(problem, given)

    start = given
    rejected: list[tuple[int, int, int]] = []
    if robust:
        with problem.stopwatch("outliers"):
            problem, start, rejected = _reject(problem, given, options, initialize)
    elif initialize:
        with problem.stopwatch("initialisation"):
            start = _start(problem, given, options)
    outcome = descend(problem, start, options)

    initial_cost = outcome.history[0]
    if start is not given:
        initial_cost = problem.evaluate(given, jacobian=False).cost
        outcome = _no_worse_than_given(problem, outcome, given, initial_cost, options)
    unsure = diagnosis.check(problem, outcome)
    by_qr = outcome.factorization is not None and outcome.factorization.solution is not None
    outcome.reasons[unsure] = "failed"
    outcome.messages[unsure] = (
        f"the problem is too badly conditioned for {'QR' if by_qr else 'Cholesky'}"
    )
    if by_qr and options.elimination is None:
        notes.append("went on by QR, as the normal equations were too badly conditioned")
    notes += diagnosis.scene_notes(problem, outcome.point.state)
    if problem.is_opaque and not problem.is_constrained and outcome.point.values is None:
        # For a covariance. By the time one is asked for, a user's closure may have moved on.
        outcome = outcome._replace(point=problem.evaluate(outcome.point.state, jacobian=True))
    return Solution(problem, outcome.point.state, outcome, initial_cost, notes, rejected)


def _start(problem: Problem, given: State, options: Options) -> State:
    start = starts.from_measurements(problem, given, options)
    # A loss says that some edges are false, and those mislead the linear problems.
    suspects = [~g.trusted & bool(g.loss and g.model in starts.UNDERSTOOD) for g in problem.groups]
    if any(mask.any() for mask in suspects):
        cleared, _ = outliers.reject(problem, given, suspects, options, initialize=True)
        return starts.best(problem, [start, cleared])
    return start


def _reject(
    problem: Problem, given: State, options: Options, initialize: bool
) -> tuple[Problem, State, list[tuple[int, int, int]]]:
    """The problem without its false factors, a start for it, and those factors."""
    # An obstacle or a limit is no measurement, and cannot be false.
    suspects = [~g.trusted & (not g.hard and not g.model.check) for g in problem.groups]
    start, weights = outliers.reject(problem, given, suspects, options, initialize)
    rejected = [
        (*group.origin[:, index].tolist(), graph)
        for group, kept in zip(problem.groups, weights, strict=True)
        for graph, index in (kept == 0).nonzero().tolist()
    ]
    with torch.enable_grad():
        return outliers.without_zeros(problem, weights), start, sorted(rejected)


def _no_worse_than_given(
    problem: Problem, outcome: Outcome, given: State, given_cost: np.ndarray, options: Options
) -> Outcome:
    """Where our start led to a higher cost than the caller's values have, descend from those."""
    worse = ~(outcome.point.cost <= given_cost) & np.isfinite(given_cost)
    if not worse.any() or problem.is_constrained:
        return outcome
    return descend(problem, starts.mix(worse, given, outcome.point.state), options)
