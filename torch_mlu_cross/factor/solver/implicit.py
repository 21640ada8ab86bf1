"""Gradients of a solution, by the implicit function theorem.

At a solution the Lagrangian's gradient and the constraints are zero, whatever the data. If a change
in the data makes them F instead, the solution moves by minus the inverse of the KKT matrix times F.
So that linear solve is differentiated by hand, and F by compiled code or, for the batches that have
none, by computing it once with autograd recording.

The gradient is J'f, for the forces f on the rows. It is recorded as J' with f held constant, and f.
Autograd would otherwise find f's share as J times the adjoint step, which on a loosely held graph
is a small difference of huge numbers.
"""

import contextlib
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.expressions import NotCompilable
from ..errors import GraphError
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.compiled_batch import compiled
from ..problem.problem import Problem
from .hessians import row_weights, split_multipliers
from .outcome import Outcome
from .sensitivity import Sensitivity


def is_wanted(problem: Problem, given: State) -> bool:
    """Whether the solution depends on any tensor that requires a gradient."""
    tensors = (x for batch in problem.batches for x in (*batch.bounds, *_sources(batch, given)))
    return any(x.requires_grad for x in itertools.chain(given.values(), tensors))


def _sources(batch: FactorBatch, state: State) -> list[Tensor]:
    """Tensors that require a gradient if anything does that the batch reads, beside the state."""
    # One that has a known `outside` reaches no tensor that requires a gradient.
    if not batch.is_opaque or batch.outside:
        return [x for x in (*batch.data, batch.whitener) if x is not None]
    with contextlib.suppress(NotCompilable):
        return compiled(batch, state).constants
    # Only a call shows what its closures hold.
    few = batch.select(np.arange(len(batch)) == 0)
    return [few.costs(few.residuals([x.detach() for x in few.gather(state)]))]


def attach(problem: Problem, outcome: Outcome, given: State, fixed: np.ndarray) -> State:
    """The solved state, with the same values, as a differentiable function of the data.

    `fixed` marks the scalar columns that the user has fixed in variables that are otherwise free.
    """
    columns = problem.structure.columns
    state = with_inputs(problem, outcome.state, given, fixed)
    multipliers = split_multipliers(problem, outcome.multipliers)
    gradient, rows = _conditions(problem, state, multipliers)
    if any(x.requires_grad for batch in problem.batches for x in batch.bounds):
        rows = rows - _active_bounds(problem, outcome)
    sensitivity = Sensitivity(problem, outcome, multipliers)
    shift = columns.split(_Solve.apply(gradient, rows, sensitivity))
    shifted = {space: space.perturbed(values, shift[space]) for space, values in state.items()}
    return {space: outcome.state[space] + (x - x.detach()) for space, x in shifted.items()}


def _active_bounds(problem: Problem, outcome: Outcome) -> Tensor:
    """(graphs, rows): the bound at which each row is held, or 0. The others move nothing."""
    form, found = problem.form, []
    for batch, sides in zip(
        problem.batches, split_multipliers(problem, outcome.active), strict=True
    ):
        own = torch.zeros(batch.size, form.graphs, len(batch), dtype=form.dtype, device=form.device)
        if batch.bounds and sides is not None:
            lower, upper = batch.bounds
            own = torch.where(sides > 0, upper, torch.where(sides < 0, lower, own))
        found.append(own.permute(1, 2, 0).flatten(1))
    return torch.cat(found, 1)


def with_inputs(problem: Problem, solved: State, given: State, fixed: np.ndarray) -> State:
    """What was not solved for is an input, like the data."""
    if not any(values.requires_grad for values in given.values()):
        return solved
    still, entries = (
        problem.structure.columns.split(torch.from_numpy(mask).to(problem.form.device))
        for mask in (problem.still, fixed)
    )
    state = {}
    for space, values in solved.items():
        stays = still[space].all(0)
        if space.size == space.tangent_size:
            stays = stays | entries[space]
        state[space] = torch.where(stays, given[space], values)
    return state


def _conditions(
    problem: Problem, state: State, multipliers: list[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """F in two parts: J' times constant forces, and each row's force or violation.

    Only their derivatives are used.
    """
    columns, form = problem.structure.columns, problem.form
    shape = (form.graphs, int(columns.starts[-1]))
    steps = torch.zeros(shape, dtype=form.dtype, device=form.device, requires_grad=True)
    gradient, rows = steps.detach(), [steps[:, :0].detach()]
    moved: State = {}
    works = []
    for (batch, own), multiplier in zip(problem.with_columns(), multipliers, strict=True):
        try:
            starts = columns.starts[own.T]
            share, forces = compiled(batch, state).conditions(state, multiplier, starts, shape[1])
            gradient = gradient + share
        except NotCompilable:
            moved = moved or {s: s.perturbed(state[s], x) for s, x in columns.split(steps).items()}
            work, forces = _work_and_forces(batch, moved, multiplier)
            works.append(work)
        rows.append(forces)
    if works:
        total = sum(works, steps.sum() * 0)
        gradient = gradient + torch.autograd.grad(total, steps, create_graph=True)[0]
    return gradient, torch.cat(rows, 1)


def _work_and_forces(
    batch: FactorBatch, state: State, multiplier: Tensor | None
) -> tuple[Tensor, Tensor]:
    residuals = batch.residuals(batch.gather(state))
    force, own = multiplier, residuals
    if force is None:
        (force,) = torch.autograd.grad(batch.costs(residuals).sum(), residuals, create_graph=True)
        # As the solver's J has it, whose rows are multiplied by the root of their weight.
        weights = row_weights(batch, residuals)
        own = force * weights.masked_fill(weights == 0, 1.0).rsqrt()
    return (force.detach() * residuals).sum(), own.permute(1, 2, 0).flatten(1)


def require_first_order() -> None:
    """For a backward pass."""
    if torch.is_grad_enabled():
        raise GraphError("a solve has first derivatives only, so create_graph=True cannot pass it")


class _Solve(torch.autograd.Function):
    """The Newton step for F, which is zero at a solution but has the solution's derivative."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, rows: Tensor, sensitivity: Sensitivity) -> Tensor:
        ctx.sensitivity = sensitivity
        return torch.zeros_like(gradient)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        require_first_order()
        with np.errstate(all="ignore"):
            both = ctx.sensitivity(upstream[0].cpu().double().numpy())
        by_gradient, by_rows = (torch.from_numpy(x).to(upstream[0]) for x in both)
        return by_gradient, by_rows, None
