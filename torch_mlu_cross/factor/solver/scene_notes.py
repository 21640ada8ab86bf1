"""What a user should know of a scene's points: which are weakly seen, or behind a camera."""

import numpy as np

from ..compiler.mapping import mapped
from ..errors import listed
from ..problem.problem import Evaluation, Problem
from . import weak_points


def scene_notes(problem: Problem, here: Evaluation) -> list[str]:
    if not (problem.has_points or any(batch.model.depth for batch in problem.batches)):
        return []
    columns, state = problem.structure.columns, here.state
    weak, behind = np.zeros(len(columns), bool), np.zeros(len(columns), bool)
    if problem.has_points:
        if here.jacobian is None:
            here = problem.evaluate(state, jacobian=True)
        weak = columns.any_of(weak_points.damping(problem, here) > 0)
    for batch, own in problem.with_columns():
        if batch.model.depth and batch.symmetry:
            depth = mapped(batch.model.depth, *batch.gather(state), *batch.data)
            points = [k for k in batch.symmetry.moving if batch.spaces[k].is_position]
            behind[own[(depth <= 0).any(0).cpu().numpy()][:, points]] = True
    findings = {"seen too weakly to have a depth": weak, "behind a camera that sees it": behind}
    return [
        f"{finding}: {listed(columns.labels(np.flatnonzero(which)))}"
        for finding, which in findings.items()
        if which.any()
    ]
