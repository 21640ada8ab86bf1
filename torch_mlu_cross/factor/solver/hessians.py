"""The part of the Lagrangian's Hessian that J'J lacks wherever residuals remain.

The two are kept apart because J'J, once formed, has lost half the digits that J has.
"""

import contextlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..compiler.expressions import NotCompilable
from ..model import losses
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.compiled_batch import compiled
from ..problem.problem import Problem
from ..problem.torch_evaluator import store_blocks
from ..sparse.block_rows import Pattern


def row_weights(batch: FactorBatch, residuals: Tensor) -> Tensor:
    """(graphs, factors): the square of what `linearize` multiplies a factor's whitened rows by."""
    square = residuals.detach().square().sum(0)
    slope = torch.ones_like(square) if batch.loss is None else losses.slope(batch.loss, square)
    return (slope if batch.weights is None else slope * batch.weights).detach()


def split_multipliers(problem: Problem, rows: np.ndarray | None) -> list[Tensor | None]:
    """Each hard batch's part of an array over the rows, shaped as its residuals."""
    if rows is None:
        return [None] * len(problem.batches)
    tensor = torch.from_numpy(rows).to(problem.form.dtype).to(problem.form.device)
    parts = tensor.split([len(batch) * batch.size for batch in problem.batches], 1)
    return [
        part.unflatten(1, (len(batch), -1)).permute(2, 0, 1) if batch.hard else None
        for batch, part in zip(problem.batches, parts, strict=True)
    ]


def of_batch(batch: FactorBatch, state: State, multiplier: Tensor | None) -> Tensor:
    """Of each factor's term, less J'J, by its variables' steps: (widths, widths, graphs, factors).

    In a chart `perturbed` is linear in the step. That leaves out a term in the gradient, which sums
    to zero over the factors. On a sphere, say, only its tangent part does, and the term is kept.
    """
    with contextlib.suppress(NotCompilable):
        return compiled(batch, state).hessians(state, multiplier)
    arguments = batch.gather(state)

    def term(steps: Tensor) -> Tensor:
        residuals = batch.residuals(batch.perturbed(arguments, steps))
        if multiplier is not None:
            return (multiplier * residuals).sum()
        if batch.loss is None:
            return (row_weights(batch, residuals) * residuals.detach() * residuals).sum()
        outer = 0.5 * row_weights(batch, residuals) * (residuals - residuals.detach()).square()
        return batch.costs(residuals).sum() - outer.sum()

    steps = batch.zero_steps(arguments)
    pull = torch.func.vjp(torch.func.grad(term), steps)[1]
    rows = torch.eye(len(steps), dtype=steps.dtype, device=steps.device)
    return torch.vmap(pull)(rows[..., None, None].expand(-1, *steps.shape))[0]


def square_rows(problem: Problem) -> tuple[Pattern, np.ndarray]:
    """A pattern with each factor's S as a block row, and the `VAL` of rows of the identity there.

    The sum of the factors' S is the identity's transpose times theirs.
    """
    widths = [sum(batch.widths) for batch in problem.batches]
    heights = np.repeat(widths, [len(batch) for batch in problem.batches]).astype(np.int32)
    identity = as_values(problem, [torch.eye(width)[..., None, None] for width in widths])
    return replace(problem.structure.pattern, heights=heights), identity


def as_values(problem: Problem, matrices: list[Tensor]) -> np.ndarray:
    """A `VAL` from a square (widths, widths, graphs, factors) tensor, which may broadcast, for each batch."""
    sizes = [len(batch) * sum(batch.widths) ** 2 for batch in problem.batches]
    values = torch.empty(problem.form.graphs, sum(sizes), dtype=torch.float64, device="cpu")
    for batch, matrix, own in zip(problem.batches, matrices, values.split(sizes, 1), strict=True):
        store_blocks(matrix.cpu(), batch.widths, own.view(len(own), len(batch), -1))
    return values.numpy()
