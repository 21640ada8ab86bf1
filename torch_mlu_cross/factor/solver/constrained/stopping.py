"""When a descent is over, and why.

A step is negligible if it would gain less than `tolerance` of the cost. One huge cost could hide all
the rest from that test, so the step must also be negligible for the rows one by one, each against
its own residual.
"""

import numpy as np

from ...problem.problem import Evaluation, Problem
from ..options import Options
from ..step import Step
from .rounding import Rounding

# Rows one by one get this many times the tolerance: their squares scatter far about their mean.
_SCATTER = 30
# Where no step helps, a gradient step that would gain less than this share counts as none.
_FLAT = 1e-6
# A constraint is met within this many times its rounding, which the step's own error adds to.
_CONSTRAINT_SLACK = 8


class Stopping:
    """Which parts are still `running`, and for the others a reason and a message."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self._problem, self._options = problem, options
        shape = (problem.form.graphs, problem.parts.number)
        self.running = np.ones(shape, bool)
        self._reasons = np.full(shape, "max_iterations", object)
        self._messages = np.full(shape, f"stopped at {options.max_iterations} iterations", object)

    def stop(self, which: np.ndarray, reason: str, message: str) -> None:
        which = which & self.running
        self._reasons[which], self._messages[which] = reason, message
        self.running = self.running & ~which

    def verdicts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each graph's reason and message, which are those of its worst part."""
        rank = (self._reasons != "converged").astype(int) + (self._reasons == "failed")
        worst = np.arange(len(rank)), rank.argmax(1)
        return self._reasons[worst], self._messages[worst]

    def is_feasible(self, rounding: Rounding, after: Step | None = None) -> np.ndarray:
        """Whether the constraints are met or, by their linearisation, would be `after` a step."""
        problem, here = self._problem, rounding.evaluation
        if not problem.is_constrained:
            return np.ones(self.running.shape, bool)
        if after is not None:
            here = here._replace(residuals=here.residuals + problem.times(here, after.change))
        broken = broken_rows(here, rounding, self._options.constraint_tolerance)
        return ~problem.parts.rows.any(broken)

    def is_negligible(self, step: Step, rounding: Rounding, tolerance: float) -> np.ndarray:
        problem, columns = self._problem, self._problem.parts.columns
        small = step.decrement <= tolerance * problem.cost_by_part(rounding.evaluation)
        if self._options.each_row and (small & self.running).any():
            small &= self._relative_change(step.change, rounding) <= _SCATTER * tolerance
        return small | (columns.max(np.abs(step.change), 0.0) <= self._options.step_tolerance)

    def is_flat(self, step: Step, rounding: Rounding, curvature: np.ndarray) -> np.ndarray:
        """Whether the gradient has vanished, by the step that each scalar would take alone."""
        free = (curvature > 0) & ~self._problem.held
        alone = np.where(free, -step.gradient / curvature, 0.0)
        tolerance = max(self._options.target, _FLAT)
        return self._relative_change(alone, rounding) <= _SCATTER * tolerance

    def require_finite(self, here: Evaluation) -> None:
        """Stop the graphs that have a NaN or an infinity, and name the factor."""
        problem, (_, costs, residuals, jacobian) = self._problem, here
        assert jacobian is not None
        total = here.cost + residuals.sum(1) + np.einsum("gi,gi->g", jacobian, jacobian)
        broken = np.flatnonzero(~np.isfinite(total) & self.running.any(1))
        if not len(broken):
            return
        squares = problem.times(here._replace(jacobian=jacobian**2), np.ones(problem.held.shape))
        sums = np.stack(
            [problem.sum_by_factor(residuals), problem.sum_by_factor(squares), costs], 1
        )
        for graph in broken:
            # The first that is not finite or, if only their sum overflows, the largest.
            sizes = np.where(np.isfinite(sums[graph]), np.abs(sums[graph]), np.inf)
            what, factor = divmod(int(sizes.argmax()), costs.shape[1])
            name = f"{('residual', 'Jacobian', 'cost')[what]} of {problem.describe(factor)}"
            self.stop(
                np.arange(len(total))[:, None] == graph, "failed", f"the {name} is not finite"
            )

    def _relative_change(self, change: np.ndarray, rounding: Rounding) -> np.ndarray:
        """The mean over each part's rows of `(J change)^2 / r^2`, less what rounding explains.

        A row that happens to fit is held against a typical residual instead: the geometric mean,
        which a few huge ones cannot move far. That is capped at the row's own scale, `|J| |x|`.
        Beside a constraint, whose price ties the rows together, whole factors stand in for them.
        """
        problem, rows, here = self._problem, self._problem.parts.rows, rounding.evaluation
        changes = ~problem.hard_rows * rounding.beyond(problem.times(here, change))
        sizes = ~problem.hard_rows * rounding.beyond(here.residuals)
        scales = rounding.scales
        if problem.is_constrained:
            rows = problem.parts.factors
            changes, sizes, scales = (
                np.sqrt(problem.sum_by_factor(x**2)) for x in (changes, sizes, scales)
            )
        usual = np.minimum(rows.spread(rows.geometric_mean(sizes)), scales)
        ratios = np.where(changes > 0, changes / np.maximum(sizes, usual), 0.0)
        return rows.dot(ratios, ratios) / np.maximum(rows.sum(np.ones(ratios.shape)), 1)


def broken_rows(here: Evaluation, rounding: Rounding, tolerance: float) -> np.ndarray:
    """(graphs, rows): the constraints that are off by more than `tolerance`, and than rounding."""
    allowed = np.fmax(tolerance, _CONSTRAINT_SLACK * rounding.of_residuals)
    return rounding.problem.hard_rows & ~(np.abs(here.residuals) <= allowed)
