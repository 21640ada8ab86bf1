"""Places the landmarks of which poses have only ranges or bearings, by linear least squares.

With w standing for |p|^2, a range d from t says `w - 2 t . p = d^2 - |t|^2`. A bearing u from t says
`(I - u u') (p - t) = 0`.
"""

import numpy as np
import torch

from ..factors import sightings
from ..manifolds import directions, poses
from ..manifolds.vectors import Vectors
from ..model.table import State
from ..pose import Poses
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from .links import on_host, sum_by

# A direction whose weight is below this share of the largest is left open by the measurements.
_OPEN = 1e-10


def intersected(problem: Problem, state: State) -> State:
    """`state` with those landmarks placed, or `state` itself if there are none."""
    for points in [space for space in state if isinstance(space, Vectors)]:
        batches = [b for b in problem.batches if _is_partial(b) and points in b.spaces]
        if batches:
            state = state | {points: _placed(problem, state, points, batches)}
    return state


def _is_partial(batch: FactorBatch) -> bool:
    sorts = {type(space) for space in batch.spaces}
    is_range = isinstance(batch.model.residual, sightings.Range)
    return sorts == {Poses, Vectors} and (is_range or batch.model == sightings.BEARING)


def _placed(
    problem: Problem, state: State, points: Vectors, batches: list[FactorBatch]
) -> torch.Tensor:
    old, dim = state[points], points.size
    seen = [batch.slots[batch.spaces.index(points)] for batch in batches]
    frames = [batch.gather(state)[1 - batch.spaces.index(points)] for batch in batches]
    slots, count = np.concatenate(seen), old.shape[-1]
    views = np.bincount(slots, minlength=count)
    # Positions count from the middle of each landmark's observers, or their squares would lose digits.
    centre = sum_by(slots, count, on_host(torch.cat(frames, -1)[:dim])) / views.clip(min=1)[:, None]

    normal = np.zeros((len(centre), count, dim + 2, dim + 2))
    ahead = np.zeros(centre.shape)
    for batch, own, frame in zip(batches, seen, frames, strict=True):
        t = on_host(frame[:dim]) - centre[:, own]
        if batch.model == sightings.BEARING:
            local = batch.data[0]
            local = directions.unit(local) if dim == 3 else torch.stack([local.cos(), local.sin()])
            u = on_host(poses.to_world(frame, local) - frame[:dim])
            across = np.eye(dim) - u[..., None] * u[..., None, :]
            rows = np.concatenate([across, 0 * u[..., None], across @ t[..., None]], -1)
            ahead += sum_by(own, count, u)
        else:
            d = on_host(batch.data[0][None])
            right = d**2 - np.square(t).sum(-1, keepdims=True)
            # Divided so that the error is a length, as a bearing's is.
            rows = (
                np.concatenate([-2 * t, 0 * d + 1, right], -1) / (2 * d.mean(1, keepdims=True))
            )[:, :, None]
        if batch.muted is not None:
            rows = np.where(batch.muted.cpu().numpy()[..., None, None], 0.0, rows)
        normal += sum_by(own, count, np.nan_to_num(rows.swapaxes(2, 3) @ rows))

    solved = np.linalg.pinv(normal[..., :-1, :-1], _OPEN, hermitian=True) @ normal[..., :-1, -1:]
    p, w = solved[..., :dim, 0], solved[..., dim, 0]
    # Ranges from along a line or a plane leave the side open, and one ray the distance.
    weights, axes = np.linalg.eigh(normal[..., :dim, :dim])
    is_open = weights[..., :1] <= _OPEN * weights[..., -1:]
    aside = np.sqrt((w - np.square(p).sum(-1)).clip(min=0))[..., None] * axes[..., 0]
    p = centre + p + is_open * np.where(ahead.any(-1, keepdims=True), ahead, aside)

    free = ~problem.still[:, problem.structure.columns.scalars(points)].swapaxes(0, 1) & (views > 0)
    new = torch.from_numpy(np.moveaxis(p, -1, 0)).to(old)
    return torch.where(torch.from_numpy(free).to(old.device), new, old)
