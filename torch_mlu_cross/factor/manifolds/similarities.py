"""Sim(3): rigid motions with a scale, stored as t, phi and the scale's logarithm, (7, ...)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..tensors import as_float_tensor
from . import poses
from .groups import LieGroup, Transform, broadcast_parts
from .protocol import Manifold, Motion


class Similarity(Transform):
    """A batch of the values of `Sim3`. It maps a point x of its own frame to `scale Exp(phi) x + t`.

    `phi` and `t` are (..., 3). `scale` is positive, and is a number, (..., 1), or has the batch
    shape of `t`. As for a `Pose`, `a + b` does b in the frame of a, and `a - b` is a as b sees it.
    """

    __slots__ = _PARTS = ("phi", "t", "scale")
    t: Tensor
    scale: Tensor

    def __init__(self, phi: Any, t: Any, scale: Any = 1.0) -> None:
        like = next((x for x in (t, phi, scale) if isinstance(x, Tensor)), None)
        phi, t = as_float_tensor(phi, "phi", like), as_float_tensor(t, "t", like)
        scale = as_float_tensor(scale, "scale", like)
        if scale.dim() == 0 or scale.shape == t.shape[:-1]:
            scale = scale[..., None]
        if (phi.shape[-1:], t.shape[-1:], scale.shape[-1:]) != ((3,), (3,), (1,)):
            raise GraphError(
                "a similarity needs phi (..., 3), t (..., 3) and scale (..., 1); "
                f"got {tuple(phi.shape)}, {tuple(t.shape)} and {tuple(scale.shape)}"
            )
        self.phi, self.t, self.scale = broadcast_parts(phi, t, scale)

    def vector(self) -> Tensor:
        """t, phi and the scale's logarithm, (..., 7): the order of residuals and covariances."""
        return torch.cat([self.t, self.phi, self.scale.log()], -1)

    def matrix(self) -> Tensor:
        """The homogeneous matrix, (..., 4, 4)."""
        return poses.homogeneous(self.scale[..., None] * self.rotation_matrix(), self.t)

    def _group(self) -> LieGroup:
        return Similarities()


@dataclass(frozen=True)
class Similarities(LieGroup):
    """The manifold of `Similarity`s. A step is one more, as t, phi and the scale's logarithm."""

    dim, size = 3, 7
    noun = "similarity"
    anchors = Motion.SIMILARITY
    value_type = Similarity

    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        """<Log(Rx Rs), tx + sx Rx ts, sx ss>."""
        scaled = torch.cat([x[6:].exp() * step[:3], step[3:6]])
        return torch.cat([poses.plus(x[:6], scaled), x[6:] + step[6:]])

    def perturbed(self, x: Tensor, step: Tensor) -> Tensor:
        scaled = torch.cat([x[6:].exp() * step[:3], step[3:6]])
        return torch.cat([poses.perturbed(x[:6], scaled), x[6:] + step[6:]])

    def local(self, x: Tensor, y: Tensor) -> Tensor:
        """<Log(Rx' Ry), Rx' (ty - tx) / sx, sy / sx>."""
        rigid = poses.minus(y[:6], x[:6])
        return torch.cat([(-x[6:]).exp() * rigid[:3], rigid[3:], y[6:] - x[6:]])

    def act(self, x: Tensor, points: Tensor) -> Tensor:
        return poses.to_world(x[:6], x[6:].exp() * points)

    def moved(self, x: Tensor, pose: Tensor, scale: float) -> Tensor:
        return self.retract(torch.cat([pose, torch.full_like(pose[:1], scale).log()]), x)

    def unpack(self, x: Tensor) -> Similarity:
        t, phi, log_scale = x.movedim(0, -1).split(3, -1)
        return Similarity(phi, t, log_scale.exp())

    def magnitudes(self, x: Tensor) -> Tensor:
        reach = x[:3].abs().amax(0) * (-x[6]).exp()
        return torch.cat([reach.expand_as(x[:3]), torch.ones_like(x[3:])])

    def __str__(self) -> str:
        return "similarities"


Sim3: Manifold = Similarities()
"""The manifold of `Similarity`s. A step is a translation, a rotation and the scale's logarithm."""
