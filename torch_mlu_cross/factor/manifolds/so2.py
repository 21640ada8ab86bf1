"""Rotations in 2-D, with the functions and conventions of `so3`. A rotor is just the angle."""

import math

import torch
from torch import Tensor


def exp(phi: Tensor) -> Tensor:
    return phi


def log(angle: Tensor) -> Tensor:
    """The angle, within a half turn of zero."""
    return angle.sub((angle.detach() / math.tau).round(), alpha=math.tau)


def compose(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def inverse(angle: Tensor) -> Tensor:
    return -angle


def rotate(angle: Tensor, x: Tensor) -> Tensor:
    return (angle.cos() * x).addcmul(angle.sin(), torch.stack([-x[1], x[0]]))


def matrix(angle: Tensor) -> Tensor:
    cosine, sine = angle.cos(), angle.sin()
    return torch.cat([cosine, -sine, sine, cosine]).unflatten(0, (2, 2))


def from_matrix(r: Tensor) -> Tensor:
    """The nearest rotation's angle."""
    return (r[1, 0] - r[0, 1]).atan2(r[0, 0] + r[1, 1])[None]


def perturbed(phi: Tensor, step: Tensor) -> Tensor:
    return phi + step
