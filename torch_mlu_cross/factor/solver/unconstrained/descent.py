"""Sets the compiled loop up, runs it, and says how it ended."""

from collections.abc import Callable

import numpy as np
import torch

from ...compiler.kernel import address
from ...model.table import State
from ...problem.problem import Problem
from ...sparse import signals
from ..finite import what_is_not_finite
from ..options import Options
from ..outcome import Outcome
from ..rounding import Rounding
from . import loop
from . import work as verdicts
from .elimination import Elimination
from .memory import Memory
from .step_control import FIRST_DAMPING
from .work import WORK

# The loop comes back with its costs after so many steps.
STEPS_AT_A_TIME = 32
_VERDICTS = {
    verdicts.BELOW_TOLERANCE: ("converged", "a further step would gain less than the tolerance"),
    verdicts.SETTLED: ("converged", "the cost has settled to rounding error"),
    verdicts.FLAT: ("converged", "no step, damped or not, lowers the cost further"),
    verdicts.OUT_OF_STEPS: ("max_iterations", ""),
    verdicts.OUT_OF_TIME: ("time_limit", "stopped at the time limit"),
    verdicts.STUCK: ("failed", "no step lowers the cost, yet its gradient is not zero"),
    verdicts.NOT_FINITE: ("failed", ""),
}
_TEXTS = np.array([_VERDICTS.get(k, ("", "")) for k in range(max(_VERDICTS) + 1)], object).T
EPSILON = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    memory = Memory(problem)
    evaluator = memory.evaluator
    memory.packed_state(0)[:] = evaluator.pack(start)
    elimination = Elimination(problem, memory, options)
    listener, held = np.array(signals.new_listener()), np.ascontiguousarray(problem.held)
    costs = np.empty((1 if options.progress else STEPS_AT_A_TIME, problem.form.graphs))
    still = np.ascontiguousarray(problem.still)
    work = elimination.work = WORK.new(
        **memory.fields,
        **elimination.fields,
        evaluator=evaluator.words(),
        listener=address(listener),
        held=address(held),
        still=address(still),
        max_iterations=min(options.max_iterations, 2**62),
        deadline=options.deadline,
        target=options.target,
        required=options.required,
        step_tolerance=options.step_tolerance,
        epsilon=EPSILON[problem.form.dtype],
        each_row=options.each_row,
        weighted=problem.is_weighted,
        first_damping=FIRST_DAMPING * (options.method == "levenberg-marquardt"),
        wary=options.wary,
        proposed_at=-1,
        iterations=-1,
        history=address(costs),
        room=len(costs),
    )
    own, history = work[0], run_to_the_end(loop.run, work, listener, costs, problem, options)

    side, proposed_at = int(own["side"]), int(own["proposed_at"])
    here, solver, rounding = memory.evaluation(side, own["is_linearized"]), None, None
    if proposed_at >= 0:
        there = here if proposed_at == side else memory.evaluation(proposed_at, jacobian=True)
        solver = elimination.solver
        rounding = Rounding(problem, there, memory.parts["reach"].copy())
    worst = [*map(max, memory.parts["verdict"].tolist())]
    reasons, messages = reasons_for(worst, problem, here.state, options)
    return Outcome(here, history, reasons, messages, solver, rounding, None)


def run_to_the_end(
    run: Callable[[int], bool],
    work: np.ndarray,
    listener: np.ndarray,
    costs: np.ndarray,
    problem: Problem,
    options: Options,
) -> list[np.ndarray]:
    """The history of a loop, which records it in `costs` as far as they have room."""
    own, history, is_over = work[0], list[np.ndarray](), False
    while not is_over:
        with problem.stopwatch("step control"):
            is_over = run(address(work))
        signals.raise_heard(listener)
        history.extend(costs[: own["recorded"]].copy())
        if options.progress and own["recorded"] and len(history) > 1:
            options.report(f"step {len(history) - 1}: cost {history[-1].sum():.9g}")
    problem.stopwatch.move("step control", "linearisation", 1e-9 * int(own["evaluating_ns"]))
    problem.stopwatch.move("step control", "elimination", 1e-9 * int(own["eliminating_ns"]))
    return history


def reasons_for(
    worst: list[int], problem: Problem, state: State, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """Each graph's reason and message, from the worst verdict of its parts."""
    reasons, messages = _TEXTS.take(worst, 1)
    if verdicts.OUT_OF_STEPS in worst:
        stopped = np.array(worst) == verdicts.OUT_OF_STEPS
        messages[stopped] = f"stopped at {options.max_iterations} iterations"
    if verdicts.NOT_FINITE in worst:
        broken = np.array(worst) == verdicts.NOT_FINITE
        messages[broken] = what_is_not_finite(problem, state, broken)
    return reasons, messages
