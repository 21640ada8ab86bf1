"""Evaluates a problem's batches in torch, which serves any device and any function."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.feed import Format
from ..model.table import State
from .batch import FactorBatch
from .structure import Structure


class TorchEvaluator:
    """Its results are each factor's cost, the residuals and the blocks, as (graphs, ...) in float64."""

    def __init__(self, form: Format, batches: Sequence[FactorBatch], structure: Structure) -> None:
        self.form, self.batches, self.starts = form, batches, structure.batch_starts

    def evaluate(self, state: State, jacobian: bool) -> list[np.ndarray]:
        """On the graph's device, with one copy to the host."""
        graphs, totals = self.form.graphs, self.starts[-1][: 2 + jacobian]
        sizes = [graphs * total for total in totals]
        whole = torch.empty(sum(sizes), dtype=self.form.dtype, device=self.form.device)
        results = [part.view(graphs, n) for part, n in zip(whole.split(sizes), totals, strict=True)]
        for number in range(len(self.batches)):
            self.evaluate_batch(number, state, results)
        costs, residuals, *blocks = (
            part.numpy().reshape(graphs, -1) for part in whole.cpu().double().split(sizes)
        )
        # Copies, so that keeping these does not keep the Jacobian.
        return [costs.copy(), residuals.copy(), *blocks]

    def evaluate_batch(self, number: int, state: State, results: list[Tensor]) -> None:
        """Write its share of two or three results."""
        batch, places = self.batches[number], zip(*self.starts[number : number + 2], strict=True)
        costs, rows, *entries = (x[:, a:b] for x, (a, b) in zip(results, places, strict=False))
        arguments = batch.gather(state)
        if entries:
            residuals, blocks, own_costs = batch.linearize(arguments)
            store_blocks(blocks, batch.widths, entries[0].unflatten(1, (len(batch), -1)))
        else:
            residuals, own_costs = batch.evaluate(arguments)
        rows.unflatten(1, (len(batch), -1)).copy_(residuals.permute(1, 2, 0))
        if batch.hard:
            costs.zero_()
        else:
            costs.copy_(own_costs)


def store_blocks(matrices: Tensor, widths: list[int], rows: Tensor) -> None:
    """Lay (m, columns, graphs, factors) out as each factor's blocks, end to end."""
    targets = rows.split([len(matrices) * width for width in widths], 2)
    for target, block in zip(targets, matrices.split(widths, 1), strict=True):
        target.unflatten(2, (len(matrices), -1)).copy_(block.permute(2, 3, 0, 1))
