"""`Pose`: a batch of rigid transforms as <phi, t>."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from . import rigid, so2, so3
from .errors import GraphError
from .tensors import as_float_tensor


class Pose:
    """Maps a point x of its own frame to `Exp(phi) x + t`.

    In 3-D `phi` and `t` are (..., 3). In 2-D `t` is (..., 2), and the angle `phi` is (..., 1) or
    has the batch shape of `t`. Batch axes broadcast, and plain numbers become float64.

    `a + b` is a (+) b = <Log(Ra Rb), ta + Ra tb>, which does b in the frame of a. `a - b` is
    a (-) b = <Log(Rb' Ra), Rb' (ta - tb)>, which is a as b sees it. So `b + (a - b)` is `a`.
    """

    __slots__ = ("phi", "t")
    phi: Tensor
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
        if phi.shape[:-1] != t.shape[:-1]:
            batch = _common_shape(phi.shape[:-1], t.shape[:-1])
            phi, t = phi.expand(*batch, -1), t.expand(*batch, -1)
        dtype = torch.promote_types(phi.dtype, t.dtype)
        self.phi, self.t = phi.to(dtype), t.to(dtype)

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
        return cls.from_quaternion_wxyz(as_float_tensor(quaternion, "quaternion").roll(1, -1), t)

    @classmethod
    def from_quaternion_wxyz(cls, quaternion: Any, t: Any) -> "Pose":
        """From (..., 4) with the scalar first. It is normalised."""
        q = as_float_tensor(quaternion, "quaternion")
        if q.shape[-1:] != (4,):
            raise GraphError(f"a quaternion is (..., 4), not {tuple(q.shape)}")
        q = (q / q.norm(dim=-1, keepdim=True)).movedim(-1, 0)
        return cls(so3.log(so3.Rotor(q[:1], q[1:])).movedim(0, -1), t)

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
        r = as_float_tensor(rotation, "rotation")
        if r.shape[-2:] not in ((2, 2), (3, 3)):
            raise GraphError(f"a rotation matrix is 2x2 or 3x3, not {tuple(r.shape)}")
        so: Any = so2 if r.shape[-1] == 2 else so3
        return cls(so.log(so.from_matrix(r.movedim((-2, -1), (0, 1)))).movedim(0, -1), t)

    @classmethod
    def stack(cls, poses: Sequence["Pose"]) -> "Pose":
        """Join poses of one shape along a new first axis."""
        return cls(torch.stack([p.phi for p in poses]), torch.stack([p.t for p in poses]))

    @property
    def dim(self) -> int:
        """2 or 3."""
        return self.t.shape[-1]

    @property
    def shape(self) -> torch.Size:
        """The batch axes."""
        return self.t.shape[:-1]

    def quaternion_wxyz(self) -> Tensor:
        """(..., 4). A 2-D pose turns about z."""
        phi = self.phi if self.dim == 3 else torch.nn.functional.pad(self.phi, (2, 0))
        return torch.cat(so3.exp(phi.movedim(-1, 0))).movedim(0, -1)

    def quaternion_xyzw(self) -> Tensor:
        """(..., 4). A 2-D pose turns about z."""
        return self.quaternion_wxyz().roll(-1, -1)

    def rotation_matrix(self) -> Tensor:
        """R, (..., dim, dim)."""
        so, _, phi = rigid.split(pack(self))
        return so.matrix(so.exp(phi)).movedim((0, 1), (-2, -1))

    def matrix(self) -> Tensor:
        """The homogeneous matrix, (..., dim + 1, dim + 1)."""
        top = torch.cat([self.rotation_matrix(), self.t[..., None]], -1)
        last = torch.eye(self.dim + 1, dtype=top.dtype, device=top.device)[-1:]
        return torch.cat([top, last.expand(*self.shape, -1, -1)], -2)

    def vector(self) -> Tensor:
        """t and then phi, (..., 3) or (..., 6): the order of every residual and covariance."""
        return torch.cat([self.t, self.phi], -1)

    def inverse(self) -> "Pose":
        """The pose that undoes this one."""
        packed = pack(self)
        return unpack(rigid.minus(torch.zeros_like(packed), packed))

    def transform(self, points: Any) -> Tensor:
        """Take (..., dim) points from this pose's frame to the world's."""
        points = as_float_tensor(points, "points", self.t)
        if points.shape[-1:] != (self.dim,):
            raise GraphError(f"a {self.dim}-D pose cannot move points of {tuple(points.shape)}")
        return rigid.to_world(*_aligned(self.vector(), points)).movedim(0, -1)

    def to(self, *args: Any, **kwargs: Any) -> "Pose":
        """As `Tensor.to`."""
        return Pose(self.phi.to(*args, **kwargs), self.t.to(*args, **kwargs))

    def detach(self) -> "Pose":
        """As `Tensor.detach`."""
        return Pose(self.phi.detach(), self.t.detach())

    def __add__(self, other: "Pose") -> "Pose":
        return unpack(rigid.plus(*self._with(other)))

    def __sub__(self, other: "Pose") -> "Pose":
        return unpack(rigid.minus(*self._with(other)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single pose has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Pose":
        key = (*(key if isinstance(key, tuple) else (key,)), slice(None))
        return Pose(self.phi[key], self.t[key])

    def __repr__(self) -> str:
        return f"Pose(phi={self.phi}, t={self.t})"

    def _with(self, other: "Pose") -> list[Tensor]:
        if not isinstance(other, Pose):
            raise TypeError(f"a Pose combines with a Pose, not a {type(other).__name__}")
        if other.dim != self.dim:
            raise GraphError(f"a {self.dim}-D pose cannot combine with a {other.dim}-D pose")
        return _aligned(self.vector(), other.vector())


def pack(pose: Pose) -> Tensor:
    """The pose in the layout of `rigid`."""
    return pose.vector().movedim(-1, 0)


def unpack(packed: Tensor) -> Pose:
    """The `Pose` of a tensor in the layout of `rigid`."""
    _, t, phi = rigid.split(packed)
    return Pose(phi.movedim(0, -1), t.movedim(0, -1))


def _aligned(a: Tensor, b: Tensor) -> list[Tensor]:
    """Both with components first, and with one dtype and batch shape."""
    batch, dtype = _common_shape(a.shape[:-1], b.shape[:-1]), torch.promote_types(a.dtype, b.dtype)
    return [x.to(dtype).expand(*batch, -1).movedim(-1, 0) for x in (a, b)]


def _common_shape(a: torch.Size, b: torch.Size) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    pairs = list(zip(*((1,) * (rank - len(x)) + tuple(x) for x in (a, b)), strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise GraphError(f"the batch shapes {tuple(a)} and {tuple(b)} do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


def _from_leaves(leaves: Any, context: None) -> Pose:
    # torch also rebuilds trees from things that are no tensors, such as `in_dims`.
    pose = object.__new__(Pose)
    pose.phi, pose.t = leaves
    return pose


# Lets poses pass through `torch.vmap` and the other transforms.
_pytree.register_pytree_node(Pose, lambda pose: ([pose.phi, pose.t], None), _from_leaves)
