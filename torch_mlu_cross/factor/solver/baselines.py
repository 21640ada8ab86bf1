"""Finds the cameras that measure lengths, and so give their scene a scale."""

import numpy as np
import torch

from ..model.table import State
from ..model.views import View
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..sparse import components


def scaled_poses(problem: Problem, state: State) -> np.ndarray:
    """The block columns of the poses whose cameras see depth, or lie a known length apart.

    A scene can grow if each pose's cameras of known offset are in one place, as the pose can move
    to keep them there. Poses that share a sensor of free offset have to move alike.
    """
    views = [(b, own) for b, own in problem.with_columns() if isinstance(b.model.residual, View)]
    scaled = [own[:, 0] for batch, own in views if _sees_depth(batch, state)]
    if any("sensor" in _view(batch).order for batch, _ in views):
        scaled.append(_with_a_baseline(problem, state, views))
    return np.concatenate([np.zeros(0, np.int64), *scaled])


def _view(batch: FactorBatch) -> View:
    assert isinstance(batch.model.residual, View)
    return batch.model.residual


def _sees_depth(batch: FactorBatch, state: State) -> bool:
    """Whether the pixel changes along a ray. Doubling a point is exact, so rounding cannot say so."""
    view, live = _view(batch), 0 if batch.muted is None else int(batch.muted[0].byte().argmin())
    first = [
        state[s][:, :1, slots[live], None]
        for s, slots in zip(batch.spaces, batch.slots, strict=True)
    ]
    intrinsics = view.named([*first, *(x[:, :1, live, None] for x in batch.data)]).intrinsics
    points = intrinsics.new_tensor([[0.125, 0.25], [0.25, 0.5], [1.0, 2.0]])[:, None]
    near, far = view.project(points, intrinsics.expand(-1, 1, 2))[:, 0].T.tolist()
    return not np.allclose(near, far, rtol=1e-5, atol=0, equal_nan=True)


def _with_a_baseline(
    problem: Problem, state: State, views: list[tuple[FactorBatch, np.ndarray]]
) -> np.ndarray:
    columns = problem.structure.columns
    count, space = len(columns), views[0][0].spaces[0]
    is_known = np.zeros(count, bool)
    is_known[columns.of_space[space]] = problem.still[0, columns.scalars(space)[:3]].any(0)
    # Any other factor on a sensor, such as a prior, is taken to say where it is.
    for batch, own in problem.with_columns():
        is_known[own] |= not isinstance(batch.model.residual, View)
    owners, offsets, links = [], [], [np.zeros((2, 0), np.int64)]
    for batch, own in views:
        order = _view(batch).order
        known = np.ones(len(batch), bool) if batch.muted is None else ~batch.muted[0].cpu().numpy()
        offset = torch.zeros(3, len(batch), device="cpu")
        if "sensor" in order:
            at = order.index("sensor")
            offset = [*batch.gather(state), *batch.data][at][:3, 0]
            if at < len(batch.spaces):
                links.append(own[known & ~is_known[own[:, at]]][:, [0, at]].T)
                known &= is_known[own[:, at]]
        owners.append(own[known, 0])
        offsets.append(offset.cpu().numpy().T[known])
    rig = components.of_links(count, *np.concatenate(links, 1))[1]
    owner, place = np.concatenate(owners), np.concatenate(offsets)
    any_place = np.zeros((count, 3))
    any_place[rig[owner]] = place
    return owner[(place != any_place[rig[owner]]).any(1)]
