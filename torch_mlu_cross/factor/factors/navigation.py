"""GPS, and an IMU whose samples are preintegrated between poses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses, so3
from ..manifolds.vectors import Vectors
from ..model.factors import Expected, Factors
from ..model.model import Model, blocks, times
from ..model.noise import Noise
from ..model.variables import VariablesLike, space_of
from ..pose import POSES, Pose, Poses, unpack
from ..tensors import as_float_tensor, require_finite


def gps(pose: VariablesLike, position: Any, lever_arm: Any = None) -> Factors:
    """A measured world position, (..., dim), of an antenna at `lever_arm` in the pose's frame."""
    dim = space_of(pose, "gps: pose", Poses).dim
    arm = [0] * dim if lever_arm is None else lever_arm
    return Factors(GPS, [pose], dim, {"position": (position, (dim,)), "lever_arm": (arm, (dim,))})


class Preintegrated(NamedTuple):
    """What an IMU felt over each interval, in the frame at its start, with gravity not taken out.

    The nine errors are position, rotation and velocity. A bias is accelerometer and then gyroscope.

    Attributes:
        motion: the change of position and rotation.
        velocity: (..., 3), the change of velocity.
        duration: (...), in seconds.
        bias: (..., 6), the one that was taken from the samples.
        by_bias: (..., 9, 6), how the nine change with the bias.
        covariance: (..., 9, 9).
    """

    motion: Pose
    velocity: Tensor
    duration: Tensor
    bias: Tensor
    by_bias: Tensor
    covariance: Tensor


def preintegrate(
    accelerations: Any,
    angular_velocities: Any,
    dt: Any,
    *,
    accelerometer_sigma: float,
    gyroscope_sigma: float,
    integration_sigma: float = 0.0,
    bias: Any = (0,) * 6,
    counts: Sequence[int] | None = None,
) -> Preintegrated:
    """Sum up IMU samples on the rotation manifold, each held constant for its `dt`.

    Args:
        accelerations, angular_velocities: (..., samples, 3) in the body's frame, in m/s^2 and rad/s.
        dt: a number, or (..., samples).
        accelerometer_sigma, gyroscope_sigma, integration_sigma: noise densities, per root hertz.
        bias: (..., 6), the best guess. The factor corrects for a change in it to first order.
        counts: cuts one (samples, 3) log into consecutive intervals of these many samples.
    """
    force = as_float_tensor(accelerations, "accelerations")
    rate = as_float_tensor(angular_velocities, "angular_velocities", force).to(force)
    seconds, bias = (as_float_tensor(x, "dt and bias", force).to(force) for x in (dt, bias))
    if force.dim() < 2 or force.shape[-1] != 3 or rate.shape != force.shape or not force.numel():
        raise GraphError(
            "preintegrate needs accelerations and angular velocities of one shape (..., samples, 3); "
            f"got {tuple(force.shape)} and {tuple(rate.shape)}"
        )
    if seconds.shape != force.shape[:-1][force.dim() - 1 - seconds.dim() :] or (seconds < 0).any():
        raise GraphError(f"dt must be a number or {tuple(force.shape[:-1])}, and not negative")
    samples = torch.cat([force, rate, seconds.expand(force.shape[:-1])[..., None]], -1)
    require_finite(samples, "an IMU sample")
    if counts is not None:
        counts = [int(count) for count in counts]
        if samples.dim() != 2 or sum(counts) != len(samples) or min(counts) < 1:
            raise GraphError(f"counts must be positive and add up to the {len(samples)} samples")
        # A sample that lasts no time changes nothing.
        samples = torch.nn.utils.rnn.pad_sequence(list(samples.split(counts)), batch_first=True)
    if bias.shape not in ((6,), (*samples.shape[:-2], 6)):
        raise GraphError(
            f"bias must be (6,) or {(*samples.shape[:-2], 6)}, not {tuple(bias.shape)}"
        )
    sigmas = (accelerometer_sigma, gyroscope_sigma, integration_sigma)
    return _integrate(samples, bias.expand(*samples.shape[:-2], 6), sigmas)


def imu(
    pose: VariablesLike,
    velocity: VariablesLike,
    next_pose: VariablesLike,
    next_velocity: VariablesLike,
    bias: VariablesLike,
    measured: Preintegrated,
    gravity: Any = (0, 0, -9.81),
) -> Factors:
    """Joins the poses and world velocities at the two ends of each preintegrated interval.

    The IMU sits at the pose. Its noise is `measured.covariance`, and the residual is in that order.
    To let the bias drift, give each interval its own and join them with `between`.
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


def _integrate(samples: Tensor, bias: Tensor, sigmas: tuple[float, float, float]) -> Preintegrated:
    batch = samples.shape[:-2]
    # Samples first and the batch last, as `so3` wants it.
    steps = samples.reshape(-1, *samples.shape[-2:]).permute(1, 2, 0)[:, :, None]
    offset = bias.reshape(-1, 6).T[:, None]
    position = velocity = torch.zeros_like(offset[:3])
    rotor, eye = so3.exp(position), so3.identity_like(position)
    covariance = samples.new_zeros(offset.shape[-1], 9, 9)
    by_bias = covariance[..., :6]
    variances = samples.new_tensor([sigmas[0] ** 2] * 3 + [sigmas[1] ** 2] * 3)
    slip = samples.new_tensor([sigmas[2] ** 2] * 3 + [0] * 6).diag()
    for step in steps:
        force, turn, dt = step[:3] - offset[:3], (step[3:6] - offset[3:]) * step[6], step[6]
        rotation, increment = so3.matrix(rotor), so3.exp(turn)
        tilt, back = -so3.times_hat(rotation, force) * dt, so3.matrix(so3.inverse(increment))
        # How the errors carry over, and how they follow from a sample's, for each second of it.
        carry = [[eye, 0.5 * dt * tilt, dt * eye], [3, back, 3], [3, tilt, eye]]
        feed = [[0.5 * dt * rotation, 3], [3, so3.right_jacobian(turn, eye)], [rotation, 3]]
        a, b = (blocks(rows, force)[:, :, 0].movedim(-1, 0) for rows in (carry, feed))  # type: ignore[arg-type]
        seconds = dt[0, :, None, None]
        covariance = a @ covariance @ a.mT + seconds * (b * variances @ b.mT + slip)
        by_bias = a @ by_bias - seconds * b
        gained = times(rotation, force) * dt
        position, velocity = position + dt * (velocity + 0.5 * gained), velocity + gained
        rotor = so3.compose(rotor, increment)
    return Preintegrated(
        unpack(torch.cat([position, so3.log(rotor)]).reshape(6, *batch)),
        velocity.reshape(3, *batch).movedim(0, -1),
        samples[..., 6].sum(-1),
        bias,
        by_bias.reshape(*batch, 9, 6),
        covariance.reshape(*batch, 9, 9),
    )


def _imu(*arguments: Tensor) -> Tensor:
    pose, velocity, next_pose, next_velocity, bias = arguments[:5]
    motion, gained, duration, assumed_bias, by_bias, gravity = arguments[5:]
    correction, fall = times(by_bias, bias - assumed_bias), gravity * duration
    into_start = so3.exp(-pose[3:])
    travelled = next_pose[:3] - pose[:3] - (velocity + 0.5 * fall) * duration
    expected = so3.compose(so3.exp(motion[3:]), so3.exp(correction[3:6]))
    turned = so3.compose(into_start, so3.exp(next_pose[3:]))
    return torch.cat(
        [
            so3.rotate(into_start, travelled) - motion[:3] - correction[:3],
            so3.log(so3.compose(so3.inverse(expected), turned)),
            so3.rotate(into_start, next_velocity - velocity - fall) - gained - correction[6:],
        ]
    )


def _gps(pose: Tensor, position: Tensor, arm: Tensor) -> Tensor:
    return poses.to_world(pose, arm) - position


GPS = Model("gps", _gps)
_IMU = Model("imu", _imu)
