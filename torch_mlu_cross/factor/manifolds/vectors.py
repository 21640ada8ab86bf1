"""Vectors of any length."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import poses
from .protocol import Space


@dataclass(frozen=True)
class Vectors(Space):
    size: int
    noun = "vector"
    is_position = is_chart = True

    @property
    def tangent_size(self) -> int:  # type: ignore[override]
        return self.size

    @property
    def world_dim(self) -> int | None:
        return self.size if self.size in (2, 3) else None

    def identity(self) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64)

    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        return x + step

    def local(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def moved(self, x: Tensor, pose: Tensor, scale: float) -> Tensor:
        return poses.to_world(pose, scale * x)

    def magnitudes(self, x: Tensor) -> Tensor:
        return x.abs()

    def __str__(self) -> str:
        return f"vectors of length {self.size}"
