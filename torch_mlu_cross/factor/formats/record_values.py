"""Poses and similarities, to and from the numbers of their records."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds.groups import Transform
from ..manifolds.similarities import Similarity
from ..pose import Pose
from .records import SE2, SIM3, Rows

# A printed unit quaternion is off by its last digit. This much means the columns are wrong.
NORM_SLACK = 0.05
# Past this a scale's square, and what it multiplies, would overflow.
_MOST_LOG_SCALE = 50


def transforms(rows: Rows) -> Any:
    """The `Pose` or `Similarity` in each record."""
    numbers = torch.from_numpy(rows.measured)
    if rows.record.group == SE2:
        return Pose(numbers[:, 2:], numbers[:, :2])
    if rows.record.group == SIM3:
        phi, velocity, log_scale = np.split(rows.measured[:, :7], [3, 6], 1)
        rows.require(
            abs(log_scale[:, 0]) <= _MOST_LOG_SCALE,
            f"has a scale whose logarithm is beyond {_MOST_LOG_SCALE}",
        )
        return Similarity(phi, _integrated(velocity, phi, log_scale, 1), np.exp(log_scale))
    t, rotation = numbers[:, :3], numbers[:, 3:]
    if rotation.shape[1] == 4:
        unit = (rotation.norm(dim=1) - 1).abs() < NORM_SLACK
        rows.require(unit.numpy(), "has a quaternion whose length is not 1")
        return Pose.from_quaternion_xyzw(rotation, t)
    roll, pitch, yaw = (Pose(turn, 0 * t) for turn in torch.diag_embed(rotation).unbind(1))
    return Pose((yaw + pitch + roll).phi, t)


def numbers_of(value: Tensor | Transform) -> Tensor:
    """As g2o's records have them."""
    value = value.detach().to("cpu", torch.float64)
    if isinstance(value, Similarity):
        # The shortest turn, as a whole one has no logarithm.
        phi = (Pose.identity(3) + Pose(value.phi, value.t)).phi.numpy()
        log_scale = value.scale.log().numpy()
        velocity = _integrated(value.t.numpy(), phi, log_scale, -1)
        return torch.from_numpy(np.concatenate([phi, velocity, log_scale], -1))
    if isinstance(value, Pose):
        return torch.cat([value.t, value.phi if value.dim == 2 else value.quaternion_xyzw()], -1)
    assert isinstance(value, Tensor)
    return value


def _integrated(x: np.ndarray, phi: np.ndarray, log_scale: np.ndarray, power: int) -> np.ndarray:
    """W^power x, where Sim(3)'s exponential has the translation W v.

    W = (exp(A) - I) / A with A = log_scale I + [phi]x. Along phi, A multiplies by log_scale, and
    across it by the complex number log_scale + i |phi|.
    """

    def gain(z: np.ndarray) -> np.ndarray:
        small = abs(z) < 1e-20
        return np.where(small, 1, np.expm1(z) / np.where(small, 1, z)) ** power

    angle = np.linalg.norm(phi, axis=-1, keepdims=True)
    axis = phi / np.where(angle > 0, angle, 1)
    along, across = axis * (axis * x).sum(-1, keepdims=True), gain(log_scale + 1j * angle)
    return gain(log_scale) * along + across.real * (x - along) + across.imag * np.cross(axis, x)
