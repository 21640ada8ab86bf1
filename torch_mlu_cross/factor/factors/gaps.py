"""The gaps that a plan has to keep open: from a body to obstacles, and between an arm's own links."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .arm import Arm, Spheres, centres, frames, spheres_along
from .distance_grid import DistanceGrid, sample, steepness

# Interpolation and diagonals make a grid steeper than it is between neighbours. This allows for both.
_OVERSHOOT = 2.0


class Gaps(Protocol):
    """Some distances between surfaces, as functions of a body's positions."""

    @property
    def count(self) -> int: ...

    @property
    def resolution(self) -> float:
        """A change of a gap that is too small to be worth reporting."""

    def __call__(self, positions: Tensor, which: Tensor) -> Tensor:
        """(...), for (size, ...) positions and the gaps' numbers, whose axes broadcast."""

    def rates(self, extent: np.ndarray) -> np.ndarray:
        """(size, count): the most that each gap changes with each position, within +-`extent`."""

    def room(self) -> np.ndarray:
        """(2, size): finite bounds within which it makes sense to look for a way."""


@dataclass(frozen=True)
class RoundRobot:
    grid: DistanceGrid
    radius: float
    count = 1

    @property
    def resolution(self) -> float:
        return self.grid.cell

    def __call__(self, positions: Tensor, which: Tensor) -> Tensor:
        return sample(self.grid, positions) - self.radius

    def rates(self, extent: np.ndarray) -> np.ndarray:
        return np.full((self.grid.dim, 1), _OVERSHOOT * steepness(self.grid))

    def room(self) -> np.ndarray:
        lower = _numbers(self.grid.origin)
        return np.stack([lower, lower + self.grid.cell * (np.array(self.grid.values.shape) - 1)])


@dataclass(frozen=True)
class Body:
    """An arm's own spheres or, if it has none, so many of this `radius` on each link."""

    arm: Arm
    counts: tuple[int, ...] = ()
    radius: float = 0.0

    def spheres(self) -> Spheres:
        return self.arm.spheres or spheres_along(self.arm, self.counts, self.radius)

    def levers(self, extent: np.ndarray) -> np.ndarray:
        """(joints, spheres): the most that each sphere moves with each joint."""
        link, centre, _ = map(_numbers, self.spheres())
        slides = np.array(self.arm.prismatic)
        # The longest that the chain can be from the first joint to each.
        lengths = np.linalg.norm(_numbers(self.arm.links), axis=1)
        chain = np.cumsum(np.append(0, lengths[:-1]) + slides * extent)
        lever = chain[link - 1] + np.linalg.norm(centre, axis=1) - chain[:, None]
        return np.where(slides[:, None], 1.0, lever) * (np.arange(len(slides))[:, None] < link)

    def room(self) -> np.ndarray:
        """The limits. One that is missing is half a turn away, or for a slide the arm's length."""
        lower, upper = _numbers(self.arm.lower), _numbers(self.arm.upper)
        far = np.where(self.arm.prismatic, self.length, np.pi)
        middle = np.clip(0.0, lower, upper)
        return np.stack([np.maximum(lower, middle - far), np.minimum(upper, middle + far)])

    @property
    def length(self) -> float:
        return float(self.arm.links.detach().norm(dim=1).sum()) or 1.0


@dataclass(frozen=True)
class ArmToObstacles:
    """`moving` has the spheres that are not on the base, which may well stand on an obstacle."""

    grid: DistanceGrid
    body: Body
    moving: Tensor = field(compare=False)

    @classmethod
    def of(cls, grid: DistanceGrid, body: Body) -> "ArmToObstacles":
        return cls(grid, body, body.spheres().link.cpu().nonzero()[:, 0])

    @property
    def count(self) -> int:
        return len(self.moving)

    @property
    def resolution(self) -> float:
        return self.grid.cell

    def __call__(self, positions: Tensor, which: Tensor) -> Tensor:
        arm, spheres = self.body.arm, self.body.spheres()
        own = self.moving.to(which.device)[which]
        centre = centres(arm, frames(arm, positions), spheres, own)
        return sample(self.grid, centre[: self.grid.dim]) - spheres.radius.to(centre)[own]

    def rates(self, extent: np.ndarray) -> np.ndarray:
        return _OVERSHOOT * steepness(self.grid) * self.body.levers(extent)[:, self.moving.numpy()]

    def room(self) -> np.ndarray:
        return self.body.room()


@dataclass(frozen=True)
class ArmToItself:
    """`pairs` is (2, count) spheres, of which the first is nearer the base. `key` stands for it."""

    body: Body
    pairs: Tensor = field(compare=False)
    key: bytes

    @classmethod
    def of(cls, body: Body, pairs: np.ndarray) -> "ArmToItself":
        return cls(body, torch.from_numpy(np.ascontiguousarray(pairs)), pairs.tobytes())

    @property
    def count(self) -> int:
        return self.pairs.shape[1]

    @property
    def resolution(self) -> float:
        return 0.005 * self.body.length

    def __call__(self, positions: Tensor, which: Tensor) -> Tensor:
        arm, spheres = self.body.arm, self.body.spheres()
        placed, pair = frames(arm, positions), self.pairs.to(which.device)[:, which]
        first, second = (centres(arm, placed, spheres, own) for own in pair)
        # The floor keeps the gradient finite where two centres meet.
        apart = (first - second).square().sum(0).clamp(min=1e-30).sqrt()
        return apart - spheres.radius.to(apart)[pair].sum(0)

    def rates(self, extent: np.ndarray) -> np.ndarray:
        first, second = self.pairs.numpy()
        # A joint that carries both spheres leaves their distance as it is.
        between = np.arange(len(extent))[:, None] >= _numbers(self.body.spheres().link)[first]
        return self.body.levers(extent)[:, second] * between

    def room(self) -> np.ndarray:
        return self.body.room()


def _numbers(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)
