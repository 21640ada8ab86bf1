"""IMU samples summed up over intervals, from a log or as they arrive."""

import functools
import struct
from collections.abc import Callable, Sequence
from math import isfinite, prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...autograd import is_transforming
from ..errors import GraphError
from ..manifolds import so3
from ..model.model import times
from ..pose import POSES, Pose
from ..tensors import as_float_tensor, require_finite

GRAVITY = (0, 0, -9.81)
# What is carried from sample to sample: the changes of position, rotation and velocity, the duration,
# the bias, `by_bias` and the upper triangle of the covariance.
_SUMS = (3, 3, 3, 1, 6, 54, 45)
_ENTRIES = np.arange(81).reshape(9, 9)
_UPPER = _ENTRIES[np.triu_indices(9)]
# For each entry of a symmetric matrix, its place in that triangle.
_SYMMETRIC = np.searchsorted(_UPPER, np.minimum(_ENTRIES, _ENTRIES.T))
_pack, _ARRAY = struct.Struct("7d").pack, np.ndarray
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
            parts.append(_like(parts[0], value, name))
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
        found = _direct().for_each(_predicted, rows.reshape(-1, rows.shape[-1])).reshape(*batch, 9)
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
        counts = [count] * prod(batch)
    else:
        counts = [int(count) for count in counts]
        if batch or sum(counts) != count or min(counts) < 1:
            raise GraphError(f"counts must be positive and add up to the {len(samples)} samples")
        batch = torch.Size([len(counts)])
    sigmas = (accelerometer_sigma, gyroscope_sigma, integration_sigma)
    sensor, start = _sensor(sigmas, sensor_pose, samples), _no_samples(bias, batch, samples)
    sums = _direct().fold(_step, start, samples.view(-1, 7), counts, sensor)
    # Whatever is not finite reaches the sums, where one test finds it.
    if not isfinite(sums.sum().item()):
        require_finite(samples, "an IMU sample")
        _require_finite(sensor, start)
    return _unpacked(sums, batch)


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
        _require_finite(self._sensor, self._start)
        self._waiting: list[bytes] = []

    def add(self, acceleration: Any, angular_velocity: Any, dt: Any) -> None:
        """Take one sample, of (3,), (3,) and a number, or several, as `preintegrate` does.

        The samples are copied. If they are refused, the interval stays as it was.
        """
        # One valid sample of plain numbers only has to be noted. This runs at the sensor's rate.
        force = acceleration.tolist() if type(acceleration) is _ARRAY else _bare(acceleration)
        rate = (
            angular_velocity.tolist()
            if type(angular_velocity) is _ARRAY
            else _bare(angular_velocity)
        )
        dt = dt if type(dt) is float else _bare(dt)
        try:
            (a, b, c), (d, e, f) = force, rate
            total = a + b + c + d + e + f + dt
        except (TypeError, ValueError, RuntimeError):
            total = None
        # A tensor among them would have made the sum one.
        if isinstance(total, float) and isfinite(total) and dt >= 0.0:
            waiting = self._waiting
            waiting.append(_pack(a, b, c, d, e, f, dt))
            if len(waiting) >= _MOST_WAITING:
                self._sum_up()
        else:
            self._add_tensors(acceleration, angular_velocity, dt)

    def result(self) -> Preintegrated:
        """The interval so far. It goes on, and what is returned does not change with it."""
        self._sum_up()
        return _unpacked(self._sums.clone(), ())

    def reset(self, bias: Any = None) -> None:
        """Start the next interval, with a new guess of the `bias` or else the same."""
        if bias is not None:
            start = _no_samples(bias, (), self._sums)
            _require_finite(self._sensor, start)
            self._start = start
        self._sums, self._waiting = self._start, []

    def _add_tensors(self, acceleration: Any, angular_velocity: Any, dt: Any) -> None:
        force = as_float_tensor(acceleration, "acceleration").to(self._sums)
        rate = as_float_tensor(angular_velocity, "angular_velocity")
        if force.dim() > 2:
            raise GraphError(f"add takes (3,) or (samples, 3), not {tuple(force.shape)}")
        # A driver's queue may have nothing new.
        if force.numel() or rate.numel():
            samples = _samples(torch.atleast_2d(force), torch.atleast_2d(rate), dt)
            require_finite(samples, "an IMU sample")
            self._sum_up()
            self._sums = self._after(samples)

    def _sum_up(self) -> None:
        if self._waiting:
            samples = np.frombuffer(bytearray().join(self._waiting)).reshape(-1, 7)
            self._sums, self._waiting = self._after(torch.from_numpy(samples)), []

    def _after(self, samples: Tensor) -> Tensor:
        return _direct().fold(_step, self._sums, samples, samples.shape[:1], self._sensor)


def corrected(
    bias: Tensor, motion: Tensor, gained: Tensor, assumed_bias: Tensor, by_bias: Tensor
) -> tuple[Tensor, so3.Rotor, Tensor]:
    """An interval's changes of position, rotation and velocity under another bias, to first order."""
    correction = times(by_bias, bias - assumed_bias)
    turn = so3.compose(so3.exp(motion[3:]), so3.exp(correction[3:6]))
    return motion[:3] + correction[:3], turn, gained + correction[6:]


@functools.cache
def _direct() -> ModuleType:
    # It loads LLVM, which importing the package must not.
    from ..compiler import direct

    return direct


def _bare(value: Any) -> Any:
    """Python's numbers for a tensor that has no derivative to lose, or for one of NumPy's scalars."""
    if isinstance(value, Tensor):
        return value if _has_derivative(value) else value.tolist()
    return value.item() if isinstance(value, np.generic) else value


def _has_derivative(tensor: Tensor) -> bool:
    return tensor.requires_grad or is_transforming()


def _like(other: Tensor, value: Any, name: str) -> Tensor:
    tensor = as_float_tensor(value, name)
    is_alike = tensor.dtype is other.dtype and tensor.is_cpu and other.is_cpu
    return tensor if is_alike else tensor.to(other)


def _require_finite(sensor: Tensor, start: Tensor) -> None:
    for name, numbers in {"a sigma or the sensor_pose": sensor, "the bias": start}.items():
        if not isfinite(numbers.sum().item()):
            raise GraphError(f"{name} is not finite")


def _samples(accelerations: Any, angular_velocities: Any, dt: Any) -> Tensor:
    """(..., samples, 7)."""
    force = as_float_tensor(accelerations, "accelerations")
    rate = _like(force, angular_velocities, "angular_velocities")
    seconds = _like(force, dt, "dt")
    if force.dim() < 2 or force.shape[-1] != 3 or rate.shape != force.shape or not force.numel():
        raise GraphError(
            "preintegrate needs accelerations and angular velocities of one shape (..., samples, 3); "
            f"got {tuple(force.shape)} and {tuple(rate.shape)}"
        )
    each = force.shape[:-1]
    fits = seconds.shape == each[len(each) - seconds.dim() :]
    if not fits or (seconds.min() if seconds.dim() else seconds).item() < 0:
        raise GraphError(f"dt must be a number or {tuple(each)}, and not negative")
    column = seconds.unsqueeze(-1) if seconds.dim() else seconds
    return torch.cat([force, rate, column.expand(*each, 1)], -1)


def _sensor(sigmas: Sequence[Any], pose: Pose | None, like: Tensor) -> Tensor:
    """The three densities and then any pose, as (1, 3) or (1, 9)."""
    sensor = _like(like, sigmas, "each sigma")
    if sensor.shape != (3,):
        raise GraphError("each sigma of an IMU is one number")
    if pose is not None:
        if POSES[3].accept(pose, "sensor_pose").shape:
            raise GraphError(f"sensor_pose must be one pose, not {tuple(pose.shape)} of them")
        sensor = torch.cat([sensor, pose.vector().to(like)])
    return sensor[None]


def _no_samples(bias: Any, batch: Sequence[int], like: Tensor) -> Tensor:
    """The sums of empty intervals, as (intervals, sums)."""
    bias = _like(like, bias, "bias")
    if bias.shape not in ((6,), (*batch, 6)):
        raise GraphError(f"bias must be (6,) or {(*batch, 6)}, not {tuple(bias.shape)}")
    sums = like.new_zeros(prod(batch), sum(_SUMS))
    sums[:, 10:16] = bias.reshape(-1, 6) if batch else bias
    return sums


def _unpacked(sums: Tensor, batch: Sequence[int]) -> Preintegrated:
    # NumPy's views take a tenth of the time of torch's.
    is_bare = sums.is_cpu and sums.dtype is torch.float64 and not _has_derivative(sums)
    rows: Any = (sums.numpy() if is_bare else sums).reshape(*batch, -1)
    parts = rows[..., :3], rows[..., 3:6], rows[..., 6:9], rows[..., 9], rows[..., 10:16]
    matrices = rows[..., 16:70].reshape(*batch, 9, 6), rows[..., 70:][..., _SYMMETRIC]
    position, phi, *rest = map(torch.from_numpy, parts + matrices) if is_bare else parts + matrices
    # The constructor's checks would take as long as all the rest.
    motion = Pose.__new__(Pose)
    motion.phi, motion.t = phi, position
    return Preintegrated(motion, *rest)


def _step(sums: Tensor, sample: Tensor, sensor: Tensor) -> Tensor:
    """The sums after one more sample."""
    position, phi, velocity, duration, bias, by_bias, covariance = sums.split_with_sizes(_SUMS)
    force, rate = (sample[:6] - bias).chunk(2)
    mount = so3.identity_like(force)
    if is_mounted := len(sensor) > 3:
        mount = so3.matrix(so3.exp(sensor[6:]))
        force, rate = times(mount, force), times(mount, rate)
        centripetal, by_rate = _centripetal(rate, sensor[3:6], mount)
        force = force - centripetal
    rotor, dt = so3.exp(phi), sample[6]
    rotation, increment = so3.matrix(rotor), so3.exp(rate * dt)
    tilt, back = -so3.times_hat(rotation, force) * dt, so3.matrix(so3.inverse(increment))

    def carried(errors: Tensor) -> Tensor:
        """What (9, k) errors from before the sample are after it."""
        of_position, of_rotation, of_velocity = errors.chunk(3)
        added = _product(tilt, of_rotation)
        moved = of_position + dt * (of_velocity + 0.5 * added)
        return torch.cat([moved, _product(back, of_rotation), of_velocity + added])

    def with_position(errors: Tensor) -> Tensor:
        """The nine errors, for those of rotation and velocity that a sample brings."""
        return torch.cat([0.5 * dt * errors[3:], errors])

    # How those follow from the accelerometer's and the gyroscope's, for each second of them.
    pushed = _product(rotation, mount) if is_mounted else rotation
    turned = so3.right_jacobian(rate * dt, mount)
    if is_mounted:
        turned = torch.cat([turned, -_product(rotation, by_rate)])
    feed = sums.new_zeros(6, 6, sums.shape[1])
    feed[3:, :3], feed[: len(turned), 3:] = pushed, turned
    noise = torch.zeros_like(feed)
    noise[: len(turned), : len(turned)] = sensor[1].square() * _product(
        turned, turned.transpose(0, 1)
    )
    covariance = _on_both_sides(carried, covariance[_SYMMETRIC.tolist(), :])
    for k in range(3):
        # The accelerometer's noise is the same in every direction, however it is turned.
        noise[3 + k, 3 + k] += sensor[0].square()
    covariance = covariance + _on_both_sides(with_position, dt * noise)
    for k in range(3):
        covariance[k, k] += dt * sensor[2].square()
    gained = times(rotation, force) * dt
    return torch.cat(
        [
            position + dt * (velocity + 0.5 * gained),
            so3.log(so3.compose(rotor, increment)),
            velocity + gained,
            duration + dt,
            bias,
            (carried(by_bias.unflatten(0, (9, 6))) - with_position(dt * feed)).flatten(0, 1),
            covariance.flatten(0, 1)[_UPPER.tolist()],
        ]
    )


def _on_both_sides(linear: Callable[[Tensor], Tensor], symmetric: Tensor) -> Tensor:
    """A S A', where `linear` multiplies by A."""
    return linear(linear(symmetric).transpose(0, 1))


def _centripetal(rate: Tensor, lever: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """rate x (rate x lever), and its Jacobian by the rate times the matrix `columns`."""
    swing, by_rate = so3.cross(rate, lever), so3.cross(columns, lever[:, None])
    jacobian = so3.cross(columns, swing[:, None]) + so3.cross(rate[:, None], by_rate)
    return so3.cross(rate, swing), jacobian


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
