"""A signed distance field on a grid."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..tensors import as_float_tensor, require_finite


class DistanceGrid:
    """The distance to the nearest obstacle, negative inside one, at the points of a regular grid.

    `values[i, j]`, or `values[i, j, k]` in 3-D, is at `origin + cell * (i, j, k)`, so x comes first.
    Between points it is interpolated cubically, because the kinks of linear interpolation stall a
    solver. Outside the grid it is the value at the nearest border.
    """

    def __init__(self, values: Any, origin: Any, cell: float) -> None:
        self.values, self.origin = (
            as_float_tensor(values, "values"),
            as_float_tensor(origin, "origin"),
        )
        self.cell = float(cell)
        shape = tuple(self.values.shape)
        if len(shape) not in (2, 3) or min(shape) < 2 or self.origin.shape != (len(shape),):
            raise GraphError(
                "a distance grid needs values with 2 or 3 axes of 2 points or more, and an origin "
                f"with an entry for each; got {shape} and {tuple(self.origin.shape)}"
            )
        if not 0 < self.cell < math.inf:
            raise GraphError(f"cell must be a positive number, not {cell!r}")
        require_finite(self.values, "the distance grid")

    @classmethod
    def from_occupancy(cls, occupied: Any, origin: Any, cell: float) -> "DistanceGrid":
        """From booleans, with a surface halfway between each occupied point and a free one."""
        from scipy.ndimage import distance_transform_edt as cells_to_false

        inside = np.asarray(occupied.cpu() if isinstance(occupied, Tensor) else occupied)
        if inside.dtype != bool:
            raise GraphError(
                f"occupancy must be boolean, not {inside.dtype}; compare it with a threshold"
            )
        if inside.all() or not inside.any():
            cells = np.where(inside, -1.0, 1.0) * sum(inside.shape)
        else:
            cells = np.where(inside, 0.5 - cells_to_false(inside), cells_to_false(~inside) - 0.5)
        return cls(cells * cell, origin, cell)

    @property
    def dim(self) -> int:
        """2 or 3."""
        return self.values.dim()

    def distance(self, points: Any) -> Tensor:
        """The (...) distances of (..., dim) points. It is differentiable."""
        points = as_float_tensor(points, "points")
        if points.shape[-1:] != (self.dim,):
            raise GraphError(f"a {self.dim}-D grid cannot take points of {tuple(points.shape)}")
        return sample(self, points.movedim(-1, 0), slope=False)[0]


def sample(grid: DistanceGrid, points: Tensor, slope: bool) -> Tensor:
    """For (dim, ...) points, a stack of the distance and, if asked, its gradient."""
    index = torch.zeros((), dtype=torch.int64, device=points.device)
    offsets = torch.arange(-1, 3, device=points.device).view(4, *[1] * (points.dim() - 1))
    weights = []
    for x, origin, size in zip(points, grid.origin.to(points), grid.values.shape, strict=True):
        unclamped = (x - origin) / grid.cell
        at = unclamped.clamp(0, size - 1)
        below = at.detach().nan_to_num(0.0).floor()
        weights.append(_catmull_rom(at - below, (at == unclamped).to(at.dtype) / grid.cell))
        # Each axis adds an axis of four neighbours, just ahead of the points' own.
        own = (below.long() + offsets).clamp(0, size - 1)
        index = own if len(weights) == 1 else index.unsqueeze(len(weights) - 1) * size + own
    partial = [grid.values.to(points.device).flatten()[index].to(points.dtype)]
    for axis in reversed(range(grid.dim)):
        value, derivative = weights[axis]
        new = [(partial[0] * derivative).sum(axis)] if slope else []
        first, *slopes = ((x * value).sum(axis) for x in partial)
        partial = [first, *new, *slopes]
    return torch.stack(partial)


def _catmull_rom(u: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the four neighbours, and their derivatives given that of `u`."""
    values = [
        u * (u * (2 - u) - 1),
        u * u * (3 * u - 5) + 2,
        u * (u * (4 - 3 * u) + 1),
        u * u * (u - 1),
    ]
    slopes = [u * (4 - 3 * u) - 1, u * (9 * u - 10), u * (8 - 9 * u) + 1, u * (3 * u - 2)]
    return 0.5 * torch.stack(values), 0.5 * rate * torch.stack(slopes)
