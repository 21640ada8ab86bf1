"""Rigid motions, stored as t and then phi: (3, ...) or (6, ...).

A step has the same layout and is taken in the pose's own frame: `plus(pose, step)`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import so2, so3
from .groups import LieGroup
from .protocol import Motion


@dataclass(frozen=True)
class RigidMotions(LieGroup):
    """`pose.Poses` completes this with the class in which users hold them."""

    dim: int
    noun = "pose"
    anchors = Motion.RIGID

    @property
    def size(self) -> int:  # type: ignore[override]
        return 3 * (self.dim - 1)

    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        return plus(x, step)

    def local(self, x: Tensor, y: Tensor) -> Tensor:
        return minus(y, x)

    def act(self, x: Tensor, points: Tensor) -> Tensor:
        return to_world(x, points)

    def moved(self, x: Tensor, pose: Tensor, scale: float) -> Tensor:
        return plus(pose, torch.cat([scale * x[: self.dim], x[self.dim :]]))

    def perturbed(self, x: Tensor, step: Tensor) -> Tensor:
        return perturbed(x, step)

    def magnitudes(self, x: Tensor) -> Tensor:
        # A step is in the pose's frame, so each of its entries meets the largest coordinate.
        _, t, phi = split(x.abs())
        return torch.cat([t.amax(0).expand_as(t), torch.ones_like(phi)])

    def __str__(self) -> str:
        return f"{self.dim}-D poses"


def split(pose: Tensor) -> tuple[Any, Tensor, Tensor]:
    """The module for the pose's rotations, then t and phi."""
    return (so2, pose[:2], pose[2:]) if pose.shape[0] == 3 else (so3, pose[:3], pose[3:])


def plus(a: Tensor, b: Tensor) -> Tensor:
    """<Log(Ra Rb), ta + Ra tb>."""
    (so, ta, phi_a), (_, tb, phi_b) = split(a), split(b)
    ra = so.exp(phi_a)
    return torch.cat([ta + so.rotate(ra, tb), so.log(so.compose(ra, so.exp(phi_b)))])


def perturbed(pose: Tensor, step: Tensor) -> Tensor:
    """`plus` to first order in the step."""
    (so, _, phi), (_, t_step, phi_step) = split(pose), split(step)
    return torch.cat([to_world(pose, t_step), so.perturbed(phi, phi_step)])


def minus(a: Tensor, b: Tensor) -> Tensor:
    """<Log(Rb' Ra), Rb' (ta - tb)>."""
    (so, ta, phi_a), (_, tb, phi_b) = split(a), split(b)
    back = so.exp(-phi_b)
    return torch.cat([so.rotate(back, ta - tb), so.log(so.compose(back, so.exp(phi_a)))])


def to_world(pose: Tensor, point: Tensor) -> Tensor:
    so, t, phi = split(pose)
    return t + so.rotate(so.exp(phi), point)


def to_local(pose: Tensor, point: Tensor) -> Tensor:
    so, t, phi = split(pose)
    return so.rotate(so.exp(-phi), point - t)


def homogeneous(linear: Tensor, t: Tensor) -> Tensor:
    """The (..., dim + 1, dim + 1) matrix of `linear @ x + t`. Here the components come last."""
    top = torch.cat([linear, t[..., None]], -1)
    last = torch.eye(top.shape[-1], dtype=top.dtype, device=top.device)[-1:]
    return torch.cat([top, last.expand(*top.shape[:-2], -1, -1)], -2)
