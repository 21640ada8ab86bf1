"""Robust losses. A factor whose whitened residual has squared norm s costs `rho(s) / 2`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import GraphError


@dataclass(frozen=True)
class Loss:
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.scale, int | float) or not 0 < self.scale < math.inf:
            raise GraphError(f"a loss's scale must be a positive number, not {self.scale!r}")

    def _rho(self, square: Tensor) -> Tensor:
        raise NotImplementedError

    def _slope(self, square: Tensor) -> Tensor:
        raise NotImplementedError


class Huber(Loss):
    """Quadratic up to `scale` sigmas, and linear beyond."""

    def _rho(self, square: Tensor) -> Tensor:
        knee = self.scale**2
        beyond = 2 * self.scale * square.clamp(min=knee).sqrt() - knee
        return torch.where(square <= knee, square, beyond)

    def _slope(self, square: Tensor) -> Tensor:
        return self.scale * square.clamp(min=self.scale**2).rsqrt()


class Cauchy(Loss):
    """`scale**2 * log(1 + s / scale**2)`: the pull of a residual fades beyond `scale` sigmas."""

    def _rho(self, square: Tensor) -> Tensor:
        return self.scale**2 * (square / self.scale**2).log1p()

    def _slope(self, square: Tensor) -> Tensor:
        return 1 / (1 + square / self.scale**2)
