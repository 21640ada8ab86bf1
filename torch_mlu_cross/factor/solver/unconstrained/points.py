"""The point that a descent has reached, and the trial beside it, with or without constraints."""

from ...problem import native
from ...sparse.calls import address_of, nanoseconds
from ...sparse.compiled import Integers, helper, inlined
from .work import Part, Work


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


@inlined
def scale_step(work: Work, part: Part) -> None:
    """To its `length`, in `spare`. The step of a part that stays may be NaN."""
    for k in range(part.width):
        i = part.columns[k]
        work.spare[i] = part.length * work.change[i] if part.length > 0 else 0.0


@inlined
def evaluate_trial(work: Work, with_jacobian: bool) -> None:
    trial, costs, residuals = address_of(work.trial_state), work.trial_costs, work.trial_residuals
    if with_jacobian:
        jacobian = work.trial_jacobian
        native.linearize(work.evaluator, trial, costs, residuals, jacobian, work.listener)
    else:
        native.evaluate(work.evaluator, trial, costs, residuals, work.listener)


@inlined
def copy_state(work: Work, source: Integers, target: Integers) -> None:
    for i in range(work.state_words):
        target[i] = source[i]


@helper
def record_cost(work: Work) -> None:
    for graph in range(work.graphs):
        total = 0.0
        for i in range(graph * work.factors, (graph + 1) * work.factors):
            total += work.costs[i]
        work.history[work.recorded * work.graphs + graph] = total
    work.recorded, work.iterations = work.recorded + 1, work.iterations + 1
