"""Unit directions in 3-D, stored as unit vectors. A step is two angles, about the axes `across`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import so3
from .protocol import Manifold, Space


@dataclass(frozen=True)
class Directions(Space):
    """The manifold of (..., 3) unit vectors. What a user gives is normalised."""

    size, tangent_size = 3, 2
    noun = "direction"
    world_dim = 3

    def identity(self) -> Tensor:
        return torch.tensor([0, 0, 1], dtype=torch.float64)

    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        ahead = unit(x)
        first, second = across(ahead)
        return so3.rotate(so3.exp(step[:1] * first + step[1:] * second), ahead)

    def local(self, x: Tensor, y: Tensor) -> Tensor:
        return angles_between(x, y)

    def moved(self, x: Tensor, pose: Tensor, scale: float) -> Tensor:
        return so3.rotate(so3.exp(pose[3:]), x)

    def normalized(self, x: Tensor) -> Tensor:
        return unit(x)

    def __str__(self) -> str:
        return "directions"


def unit(x: Tensor) -> Tensor:
    return x * so3.dot(x, x).rsqrt()


def across(ahead: Tensor) -> tuple[Tensor, Tensor]:
    """Two unit axes at right angles to a unit vector.

    The first is `ahead` x z or, within 26 degrees of a pole, `ahead` x x. The second is `ahead` x
    the first. No choice is continuous over the whole sphere.
    """
    axes = so3.identity_like(ahead)
    first = unit(so3.cross(ahead, torch.where(ahead[2].abs() < 0.9, axes[2], axes[0])))
    return first, so3.cross(ahead, first)


def angles_between(x: Tensor, y: Tensor) -> Tensor:
    """The shortest turn from `x` to `y`, which have any lengths, about the axes across `x`."""
    ahead, y = unit(x), unit(y)
    first, second = across(ahead)
    cosine, sines = so3.dot(y, ahead), torch.cat([-so3.dot(y, second), so3.dot(y, first)])
    # Every way is as short to the opposite point. A nudge picks one, and leaves a slope to follow.
    epsilon = torch.finfo(y.dtype).eps
    opposite = (so3.dot(sines, sines) < epsilon**2) & (cosine < 0)
    sines = torch.cat([sines[:1] + 2 * epsilon * opposite.to(y.dtype), sines[1:]])
    # The angle over its sine is asin(s) / s = 1 + s^2 / 6 + 3 s^4 / 40 + ... for a small turn.
    square = so3.dot(sines, sines)
    small = (square < epsilon ** (1 / 3)) & (cosine > 0)
    sine = square.masked_fill(small, 1.0).sqrt()
    series = 1 + square * (1 / 6 + square * (3 / 40))
    return torch.where(small, series, sine.atan2(cosine) / sine) * sines


S2: Manifold = Directions()
"""The manifold of directions, as (..., 3) unit vectors. A step is two angles across the direction."""
