"""A fixed number of plain steps, and the derivative of where they lead.

A step d solves F = J'W (r + J d) + A d = 0, for the weights W of a loss and the damping A. If a
change in the data or in the state makes that F instead, d moves by minus (J'WJ + A)^-1 F. So F is
recorded in torch with d held constant, and the step's own factorisation serves the backward pass.

How much damping a step gets is a choice among powers of ten, so it has no derivative.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..copies import changed
from ..errors import GraphError
from ..model import losses, noise
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Evaluation, Problem
from . import implicit, selection, weak_points
from .descent import descend
from .linear import LinearSolver
from .options import Options
from .outcome import Outcome
from .rounding import Rounding
from .unconstrained.step_control import FIRST_DAMPING, MOST_DAMPING


class Taken(NamedTuple):
    """One step, which is zero in the parts that are not `moved`, and the state that it led to.

    Attributes:
        moved, weak: masks over (graphs, scalar columns). The second has the weak points.
        damping: the multiple of J'WJ's diagonal in each of those.
    """

    solver: LinearSolver
    change: np.ndarray
    moved: np.ndarray
    weak: np.ndarray
    damping: np.ndarray
    state: State


def take_steps(problem: Problem, start: State, options: Options) -> tuple[Outcome, list[Taken]]:
    """`options.unroll` of them. They are returned only if a gradient is wanted."""
    if problem.is_constrained:
        raise GraphError("unroll cannot take hard constraints; add them as factors with a weight")
    assert options.unroll is not None
    here, steps = problem.evaluate(start, jacobian=True), []
    first = FIRST_DAMPING * (options.method == "levenberg-marquardt")
    damping, history = np.full(problem.cost_by_part(here).shape, first), [here.cost]
    for number in range(1, options.unroll + 1):
        if options.is_overdue:
            break
        step, here, damping = _step(problem, here, damping, options)
        steps += [step] * options.differentiable
        history.append(here.cost)
        options.report(f"step {number}: cost {history[-1].sum():.9g}")
    judged = descend(problem, here.state, changed(options, max_iterations=0))
    judged.messages[judged.reasons == "max_iterations"] = f"stopped at {options.unroll} iterations"
    return judged._replace(history=history), steps


def _step(
    problem: Problem, here: Evaluation, damping: np.ndarray, options: Options
) -> tuple[Taken, Evaluation, np.ndarray]:
    """With more damping until it does not raise the cost. Returns the next step's damping too."""
    (columns, rows, _), method = problem.parts, selection.method_for(problem, options)
    gradient, cost = problem.transposed_times(here, here.residuals), problem.cost_by_part(here)
    # A step from a minimum gains nothing, but its derivative is the one that counts.
    rounding = Rounding(problem, here).of_residuals
    ceiling = cost * (1 + options.required) + rows.dot(rounding, np.abs(here.residuals) + rounding)
    is_finite = np.isfinite(ceiling + columns.sum(gradient))
    while True:
        solver = method(problem, here, np.minimum(damping, MOST_DAMPING))
        moved = np.broadcast_to(
            columns.spread(is_finite & (damping <= MOST_DAMPING)), gradient.shape
        )
        change = np.where(moved, solver.solve(-gradient), 0.0)
        there = problem.evaluate(problem.move(here.state, change), jacobian=True)
        failed = columns.any(moved) & ~(problem.cost_by_part(there) <= ceiling)
        if not failed.any():
            break
        damping = np.where(failed, np.maximum(10 * damping, FIRST_DAMPING), damping)
    used = columns.spread(np.maximum(damping, solver.forced_damping))
    weak = weak_points.damping(problem, here) > 0
    return Taken(solver, change, moved, weak, used, there.state), there, damping / 10


def attach(problem: Problem, outcome: Outcome, start: State, steps: list[Taken]) -> State:
    """The last state, as a differentiable function of the data and of the `start`."""
    columns, state = problem.structure.columns, start
    for step in steps:
        change = _on_device(problem, step.change)
        shift = _Solve.apply(_conditions(problem, state, step), step, outcome)
        changes = columns.split(change + shift)
        reached = {space: space.retract(x, changes[space]) for space, x in state.items()}
        state = {space: step.state[space] + (x - x.detach()) for space, x in reached.items()}
    return state


def _conditions(problem: Problem, state: State, step: Taken) -> Tensor:
    """F, of which only the derivative is used."""
    columns, change = problem.structure.columns, _on_device(problem, step.change)
    total = diagonal = torch.zeros_like(change)
    for batch, own in problem.with_columns():
        scalars = [
            columns.starts[x] + np.arange(n)[:, None]
            for x, n in zip(own.T, batch.widths, strict=True)
        ]
        at = torch.from_numpy(np.concatenate(scalars)).to(change.device)
        residuals, jacobian, weights = _linearized(batch, state)
        forces = weights * (residuals + (jacobian * change[:, at].transpose(0, 1)).sum(1))
        shares = (jacobian * forces[:, None]).sum(0), weights * jacobian.square().sum(0)
        total, diagonal = (
            sums.index_add(1, at.flatten(), share.transpose(0, 1).flatten(1))
            for sums, share in zip((total, diagonal), shares, strict=True)
        )
    added = _on_device(problem, step.damping) * diagonal
    if step.weak.any():
        block = torch.from_numpy(np.repeat(np.arange(len(columns)), columns.widths)).to(
            change.device
        )
        traces = diagonal.new_zeros(len(diagonal), len(columns)).index_add(1, block, diagonal)
        added = (
            added + _on_device(problem, weak_points.WEAK_PARALLAX * step.weak) * traces[:, block]
        )
    return total + added * change


def _linearized(batch: FactorBatch, state: State) -> tuple[Tensor, Tensor, Tensor]:
    """Whitened residuals, their (rows, widths, graphs, factors) Jacobian, and each factor's weight."""
    residuals, jacobian = batch.linearize_by_autograd(batch.gather(state))
    if batch.whitener is not None:
        residuals = noise.whiten(batch.whitener, residuals)
        jacobian = torch.vmap(noise.whiten, (None, 1), 1)(batch.whitener, jacobian)
    square = residuals.square().sum(0)
    weights = torch.ones_like(square) if batch.loss is None else losses.slope(batch.loss, square)
    return residuals, jacobian, weights if batch.weights is None else weights * batch.weights


def _on_device(problem: Problem, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(problem.form.dtype).to(problem.form.device)


class _Solve(torch.autograd.Function):
    """Zeros, with the derivative of a step by its F."""

    @staticmethod
    def forward(ctx: Any, conditions: Tensor, step: Taken, outcome: Outcome) -> Tensor:
        ctx.step, ctx.failures = step, np.where(outcome.reasons == "failed", outcome.messages, "")
        return torch.zeros_like(conditions)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        implicit.require_first_order()
        right = upstream[0].cpu().double().numpy()
        for failure in filter(None, ctx.failures[right.any(1)]):
            raise GraphError(f"the solve failed ({failure}), so it has no gradient")
        with np.errstate(all="ignore"):
            adjoint = np.where(ctx.step.moved, ctx.step.solver.solve(-right), 0.0)
        return torch.from_numpy(adjoint).to(upstream[0]), None, None
