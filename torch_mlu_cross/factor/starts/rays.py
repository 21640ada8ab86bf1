"""The ray of each pixel. Newton's method inverts the projection, so any camera model will do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.mapping import mapped
from ..manifolds import poses, so3
from ..model.feed import take
from ..model.table import State
from ..model.views import View
from ..problem.batch import FactorBatch

_MOST_ROUNDS = 30
# A step of this size, in radians, leaves an error of about its square.
_SETTLED = 1e-3
# In stereographic coordinates, which are half angles near the axis. From in front of a pinhole,
# a step this long cannot reach the mirror image behind it.
_LONGEST_TURN = 0.4


class Rays(NamedTuple):
    """In the frames of their poses. The first axis is the rays', and any second the graphs'.

    Attributes:
        pose, point: slots.
        weight: 0 for a factor that is muted, or whose pixel has no ray, and otherwise 1.
        length: how far along the ray a camera that sees depth puts the point.
        firmness: the weight of an error along the ray, against that of one across it.
    """

    pose: np.ndarray
    point: np.ndarray
    origin: np.ndarray
    direction: np.ndarray
    weight: np.ndarray
    length: np.ndarray
    firmness: np.ndarray

    def select(self, index: np.ndarray) -> "Rays":
        return Rays(*(x[index] for x in self))


def rays_of(batches: Sequence[FactorBatch], state: State) -> Rays:
    """Of batches whose residuals are `View`s, with intrinsics and sensors as they are in `state`."""
    parts = [_of_batch(batch, state) for batch in batches]
    return parts[0] if len(parts) == 1 else Rays(*map(np.concatenate, zip(*parts, strict=True)))


def _of_batch(batch: FactorBatch, state: State) -> Rays:
    view = batch.model.residual
    assert isinstance(view, View)
    others = [take(state[s], own) for s, own in zip(batch.spaces[2:], batch.slots[2:], strict=True)]
    named = dict(zip(view.order[2:], [*others, *batch.data], strict=True))
    pixel, sensor = named["pixel"], named.get("sensor")
    unknowns = min(len(pixel), 3)
    search = pixel.new_zeros(_HEADER + 2 * unknowns, *pixel.shape[1:])
    for _ in range(_MOST_ROUNDS):
        search = mapped(_NewtonStep(view.project, unknowns), search, named["intrinsics"], pixel)
        if not search[_TURN].max() > _SETTLED:
            break
    found = search.cpu().double().numpy().T
    point, origin = found[..., _POINT], np.zeros((*found.shape[:2], 3))
    length = np.sqrt(np.einsum("ngi,ngi->ng", point, point))
    if sensor is not None:
        origin = sensor[:3].cpu().double().numpy().T
        point = mapped(poses.to_world, sensor, search[_POINT]).cpu().numpy().T - origin
    live = np.isfinite(length) & (found[..., _FIT] > 0)
    if batch.muted is not None:
        live &= ~batch.muted.cpu().numpy().T
    direction, firmness = point / length[..., None], found[..., _FIRMNESS]
    if not live.all():
        direction[~live] = length[~live] = firmness[~live] = 0
    return Rays(batch.slots[0], batch.slots[1], origin, direction, live * 1.0, length, firmness)


# A search has the point that it will try next, the firmness there, the angle of that step, and one
# over the least squared error so far. Then come the coordinates that gave that error, and the step.
_POINT, _FIRMNESS, _TURN, _FIT, _HEADER = slice(3), 3, 4, 5, 6


@dataclass(frozen=True)
class _NewtonStep:
    """Takes a search's step if it lowers the error, and otherwise halves it.

    The coordinates are a direction's stereographic ones and, with a third number in a pixel, the
    logarithm of the distance. Slopes are by differences, which needs nothing of the projection.
    """

    project: Callable[[Tensor, Tensor], Tensor]
    unknowns: int

    def __call__(self, search: Tensor, intrinsics: Tensor, pixel: Tensor) -> Tensor:
        best, step = search[_HEADER:].chunk(2)
        here, nudge = best + step, torch.finfo(search.dtype).eps ** 0.5
        image = self.project(_point_at(here), intrinsics)
        slopes = [
            (self.project(_point_at(here + nudge * axis), intrinsics) - image) / nudge
            for axis in so3.identity_like(here)
        ]
        error, squares = pixel - image, [so3.dot(x, x) for x in slopes]
        # A stereographic coordinate is half an angle, so this is the square of a pixel per radian.
        across = (squares[0] + squares[1]) / 8
        newton = _least_squares(slopes, error, 1e-12 * across)
        newton = torch.cat(
            [newton[:2].clamp(-_LONGEST_TURN, _LONGEST_TURN), newton[2:].clamp(-1, 1)]
        )
        fit, before = 1 / so3.dot(error, error), search[_FIT, None]
        better = fit > before
        best, step = torch.where(better, here, best), torch.where(better, newton, step / 2)
        firmness = torch.where(better, sum(squares[2:]) / across, search[_FIRMNESS, None])
        turn = (2 * step.abs().amax(0, keepdim=True)).nan_to_num(0.0)
        header = [_point_at(best + step), firmness, turn, torch.where(better, fit, before)]
        return torch.cat([*header, best, step])


def _point_at(coordinates: Tensor) -> Tensor:
    square = so3.dot(coordinates[:2], coordinates[:2])
    direction = torch.cat([2 * coordinates[:2], 1 - square]) / (1 + square)
    return direction * coordinates[2:].exp() if len(coordinates) == 3 else direction


def _least_squares(columns: list[Tensor], target: Tensor, damping: Tensor) -> Tensor:
    """The weights of the columns, by Gram-Schmidt."""
    first, rest = columns[0], columns[1:]
    dual = first / (so3.dot(first, first) + damping)
    if not rest:
        return so3.dot(dual, target)
    *others, left = (x - so3.dot(dual, x) * first for x in (*rest, target))
    weights = _least_squares(others, left, damping)
    remainder = target - (torch.stack(rest) * weights[:, None]).sum(0)
    return torch.cat([so3.dot(dual, remainder), weights])
