"""Poses as the solver holds them: t and then phi on the first axis, (3, ...) or (6, ...).

A step has the same layout and is taken in the pose's own frame: `plus(pose, step)`.
"""

from typing import Any

import torch
from torch import Tensor

from . import so2, so3


def split(pose: Tensor) -> tuple[Any, Tensor, Tensor]:
    """The module for the pose's rotations, then t and phi."""
    return (so2, pose[:2], pose[2:]) if pose.shape[0] == 3 else (so3, pose[:3], pose[3:])


def plus(a: Tensor, b: Tensor) -> Tensor:
    """<Log(Ra Rb), ta + Ra tb>."""
    (so, ta, phi_a), (_, tb, phi_b) = split(a), split(b)
    ra = so.exp(phi_a)
    return torch.cat([ta + so.rotate(ra, tb), so.log(so.compose(ra, so.exp(phi_b)))])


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


def to_step_jacobian(pose: Tensor, jacobian: Tensor) -> Tensor:
    """Turn (m, size, ...) derivatives by a pose's coordinates into derivatives by its step."""
    so, _, phi = split(pose)
    _, by_t, by_phi = split(jacobian.transpose(0, 1))
    by_t = so.rotate(so.exp(-phi[:, None]), by_t)
    return torch.cat([by_t, so.left_jacobian_inverse(phi, by_phi)]).transpose(0, 1)
