"""A whole solve: fix the gauge, find a start, descend, and check that the answer is determined."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..elimination.compiled import one_blas_thread
from ..problem import Problem
from ..variables import State
from . import diagnosis, gauge, outliers, starts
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
    with torch.no_grad(), one_blas_thread(), np.errstate(all="ignore"):
        problem = make_problem()
        given = {kind: values.detach() for kind, values in given.items()}
        with problem.stopwatch("set-up"):
            problem, notes = gauge.fix(problem, given)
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
        notes += diagnosis.check(problem, outcome)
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
    suspects = [~group.trusted & (not group.hard) for group in problem.groups]
    start, weights = outliers.reject(problem, given, suspects, options, initialize)
    rejected = [
        (*group.origin[:, index].tolist(), graph)
        for group, kept in zip(problem.groups, weights, strict=True)
        for graph, index in (kept == 0).nonzero().tolist()
    ]
    return outliers.without_zeros(problem, weights), start, sorted(rejected)


def _no_worse_than_given(
    problem: Problem, outcome: Outcome, given: State, given_cost: np.ndarray, options: Options
) -> Outcome:
    """Where our start led to a higher cost than the caller's values have, descend from those."""
    worse = ~(outcome.point.cost <= given_cost) & np.isfinite(given_cost)
    if not worse.any():
        return outcome
    return descend(problem, starts.mix(worse, given, outcome.point.state), options)
