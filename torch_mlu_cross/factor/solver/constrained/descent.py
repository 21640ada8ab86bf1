"""Sets the compiled loop up, runs it, and says how it ended."""

import numpy as np

from ...model.table import State
from ...problem.problem import Evaluation, Problem
from .. import augmented, diagnosis, linear
from ..options import Options
from ..outcome import Outcome
from ..rounding import Rounding
from ..unconstrained.descent import reasons_for, run_to_the_end
from ..unconstrained.step_control import FIRST_DAMPING
from ..unconstrained.work import FLAT, STUCK
from . import conflicts, loop
from .services import Services
from .workspace import Workspace, spare_workspaces

# Within this of its bound, as a share of the bound or of 1, a row may be what determines a solution.
_TOUCHING = 1e-7


def descend(problem: Problem, start: State, options: Options) -> Outcome:
    spare = spare_workspaces(problem)
    try:
        workspace = spare.pop()
    except IndexError:
        workspace = Workspace(problem)
    outcome = _descend(problem, start, options, workspace)
    spare.append(workspace)
    return outcome


def _descend(problem: Problem, start: State, options: Options, workspace: Workspace) -> Outcome:
    evaluator, own, arrays = problem.evaluator, workspace.own, workspace.arrays
    packed, *by_graph, start_costs, violations = workspace.reset(problem)
    packed = packed.view(evaluator.dtype)[: evaluator.size]
    packed[:] = evaluator.pack(start)
    structure, last = options.multipliers or (None, 0.0)
    arrays["multipliers"][:] = last if structure is problem.structure else 0.0
    services, costs = Services(problem, workspace), arrays["history"]
    if workspace.second_layout is None:
        # Now, so that no step in the middle of a control loop has to wait for the compiler.
        with problem.stopwatch("set-up"):
            services.second_order(start)
    costs = costs[:1] if options.progress else costs
    own["evaluator"], own["services"] = evaluator.words(), id(services)
    own["iterations"], own["room"] = -1, len(costs)
    own["max_iterations"], own["deadline"] = min(options.max_iterations, 2**60), options.deadline
    own["target"], own["required"] = options.target, options.required
    own["tolerance"], own["step_tolerance"] = options.constraint_tolerance, options.step_tolerance
    own["each_row"], own["weighted"] = options.each_row, problem.is_weighted
    own["first_damping"] = FIRST_DAMPING * (options.method == "levenberg-marquardt")
    own["by_qr"], own["may_try_qr"] = options.elimination == "qr", options.elimination is None
    own["has_points"] = problem.has_points
    history = run_to_the_end(loop.run, workspace.work, arrays["listener"], costs, problem, options)

    graphs = problem.form.graphs
    costs, residuals, multipliers, sides, jacobian = (x.reshape(graphs, -1) for x in by_graph)
    here = Evaluation(evaluator.unpack(packed), costs, residuals, jacobian)
    if own["was_projected"]:
        history[-1] = here.cost
    verdicts = arrays["verdicts"].tolist()
    reasons, messages = reasons_for(verdicts, problem, here.state, options)
    for graph in (graph for graph, verdict in enumerate(verdicts) if verdict == STUCK):
        in_conflict = workspace.parts["in_conflict"][graph][problem.parts.rows.labels]
        if in_conflict.any():
            sides[graph] *= in_conflict
            weights = arrays["penalties"][graph] * residuals[graph] ** 2
            is_equality = arrays["lower"][graph] == arrays["upper"][graph]
            messages[graph] = conflicts.message(problem, sides[graph], is_equality, weights)
    solver = rounding = None
    is_doubtful = own["by_qr"] or own["weakest"] < diagnosis.SUSPICIOUS_UNDER_CONSTRAINTS
    if own["proposals"] and (is_doubtful or own["is_single"]):
        solver, held = _factorized(problem, here, sides, workspace)
        rounding = Rounding(problem, held, workspace.parts["reach"].copy())
    elif own["proposals"]:
        rounding = Rounding(problem, here, workspace.parts["reach"].copy())
    limits = multipliers, sides, arrays["met"].copy(), violations, start_costs
    return Outcome(here, history, reasons, messages, solver, rounding, *limits)


def _factorized(
    problem: Problem, here: Evaluation, sides: np.ndarray, workspace: Workspace
) -> tuple[linear.LinearSolver, Evaluation]:
    """For the checks of a solution, with the rows that are held or that touch a bound."""
    arrays, parts = workspace.arrays, workspace.parts
    if workspace.bounds:
        whole = problem.evaluate(here.state, jacobian=True)
        assert whole.jacobian is not None
        room = np.minimum(whole.residuals - arrays["lower"], arrays["upper"] - whole.residuals)
        touching = room <= _TOUCHING * np.maximum(np.abs(whole.residuals), 1)
        kept = ~problem.hard_rows | (sides != 0) | touching
        jacobian = augmented.scale_rows(problem.structure.pattern, whole.jacobian, kept)
        here = here._replace(jacobian=jacobian)
    solver = (linear.QR if workspace.own["by_qr"] else linear.Cholesky)(problem, here)
    # Short of a solution, the rows that happen to be held say nothing of whether it is determined.
    unknown = parts["in_conflict"] | (parts["has_inequalities"] & (parts["verdict"] > FLAT))
    solver.weakest[unknown], solver.forced_damping[unknown] = 1.0, 0.0
    return solver, here
