"""Hands a problem to the loop for its kind."""

from ..errors import GraphError
from ..model.table import State
from ..problem.problem import Problem
from .options import Options
from .outcome import Outcome
from .unconstrained import descent as unconstrained


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    if not problem.is_constrained:
        return unconstrained.descend(problem, start, options)
    if any(batch.bounds for batch in problem.batches):
        raise GraphError("constraints with lower or upper cannot be solved yet")
    # Most programs never need it, and importing compiled code takes a while.
    from . import constrained

    return constrained.descend(problem, start, options)
