"""Priors, relative measurements and landmarks."""

from typing import Any

import torch
from torch import Tensor

from .. import rigid, so2, so3
from ..model import Factors, Model, blocks, kind_of
from ..variables import Variables


def prior(x: Variables, value: Any) -> Factors:
    """Draws poses or vectors to `value`. The residual is `x - value`, translation first."""
    kind = kind_of(x, "prior: x")
    model, expected = (POSE_PRIOR, kind) if kind.is_pose else (_VECTOR_PRIOR, (kind.dim,))
    return Factors(model, [x], kind.size, {"value": (value, expected)})


def between(first: Variables, second: Variables, measured: Any) -> Factors:
    """`second` as seen from `first`: odometry, a loop closure or a LiDAR scan match.

    The residual is `(second - first) - measured`, translation first. Vectors work too.
    """
    kind = kind_of(first, "between: first")
    kind_of(second, "between: second", *kind)
    model, expected = (BETWEEN, kind) if kind.is_pose else (_VECTOR_BETWEEN, (kind.dim,))
    return Factors(model, [first, second], kind.size, {"measured": (measured, expected)})


def landmark_position(
    pose: Variables, landmark: Variables, measured: Any, sensor: Any = None
) -> Factors:
    """A landmark's position, (..., dim), in the frame of `pose + sensor`.

    `sensor` is a `Pose`, and left out it is the identity. The residual is predicted less measured.
    """
    kind = kind_of(pose, "landmark_position: pose", is_pose=True)
    kind_of(landmark, "landmark_position: landmark", False, kind.dim)
    data: dict[str, Any] = {"measured": (measured, (kind.dim,))}
    if sensor is not None:
        data["sensor"] = (sensor, kind)
    return Factors(LANDMARK, [pose, landmark], kind.dim, data)


def bearing_range(pose: Variables, landmark: Variables, bearing: Any, distance: Any) -> Factors:
    """The direction of a landmark in the pose's frame, and how far away it is.

    In 2-D `bearing` is an angle from the x axis and the residual is (angle, distance). In 3-D it is
    a (..., 3) direction, and the residual is two angles across that direction and the distance.
    """
    dim = kind_of(pose, "bearing_range: pose", is_pose=True).dim
    kind_of(landmark, "bearing_range: landmark", False, dim)
    data = {"bearing": (bearing, () if dim == 2 else (3,)), "distance": (distance, ())}
    return Factors(BEARING_RANGE if dim == 2 else _BEARING_RANGE_3D, [pose, landmark], dim, data)


def sighted_position(model: Model, pose: Tensor, *data: Tensor) -> Tensor:
    """Where in the world a factor of one of the `SIGHTINGS` puts its landmark."""
    if model == LANDMARK:
        measured, *sensor = data
        return rigid.to_world(pose, rigid.to_world(sensor[0], measured) if sensor else measured)
    bearing, distance = data
    if model == BEARING_RANGE:
        return rigid.to_world(pose, distance * torch.stack([bearing.cos(), bearing.sin()]))
    return rigid.to_world(pose, distance * bearing * so3.dot(bearing, bearing).rsqrt())


def _between_parts(first: Tensor, second: Tensor, measured: Tensor) -> tuple[Any, ...]:
    """`(second - first) - measured` with a single Log, and the parts that its Jacobian needs."""
    so, t_first, phi_first = rigid.split(first)
    (_, t_second, phi_second), (_, t, phi) = rigid.split(second), rigid.split(measured)
    into_first, into_measured = so.exp(-phi_first), so.exp(-phi)
    seen = so.rotate(into_first, t_second - t_first)
    turn = so.compose(into_measured, so.compose(into_first, so.exp(phi_second)))
    error = torch.cat([so.rotate(into_measured, seen - t), so.log(turn)])
    return error, seen, turn, into_measured


def _between(first: Tensor, second: Tensor, measured: Tensor) -> Tensor:
    return _between_parts(first, second, measured)[0]


def _linearize_between(first: Tensor, second: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    error, seen, turn, into_measured = _between_parts(first, second, measured)
    so, t, phi = rigid.split(error)
    back, eye = so.matrix(into_measured), so3.identity_like(phi)
    by_first_phi = so.left_jacobian_inverse(phi, -back if so is so3 else -eye)
    return error, blocks(
        [
            [-back, so.times_hat(back, seen), so.matrix(turn), len(phi)],
            [len(t), by_first_phi, len(t), so.left_jacobian_inverse(-phi, eye)],
        ],
        error,
    )


def _linearize_pose_prior(pose: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    error = rigid.minus(pose, value)
    so, t, phi = rigid.split(error)
    by_phi = so.left_jacobian_inverse(-phi, so3.identity_like(phi))
    return error, blocks([[so.matrix(so.exp(phi)), len(phi)], [len(t), by_phi]], error)


def _linearize_vector_prior(x: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return x - value, blocks([[so3.identity_like(x)]], x)


def _linearize_vector_between(a: Tensor, b: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    eye = so3.identity_like(a)
    return b - a - measured, blocks([[-eye, eye]], a)


def chain_to_pose_and_point(pose: Tensor, local: Tensor, by_local: Tensor) -> list[Tensor]:
    """Turn derivatives by a point in the pose's frame into those by the pose's and point's steps."""
    so, _, phi = rigid.split(pose)
    by_point = so.rotate(so.exp(phi[:, None]), by_local.transpose(0, 1)).transpose(0, 1)
    return [-by_local, so.times_hat(by_local, local), by_point]


def _landmark(pose: Tensor, point: Tensor, measured: Tensor, *sensor: Tensor) -> Tensor:
    local = rigid.to_local(pose, point)
    return (rigid.to_local(sensor[0], local) if sensor else local) - measured


def _linearize_landmark(
    pose: Tensor, point: Tensor, measured: Tensor, *sensor: Tensor
) -> tuple[Tensor, Tensor]:
    seen = local = rigid.to_local(pose, point)
    by_local = so3.identity_like(local)
    if sensor:
        so, _, phi = rigid.split(sensor[0])
        seen, by_local = rigid.to_local(sensor[0], local), so.matrix(so.exp(-phi))
    return seen - measured, blocks([chain_to_pose_and_point(pose, local, by_local)], local)


def _bearing_range(pose: Tensor, point: Tensor, bearing: Tensor, distance: Tensor) -> Tensor:
    x, y = rigid.to_local(pose, point)
    return torch.stack([so2.log(y.atan2(x) - bearing), x.hypot(y) - distance])


def _linearize_bearing_range(pose: Tensor, point: Tensor, *data: Tensor) -> tuple[Tensor, Tensor]:
    x, y = local = rigid.to_local(pose, point)
    length = x.hypot(y)
    by_local = torch.stack([torch.stack([-y, x]) / length**2, local / length])
    jacobian = blocks([chain_to_pose_and_point(pose, local, by_local)], local)
    return _bearing_range(pose, point, *data), jacobian


def _bearing_range_3d(pose: Tensor, point: Tensor, bearing: Tensor, distance: Tensor) -> Tensor:
    local = rigid.to_local(pose, point)
    length = so3.dot(local, local).sqrt()
    ahead = bearing * so3.dot(bearing, bearing).rsqrt()
    # The shortest rotation from the measured direction to the predicted one.
    w, v = length + so3.dot(ahead, local), so3.cross(ahead, local)
    scale = (w * w + so3.dot(v, v)).rsqrt()
    turn = so3.log(so3.Rotor(w * scale, v * scale))
    axes = so3.identity_like(local)
    across = so3.cross(ahead, torch.where(ahead[2].abs() < 0.9, axes[2], axes[0]))
    across = across * so3.dot(across, across).rsqrt()
    angles = [so3.dot(turn, across), so3.dot(turn, so3.cross(ahead, across))]
    return torch.cat([*angles, length - distance])


POSE_PRIOR = Model("prior", rigid.minus, _linearize_pose_prior)
BETWEEN = Model("between", _between, _linearize_between, "rigid")
LANDMARK = Model("landmark_position", _landmark, _linearize_landmark, "rigid")
BEARING_RANGE = Model("bearing_range", _bearing_range, _linearize_bearing_range, "rigid")
_BEARING_RANGE_3D = Model("bearing_range", _bearing_range_3d, None, "rigid", key=3)
_VECTOR_PRIOR = Model("prior", torch.sub, _linearize_vector_prior, key="vector")
_VECTOR_BETWEEN = Model(
    "between", lambda a, b, z: b - a - z, _linearize_vector_between, key="vector"
)
SIGHTINGS = (LANDMARK, BEARING_RANGE, _BEARING_RANGE_3D)
