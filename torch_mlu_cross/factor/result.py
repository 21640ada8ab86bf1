"""What a solve returns."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .block_rows import BlockRowMatrix
from .model import Factors
from .variables import Values, Variables

if TYPE_CHECKING:
    from .problem import Point, Problem
    from .solver import Solution


class Rejected(NamedTuple):
    """A factor that the robust mode threw out: `factors`, as added, at `position`, joining `ids`."""

    factors: Factors
    position: int
    ids: tuple[int, ...]
    graph: int


class Result(Values):
    """The solved values, as `result[variables]`, and how the solve went.

    For a batch of graphs `cost` and `converged` are tensors with an entry for each graph, as are
    the entries of `history`, and `reason` and `message` are lists.

    Attributes:
        cost: half the sum of squared whitened residuals, through any loss, without rejected edges.
        initial_cost: that of the values given, which `cost` never exceeds.
        history: the cost after initialisation, and after each of the `iterations` steps.
        reason: "converged", "max_iterations" or "failed". In each case the values are the best found.
        message: the reason in a sentence.
        notes: what the solver decided by itself, such as which poses it held.
        rejected: the factors that the robust mode threw out.
        seconds: the time of each phase.
    """

    def __init__(self, solution: "Solution", added: list[Factors]) -> None:
        problem, outcome = solution.problem, solution.outcome
        batched = problem.form.batch is not None
        super().__init__(problem.structure.columns.tables, solution.state, batched)
        self._solution = solution

        def shaped(values: np.ndarray) -> Any:
            return torch.tensor(values) if batched else values.item()

        self.cost = shaped(outcome.point.cost)
        self.initial_cost = shaped(solution.initial_cost)
        self.history = [shaped(cost) for cost in outcome.history]
        self.iterations = len(outcome.history) - 1
        self.converged = shaped(outcome.reasons == "converged")
        self.reason: Any = outcome.reasons.tolist() if batched else outcome.reasons[0]
        self.message: Any = outcome.messages.tolist() if batched else outcome.messages[0]
        self.notes = solution.notes
        self.seconds = dict(problem.stopwatch.seconds)
        self.rejected = [
            Rejected(added[number], index, _ids(added[number], index), graph)
            for number, index, graph in solution.rejected
        ]

    def __repr__(self) -> str:
        notes = "".join(f"; {note}" for note in self.notes)
        return (
            f"<Result: cost {self.cost}, {self.reason} after {self.iterations} iterations{notes}>"
        )


class LinearSystem:
    """The whitened least-squares problem `min |jacobian @ step + residual|` at some values.

    Attributes:
        jacobian: a `BlockRowMatrix` with a column for every variable, fixed ones too.
        residual: (rows,), after the batch axis if there is one. Like factors are adjacent.
    """

    def __init__(self, problem: "Problem", point: "Point") -> None:
        assert point.values is not None
        pick = 0 if problem.form.batch is None else slice(None)
        self.jacobian = BlockRowMatrix(problem.structure.pattern, point.values[pick])
        self.residual = point.residuals[pick]
        self._columns = problem.structure.columns

    def columns(self, variables: Variables) -> np.ndarray:
        """The scalar columns of some variables' steps, (*variables.shape, size)."""
        return self._columns.scalars_of(variables)


def _ids(factors: Factors, index: int) -> tuple[int, ...]:
    return tuple((v[index] if v.shape else v).ids[0] for v in factors.variables)
