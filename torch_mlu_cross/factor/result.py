"""What a solve returns."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .model.factors import Factors, measurement_of
from .model.values import Snapshot, Values, locate
from .model.variables import VariablesLike
from .problem.store import FactorStore

if TYPE_CHECKING:
    from .solve import Solution
    from .solver.covariance import Covariances


class Rejected(NamedTuple):
    """A factor that the robust mode threw out.

    Attributes:
        factors: the handle that `Graph.add` gave for the call that added it.
        position: its index among those factors.
        ids: those of the variables that it joins.
        graph: its graph's index in a batch, and otherwise 0.
    """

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
        initial_cost: that of the values given, which `cost` exceeds only to meet constraints or to
            clear obstacles.
        reduced_chi_squared: twice the cost for each degree of freedom, which is about 1 if the noise
            is as stated. It is NaN if there are only as many residuals as unknowns.
        history: the cost after initialisation, and after each of the `iterations` steps.
        converged: whether it has reached a minimum.
        reason: "converged", "max_iterations", "time_limit" or "failed". In each case the values are
            the best found.
        message: the reason in a sentence.
        notes: what the solver decided by itself, such as which poses it held.
        rejected: the factors that the robust mode threw out.
        seconds: the time of each phase.
        violation: the most by which any hard constraint is not met.
        clearance: the least distance of a planned body from an obstacle or from itself, along its
            whole way.
        limit_excess: by how much a plan's worst joint or speed is past its limit. Within, it is 0.
        feasible: whether the hard constraints are met, the clearance is positive and the limit
            excess is zero.
    """

    def __init__(self, solution: "Solution", store: FactorStore) -> None:
        problem, added = solution.problem, store.handles
        rosters = problem.structure.columns.rosters
        super().__init__(Snapshot(rosters, solution.state, problem.form.batched))
        self._solution, self._outcome, self._store = solution, solution.outcome, store
        self.iterations = len(solution.outcome.history) - 1
        self.seconds = dict(problem.stopwatch.seconds)
        self.rejected = [
            Rejected(added[number], index, _ids(added[number], index), graph)
            for number, index, graph in solution.rejected
        ]

    @functools.cached_property
    def notes(self) -> list[str]:
        from .solver import fit

        return self._solution.notes + fit.notes(self._solution.problem, self._outcome.evaluation)

    @functools.cached_property
    def cost(self) -> Any:
        return self._shaped(self._outcome.evaluation.cost)

    @functools.cached_property
    def initial_cost(self) -> Any:
        return self._shaped(self._solution.initial_cost)

    @functools.cached_property
    def reduced_chi_squared(self) -> Any:
        from .solver.fit import Fit

        problem, sides = self._solution.problem, self._outcome.active
        fit = Fit.of(problem, self._outcome.evaluation)
        if sides is not None:
            # A bound that holds nothing back is no observation.
            idle = problem.parts.rows.sum(problem.hard_rows & (sides == 0))
            fit = fit._replace(freedoms=fit.freedoms - idle)
        return self._shaped(fit.reduced)

    @functools.cached_property
    def history(self) -> list[Any]:
        return [self._shaped(cost) for cost in self._outcome.history]

    @functools.cached_property
    def converged(self) -> Any:
        return self._shaped(self._outcome.reasons == "converged")

    @functools.cached_property
    def reason(self) -> Any:
        return (
            self._outcome.reasons.tolist() if self._snapshot.batched else self._outcome.reasons[0]
        )

    @functools.cached_property
    def message(self) -> Any:
        messages = self._outcome.messages
        return messages.tolist() if self._snapshot.batched else messages[0]

    @functools.cached_property
    def violation(self) -> Any:
        found = self._outcome.violation
        return self._shaped(np.zeros(len(self._outcome.reasons)) if found is None else found)

    @functools.cached_property
    def clearance(self) -> Any:
        return self._shaped(self._margins[0])

    @functools.cached_property
    def limit_excess(self) -> Any:
        return self._shaped(self._margins[1])

    @functools.cached_property
    def feasible(self) -> Any:
        clearance, excess = self._margins
        return self._shaped((clearance > 0) & (excess <= 0) & self._solution.constraints_met)

    def multipliers(self, constraints: Factors) -> Tensor:
        """The Lagrange multipliers, (*constraints.shape, m), by the handle that `constrain` gave.

        One is how fast the least cost would fall if its bound rose: positive at an upper bound,
        negative at a lower one, and zero between them. They carry no gradient.
        """
        return self._as_tensor(self._by_constraint(constraints, self._outcome.multipliers))

    def active(self, constraints: Factors) -> Tensor:
        """Which entries their bounds hold back or, if a solve has failed for that, are in conflict."""
        return self._as_tensor(self._by_constraint(constraints, self._outcome.active)) != 0

    def covariance(self, variables: VariablesLike) -> Tensor:
        """The marginal covariance of each variable, (*variables.shape, size, size).

        It is that of a step: for a pose in its own frame, translation first. Whatever was fixed or held
        has none, and the rest are relative to it. Active constraints count as exact. It carries no
        gradient. In a batch, a graph that is undetermined gets NaN.

        Raises:
            GraphError: rounding leaves it too few digits.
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

        with torch.inference_mode(False), torch.no_grad():
            return Covariances(self._solution.problem, self._outcome)

    @functools.cached_property
    def _margins(self) -> tuple[np.ndarray, np.ndarray]:
        """Each graph's clearance and limit excess."""
        if safety := self._solution.safety:
            return safety.clearance.min(1), safety.excess.max(1)
        return np.full(len(self._outcome.reasons), np.inf), np.zeros(len(self._outcome.reasons))

    def _shaped(self, per_graph: np.ndarray) -> Any:
        return torch.tensor(per_graph) if self._snapshot.batched else per_graph.item()

    def _by_constraint(self, constraints: Factors, rows: np.ndarray | None) -> np.ndarray:
        from .solver.constrained.rows import of_entry

        number = self._store.number_given(constraints)
        own, rows = measurement_of(constraints), np.zeros((1, 0)) if rows is None else rows
        shape = own.count, own.size or 0
        found = of_entry(self._solution.problem, -1 if number is None else number, shape, rows)
        return found.reshape(len(found), *own.shape, -1)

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


def multipliers_of(start: Values | None) -> tuple[Any, np.ndarray] | None:
    """As `Options` takes them."""
    if not isinstance(start, Result) or start._solution.outcome.multipliers is None:
        return None
    return start._solution.problem.structure, start._solution.outcome.multipliers


def _ids(factors: Factors, index: int) -> tuple[int, ...]:
    return tuple((v[index] if v.shape else v).ids[0] for v in factors.variables)
