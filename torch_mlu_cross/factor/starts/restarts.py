"""Further starts, for the parts of a graph whose first result looks like the wrong minimum."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from ..compiler.mapping import mapped
from ..model.model import ABSOLUTE
from ..model.table import State
from ..pose import Poses
from ..problem.problem import Problem
from ..solver.descent import descend
from ..solver.fit import Fit
from ..solver.options import Options
from ..solver.outcome import Outcome
from . import chordal, scenes
from .choice import best, mix
from .links import Layout, Linkage, sum_by
from .relaxation import relaxed
from .strays import recalled

# In radians. The start's rotations ignore the translations. If a descent turns one this far, the two
# disagree. On six public graphs that start in the right basin it is 0.03 to 0.16.
_TURNED = 0.3
# Or the cost is this many times what the noise predicts.
_COSTLY = 2
_MOST_STARTS = 3
# Costs that differ by less than this share belong to one minimum.
_DISTINCT = 1e-6


def past_doubt(
    problem: Problem, given: State, start: State, outcome: Outcome, options: Options
) -> Outcome:
    """The best of `outcome`, which came from `start`, and of descents from further starts.

    Each goes on from the last, even if that was worse, until one ends where it did.
    """
    kept = last = outcome
    for _ in range(_MOST_STARTS):
        if options.is_overdue:
            break
        with problem.stopwatch("initialisation"):
            again = _another_start(problem, given, start, last)
        if again is None:
            break
        before = problem.cost_by_part(last.evaluation)
        start, last = again, descend(problem, again, options)
        now = problem.cost_by_part(last.evaluation)
        better = now < (1 - _DISTINCT) * problem.cost_by_part(kept.evaluation)
        if better.all():
            kept = last
        elif better.any():
            kept = descend(problem, mix(problem, better, last.state, kept.state), options)
        if not (np.abs(now - before) > _DISTINCT * before).any():
            break
    return kept


def _another_start(problem: Problem, given: State, start: State, outcome: Outcome) -> State | None:
    """The `outcome` of a descent from `start`, with its doubtful parts started anew, if it has any."""
    columns, solved = problem.structure.columns, outcome.state
    spaces = [space for space in solved if isinstance(space, Poses)]
    if not spaces or problem.is_constrained:
        return None
    costly = Fit.of(problem, outcome.evaluation).exceeds(_COSTLY)
    turns = columns.join({s: mapped(_turns, s, start[s], solved[s]) for s in spaces})
    doubtful = costly | (problem.parts.columns.max(turns, 0.0) > _TURNED)
    state = (doubtful.any() and started_anew(problem, given, outcome, doubtful)) or solved
    if costly.any() and any(
        b.model.symmetry is None and b.symmetry == ABSOLUTE for b in problem.batches
    ):
        state = mix(problem, costly, _turned(problem, given, state), state)
    if costly.any():
        state = scenes.relocated(problem, outcome.evaluation, state)
    if costly.any() and problem.points.any():
        state = recalled(problem, outcome, state, costly)
    return None if state is solved else state


def started_anew(
    problem: Problem, given: State, outcome: Outcome, doubtful: np.ndarray
) -> State | None:
    """The `outcome` with the relaxation's values in these (graphs, parts), where they have loops."""
    state = solved = outcome.state
    is_doubtful = problem.structure.columns.any_of(doubtful[:, problem.parts.columns.labels])
    for space in (space for space in solved if isinstance(space, Poses)):
        linkage = Linkage(problem, given, space)
        nodes = is_doubtful[linkage.columns] & linkage.on_a_loop
        if nodes.any():
            cost = problem.cost_by_part(outcome.evaluation)
            per_pose = np.nan_to_num(cost * doubtful).sum(1) / max(
                np.count_nonzero(nodes[: linkage.poses]), 1
            )
            state = linkage.state(relaxed(linkage, linkage.layout(solved), per_pose), state, nodes)
    return None if state is solved else state


def _turned(problem: Problem, given: State, solved: State) -> State:
    """The odometry's shape where the solved poses are, at the best of a few orientations.

    This is for a custom factor that places poses in the world, since no start can read it.
    """
    shape, candidates = dict(given), []
    spaces = [space for space in given if isinstance(space, Poses)]
    for space in spaces:
        if (found := chordal.frames(problem, given, space)) is not None:
            shape[space] = found
    for space in spaces:
        linkage, dim = Linkage(problem, given, space), space.dim
        (rotations, positions), pieces = linkage.layout(shape), linkage.pieces
        sizes = np.bincount(pieces)[:, None]
        centre, target = (
            (sum_by(pieces, len(sizes), x) / sizes)[:, pieces]
            for x in (positions, linkage.layout(solved).positions)
        )
        # The turns of a square or a cube. One of them is within 63 degrees of any rotation.
        for turn in Rotation.create_group("O" if dim == 3 else "C4").as_matrix()[:, :dim, :dim]:
            layout = Layout(turn @ rotations, (positions - centre) @ turn.T + target)
            candidates.append(linkage.state(layout, solved, ~linkage.in_the_world))
    return best(problem, candidates)


def _turns(space: Poses, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """The angle between the two, in each entry of a step."""
    so, dim = space.so, space.dim
    angles = so.log(so.compose(so.exp(-before[dim:]), so.exp(after[dim:]))).norm(dim=0)
    return angles.expand(space.tangent_size, -1, -1)
