"""`Pose`: a batch of rigid transforms as <phi, t>. Saved poses name this module, so it stays."""

from typing import Any

import torch
from torch import Tensor

from .errors import GraphError
from .manifolds import poses
from .manifolds.groups import LieGroup, Transform, broadcast_parts
from .manifolds.rotations import Rotation
from .tensors import as_float_tensor


class Pose(Transform):
    """Maps a point x of its own frame to `Exp(phi) x + t`.

    In 3-D `phi` and `t` are (..., 3). In 2-D `t` is (..., 2), and the angle `phi` is (..., 1) or
    has the batch shape of `t`. Batch axes broadcast, and plain numbers become float64.

    `a + b` is a (+) b = <Log(Ra Rb), ta + Ra tb>, which does b in the frame of a. `a - b` is
    a (-) b = <Log(Rb' Ra), Rb' (ta - tb)>, which is a as b sees it. So `b + (a - b)` is `a`.
    """

    __slots__ = _PARTS = ("phi", "t")
    t: Tensor

    def __init__(self, phi: Any, t: Any) -> None:
        like = next((x for x in (t, phi) if isinstance(x, Tensor)), None)
        phi, t = as_float_tensor(phi, "phi", like), as_float_tensor(t, "t", like)
        if t.shape[-1:] == (2,) and (phi.dim() == 0 or phi.shape == t.shape[:-1]):
            phi = phi[..., None]
        if (phi.shape[-1:], t.shape[-1:]) not in (((1,), (2,)), ((3,), (3,))):
            raise GraphError(
                "a pose needs phi (..., 1) and t (..., 2), or phi (..., 3) and t (..., 3); "
                f"got {tuple(phi.shape)} and {tuple(t.shape)}"
            )
        self.phi, self.t = broadcast_parts(phi, t)

    @classmethod
    def identity(
        cls, dim: int, *shape: int, dtype: torch.dtype = torch.float64, device: Any = None
    ) -> "Pose":
        """A batch of `shape` in `dim` (2 or 3) dimensions."""
        if dim not in (2, 3):
            raise GraphError(f"poses have 2 or 3 dimensions, not {dim!r}")
        return cls(
            *(torch.zeros(*shape, n, dtype=dtype, device=device) for n in (2 * dim - 3, dim))
        )

    @classmethod
    def from_quaternion_xyzw(cls, quaternion: Any, t: Any) -> "Pose":
        """From (..., 4) with the scalar last, as in g2o, TUM, ROS and SciPy. It is normalised."""
        return cls(Rotation.from_quaternion_xyzw(quaternion).phi, t)

    @classmethod
    def from_quaternion_wxyz(cls, quaternion: Any, t: Any) -> "Pose":
        """From (..., 4) with the scalar first. It is normalised."""
        return cls(Rotation.from_quaternion_wxyz(quaternion).phi, t)

    @classmethod
    def from_matrix(cls, matrix: Any) -> "Pose":
        """From [R | t], with or without the homogeneous row: 2x3 or 3x3, and 3x4 or 4x4 in 3-D."""
        m = as_float_tensor(matrix, "matrix")
        if m.shape[-2:] not in ((2, 3), (3, 3), (3, 4), (4, 4)):
            raise GraphError(f"a pose's matrix is 2x3, 3x3, 3x4 or 4x4, not {tuple(m.shape)}")
        dim = m.shape[-1] - 1
        return cls.from_rotation_matrix(m[..., :dim, :dim], m[..., :dim, dim])

    @classmethod
    def from_rotation_matrix(cls, rotation: Any, t: Any) -> "Pose":
        """From R, (..., 2, 2) or (..., 3, 3)."""
        return cls(Rotation.from_rotation_matrix(rotation).phi, t)

    def matrix(self) -> Tensor:
        """The homogeneous matrix, (..., dim + 1, dim + 1)."""
        return poses.homogeneous(self.rotation_matrix(), self.t)

    def vector(self) -> Tensor:
        """t and then phi, (..., 3) or (..., 6): the order of every residual and covariance."""
        return torch.cat([self.t, self.phi], -1)

    def _group(self) -> LieGroup:
        return POSES[self.dim]


class Poses(poses.RigidMotions):
    """The manifold of `Pose`s in `dim` dimensions."""

    value_type = Pose

    def unpack(self, x: Tensor) -> Pose:
        return unpack(x)


POSES = {2: Poses(2), 3: Poses(3)}


def unpack(packed: Tensor) -> Pose:
    """The `Pose` of a tensor in the layout of `manifolds.poses`."""
    _, t, phi = poses.split(packed)
    return Pose(phi.movedim(0, -1), t.movedim(0, -1))
