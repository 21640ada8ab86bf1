"""Values to start from, worked out from the measurements, and the search for false measurements."""

import numpy as np
import torch

from ..model.table import State
from ..problem.problem import Problem
from ..solver.options import Options
from . import choice, doubts, geometric, outliers, penalties, rivals, surprises


def find(problem: Problem, given: State, options: Options) -> State:
    """The best start on offer, or else `given` itself."""
    start = geometric.from_measurements(problem, given)
    # A loss says that some edges are false, and those mislead the linear problems.
    suspects = [~b.trusted & bool(b.loss and geometric.understands(b)) for b in problem.batches]
    if any(mask.any() for mask in suspects):
        search = outliers.Search(problem, np.concatenate(suspects), options)
        search.run(given, initialize=True)
        return choice.best(problem, [start, search.state])
    return penalties.start_of_plan(problem, start, options)


def without_false(
    problem: Problem, given: State, options: Options, initialize: bool
) -> tuple[Problem, State, list[tuple[int, int, int]], list[str]]:
    """The problem without its false factors, a start, each one's origin and graph, and notes."""
    suspects = [~b.trusted & (b.model.is_measurement and not b.hard) for b in problem.batches]
    if not any(mask.any() for mask in suspects):
        return problem, find(problem, given, options) if initialize else given, [], []
    search = outliers.Search(problem, np.concatenate(suspects), options)
    search.run(given, initialize)
    notes = doubts.notes(search, rivals.challenge(search))
    adds, places = np.concatenate([batch.origin for batch in problem.batches], 1).tolist()
    rejected = [(adds[k], places[k], graph) for graph, k in np.argwhere(~search.kept).tolist()]
    with torch.enable_grad():
        cleared = surprises.only(surprises.weighted(problem, search.kept), np.any(search.kept, 0))
    return cleared, search.state, sorted(rejected), notes
