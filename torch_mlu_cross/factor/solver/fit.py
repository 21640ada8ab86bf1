"""A solution's cost against what its noise predicts."""

from typing import NamedTuple

import numpy as np
import scipy.special

from ..model.reuse import Last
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
        def count() -> np.ndarray:
            (columns, _, factors), graphs = problem.parts, problem.form.graphs
            rows = [np.zeros((graphs, 0)), *(_live_rows(b, graphs) for b in problem.batches)]
            return factors.sum(np.concatenate(rows, 1)) - columns.sum(~problem.still)

        sources = [problem.held, *(x for b in problem.batches for x in (b.whitener, b.weights))]
        last: Last[np.ndarray] = problem.structure.derived(("freedoms",), None, Last)
        return cls(2 * problem.cost_by_part(here), last.of(sources, count))

    @property
    def reduced(self) -> np.ndarray:
        """For each graph, chi-squared for each degree of freedom. It is NaN if there are none."""
        freedoms = self.freedoms.sum(1)
        return self.chi_squared.sum(1) / np.where(freedoms > 0, freedoms, np.nan)

    def exceeds(self, ratio: float) -> np.ndarray:
        """The parts whose cost is over `ratio` times the expected one, and not by chance."""
        freedoms = np.maximum(self.freedoms, 1)
        high = self.chi_squared > ratio * freedoms
        if np.count_nonzero(high):
            high &= self.chi_squared > scipy.special.chdtri(freedoms, _FALSE_ALARMS)
        return high


def is_estimation(problem: Problem) -> bool:
    """A plan or a control has weights and no noise, so nothing predicts its cost."""
    return all(batch.model.is_measurement and not batch.hard for batch in problem.batches)


def notes(problem: Problem, here: Evaluation) -> list[str]:
    if not is_estimation(problem):
        return []
    fit = Fit.of(problem, here)
    if not np.count_nonzero(high := fit.exceeds(_FAR_TOO_HIGH)):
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
    rows = np.empty((graphs, len(batch)), np.int64)
    rows[:] = batch.size
    if batch.whitener is not None and batch.whitener.dim() == 4:
        rows[:] = np.count_nonzero(batch.whitener.diagonal().numpy(force=True), -1)
    return rows if batch.weights is None else rows * (batch.weights.numpy(force=True) > 0)
