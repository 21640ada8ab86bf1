"""GPS, and an IMU whose samples are preintegrated between poses."""

from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses, so3
from ..manifolds.vectors import Vectors
from ..model.factors import Expected, Factors
from ..model.model import Model
from ..model.noise import Noise
from ..model.variables import VariablesLike, space_of
from ..pose import POSES, Poses
from ..tensors import as_float_tensor
from .preintegration import GRAVITY, Preintegrated, corrected


def gps(pose: VariablesLike, position: Any, lever_arm: Any = None) -> Factors:
    """A measured world position, (..., dim), of an antenna at `lever_arm` in the pose's frame."""
    dim = space_of(pose, "gps: pose", Poses).dim
    arm = [0] * dim if lever_arm is None else lever_arm
    return Factors(GPS, [pose], dim, {"position": (position, (dim,)), "lever_arm": (arm, (dim,))})


def imu(
    pose: VariablesLike,
    velocity: VariablesLike,
    next_pose: VariablesLike,
    next_velocity: VariablesLike,
    bias: VariablesLike,
    measured: Preintegrated,
    gravity: Any = GRAVITY,
) -> Factors:
    """Joins the poses and world velocities at the two ends of each preintegrated interval.

    Its noise is `measured.covariance`, and the residual is in that order.
    To let the bias drift, give each interval its own and join them with `bias_walk`.
    """
    variables = [pose, velocity, next_pose, next_velocity, bias]
    spaces = {"pose": POSES[3], "velocity": Vectors(3), "next_pose": POSES[3]}
    spaces |= {"next_velocity": Vectors(3), "bias": Vectors(6)}
    for one, (name, space) in zip(variables, spaces.items(), strict=True):
        space_of(one, f"imu: {name}", space)
    if not isinstance(measured, Preintegrated):
        raise GraphError("imu: measured must come from preintegrate")
    shapes: list[Expected] = [POSES[3], (3,), (), (6,), (9, 6)]
    data = dict(zip(measured._fields, zip(measured, shapes, strict=False), strict=False))
    hint = (
        "an interval of one sample needs an integration_sigma above 0 in preintegrate, such as 1e-4"
    )
    noise = Noise("covariance", measured.covariance, hint=hint)
    return Factors(_IMU, variables, 9, {**data, "gravity": (gravity, (3,))}, noise)


def bias_walk(
    bias: VariablesLike,
    next_bias: VariablesLike,
    duration: Any,
    *,
    accelerometer_sigma: Any,
    gyroscope_sigma: Any,
) -> Factors:
    """Lets an IMU's bias drift as a random walk for `duration` seconds, such as `measured.duration`.

    It brings its own noise: each entry changes by its sigma times the root of the duration.

    Args:
        accelerometer_sigma, gyroscope_sigma: the densities of the walk, in m/s^3 and rad/s^2 per root
            hertz. Kalibr calls them `accelerometer_random_walk` and `gyroscope_random_walk`.
    """
    space_of(bias, "bias_walk: bias", Vectors(6))
    space_of(next_bias, "bias_walk: next_bias", Vectors(6))
    data = {
        "duration": (duration, ()),
        "accelerometer_sigma": (accelerometer_sigma, ()),
        "gyroscope_sigma": (gyroscope_sigma, ()),
    }
    for name, (value, _) in data.items():
        if not (as_float_tensor(value, name) > 0).all():
            raise GraphError(f"bias_walk: {name} must be positive")
    return Factors(_BIAS_WALK, [bias, next_bias], 6, data)


def _imu(*arguments: Tensor) -> Tensor:
    pose, velocity, next_pose, next_velocity, bias = arguments[:5]
    motion, gained, duration, assumed_bias, by_bias, gravity = arguments[5:]
    moved, expected, gained = corrected(bias, motion, gained, assumed_bias, by_bias)
    into_start, fall = so3.exp(-pose[3:]), gravity * duration
    travelled = next_pose[:3] - pose[:3] - (velocity + 0.5 * fall) * duration
    turned = so3.compose(into_start, so3.exp(next_pose[3:]))
    return torch.cat(
        [
            so3.rotate(into_start, travelled) - moved,
            so3.log(so3.compose(so3.inverse(expected), turned)),
            so3.rotate(into_start, next_velocity - velocity - fall) - gained,
        ]
    )


def _bias_walk(
    bias: Tensor, next_bias: Tensor, duration: Tensor, accelerometer: Tensor, gyroscope: Tensor
) -> Tensor:
    change = (next_bias - bias) * duration.rsqrt()
    return torch.cat([change[:3] / accelerometer, change[3:] / gyroscope])


def _gps(pose: Tensor, position: Tensor, arm: Tensor) -> Tensor:
    return poses.to_world(pose, arm) - position


GPS = Model("gps", _gps)
_IMU = Model("imu", _imu)
_BIAS_WALK = Model("bias_walk", _bias_walk)
