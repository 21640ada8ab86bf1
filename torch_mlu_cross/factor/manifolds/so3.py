"""Rotations in 3-D, built on `torch.ops.mlu.cross`.

Components come first in every tensor: a vector is (3, ...) and a matrix (3, 3, ...), so that torch
and the op stream along the batch. All arguments of a function have batch axes of one rank.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import ops


class Rotor(NamedTuple):
    """Exp(phi) as a unit quaternion, the form in which rotations multiply: (1, ...), (3, ...)."""

    w: Tensor
    v: Tensor


def cross(a: Tensor, b: Tensor) -> Tensor:
    return ops.cross(a, b, 0)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(0, keepdim=True)


def exp(phi: Tensor) -> Rotor:
    small, square, angle = _split_at_zero(dot(phi, phi))
    half = 0.5 * angle
    w = _either(small, square, (1, -1 / 8, 1 / 384, -1 / 46080), half.cos)
    scale = _either(small, square, (1 / 2, -1 / 48, 1 / 3840), lambda: half.sin() / angle)
    return Rotor(w, scale * phi)


def log(rotor: Rotor) -> Tensor:
    """The rotation vector, at most a half turn long."""
    w, v = rotor
    sign = torch.ones_like(w).copysign(w.detach())
    small, square, sine = _split_at_zero(dot(v, v))
    series = (2, 1 / 3, 3 / 20, 5 / 56)
    return sign * _either(small, square, series, lambda: 2 * sine.atan2(sign * w) / sine) * v


def compose(a: Rotor, b: Rotor) -> Rotor:
    return Rotor(a.w * b.w - dot(a.v, b.v), cross(a.v, b.v).addcmul(a.w, b.v).addcmul(b.w, a.v))


def inverse(rotor: Rotor) -> Rotor:
    return Rotor(rotor.w, -rotor.v)


def rotate(rotor: Rotor, x: Tensor) -> Tensor:
    turned = cross(2 * rotor.v, x)
    return x.addcmul(rotor.w, turned) + cross(rotor.v, turned)


def matrix(rotor: Rotor) -> Tensor:
    return rotate(Rotor(rotor.w[:, None], rotor.v[:, None]), identity_like(rotor.v))


def from_matrix(r: Tensor) -> Rotor:
    trace = r[0, 0] + r[1, 1] + r[2, 2]
    axis = torch.stack([r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]])
    symmetric = r + r.transpose(0, 1) + (1 - trace) * identity_like(axis)
    # This is 4 q q'. Its largest row is the best conditioned multiple of q.
    outer = torch.cat(
        [torch.cat([1 + trace[None], axis])[None], torch.cat([axis[:, None], symmetric], 1)]
    )
    best = torch.stack([outer[k, k] for k in range(4)]).argmax(0)
    q = outer.gather(0, best.expand(1, *outer.shape[1:]))[0]
    q = q * dot(q, q).rsqrt()
    return Rotor(q[:1], q[1:])


def perturbed(phi: Tensor, step: Tensor) -> Tensor:
    """Log(Exp(phi) Exp(step)) to first order: phi, plus the inverse right Jacobian times the step."""
    small, square, angle = _split_at_zero(dot(phi, phi))
    # The cotangent is from the sine and cosine that `exp` takes, which compiled code then shares.
    half = 0.5 * angle
    curve = _either(
        small,
        square,
        (1 / 12, 1 / 720, 1 / 30240),
        lambda: (1 / angle - 0.5 * half.cos() / half.sin()) / angle,
    )
    once = cross(phi, step)
    return phi + (step.add(once, alpha=0.5) + curve * cross(phi, once))


def right_jacobian(phi: Tensor, columns: Tensor) -> Tensor:
    """d Log(Exp(phi)' Exp(phi + x)) / dx at zero, times the matrix `columns`."""
    small, square, angle = _split_at_zero(dot(phi, phi))
    first = _either(
        small, square, (1 / 2, -1 / 24, 1 / 720), lambda: 2 * ((0.5 * angle).sin() / angle) ** 2
    )
    second = _either(
        small, square, (1 / 6, -1 / 120, 1 / 5040), lambda: (angle - angle.sin()) / angle**3
    )
    once = cross(phi[:, None], columns)
    return columns - first * once + cross((second * phi)[:, None], once)


def times_hat(rows: Tensor, x: Tensor) -> Tensor:
    """`rows @ [x]`: how `rows @ x` changes as the frame that x is given in turns."""
    return ops.cross(rows, x[None], 1)


def identity_like(vector: Tensor) -> Tensor:
    """The identity matrix for a vector's size, with batch axes of size 1."""
    size = vector.shape[0]
    eye = torch.eye(size, dtype=vector.dtype, device=vector.device)
    return eye.view(size, size, *[1] * (vector.dim() - 1))


def _split_at_zero(square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where a series must serve, the square, and a root that is harmless there.

    The unused side of a `where` still has its gradient taken, so it must be finite.
    """
    small = square < (1e-4 if square.dtype == torch.float64 else 1e-2)
    return small, square, square.masked_fill(small, 1.0).sqrt()


def _either(
    small: Tensor, square: Tensor, series: Sequence[float], closed_form: Callable[[], Tensor]
) -> Tensor:
    total = series[-1] * square + series[-2]
    for coefficient in series[-3::-1]:
        total = total * square + coefficient
    return torch.where(small, total, closed_form())
