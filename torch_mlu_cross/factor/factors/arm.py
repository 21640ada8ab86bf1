"""The kinematics of a serial arm."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import so3
from ..tensors import as_float_tensor, require_finite


class Arm:
    """A chain of revolute joints. With every angle zero, all frames are aligned with the world's.

    Args:
        axes: (joints, 3), what each joint turns about. A planar arm has (0, 0, 1) throughout, and
            meets a 2-D grid or target by its x and y.
        links: (joints, 3), from each joint to the next one, or to the tip, in that joint's frame.
        radius: of the links, for collisions.
        base: where the first joint is.
    """

    def __init__(self, axes: Any, links: Any, radius: float = 0.0, base: Any = (0, 0, 0)) -> None:
        axes, self.links = as_float_tensor(axes, "axes"), as_float_tensor(links, "links")
        self.base, self.radius = as_float_tensor(base, "base"), float(radius)
        shaped = (
            axes.dim() == 2 and axes.shape[1] == 3 and len(axes) and axes.shape == self.links.shape
        )
        if not shaped or self.base.shape != (3,) or not 0 <= self.radius < math.inf:
            raise GraphError(
                "an arm needs axes and links of one shape (joints, 3), a base of (3,) and a radius "
                f"of 0 or more; got {tuple(axes.shape)}, {tuple(self.links.shape)}, "
                f"{tuple(self.base.shape)} and {radius}"
            )
        require_finite(axes / axes.norm(dim=1, keepdim=True), "the direction of an axis")
        self.axes = axes

    def positions(self, angles: Any) -> Tensor:
        """(..., joints + 1, 3) for (..., joints) angles: each joint, and then the tip."""
        return frames(self, self._by_joint(angles))[0].movedim((0, 1), (-1, -2))

    def jacobian(self, angles: Any) -> Tensor:
        """(..., 3, joints): how the tip moves with each angle."""
        origins, axes = frames(self, self._by_joint(angles))
        return so3.cross(axes, origins[:, -1:] - origins[:, :-1]).movedim((0, 1), (-2, -1))

    def _by_joint(self, angles: Any) -> Tensor:
        angles = as_float_tensor(angles, "angles")
        if angles.shape[-1:] != (len(self.axes),):
            raise GraphError(
                f"this arm has {len(self.axes)} joints; got angles of {tuple(angles.shape)}"
            )
        return angles.movedim(-1, 0)


def frames(arm: Arm, angles: Tensor) -> tuple[Tensor, Tensor]:
    """In the world, the joints and tip, (3, joints + 1, ...), and the axes, (3, joints, ...)."""

    def constant(vector: Tensor) -> Tensor:
        return vector.to(angles).view(3, *[1] * (angles.dim() - 1))

    origins, axes = [constant(arm.base).expand(3, *angles.shape[1:])], []
    rotor = so3.exp(torch.zeros_like(origins[0]))
    for axis, link, half in zip(arm.axes, arm.links, 0.5 * angles, strict=True):
        unit = constant(axis / axis.norm())
        axes.append(so3.rotate(rotor, unit))
        rotor = so3.compose(rotor, so3.Rotor(half.cos()[None], unit * half.sin()))
        origins.append(origins[-1] + so3.rotate(rotor, constant(link)))
    return torch.stack(origins, 1), torch.stack(axes, 1)


def points_along(
    arm: Arm, angles: Tensor, spacing: float, jacobian: bool
) -> tuple[Tensor, Tensor | None]:
    """Points along the links, (3, points, ...), and their Jacobian, (3, points, joints, ...)."""
    origins, axes = frames(arm, angles)
    # One by one, as `tolist` fails under the `torch.func` of torch 2.5.
    counts = [max(1, math.ceil(length.item() / spacing)) for length in arm.links.norm(dim=1)]
    links = [link for link, count in enumerate(counts) for _ in range(count)]
    shares = [(k + 1) / count for count in counts for k in range(count)]
    trailing, link = [1] * (angles.dim() - 1), torch.tensor(links, device=angles.device)
    share = angles.new_tensor(shares).view(-1, *trailing)
    points = origins[:, link].lerp(origins[:, link + 1], share)
    if not jacobian:
        return points, None
    carries = torch.arange(len(counts), device=angles.device) <= link[:, None]
    swing = so3.cross(axes[:, None], points[:, :, None] - origins[:, None, :-1])
    return points, swing * carries.view(*carries.shape, *trailing)
