"""Values to start from, worked out from the measurements, and the search for false measurements."""

import torch

from ..model.table import State
from ..problem.problem import Problem
from ..solver.options import Options
from . import choice, geometric, outliers


def find(problem: Problem, given: State, options: Options) -> State:
    """The best start on offer, or else `given` itself."""
    start = geometric.from_measurements(problem, given, options)
    # A loss says that some edges are false, and those mislead the linear problems.
    suspects = [~b.trusted & bool(b.loss and geometric.understands(b)) for b in problem.batches]
    if any(mask.any() for mask in suspects):
        cleared, _ = outliers.reject(problem, given, suspects, options, initialize=True)
        return choice.best(problem, [start, cleared])
    return start


def without_false(
    problem: Problem, given: State, options: Options, initialize: bool
) -> tuple[Problem, State, list[tuple[int, int, int]], list[str]]:
    """The problem without its false factors, a start, each one's origin and graph, and notes."""
    suspects = [~b.trusted & (b.model.is_measurement and not b.hard) for b in problem.batches]
    start, weights = outliers.reject(problem, given, suspects, options, initialize)
    rejected = [
        (*batch.origin[:, index].tolist(), graph)
        for batch, kept in zip(problem.batches, weights, strict=True)
        for graph, index in (kept == 0).nonzero().tolist()
    ]
    with torch.enable_grad():
        return outliers.without_zeros(problem, weights), start, sorted(rejected), []
