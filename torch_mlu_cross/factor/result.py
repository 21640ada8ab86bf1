"""What a solve returns."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model.factors import Factors
from .model.model import Model
from .model.table import State
from .model.values import Snapshot, Values, locate
from .model.variables import VariablesLike

if TYPE_CHECKING:
    from .problem.problem import Problem
    from .solve import Solution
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
        reduced_chi_squared: twice the cost for each degree of freedom, which is about 1 if the noise
            is as stated. It is NaN if there are only as many residuals as unknowns.
        history: the cost after initialisation, and after each of the `iterations` steps.
        reason: "converged", "max_iterations" or "failed". In each case the values are the best found.
        message: the reason in a sentence.
        notes: what the solver decided by itself, such as which poses it held.
        rejected: the factors that the robust mode threw out.
        seconds: the time of each phase.
        violation: the largest absolute residual of any hard constraint.
        clearance: the least distance of a planned body from an obstacle, along its whole way.
        limit_excess: by how much a plan's worst joint or speed is past its limit. Within, it is 0.
        feasible: whether the hard constraints are met, the clearance is positive and the limit
            excess is zero.
    """

    def __init__(self, solution: "Solution", added: Mapping[int, Factors]) -> None:
        problem, outcome = solution.problem, solution.outcome
        batched = problem.form.batched
        super().__init__(Snapshot(problem.structure.columns.rosters, solution.state, batched))
        self._solution = solution

        def shaped(values: np.ndarray) -> Any:
            return torch.tensor(values) if batched else values.item()

        self.cost = shaped(outcome.evaluation.cost)
        self.initial_cost = shaped(solution.initial_cost)
        self.reduced_chi_squared = shaped(solution.quality.reduced)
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
            np.abs(outcome.evaluation.residuals[:, problem.hard_rows]).max(1, initial=0)
        )
        clearance = _measured(problem, outcome.state, lambda model: model.clearance)
        clearance = clearance.min(1, initial=np.inf)
        excess = _measured(problem, outcome.state, lambda model: model.excess).max(1, initial=0)
        self.clearance, self.limit_excess = shaped(clearance), shaped(excess)
        self.feasible = shaped((clearance > 0) & (excess <= 0) & solution.constraints_met)

    def covariance(self, variables: VariablesLike) -> Tensor:
        """The marginal covariance of each variable, (*variables.shape, size, size).

        It is that of a step: for a pose in its own frame, translation first. Whatever was fixed or held
        has none, and the rest are relative to it. It carries no gradient. In a batch, a graph that is
        undetermined gets NaN.

        Raises:
            GraphError: rounding leaves it too few digits, or the graph has hard constraints.
        """
        scalars = self._scalars(variables)
        blocks = self._covariances.of_each(scalars.reshape(-1, scalars.shape[-1]))
        return self._as_tensor(blocks.reshape(len(blocks), *scalars.shape, scalars.shape[-1]))

    def joint_covariance(self, *variables: VariablesLike) -> Tensor:
        """One covariance matrix over all these variables, in the order given."""
        scalars = np.concatenate([self._scalars(some).ravel() for some in variables])
        return self._as_tensor(self._covariances.joint(scalars))

    @functools.cached_property
    def _covariances(self) -> "Covariances":
        from .solver.covariance import Covariances

        outcome = self._solution.outcome
        with torch.inference_mode(False), torch.no_grad():
            return Covariances(self._solution.problem, outcome)

    def _scalars(self, variables: VariablesLike) -> np.ndarray:
        space, slots = locate(self._snapshot.rosters, variables)
        return self._solution.problem.structure.columns.scalars(space).T[slots]

    def _as_tensor(self, per_graph: np.ndarray) -> Tensor:
        form = self._solution.problem.form
        return (
            torch.from_numpy(per_graph if form.batched else per_graph[0])
            .to(self._solution.dtype)
            .to(form.device)
        )

    def __repr__(self) -> str:
        notes = "".join(f"; {note}" for note in self.notes)
        return (
            f"<Result: cost {self.cost}, {self.reason} after {self.iterations} iterations{notes}>"
        )


def _measured(
    problem: "Problem", state: State, measure: Callable[[Model], Callable[..., Tensor] | None]
) -> np.ndarray:
    """(graphs, factors), for the factors whose model has that measure."""
    found = [np.zeros((problem.form.graphs, 0))]
    with torch.no_grad():
        for batch in problem.batches:
            if function := measure(batch.model):
                found.append(function(*batch.gather(state), *batch.data).cpu().numpy())
    return np.concatenate(found, 1)


def _ids(factors: Factors, index: int) -> tuple[int, ...]:
    return tuple((v[index] if v.shape else v).ids[0] for v in factors.variables)
