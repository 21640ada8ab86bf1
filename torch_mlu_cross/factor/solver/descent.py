"""Hands a problem to the loop for its kind."""

from ..model.table import State
from ..problem.problem import Problem
from .options import Options
from .outcome import Outcome
from .unconstrained import descent as unconstrained


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    if not problem.is_constrained:
        return unconstrained.descend(problem, start, options)
    # Most programs never need it, and importing compiled code takes a while.
    from .constrained import descent as constrained

    return constrained.descend(problem, start, options)
