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
        # A tensor, as compiled code would be traced again for each new number.
        steps = [self.values.detach().diff(dim=axis).abs().max() for axis in range(len(shape))]
        self._largest_step = torch.stack(steps).max()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(DistanceGrid(state["values"], state["origin"], state["cell"])))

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
        return sample(self, points.movedim(-1, 0))


def sample(grid: DistanceGrid, points: Tensor) -> Tensor:
    """The (...) distances of (dim, ...) points."""

    def leading(x: Tensor) -> Tensor:
        return x.view(-1, *[1] * (points.dim() - 1))

    last = leading(points.new_tensor(grid.values.shape) - 1)
    at = ((points - leading(grid.origin.to(points))) / grid.cell).clamp(min=0).clamp(max=last)
    below = at.detach().nan_to_num(0.0).floor()
    offsets = leading(points.new_tensor([-1, 0, 1, 2]))[:, None]
    neighbours = (below + offsets).clamp(min=0).clamp(max=last).long()
    # Each axis of the grid has an axis of four neighbours, ahead of the points' own.
    axes = range(grid.dim)
    index = [neighbours[(*[None] * k, slice(None), *[None] * (grid.dim - 1 - k), k)] for k in axes]
    found = grid.values.to(points.device)[tuple(index)].to(points.dtype)
    weights = _catmull_rom(at - below)
    for axis in reversed(axes):
        found = (found * weights[:, axis]).sum(axis)
    return found


def steepness(grid: DistanceGrid) -> float:
    """The largest slope that it had between neighbours when it was made, and at least a distance's."""
    return max(1.0, float(grid._largest_step) / grid.cell)


def _catmull_rom(u: Tensor) -> Tensor:
    """The weights of the four neighbours."""
    weights = [
        u * (u * (1 - 0.5 * u) - 0.5),
        u * u * (1.5 * u - 2.5) + 1,
        u * (u * (2 - 1.5 * u) + 0.5),
        u * u * (0.5 * u - 0.5),
    ]
    return torch.stack(weights)
