"""A solution's cost against what its noise predicts."""

from typing import NamedTuple

import numpy as np
import scipy.special
import torch

from ..problem.batch import FactorBatch
from ..problem.problem import Evaluation, Problem

# With the stated noise, a cost is flagged by chance this seldom.
_FALSE_ALARMS = 1e-4
# Noise that is stated three times too small is still common. Beyond that, something else is wrong.
_FAR_TOO_HIGH = 10


class Fit(NamedTuple):
    """Twice the cost, and the degrees of freedom that it should about equal, as (graphs, parts)."""

    chi_squared: np.ndarray
    freedoms: np.ndarray

    @classmethod
    def of(cls, problem: Problem, here: Evaluation) -> "Fit":
        columns, _, factors = problem.parts
        graphs = problem.form.graphs
        rows = [np.zeros((graphs, 0)), *(_live_rows(batch, graphs) for batch in problem.batches)]
        freedoms = factors.sum(np.concatenate(rows, 1)) - columns.sum(~problem.still)
        return cls(2 * problem.cost_by_part(here), freedoms)

    @property
    def reduced(self) -> np.ndarray:
        """For each graph, chi-squared for each degree of freedom. It is NaN if there are none."""
        freedoms = self.freedoms.sum(1)
        return self.chi_squared.sum(1) / np.where(freedoms > 0, freedoms, np.nan)

    def exceeds(self, ratio: float) -> np.ndarray:
        """The parts whose cost is over `ratio` times the expected one, and not by chance."""
        freedoms = np.maximum(self.freedoms, 1)
        limit = np.maximum(ratio * freedoms, scipy.special.chdtri(freedoms, _FALSE_ALARMS))
        return self.chi_squared > limit


def is_estimation(problem: Problem) -> bool:
    """A plan or a control has weights and no noise, so nothing predicts its cost."""
    return all(batch.model.is_measurement and not batch.hard for batch in problem.batches)


def notes(problem: Problem, fit: Fit) -> list[str]:
    high = fit.exceeds(_FAR_TOO_HIGH) & is_estimation(problem)
    if not high.any():
        return []
    ratios = np.where(high, fit.chi_squared / np.maximum(fit.freedoms, 1), 0.0)
    graphs = high.any(1).sum()
    where = f" in graph {ratios.max(1).argmax()}, the worst of {graphs}" * problem.form.batched
    return [
        f"the cost is {ratios.max():.3g} times what the noise predicts{where}: the noise is "
        "understated, some measurements are false, or this is a local minimum"
    ]


def _live_rows(batch: FactorBatch, graphs: int) -> np.ndarray:
    """(graphs, factors): the rank of each factor's information."""
    rows = torch.full((graphs, len(batch)), batch.size, device="cpu")
    if batch.whitener is not None and batch.whitener.dim() == 4:
        rows = (batch.whitener.diagonal().cpu() != 0).sum(-1)
    return (rows if batch.weights is None else rows * (batch.weights.cpu() > 0)).numpy()
