"""Starts for a scene: cameras located from known points, and points triangulated from known cameras.

A pose at the identity or a point at the origin counts as having no guess. Those are placed in turns,
each from what is known by then. A variable that has a guess is placed anew only if most of what it is
tied to is fixed, and it keeps the guess if that fits its rays better.
"""

import numpy as np
import torch

from ..factors.geometry import Prior
from ..manifolds.protocol import Space
from ..manifolds.vectors import Vectors
from ..model.table import State
from ..model.views import View
from ..pose import POSES
from ..problem.batch import FactorBatch
from ..problem.problem import Evaluation, Problem
from ..solver.descent import descend
from ..solver.options import Options
from .choice import best
from .placement import Placement
from .resection import LEAST_POINTS

_POSES, _POINTS = POSES[3], Vectors(3)
# A pose that holds the gauge moves only for a mean squared angle this many times smaller.
_FAR_BETTER = 25
# A camera whose sightings cost this much on average, ten sigmas in each direction, is astray.
_ASTRAY = 100
# What has been placed is adjusted whenever the cameras have grown by this factor.
_GROWTH = 1.5
_ADJUSTMENT = Options.rough(max_iterations=3, tolerance=1e-2)
_TRIAL = Options.rough(max_iterations=20, tolerance=1e-6)


def placed(problem: Problem, state: State) -> State:
    """`state` with cameras and points placed, or `state` itself if none needs it."""
    views = _views(problem)
    if not views:
        return state
    state = _at_priors(problem, state)
    pose, point = np.concatenate([batch.slots[:2] for batch in views], 1)
    fixed_poses, fixed_points = (_fixed(problem, space) for space in (_POSES, _POINTS))
    blank_poses = _blank(state[_POSES], pose) & ~fixed_poses
    blank_points = _blank(state[_POINTS], point) & ~fixed_points
    poses = blank_poses | (~fixed_poses & _mostly(fixed_points[point], pose, len(fixed_poses)))
    points = blank_points | (~fixed_points & _mostly(fixed_poses[pose], point, len(fixed_points)))
    if not poses.any() and not points.any():
        return state

    placement = Placement(
        problem, state, _touching(views, poses, points), ~blank_poses, ~blank_points
    )
    held = problem.held[0, problem.structure.columns.scalars(_POSES)].all(0)
    placement.locate(poses, margin=np.where(held, _FAR_BETTER, 1))
    if not points.any():
        # A plane that is seen from afar fits two poses, and only the true cost can tell them apart.
        rival = placement.rival_state()
        if rival is not None:
            return best(
                problem, [descend(problem, x, _TRIAL).state for x in (placement.state(), rival)]
            )
        return placement.state()
    # The identity may be a pose's real value, if the gauge or some other factor put it there.
    placement.known_poses |= held | _in_other_factors(problem)
    _grow(problem, placement, blank_points)
    placement.triangulate(points, least_parallax=0.0)
    return placement.state()


def relocated(problem: Problem, here: Evaluation, state: State) -> State:
    """`state` with the cameras located anew that are astray `here`, or `state` itself."""
    views = _views(problem)
    if not views:
        return state
    every = zip(problem.batches, problem.by_batch(here.costs), strict=True)
    costs = np.concatenate([own.max(0) for batch, own in every if _is_view(batch)])
    pose, fixed = np.concatenate([batch.slots[0] for batch in views]), _fixed(problem, _POSES)
    astray = ~fixed & (np.bincount(pose, costs - _ASTRAY, len(fixed)) > 0)
    if not astray.any():
        return state
    none = np.zeros(state[_POINTS].shape[-1], bool)
    placement = Placement(problem, state, _touching(views, astray, none), ~astray, ~none)
    placement.locate(astray, margin=np.full(len(astray), 2))
    return placement.state()


def _grow(problem: Problem, placement: Placement, points: np.ndarray) -> None:
    """Triangulate and locate in turns. The cameras that see most of what is known come first."""
    rays, adjusted = placement.rays, placement.known_poses.sum()
    new = placement.known_poses.copy()
    while not placement.known_poses[rays.pose].all():
        seen = np.zeros(len(points), bool)
        seen[rays.point[new[rays.pose]]] = True
        placement.triangulate(points & seen)
        if placement.known_poses.sum() >= _GROWTH * adjusted > 0:
            adjusted = placement.known_poses.sum()
            placement.adopt(
                descend(_known_part(problem, placement), placement.state(), _ADJUSTMENT).state
            )
        counts = placement.known_sightings() * ~placement.known_poses
        if counts.max() < LEAST_POINTS:
            placement.triangulate(points, least_parallax=1e-4)
            counts = placement.known_sightings() * ~placement.known_poses
        new = counts >= max(LEAST_POINTS, counts.max() / 2)
        if not new.any():
            return
        placement.locate(new)
        placement.known_poses |= new


def _known_part(problem: Problem, placement: Placement) -> Problem:
    """The sightings of known points from known poses."""
    return problem.subset(
        [
            placement.known_poses[batch.slots[0]] & placement.known_points[batch.slots[1]]
            if _is_view(batch)
            else np.zeros(len(batch), bool)
            for batch in problem.batches
        ],
        reorder=True,
    )


def _at_priors(problem: Problem, state: State) -> State:
    """With each point that has a prior and no guess at the prior's value."""
    for batch in problem.batches:
        if batch.model.residual == Prior(_POINTS):
            slots, values = batch.slots[0], state[_POINTS]
            still = problem.still[0, problem.structure.columns.scalars(_POINTS)].any(0)
            blank = batch.select((_blank(values, slots) & ~still)[slots])
            if len(blank):
                at = torch.from_numpy(blank.slots[0]).to(values.device)
                state = state | {_POINTS: values.index_copy(2, at, blank.data[0])}
    return state


def _is_view(batch: FactorBatch) -> bool:
    return isinstance(batch.model.residual, View)


def _views(problem: Problem) -> list[FactorBatch]:
    return [batch for batch in problem.batches if _is_view(batch) and len(batch)]


def _touching(views: list[FactorBatch], poses: np.ndarray, points: np.ndarray) -> list[FactorBatch]:
    masks = [poses[batch.slots[0]] | points[batch.slots[1]] for batch in views]
    return [b if m.all() else b.select(m) for b, m in zip(views, masks, strict=True) if m.any()]


def _fixed(problem: Problem, space: Space) -> np.ndarray:
    return problem.structure.fixed[problem.structure.columns.of_space[space]]


def _blank(values: torch.Tensor, slots: np.ndarray) -> np.ndarray:
    """Which of the variables are among the `slots`, and all zeros in every graph."""
    return ~values.cpu().numpy().any((0, 1)) & (np.bincount(slots, minlength=values.shape[2]) > 0)


def _mostly(flags: np.ndarray, slots: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(slots, flags - 0.5, count) > 0


def _in_other_factors(problem: Problem) -> np.ndarray:
    found = np.zeros(len(problem.structure.columns), bool)
    for batch, own in problem.with_columns():
        found[own] |= not _is_view(batch)
    return found[problem.structure.columns.of_space[_POSES]]
