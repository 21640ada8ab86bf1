"""A plan's constraints as penalties, whose rough minimum is a start for the hard problem.

Far from a solution the linearised obstacles and goals contradict each other. A constrained step then
takes many eliminations and may lead anywhere, where a penalty's takes one and only yields.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..model.repeated import Repeated
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..solver.descent import descend
from ..solver.options import Options

_ITERATIONS, _TOLERANCE = 40, 1e-3


def rough(options: Options) -> Options:
    return replace(Options.rough(_ITERATIONS, _TOLERANCE), deadline=options.deadline)


def start_of_plan(problem: Problem, given: State, options: Options) -> State:
    """`given` itself, unless it is for a plan among obstacles that has constraints."""
    is_plan = problem.is_constrained and any(b.model.clearance for b in problem.batches)
    if not (is_plan and options.max_iterations):
        return given
    return descend(softened(problem, given), given, rough(options)).state


def softened(problem: Problem, state: State) -> Problem:
    """At `state` a row of each penalty is as stiff as the cost is in an average unknown.

    So the weights follow the units, the time step and the scale of the cost.
    """
    if not problem.is_constrained:
        return problem
    jacobian = problem.evaluate(state, jacobian=True).jacobian
    assert jacobian is not None
    entries = [end for _, _, end in problem.structure.batch_starts[1:-1]]
    squares = [np.einsum("gi,gi->g", own, own) for own in np.split(jacobian, entries, 1)]
    pairs = list(zip(problem.batches, squares, strict=True))
    of_cost = sum(own for batch, own in pairs if batch.model.is_measurement and not batch.hard)
    stiffness = _or_one(of_cost / problem.held.shape[1])
    batches = [
        _penalty(batch, np.sqrt(stiffness / _or_one(own / (len(batch) * batch.size))), problem)
        if batch.hard
        else batch
        for batch, own in pairs
    ]
    return replace(problem, batches=batches).subset([np.ones(len(b), bool) for b in batches])


def _penalty(batch: FactorBatch, weights: np.ndarray, problem: Problem) -> FactorBatch:
    model, data, form = batch.model, batch.data, problem.form
    if batch.bounds and isinstance(model.residual, Repeated):
        rows = model.residual.hinged()
        model = replace(model, residual=rows, linearize=rows.linearize)
    elif batch.bounds:
        model = replace(model, residual=_Outside(model.residual), linearize=None)
        data += batch.bounds
    # A limit with no margin is passed a little, and the hard problem will mend that.
    model = replace(model, excess=None, affine=False)
    whitener = torch.from_numpy(weights).to(form.device, form.dtype)[None, :, None]
    whitener = whitener.expand(-1, form.graphs, len(batch))
    return replace(batch, model=model, data=data, whitener=whitener, hard=False, bounds=())


@dataclass(frozen=True)
class _Outside:
    """By how much a residual is outside its bounds, which are the last two data."""

    residual: Callable[..., Tensor]

    def __call__(self, *arguments: Tensor) -> Tensor:
        *own, lower, upper = arguments
        value = self.residual(*own)
        return (value - upper).relu() - (lower - value).relu()


def _or_one(value: np.ndarray | float) -> np.ndarray:
    return np.atleast_1d(np.where((value > 0) & np.isfinite(value), value, 1.0))
