"""Gradients of a solution, by the implicit function theorem.

At a solution the Lagrangian's gradient and the constraints are zero, whatever the data. If a change
in the data makes them F instead, the solution moves by minus the inverse of the KKT matrix times F.
So F is computed once with autograd recording, and only that linear solve is differentiated by hand.

The gradient is J'f, for the forces f on the rows. It is recorded as J' with f held constant, and f.
Autograd would otherwise find f's share as J times the adjoint step, which on a loosely held graph
is a small difference of huge numbers.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..model.table import State
from ..problem.problem import Problem
from ..sparse.compiled import one_blas_thread
from .descent import Outcome
from .hessians import row_weights, split_multipliers
from .sensitivity import Sensitivity


def is_wanted(problem: Problem, given: State) -> bool:
    """Whether the solution depends on any tensor that requires a gradient."""
    for batch in problem.batches:
        tensors = (*batch.data, batch.whitener)
        if batch.is_opaque:
            # Only a call shows what its closures hold.
            few = batch.select(np.arange(len(batch)) == 0)
            tensors = (few.costs(few.residuals([x.detach() for x in few.gather(given)])),)
        if any(x is not None and x.requires_grad for x in tensors):
            return True
    return any(values.requires_grad for values in given.values())


def attach(problem: Problem, outcome: Outcome, given: State, fixed: np.ndarray) -> State:
    """The solved state, with the same values, as a differentiable function of the data.

    `fixed` marks the scalar columns that the user has fixed in variables that are otherwise free.
    """
    columns, form = problem.structure.columns, problem.form
    still, entries = (
        columns.split(torch.from_numpy(mask).to(form.device)) for mask in (problem.still, fixed)
    )
    # What was not solved for is an input, like the data.
    state = {}
    for space, solved in outcome.state.items():
        stays = still[space].all(0)
        if space.size == space.tangent_size:
            stays = stays | entries[space]
        state[space] = torch.where(stays, given[space], solved)

    multipliers = split_multipliers(problem, outcome.multipliers)
    steps = torch.zeros(fixed.shape, dtype=form.dtype, device=form.device, requires_grad=True)
    moved = {s: s.retract(state[s], step) for s, step in columns.split(steps).items()}
    work, rows = steps.sum() * 0, [steps[:, :0].detach()]
    for batch, multiplier in zip(problem.batches, multipliers, strict=True):
        residuals = batch.residuals(batch.gather(moved))
        force, own = multiplier, residuals
        if force is None:
            (force,) = torch.autograd.grad(
                batch.costs(residuals).sum(), residuals, create_graph=True
            )
            # As the solver's J has it, whose rows are multiplied by the root of their weight.
            weights = row_weights(batch, residuals)
            own = force * weights.masked_fill(weights == 0, 1.0).rsqrt()
        work = work + (force.detach() * residuals).sum()
        rows.append(own.permute(1, 2, 0).flatten(1))
    (gradient,) = torch.autograd.grad(work, steps, create_graph=True)

    sensitivity = Sensitivity(problem, outcome, multipliers)
    shift = columns.split(_Solve.apply(gradient, torch.cat(rows, 1), sensitivity))
    shifted = {space: space.retract(values, shift[space]) for space, values in state.items()}
    return {space: outcome.state[space] + (x - x.detach()) for space, x in shifted.items()}


class _Solve(torch.autograd.Function):
    """The Newton step for F, which is zero at a solution but has the solution's derivative."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, rows: Tensor, sensitivity: Sensitivity) -> Tensor:
        ctx.sensitivity = sensitivity
        return torch.zeros_like(gradient)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        if torch.is_grad_enabled():
            raise GraphError(
                "a solve has first derivatives only, so create_graph=True cannot pass it"
            )
        with one_blas_thread(), np.errstate(all="ignore"):
            both = ctx.sensitivity(upstream[0].cpu().double().numpy())
        by_gradient, by_rows = (torch.from_numpy(x).to(upstream[0]) for x in both)
        return by_gradient, by_rows, None
