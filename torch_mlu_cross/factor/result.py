"""What a solve returns."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .block_rows import BlockRowMatrix
from .model import Factors
from .variables import Values, Variables

if TYPE_CHECKING:
    from .problem import Point, Problem
    from .solver import Solution
    from .solver.covariance import Covariances


class Rejected(NamedTuple):
    """A factor that the robust mode threw out: `factors`, as added, at `position`, joining `ids`."""

    factors: Factors
    position: int
    ids: tuple[int, ...]
    graph: int


class Result(Values):
    """The solved values, as `result[variables]`, and how the solve went.

    For a batch of graphs each number or flag but `iterations` is a tensor with an entry for each
    graph, and `reason` and `message` are lists.

    Attributes:
        cost: half the sum of squared whitened residuals, through any loss, without rejected edges.
        initial_cost: that of the values given, which `cost` never exceeds but to meet constraints.
        history: the cost after initialisation, and after each of the `iterations` steps.
        reason: "converged", "max_iterations" or "failed". In each case the values are the best found.
        message: the reason in a sentence.
        notes: what the solver decided by itself, such as which poses it held.
        rejected: the factors that the robust mode threw out.
        seconds: the time of each phase.
        violation: the largest absolute residual of any hard constraint.
        clearance: the least distance of a planned body from an obstacle, along its whole way.
        limit_excess: by how much a plan's worst joint or speed is past its limit. Within, it is 0.
        feasible: whether the clearance is positive and the limit excess is zero.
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
        self.violation = shaped(
            np.abs(outcome.point.residuals[:, problem.hard_rows]).max(1, initial=0)
        )
        clearance = _checked(problem, outcome.point, "clearance").min(1, initial=np.inf)
        excess = _checked(problem, outcome.point, "limit").max(1, initial=0)
        self.clearance, self.limit_excess = shaped(clearance), shaped(excess)
        self.feasible = shaped((clearance > 0) & (excess <= 0))

    def covariance(self, variables: Variables) -> Tensor:
        """The marginal covariance of each variable, (*variables.shape, size, size).

        A pose's is that of a step in its own frame, translation first. Whatever was fixed or held
        has none, and the rest are relative to it. It carries no gradient.
        """
        scalars = self._scalars(variables)
        blocks = self._covariances.of_each(scalars.reshape(-1, scalars.shape[-1]))
        return self._as_tensor(blocks.reshape(-1, *scalars.shape, scalars.shape[-1]))

    def joint_covariance(self, *variables: Variables) -> Tensor:
        """One covariance matrix over all these variables, in the order given."""
        scalars = np.concatenate([self._scalars(some).ravel() for some in variables])
        return self._as_tensor(self._covariances.joint(scalars))

    @functools.cached_property
    def _covariances(self) -> "Covariances":
        from .solver.covariance import Covariances

        outcome = self._solution.outcome
        by_qr = outcome.factorization and outcome.factorization.solution is not None
        with torch.inference_mode(False), torch.no_grad():
            return Covariances(self._solution.problem, outcome.point, "qr" if by_qr else "cholesky")

    def _scalars(self, variables: Variables) -> np.ndarray:
        self._locate(variables)
        return self._solution.problem.structure.columns.scalars_of(variables)

    def _as_tensor(self, per_graph: np.ndarray) -> Tensor:
        form = self._solution.problem.form
        return (
            torch.from_numpy(per_graph if self._batched else per_graph[0])
            .to(form.dtype)
            .to(form.device)
        )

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


def _checked(problem: "Problem", point: "Point", what: str) -> np.ndarray:
    """(graphs, factors), for the factors whose model has that check."""
    found = [np.zeros((problem.form.graphs, 0))]
    with torch.no_grad():
        for group in problem.groups:
            if group.model.check and group.model.check[0] == what:
                found.append(
                    group.model.check[1](*group.gather(point.state), *group.data).cpu().numpy()
                )
    return np.concatenate(found, 1)


def _ids(factors: Factors, index: int) -> tuple[int, ...]:
    return tuple((v[index] if v.shape else v).ids[0] for v in factors.variables)
