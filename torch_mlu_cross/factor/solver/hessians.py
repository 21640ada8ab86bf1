"""The part of the Lagrangian's Hessian that J'J lacks wherever residuals remain.

The two are kept apart because J'J, once formed, has lost half the digits that J has.
"""

import numpy as np
import torch
from torch import Tensor

from ..model import losses
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Problem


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

    Where a point's stored numbers are a chart it is taken by those, which is cheaper, and carried
    over to steps. That leaves out a term in the gradient, which sums to zero over the factors. On
    a sphere, say, only the gradient's tangent part does, so there it is taken through `retract`.
    """
    points, widths = list(zip(batch.spaces, batch.gather(state), strict=True)), batch.widths
    is_chart = [space.size == space.tangent_size for space in batch.spaces]

    def term(inputs: Tensor) -> Tensor:
        pieces = zip(points, inputs.split(widths), is_chart, strict=True)
        arguments = [own if chart else s.retract(x, own) for (s, x), own, chart in pieces]
        residuals = batch.residuals(arguments)
        if multiplier is not None:
            return (multiplier * residuals).sum()
        if batch.loss is None:
            return (row_weights(batch, residuals) * residuals.detach() * residuals).sum()
        outer = 0.5 * row_weights(batch, residuals) * (residuals - residuals.detach()).square()
        return batch.costs(residuals).sum() - outer.sum()

    inputs = torch.cat(
        [x if c else s.zero_step(x) for (s, x), c in zip(points, is_chart, strict=True)]
    )
    pull = torch.func.vjp(torch.func.grad(term), inputs)[1]
    rows = torch.eye(len(inputs), dtype=inputs.dtype, device=inputs.device)
    hessians = torch.vmap(pull)(rows[..., None, None].expand(-1, *inputs.shape))[0]
    for _ in range(2):
        pieces = zip(points, hessians.split(widths, 1), is_chart, strict=True)
        by_steps = [s.step_jacobian(x, own) if chart else own for (s, x), own, chart in pieces]
        hessians = torch.cat(by_steps, 1).transpose(0, 1)
    return hessians
