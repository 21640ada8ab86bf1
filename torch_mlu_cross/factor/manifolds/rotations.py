"""Rotations alone, in 2-D and 3-D, stored as the angle or the rotation vector."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..tensors import as_float_tensor
from . import so2, so3
from .groups import LieGroup, Transform
from .protocol import Manifold, Motion


class Rotation(Transform):
    """A batch of rotations, the values of `SO2` and `SO3`. It maps a point x to `Exp(phi) x`.

    `phi` is a (..., 3) rotation vector, or in 2-D a number or (..., 1). As for a `Pose`, `a + b`
    does b in the frame of a, and `a - b` is a as b sees it.
    """

    __slots__ = _PARTS = ("phi",)

    def __init__(self, phi: Any) -> None:
        phi = as_float_tensor(phi, "phi")
        self.phi = phi if phi.dim() else phi[None]
        if self.phi.shape[-1] not in (1, 3):
            raise GraphError(
                f"a rotation needs phi (..., 1) in 2-D or (..., 3) in 3-D; got {tuple(phi.shape)}"
            )

    @classmethod
    def from_quaternion_xyzw(cls, quaternion: Any) -> "Rotation":
        """From (..., 4) with the scalar last, as in g2o, TUM, ROS and SciPy. It is normalised."""
        return cls.from_quaternion_wxyz(as_float_tensor(quaternion, "quaternion").roll(1, -1))

    @classmethod
    def from_quaternion_wxyz(cls, quaternion: Any) -> "Rotation":
        """From (..., 4) with the scalar first. It is normalised."""
        q = as_float_tensor(quaternion, "quaternion")
        if q.shape[-1:] != (4,):
            raise GraphError(f"a quaternion is (..., 4), not {tuple(q.shape)}")
        q = (q / q.norm(dim=-1, keepdim=True)).movedim(-1, 0)
        return cls(so3.log(so3.Rotor(q[:1], q[1:])).movedim(0, -1))

    @classmethod
    def from_rotation_matrix(cls, rotation: Any) -> "Rotation":
        """From R, (..., 2, 2) or (..., 3, 3)."""
        r = as_float_tensor(rotation, "rotation")
        if r.shape[-2:] not in ((2, 2), (3, 3)):
            raise GraphError(f"a rotation matrix is 2x2 or 3x3, not {tuple(r.shape)}")
        so: Any = so2 if r.shape[-1] == 2 else so3
        return cls(so.log(so.from_matrix(r.movedim((-2, -1), (0, 1)))).movedim(0, -1))

    def vector(self) -> Tensor:
        """phi."""
        return self.phi

    def _group(self) -> LieGroup:
        return Rotations(self.dim)


@dataclass(frozen=True)
class Rotations(LieGroup):
    """The manifold of `Rotation`s. A step is a rotation vector in the variable's own frame."""

    dim: int
    noun = "rotation"
    anchors = Motion.ROTATION
    value_type = Rotation

    @property
    def size(self) -> int:  # type: ignore[override]
        return 2 * self.dim - 3

    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        so = self.so
        return so.log(so.compose(so.exp(x), so.exp(step)))

    def perturbed(self, x: Tensor, step: Tensor) -> Tensor:
        return self.so.perturbed(x, step)

    def local(self, x: Tensor, y: Tensor) -> Tensor:
        return self.retract(-x, y)

    def act(self, x: Tensor, points: Tensor) -> Tensor:
        return self.so.rotate(self.so.exp(x), points)

    def moved(self, x: Tensor, pose: Tensor, scale: float) -> Tensor:
        return self.retract(pose[self.dim :], x)

    def unpack(self, x: Tensor) -> Rotation:
        return Rotation(torch.movedim(x, 0, -1))

    def __str__(self) -> str:
        return f"{self.dim}-D rotations"


SO2: Manifold = Rotations(2)
"""The manifold of 2-D `Rotation`s. A step is an angle."""
SO3: Manifold = Rotations(3)
"""The manifold of 3-D `Rotation`s. A step is a rotation vector in the variable's own frame."""
