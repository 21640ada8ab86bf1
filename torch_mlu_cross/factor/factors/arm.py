"""The kinematics of a serial arm, and the spheres that stand for its body."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import so3
from ..pose import Pose, unpack
from ..tensors import as_float_tensor, require_finite
from . import urdf


class Spheres(NamedTuple):
    """
    Attributes:
        link: (n,) integers. Link 0 is the base, and link k is the one that joint k - 1 moves.
        centre: (n, 3), from that joint or from the base, with every joint at zero.
        radius: (n,).
    """

    link: Tensor
    centre: Tensor
    radius: Tensor


class Arm:
    """A chain of joints. With every joint at zero, all frames are aligned with the world's.

    Args:
        axes: (joints, 3), what each joint turns about or slides along. A planar arm turns about
            (0, 0, 1) throughout, and meets a 2-D grid or target by its x and y.
        links: (joints, 3), from each joint to the next one, or to the tip, in that joint's frame.
        radius: of the links, for collisions, unless there are `spheres`.
        base: where the first joint is.
        prismatic: for each joint, whether it slides. By default all turn.
        lower, upper, max_speed: (joints,), the limits. By default there are none.
        spheres: the body, as (n,) links, (n, 3) centres and (n,) radii. Link 0 is the base, and link k
            is the one that joint k - 1 moves. A centre is measured from that joint, as `links` are.
        tip_rotation: the tip's rotation vector with every joint at zero.
        joint_names, link_names: one for each joint, and for the base and each link.
    """

    def __init__(
        self,
        axes: Any,
        links: Any,
        radius: float = 0.0,
        base: Any = (0, 0, 0),
        *,
        prismatic: Sequence[bool] | None = None,
        lower: Any = -math.inf,
        upper: Any = math.inf,
        max_speed: Any = math.inf,
        spheres: tuple[Any, Any, Any] | None = None,
        tip_rotation: Any = (0, 0, 0),
        joint_names: Sequence[str] | None = None,
        link_names: Sequence[str] | None = None,
    ) -> None:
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
        require_finite(self.links, "links")
        self.axes, count = axes, len(axes)
        self.prismatic = tuple(map(bool, _listed("prismatic", prismatic, [False] * count)))
        self.joint_names = _listed("joint_names", joint_names, [f"joint {k}" for k in range(count)])
        self.link_names = _listed("link_names", link_names, [f"link {k}" for k in range(count + 1)])
        self.tip_rotation = _vector("tip_rotation", tip_rotation, 3)
        self.lower, self.upper = _vector("lower", lower, count), _vector("upper", upper, count)
        self.max_speed = _vector("max_speed", max_speed, count)
        for at in (~((self.lower <= self.upper) & (self.max_speed > 0))).nonzero()[:, 0].tolist():
            raise GraphError(
                f"{self.joint_names[at]} needs lower <= upper and a positive max_speed; got "
                f"{self.lower[at]:g}, {self.upper[at]:g} and {self.max_speed[at]:g}"
            )
        self.spheres = None if spheres is None else _spheres(count, *spheres)

    @classmethod
    def from_urdf(
        cls,
        path: str | os.PathLike[str],
        tip: str | None = None,
        *,
        base: Pose | None = None,
        held: Mapping[str, float] | None = None,
        packages: Mapping[str, str | os.PathLike[str]] | None = None,
        spheres_per_link: int = 8,
        radius: float | None = None,
    ) -> "Arm":
        """The chain from a URDF's root to the link `tip`, with its limits. It needs the `urdf` extra.

        The file's collision spheres are kept as they are, and its boxes, cylinders and meshes are
        covered by more. All that hangs from the chain, such as a gripper, is part of the body.

        Args:
            tip: may be left out if the file has only one end.
            base: the pose of the root in the world.
            held: positions at which joints stay, by name. Those off the chain stay at zero, or at the
                limit nearest to it, unless they are named here.
            packages: the folders of ROS packages with meshes, unless they lie around the file.
            spheres_per_link: the most that cover one link. More fit closer, and take longer to plan.
            radius: makes the body round links from joint to joint, and no shape or mesh is read.
        """
        most = spheres_per_link if radius is None else None
        arguments = urdf.arm_arguments(path, tip, base, held or {}, packages or {}, most)
        return cls(**arguments, radius=radius or 0.0)

    def positions(self, angles: Any) -> Tensor:
        """(..., joints + 1, 3) for (..., joints) angles: each joint, and then the tip."""
        return frames(self, self._by_joint(angles)).origins.movedim((0, 1), (-1, -2))

    def pose(self, angles: Any) -> Pose:
        """The tip's, for (..., joints) angles."""
        position, rotor = tip(self, self._by_joint(angles))
        return unpack(torch.cat([position, so3.log(rotor)]))

    def centres(self, angles: Any) -> Tensor:
        """(..., n, 3) for (..., joints) angles: where the `spheres` are."""
        if self.spheres is None:
            raise GraphError("this arm has no spheres; its body is its links, with their radius")
        angles = self._by_joint(angles)[..., None]
        each = torch.arange(len(self.spheres.link), device=angles.device)
        each = each.view(*[1] * (angles.dim() - 2), -1)
        return centres(self, frames(self, angles), self.spheres, each).movedim(0, -1)

    def jacobian(self, angles: Any) -> Tensor:
        """(..., 3, joints): how the tip moves with each joint."""
        angles = self._by_joint(angles)
        origins, rotors = frames(self, angles)
        axes = so3.rotate(rotors, _units(self, angles))
        swing = so3.cross(axes, origins[:, -1:] - origins[:, :-1])
        return torch.where(_slides(self, angles), axes, swing).movedim((0, 1), (-2, -1))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An arm that the first release saved has only some of the attributes.
        vars(self).update(vars(Arm(state["axes"], state["links"])) | state)

    def _by_joint(self, angles: Any) -> Tensor:
        angles = as_float_tensor(angles, "angles")
        if angles.shape[-1:] != (len(self.axes),):
            raise GraphError(
                f"this arm has {len(self.axes)} joints; got angles of {tuple(angles.shape)}"
            )
        return angles.movedim(-1, 0)


class Frames(NamedTuple):
    """In the world: the joints and the tip, (3, joints + 1, ...), and the moving links' rotations."""

    origins: Tensor
    rotors: so3.Rotor


def frames(arm: Arm, angles: Tensor) -> Frames:
    """For (joints, ...) angles. A joint that slides takes its origin along."""
    # The arm's tensors are used whole, so that compiled code has few tables to bind.
    units, slides = _units(arm, angles), _slides(arm, angles)
    half = 0.5 * angles.masked_fill(slides, 0.0)
    turns = map(so3.Rotor, half.cos()[None].unbind(1), (units * half.sin()).unbind(1))
    chain = [next(turns)]
    for turn in turns:
        chain.append(so3.compose(chain[-1], turn))
    rotors = so3.Rotor(*(torch.stack(part, 1) for part in zip(*chain, strict=True)))
    links = so3.rotate(rotors, _columns(arm.links, angles))
    steps = torch.cat([_columns(arm.base[None], angles).expand_as(links[:, :1]), links], 1)
    if any(arm.prismatic):
        slid = so3.rotate(rotors, units * angles.masked_fill(~slides, 0.0))
        steps = steps + torch.cat([slid, torch.zeros_like(slid[:, :1])], 1)
    return Frames(steps.cumsum(1), rotors)


def tip(arm: Arm, angles: Tensor) -> tuple[Tensor, so3.Rotor]:
    """Its position and rotation."""
    origins, (w, v) = frames(arm, angles)
    at_zero = so3.exp(_columns(arm.tip_rotation[None], angles)[:, 0])
    return origins[:, -1], so3.compose(so3.Rotor(w[:, -1], v[:, -1]), at_zero)


def centres(arm: Arm, frames: Frames, spheres: Spheres, which: Tensor) -> Tensor:
    """(3, ...), of the spheres `which`, whose axes broadcast with the last ones of the `frames`."""
    origins, (w, v) = frames
    link, own = spheres.link.to(which.device)[which], spheres.centre.to(origins).T[:, which]
    first, *others = torch.cat([origins[:, :-1], w, v]).unbind(1)
    for number, frame in enumerate(others, 2):
        first = torch.where(link == number, frame, first)
    moved = first[:3] + so3.rotate(so3.Rotor(first[3:4], first[4:]), own)
    return torch.where(link == 0, _columns(arm.base[None], origins[0])[:, 0] + own, moved)


def counts_along(arm: Arm, spacing: float) -> tuple[int, ...]:
    """How many points each link needs, for them to be at most `spacing` apart."""
    lengths = arm.links.detach().norm(dim=1).tolist()
    return tuple(max(1, math.ceil(length / spacing)) for length in lengths)


def spheres_along(arm: Arm, counts: Sequence[int], radius: float) -> Spheres:
    """So many on each link, evenly spaced. The last is at the link's end."""
    device = arm.links.device
    link = torch.tensor([k for k, count in enumerate(counts) for _ in range(count)], device=device)
    shares = [[(k + 1) / count] for count in counts for k in range(count)]
    along = torch.tensor(shares, dtype=arm.links.dtype, device=device)
    return Spheres(link + 1, arm.links[link] * along, torch.full_like(along[:, 0], radius))


def _columns(rows: Tensor, angles: Tensor) -> Tensor:
    """(3, n, 1, ...) for (n, 3), with the batch axes of the (joints, ...) angles."""
    return rows.to(angles).T[(..., *[None] * (angles.dim() - 1))]


def _units(arm: Arm, angles: Tensor) -> Tensor:
    return _columns(arm.axes / arm.axes.norm(dim=1, keepdim=True), angles)


def _slides(arm: Arm, angles: Tensor) -> Tensor:
    return torch.tensor(arm.prismatic, device=angles.device).view(-1, *[1] * (angles.dim() - 1))


def _listed(name: str, given: Sequence[Any] | None, default: list[Any]) -> tuple[Any, ...]:
    if given is not None and len(given) != len(default):
        raise GraphError(f"this arm's {name} must have {len(default)} entries, not {len(given)}")
    return tuple(default if given is None else given)


def _vector(name: str, given: Any, size: int) -> Tensor:
    value = as_float_tensor(given, name)
    if value.shape not in ((), (size,)):
        raise GraphError(f"this arm's {name} must be ({size},), not {tuple(value.shape)}")
    return value if value.dim() else value.repeat(size)


def _spheres(joints: int, link: Any, centre: Any, radius: Any) -> Spheres:
    link, centre = as_float_tensor(link, "a sphere's link"), as_float_tensor(centre, "a centre")
    radius = as_float_tensor(radius, "a sphere's radius")
    if link.dim() != 1 or radius.shape != link.shape or centre.shape != (*link.shape, 3):
        shapes = ", ".join(str(tuple(x.shape)) for x in (link, centre, radius))
        raise GraphError(f"spheres are links (n,), centres (n, 3) and radii (n,); got {shapes}")
    require_finite(torch.cat([centre, radius[:, None]], 1), "a sphere")
    if not ((link == link.round().clamp(0, joints)) & (radius >= 0)).all() or not link.any():
        raise GraphError(
            f"each sphere needs a link from 0 to {joints} and a radius of 0 or more, and some must "
            "be on a link that moves"
        )
    return Spheres(link.long(), centre, radius)
