"""The point that a descent has reached, with or without constraints."""

from ...problem import native
from ...sparse.calls import address_of, nanoseconds
from ...sparse.compiled import helper
from .work import Work


@helper
def advance(work: Work, has_jacobian: bool) -> None:
    work.state, work.trial_state = work.trial_state, work.state
    work.costs, work.trial_costs = work.trial_costs, work.costs
    work.residuals, work.trial_residuals = work.trial_residuals, work.residuals
    work.jacobian, work.trial_jacobian = work.trial_jacobian, work.jacobian
    work.side, work.is_linearized = 1 - work.side, has_jacobian
    record_cost(work)


@helper
def linearize(work: Work) -> None:
    start, state = nanoseconds(), address_of(work.state)
    native.linearize(
        work.evaluator, state, work.costs, work.residuals, work.jacobian, work.listener
    )
    work.is_linearized = True
    work.evaluating_ns += nanoseconds() - start


@helper
def record_cost(work: Work) -> None:
    for graph in range(work.graphs):
        total = 0.0
        for i in range(graph * work.factors, (graph + 1) * work.factors):
            total += work.costs[i]
        work.history[work.recorded * work.graphs + graph] = total
    work.recorded, work.iterations = work.recorded + 1, work.iterations + 1
