"""The factors that only g2o records need."""

from torch import Tensor

from ..manifolds import poses
from ..model.factors import Factors
from ..model.model import Model
from ..model.variables import Variables
from ..pose import POSES, Pose


def sensor_prior(pose: Variables, value: Pose, sensor: Pose) -> Factors:
    """Draws `pose + sensor` to `value`."""
    return Factors(
        SENSOR_PRIOR, [pose], 6, {"value": (value, POSES[3]), "sensor": (sensor, POSES[3])}
    )


def level_position(pose: Variables, position: Tensor) -> Factors:
    """A 3-D pose's x and y, as from a GPS fix with no altitude."""
    return Factors(LEVEL_POSITION, [pose], 2, {"position": (position, (2,))})


def _sensor_prior(pose: Tensor, value: Tensor, sensor: Tensor) -> Tensor:
    return poses.minus(poses.plus(pose, sensor), value)


def _level_position(pose: Tensor, position: Tensor) -> Tensor:
    return pose[:2] - position


SENSOR_PRIOR = Model("prior", _sensor_prior)
LEVEL_POSITION = Model("gps", _level_position)
