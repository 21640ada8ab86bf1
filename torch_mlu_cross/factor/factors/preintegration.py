"""IMU samples summed up over intervals, from a log or as they arrive."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...autograd import is_transforming
from ..compiler.direct import fold, for_each
from ..errors import GraphError
from ..manifolds import so3
from ..model.model import times
from ..pose import POSES, Pose
from ..tensors import as_float_tensor, require_finite

GRAVITY = (0, 0, -9.81)
# What is carried from sample to sample: the position, the rotor's two parts, the velocity, the
# duration, the bias, `by_bias` and the covariance.
_SUMS = (3, 1, 3, 3, 1, 6, 54, 81)
# A `Preintegrator` sums its samples up when it has this many, so that its memory stays flat.
_MOST_WAITING = 1024


class Preintegrated(NamedTuple):
    """What an IMU felt over each interval, in the frame at its start, with gravity not taken out.

    The nine errors are position, rotation and velocity. A bias is accelerometer and then gyroscope,
    in the sensor's frame.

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

    def interval(self, index: Any) -> "Preintegrated":
        """The intervals at `index`, such as 3 or `slice(10)`. Brackets give a field, as in any tuple."""
        key = index if isinstance(index, tuple) else (index,)
        try:
            duration = self.duration[key]
        except (IndexError, TypeError) as error:
            raise GraphError(
                f"{index!r} is no index into intervals of shape {tuple(self.duration.shape)}: {error}"
            ) from None
        vectors, matrices = (*key, slice(None)), (*key, slice(None), slice(None))
        return Preintegrated(
            self.motion[key],
            self.velocity[vectors],
            duration,
            self.bias[vectors],
            self.by_bias[matrices],
            self.covariance[matrices],
        )

    def predict(
        self, pose: Pose, velocity: Any, bias: Any = None, gravity: Any = GRAVITY
    ) -> tuple[Pose, Tensor]:
        """The pose and world velocity at each interval's end, from those at its start.

        They are the ones that leave `imu` no residual. All arguments broadcast.

        Args:
            bias: (..., 6), a better one than was taken from the samples.
        """
        given = {"velocity": (velocity, 3), "bias": (self.bias if bias is None else bias, 6)}
        parts = [POSES[3].accept(pose, "predict: pose").vector()]
        for name, (value, size) in {**given, "gravity": (gravity, 3)}.items():
            parts.append(as_float_tensor(value, name, parts[0]))
            if parts[-1].shape[-1:] != (size,):
                shape = tuple(parts[-1].shape)
                raise GraphError(f"predict: {name} must be (..., {size}), not {shape}")
        parts += [self.motion.vector(), self.velocity, self.duration[..., None], self.bias]
        parts.append(self.by_bias.flatten(-2))
        try:
            batch = np.broadcast_shapes(*(x.shape[:-1] for x in parts))
        except ValueError:
            raise GraphError(
                f"predict: the pose, velocity, bias and gravity, of shapes "
                f"{', '.join(str(tuple(x.shape[:-1])) for x in parts[:4])}, do not pair up with "
                f"intervals of shape {tuple(self.duration.shape)}"
            ) from None
        rows = torch.cat([x.expand(*batch, -1) for x in parts], -1)
        found = for_each(_predicted, rows.reshape(-1, rows.shape[-1])).reshape(*batch, 9)
        t, phi, next_velocity = found.chunk(3, -1)
        return Pose(phi, t), next_velocity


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
    sensor_pose: Pose | None = None,
) -> Preintegrated:
    """Sum up IMU samples on the rotation manifold, each held constant for its `dt`.

    It is differentiable, and runs as machine code on the CPU when no gradient is wanted.

    Args:
        accelerations, angular_velocities: (..., samples, 3) in the sensor's frame, in m/s^2 and
            rad/s.
        dt: a number, or (..., samples).
        accelerometer_sigma, gyroscope_sigma, integration_sigma: noise densities, per root hertz.
        bias: (..., 6), the best guess. The factor corrects for a change in it to first order.
        counts: cuts one (samples, 3) log into consecutive intervals of these many samples.
        sensor_pose: the sensor's pose in the body's frame. The result is then the body's motion. The
            centripetal acceleration of the sensor is taken out, and that from a changing rate of
            turn is not.
    """
    samples = _samples(accelerations, angular_velocities, dt)
    batch, count = samples.shape[:-2], samples.shape[-2]
    if counts is None:
        counts = [count] * math.prod(batch)
    else:
        counts = [int(count) for count in counts]
        if batch or sum(counts) != count or min(counts) < 1:
            raise GraphError(f"counts must be positive and add up to the {len(samples)} samples")
        batch = torch.Size([len(counts)])
    sigmas = (accelerometer_sigma, gyroscope_sigma, integration_sigma)
    sensor, start = _sensor(sigmas, sensor_pose, samples), _no_samples(bias, batch, samples)
    return _unpacked(fold(_step, start, samples.reshape(-1, 7), counts, sensor), batch)


class Preintegrator:
    """`preintegrate` for samples as they arrive, in float64 on the CPU. The arguments are the same."""

    def __init__(
        self,
        *,
        accelerometer_sigma: float,
        gyroscope_sigma: float,
        integration_sigma: float = 0.0,
        bias: Any = (0,) * 6,
        sensor_pose: Pose | None = None,
    ) -> None:
        sigmas = (accelerometer_sigma, gyroscope_sigma, integration_sigma)
        like = torch.zeros((), dtype=torch.float64, device="cpu")
        self._sensor = _sensor(sigmas, sensor_pose, like)
        self._start = self._sums = _no_samples(bias, (), like)
        self._waiting: list[tuple[float, ...]] = []

    def add(self, acceleration: Any, angular_velocity: Any, dt: Any) -> None:
        """Take one sample, of (3,), (3,) and a number, or several, as `preintegrate` does.

        The samples are copied. If they are refused, the interval stays as it was.
        """
        row = _plain_sample(acceleration, angular_velocity, dt)
        if row is None:
            force = as_float_tensor(acceleration, "acceleration").to(self._sums)
            rate = as_float_tensor(angular_velocity, "angular_velocity")
            if force.dim() > 2:
                raise GraphError(f"add takes (3,) or (samples, 3), not {tuple(force.shape)}")
            # A driver's queue may have nothing new.
            if force.numel() or rate.numel():
                self._sum_up(_samples(torch.atleast_2d(force), torch.atleast_2d(rate), dt))
            return
        self._waiting.append(row)
        if len(self._waiting) >= _MOST_WAITING:
            self._sum_up()

    def result(self) -> Preintegrated:
        """The interval so far. It goes on, and what is returned does not change with it."""
        self._sum_up()
        return _unpacked(self._sums.clone(), ())

    def reset(self, bias: Any = None) -> None:
        """Start the next interval, with a new guess of the `bias` or else the same."""
        if bias is not None:
            self._start = _no_samples(bias, (), self._sums)
        self._sums, self._waiting = self._start, []

    def _sum_up(self, *more: Tensor) -> None:
        waiting = [torch.from_numpy(np.array(self._waiting))] if self._waiting else []
        if waiting or more:
            samples = torch.cat([*waiting, *more])
            sums = fold(_step, self._sums, samples, [len(samples)], self._sensor)
            self._sums, self._waiting = sums, []


def corrected(
    bias: Tensor, motion: Tensor, gained: Tensor, assumed_bias: Tensor, by_bias: Tensor
) -> tuple[Tensor, so3.Rotor, Tensor]:
    """An interval's changes of position, rotation and velocity under another bias, to first order."""
    correction = times(by_bias, bias - assumed_bias)
    turn = so3.compose(so3.exp(motion[3:]), so3.exp(correction[3:6]))
    return motion[:3] + correction[:3], turn, gained + correction[6:]


def _plain_sample(acceleration: Any, angular_velocity: Any, dt: Any) -> tuple[float, ...] | None:
    """The seven numbers of one valid sample that needs no gradient. Anything else is None."""
    try:
        (a, b, c), (d, e, f) = _numbers(acceleration), _numbers(angular_velocity)
        row = a, b, c, d, e, f, _numbers(dt)
        total = sum(row)
    except (TypeError, ValueError):
        return None
    # A tensor among them would have made the sum one.
    return row if isinstance(total, float) and math.isfinite(total) and row[6] >= 0 else None


def _numbers(value: Any) -> Any:
    is_plain = isinstance(value, np.ndarray | np.generic) or (
        isinstance(value, Tensor) and not value.requires_grad and not is_transforming()
    )
    return value.tolist() if is_plain else value


def _samples(accelerations: Any, angular_velocities: Any, dt: Any) -> Tensor:
    """(..., samples, 7), checked."""
    force = as_float_tensor(accelerations, "accelerations")
    rate = as_float_tensor(angular_velocities, "angular_velocities", force).to(force)
    seconds = as_float_tensor(dt, "dt", force).to(force)
    if force.dim() < 2 or force.shape[-1] != 3 or rate.shape != force.shape or not force.numel():
        raise GraphError(
            "preintegrate needs accelerations and angular velocities of one shape (..., samples, 3); "
            f"got {tuple(force.shape)} and {tuple(rate.shape)}"
        )
    if seconds.shape != force.shape[:-1][force.dim() - 1 - seconds.dim() :] or (seconds < 0).any():
        raise GraphError(f"dt must be a number or {tuple(force.shape[:-1])}, and not negative")
    samples = torch.cat([force, rate, seconds.expand(force.shape[:-1])[..., None]], -1)
    require_finite(samples, "an IMU sample")
    return samples


def _sensor(sigmas: Sequence[Any], pose: Pose | None, like: Tensor) -> Tensor:
    """The three densities and then any pose, as (1, 3) or (1, 9)."""
    sensor = as_float_tensor(sigmas, "each sigma", like).to(like)
    if sensor.shape != (3,):
        raise GraphError("each sigma of an IMU is one number")
    if pose is not None:
        if POSES[3].accept(pose, "sensor_pose").shape:
            raise GraphError(f"sensor_pose must be one pose, not {tuple(pose.shape)} of them")
        sensor = torch.cat([sensor, pose.vector().to(like)])
    require_finite(sensor, "a sigma or the sensor_pose")
    return sensor[None]


def _no_samples(bias: Any, batch: Sequence[int], like: Tensor) -> Tensor:
    """The sums of empty intervals, as (intervals, sums)."""
    bias = as_float_tensor(bias, "bias", like).to(like)
    if bias.shape not in ((6,), (*batch, 6)):
        raise GraphError(f"bias must be (6,) or {(*batch, 6)}, not {tuple(bias.shape)}")
    require_finite(bias, "the bias")
    around = sum(_SUMS[:5]), sum(_SUMS[6:])
    sums = torch.nn.functional.pad(bias.expand(*batch, 6).reshape(-1, 6), around)
    sums[:, _SUMS[0]] = 1
    return sums


def _unpacked(sums: Tensor, batch: Sequence[int]) -> Preintegrated:
    phi = for_each(_rotation_vector, sums[:, 3:7]).reshape(*batch, 3)
    parts = sums.reshape(*batch, -1).split_with_sizes(_SUMS, -1)
    position, _, _, velocity, duration, bias, by_bias, covariance = parts
    return Preintegrated(
        Pose(phi, position.contiguous()),
        velocity.contiguous(),
        duration.reshape(batch).contiguous(),
        bias.contiguous(),
        by_bias.reshape(*batch, 9, 6).contiguous(),
        covariance.reshape(*batch, 9, 9).contiguous(),
    )


def _rotation_vector(rotor: Tensor) -> Tensor:
    return so3.log(so3.Rotor(rotor[:1], rotor[1:]))


def _step(sums: Tensor, sample: Tensor, sensor: Tensor) -> Tensor:
    """The sums after one more sample."""
    position, w, v, velocity, duration, bias, by_bias, covariance = sums.split_with_sizes(_SUMS)
    force, rate, by_sensor = _in_the_body(sample[:6] - bias, sensor[3:])
    rotor, dt = so3.Rotor(w, v), sample[6]
    rotation, increment = so3.matrix(rotor), so3.exp(rate * dt)
    tilt, back = -so3.times_hat(rotation, force) * dt, so3.matrix(so3.inverse(increment))

    def carried(errors: Tensor) -> Tensor:
        """What (9, k) errors from before the sample are after it."""
        of_position, of_rotation, of_velocity = errors.chunk(3)
        added = _product(tilt, of_rotation)
        moved = of_position + dt * (of_velocity + 0.5 * added)
        return torch.cat([moved, _product(back, of_rotation), of_velocity + added])

    # How the errors follow from the sample's own, for each second of it: (9, 6).
    pushed, turned = _product(rotation, by_sensor[:3]), so3.right_jacobian(rate * dt, by_sensor[3:])
    feed = torch.cat([0.5 * dt * pushed, turned, pushed])
    noise = feed * sensor[[0, 0, 0, 1, 1, 1]]
    slip = torch.diag(sums.new_tensor([1] * 3 + [0] * 6))[..., None] * sensor[2].square()
    covariance = carried(carried(covariance.unflatten(0, (9, 9))).transpose(0, 1))
    covariance = covariance + dt * (_product(noise, noise.transpose(0, 1)) + slip)
    gained = times(rotation, force) * dt
    return torch.cat(
        [
            position + dt * (velocity + 0.5 * gained),
            *so3.compose(rotor, increment),
            velocity + gained,
            duration + dt,
            bias,
            (carried(by_bias.unflatten(0, (9, 6))) - dt * feed).flatten(0, 1),
            (0.5 * (covariance + covariance.transpose(0, 1))).flatten(0, 1),
        ]
    )


def _in_the_body(reading: Tensor, sensor_pose: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The specific force and the rate of turn at the body's origin, and their (6, 6) Jacobian."""
    force, rate, eye = reading[:3], reading[3:], so3.identity_like(reading)
    if not len(sensor_pose):
        return force, rate, eye
    lever, mount = sensor_pose[:3], so3.matrix(so3.exp(sensor_pose[3:]))
    force, rate = times(mount, force), times(mount, rate)
    by_force, by_rate = _product(mount, eye[:3]), _product(mount, eye[3:])
    # The sensor also feels rate x (rate x lever).
    swing = so3.cross(rate, lever)
    by_swing = so3.cross(by_rate, lever[:, None])
    by_centripetal = so3.cross(by_rate, swing[:, None]) + so3.cross(rate[:, None], by_swing)
    by_force = by_force - by_centripetal
    return force - so3.cross(rate, swing), rate, torch.cat([by_force, by_rate.expand_as(by_force)])


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of matrices (m, k, ...) and (k, n, ...)."""
    return (a[:, :, None] * b).sum(1)


def _predicted(row: Tensor) -> Tensor:
    pose, velocity, bias, gravity, *measured = row.split_with_sizes((6, 3, 6, 3, 6, 3, 1, 6, 54))
    motion, gained, duration, assumed_bias, by_bias = measured
    moved, turn, gained = corrected(
        bias, motion, gained, assumed_bias, by_bias.unflatten(0, (9, 6))
    )
    rotor, fall = so3.exp(pose[3:]), gravity * duration
    return torch.cat(
        [
            pose[:3] + (velocity + 0.5 * fall) * duration + so3.rotate(rotor, moved),
            so3.log(so3.compose(rotor, turn)),
            velocity + fall + so3.rotate(rotor, gained),
        ]
    )
