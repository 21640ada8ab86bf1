"""Landmarks as a pose sees them: by position, bearing, range, or both of those."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import directions, poses, so2, so3
from ..manifolds.protocol import Motion
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import Model, Symmetry
from ..model.variables import VariablesLike, space_of
from ..pose import Poses


def landmark_position(
    pose: VariablesLike, landmark: VariablesLike, measured: Any, sensor: Any = None
) -> Factors:
    """A landmark's position, (..., dim), in the frame of `pose + sensor`.

    `sensor` is a `Pose`, and left out it is the identity. The residual is predicted less measured.
    """
    space = space_of(pose, "landmark_position: pose", Poses)
    space_of(landmark, "landmark_position: landmark", Vectors(space.dim))
    data: dict[str, Any] = {"measured": (measured, (space.dim,))}
    if sensor is not None:
        data["sensor"] = (sensor, space)
    return Factors(LANDMARK, [pose, landmark], space.dim, data)


def bearing_range(
    pose: VariablesLike, landmark: VariablesLike, bearing: Any, distance: Any
) -> Factors:
    """The direction of a landmark in the pose's frame, and how far away it is.

    In 2-D `bearing` is an angle from the x axis and the residual is (angle, distance). In 3-D it is
    a (..., 3) direction, and the residual is two angles across that direction and the distance.
    """
    dim = space_of(pose, "bearing_range: pose", Poses).dim
    space_of(landmark, "bearing_range: landmark", Vectors(dim))
    data = {"bearing": (bearing, () if dim == 2 else (3,)), "distance": (distance, ())}
    return Factors(BEARING_RANGE if dim == 2 else _BEARING_RANGE_3D, [pose, landmark], dim, data)


def bearing_only(pose: VariablesLike, target: VariablesLike, bearing: Any) -> Factors:
    """The direction of a landmark, or of another pose, in the pose's frame.

    `bearing` and the residual are as in `bearing_range`, without the distance.
    """
    dim = space_of(pose, "bearing_only: pose", Poses).dim
    if _position_size(target, "bearing_only: target") != dim:
        raise GraphError(f"bearing_only: target must be {dim}-D, like the pose")
    return Factors(
        BEARING, [pose, target], dim - 1, {"bearing": (bearing, () if dim == 2 else (3,))}
    )


def range_only(first: VariablesLike, second: VariablesLike, distance: Any) -> Factors:
    """The distance between two positions, each a pose's or a vector, as from UWB or sonar.

    The residual is predicted less measured.
    """
    dim = _position_size(first, "range_only: first")
    if _position_size(second, "range_only: second") != dim:
        raise GraphError(f"range_only: second must be {dim}-D, like first")
    model = Model("range_only", Range(dim), symmetry=_RIGID)
    return Factors(model, [first, second], 1, {"distance": (distance, ())})


@dataclass(frozen=True)
class Range:
    dim: int

    def __call__(self, first: Tensor, second: Tensor, distance: Tensor) -> Tensor:
        offset = second[: self.dim] - first[: self.dim]
        square = so3.dot(offset, offset)
        # Two variables with no guess coincide. The factor then has no slope, and no NaN.
        together = square == 0
        return square.masked_fill(together, 1.0).sqrt().masked_fill(together, 0.0) - distance


def sighted_position(model: Model, pose: Tensor, *data: Tensor) -> Tensor:
    """Where in the world a factor of one of the `SIGHTINGS` puts its landmark."""
    if model == LANDMARK:
        measured, *sensor = data
        return poses.to_world(pose, poses.to_world(sensor[0], measured) if sensor else measured)
    bearing, distance = data
    if model == BEARING_RANGE:
        return poses.to_world(pose, distance * torch.stack([bearing.cos(), bearing.sin()]))
    return poses.to_world(pose, distance * directions.unit(bearing))


def _position_size(variables: VariablesLike, what: str) -> int:
    space = space_of(variables, what)
    if not isinstance(space, Poses | Vectors):
        raise GraphError(f"{what} must be poses or vectors, not {space}")
    return space.dim if isinstance(space, Poses) else space.size


def _landmark(pose: Tensor, point: Tensor, measured: Tensor, *sensor: Tensor) -> Tensor:
    local = poses.to_local(pose, point)
    return (poses.to_local(sensor[0], local) if sensor else local) - measured


def _bearing_range(pose: Tensor, point: Tensor, bearing: Tensor, distance: Tensor) -> Tensor:
    x, y = poses.to_local(pose, point)
    return torch.stack([so2.log(y.atan2(x) - bearing), x.hypot(y) - distance])


def _bearing_range_3d(pose: Tensor, point: Tensor, bearing: Tensor, distance: Tensor) -> Tensor:
    local = poses.to_local(pose, point)
    length = so3.dot(local, local).sqrt()
    return torch.cat([directions.angles_between(bearing, local), length - distance])


def _bearing(pose: Tensor, target: Tensor, bearing: Tensor) -> Tensor:
    local = poses.to_local(pose, target[: 2 if len(pose) == 3 else 3])
    if len(local) == 3:
        return directions.angles_between(bearing, local)
    return so2.log(local[1:].atan2(local[:1]) - bearing)


_RIGID = Symmetry(Motion.RIGID, (0, 1))
LANDMARK = Model("landmark_position", _landmark, symmetry=_RIGID)
BEARING_RANGE = Model("bearing_range", _bearing_range, symmetry=_RIGID)
_BEARING_RANGE_3D = Model("bearing_range", _bearing_range_3d, symmetry=_RIGID)
BEARING = Model("bearing_only", _bearing, symmetry=Symmetry(Motion.SIMILARITY, (0, 1)))
# One factor of these is enough to place its landmark.
SIGHTINGS = (LANDMARK, BEARING_RANGE, _BEARING_RANGE_3D)
