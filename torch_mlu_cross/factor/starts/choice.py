"""Chooses among states, for each connected part of each graph."""

import numpy as np
import torch

from ..model.table import State
from ..problem.problem import Problem


def best(problem: Problem, states: list[State]) -> State:
    """For each part, the state of least cost."""
    chosen = states[0]
    if len(states) > 1:
        totals = [problem.cost_by_part(problem.evaluate(x, jacobian=False)) for x in states]
        choice = np.nan_to_num(totals, nan=np.inf).argmin(0)
        for number, state in enumerate(states[1:], 1):
            chosen = mix(problem, choice == number, state, chosen)
    return chosen


def mix(problem: Problem, which: np.ndarray, these: State, others: State) -> State:
    """`these` where a (graphs, parts) or (graphs, 1) mask says so, and `others` for the rest."""
    scalars = which if which.shape[1] == 1 else problem.parts.columns.spread(which)
    scalars = np.broadcast_to(scalars, problem.held.shape).copy()
    masks = problem.structure.columns.split(torch.from_numpy(scalars).to(problem.form.device))
    return {space: torch.where(masks[space][0], x, others[space]) for space, x in these.items()}
