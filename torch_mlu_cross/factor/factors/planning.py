"""Factors for motion planning. A state is a vector of positions, or angles, and then their rates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import Model, blocks
from ..model.variables import VariablesLike, space_of
from ..tensors import as_float_tensor
from .arm import Arm, frames, points_along
from .distance_grid import DistanceGrid, sample

# The check of a plan takes this many configurations at a time, and at most this many times as many.
_CHECK_AT_ONCE, _MOST_CHECKS = 16, 4096


def smoothness(
    state: VariablesLike, next_state: VariablesLike, dt: Any, density: Any = 1.0
) -> Factors:
    """A constant-velocity prior: the acceleration is white noise of this spectral `density`.

    It brings its own noise. Its cost is the least `integral |acceleration|^2 / (2 density)` of any
    motion between the two states in `dt` seconds.
    """
    size = _positions(state, "smoothness", next_state)
    data = {"dt": (dt, ()), "density": (density, ())}
    if not all((as_float_tensor(value, name) > 0).all() for name, (value, _) in data.items()):
        raise GraphError("smoothness: dt and density must be positive")
    return Factors(_SMOOTHNESS, [state, next_state], 2 * size, data)


def collision(
    state: VariablesLike,
    next_state: VariablesLike,
    grid: DistanceGrid,
    body: Arm | float = 0.0,
    *,
    margin: float,
    samples: int = 4,
) -> Factors:
    """Keeps a body `margin` away from obstacles as it moves straight from one state to the next.

    Each residual is by how much a point of the body comes closer than that, at one of `samples`
    places on the way. `Result.clearance` checks the whole way, densely.

    Args:
        body: an `Arm`, or the radius of a round robot whose position is the state's.
    """
    size = _positions(state, "collision", next_state)
    if not isinstance(grid, DistanceGrid):
        raise GraphError(f"collision: grid must be a DistanceGrid, not a {type(grid).__name__}")
    due = len(body.axes) if isinstance(body, Arm) else grid.dim
    if size != due:
        raise GraphError(f"collision: this body's state has {2 * due} entries, not {2 * size}")
    if not isinstance(samples, int) or samples < 1 or not margin >= 0:
        raise GraphError("collision: samples must be a positive integer, and margin 0 or more")
    arm, radius = (body, body.radius) if isinstance(body, Arm) else (None, float(body))
    sweep = _Sweep(grid, arm, radius, float(margin), samples)
    model = Model("collision", sweep, sweep.linearize, opaque=True, clearance=sweep.clearance)
    return Factors(model, [state, next_state], sweep.size(), {})


def joint_limits(state: VariablesLike, lower: Any, upper: Any, *, margin: float) -> Factors:
    """Keeps positions `margin` inside their bounds, each (..., positions). A bound may be infinite.

    The residual is by how much they are not. A penalty always yields a little, hence the margin.
    """
    size = _positions(state, "joint_limits")
    low, high = (as_float_tensor(x, "a limit").clamp(-1e30, 1e30) for x in (lower, upper))
    data = {
        "lower": (_weakly_typed(low, lower), (size,)),
        "upper": (_weakly_typed(high, upper), (size,)),
    }
    factors = Factors(_JOINT_LIMITS, [state], size, {**data, "margin": (margin, ())})
    if not (high - low >= 2 * margin).all() or margin < 0:
        raise GraphError(
            "joint_limits: each upper limit must be two margins or more above the lower"
        )
    return factors


def speed_limit(
    state: VariablesLike, maximum: Any, *, margin: float, each: bool = False
) -> Factors:
    """Keeps the speed `margin` below `maximum`, or with `each` every rate below its (..., rates)."""
    size = _positions(state, "speed_limit")
    data = {"maximum": (maximum, (size,) if each else ()), "margin": (margin, ())}
    if not (as_float_tensor(maximum, "maximum") > margin).all() or margin < 0:
        raise GraphError("speed_limit: the maximum must exceed the margin, which is 0 or more")
    return Factors(_RATE_LIMITS if each else _SPEED_LIMIT, [state], size if each else 1, data)


def reach(state: VariablesLike, arm: Arm, target: Any) -> Factors:
    """Draws an arm's tip to `target`: (..., 3), or (..., 2) for its x and y alone."""
    size = _positions(state, "reach")
    if not isinstance(arm, Arm) or size != len(arm.axes):
        raise GraphError(f"reach: this state needs an Arm of {size} joints")
    dim = 2 if as_float_tensor(target, "target").shape[-1:] == (2,) else 3
    model = Model("reach", _Reach(arm), opaque=True)
    return Factors(model, [state], dim, {"target": (target, (dim,))})


def _positions(state: VariablesLike, name: str, *others: VariablesLike) -> int:
    space = space_of(state, f"{name}: state", Vectors)
    for other in others:
        space_of(other, f"{name}: next_state", space)
    if space.size % 2:
        raise GraphError(
            f"{name}: a state is positions and then rates, so its length is even, not {space.size}"
        )
    return space.size // 2


def _weakly_typed(tensor: Tensor, given: Any) -> Any:
    return tensor if isinstance(given, Tensor) else tensor.tolist()


@dataclass(frozen=True)
class _Sweep:
    """A body's distances from a grid's obstacles on the way between two states."""

    grid: DistanceGrid
    arm: Arm | None
    radius: float
    margin: float
    samples: int

    @property
    def spacing(self) -> float:
        """Points this far apart leave no gap that the margin does not cover."""
        return max(self.radius, self.margin, self.grid.cell)

    def size(self) -> int:
        if self.arm is None:
            return self.samples
        angles = self.arm.links.new_zeros(len(self.arm.axes))
        return self.samples * points_along(self.arm, angles, self.spacing, False)[0].shape[1]

    def __call__(self, state: Tensor, next_state: Tensor) -> Tensor:
        points, _ = self._points(state, next_state, self._shares(state), self.spacing, False)
        return (
            (self.margin + self.radius - sample(self.grid, points, False)[0]).relu().flatten(0, 1)
        )

    def linearize(self, state: Tensor, next_state: Tensor) -> tuple[Tensor, Tensor]:
        shares, size = self._shares(state), len(state) // 2
        points, swing = self._points(state, next_state, shares, self.spacing, True)
        sampled = sample(self.grid, points, True)
        depth = (self.margin + self.radius - sampled[0]).relu()
        push = -sampled[1:] * (depth > 0)
        by_position = push if swing is None else (push[:, :, None] * swing).sum(0).transpose(0, 1)
        first, second = (
            (by_position * s).flatten(1, 2).transpose(0, 1) for s in (1 - shares, shares)
        )
        return depth.flatten(0, 1), blocks([[first, size, second, size]], state)

    def clearance(self, state: Tensor, next_state: Tensor) -> Tensor:
        """The least distance of the body's surface, checked every half cell of it and of its way."""
        spacing, size = 0.5 * self.grid.cell, len(state) // 2
        change = (next_state - state)[:size]
        if self.arm is None:
            way = change.norm(dim=0)
        else:
            way = change.abs().sum(0) * float(self.arm.links.norm(dim=1).sum())
        count = min(
            math.ceil(float(way.nan_to_num(0, 0).max()) / spacing), _CHECK_AT_ONCE * _MOST_CHECKS
        )
        least = []
        for shares in (
            torch.linspace(0, 1, count + 2).to(state)[:, None, None].split(_CHECK_AT_ONCE)
        ):
            points, _ = self._points(state, next_state, shares, spacing, False)
            least.append(sample(self.grid, points, False)[0].amin((0, 1)))
        return torch.stack(least).amin(0) - self.radius

    def _shares(self, like: Tensor) -> Tensor:
        return (torch.arange(self.samples).to(like)[:, None, None] + 0.5) / self.samples

    def _points(
        self, state: Tensor, next_state: Tensor, shares: Tensor, spacing: float, jacobian: bool
    ) -> tuple[Tensor, Tensor | None]:
        """(dim, points, shares, graphs, factors), and an arm's Jacobian."""
        size = len(state) // 2
        positions = state[:size, None] + shares * (next_state - state)[:size, None]
        if self.arm is None:
            return positions[:, None], None
        points, swing = points_along(self.arm, positions, spacing, jacobian)
        return points[: self.grid.dim], None if swing is None else swing[: self.grid.dim]


def _smoothness(state: Tensor, next_state: Tensor, dt: Tensor, density: Tensor) -> Tensor:
    # Measured against the mean velocity, the two errors are independent.
    (position, velocity), (next_position, next_velocity) = state.chunk(2), next_state.chunk(2)
    slip = next_position - position - 0.5 * dt * (velocity + next_velocity)
    return (
        torch.cat([slip * (12 / dt**3).sqrt(), (next_velocity - velocity) * dt.rsqrt()])
        * density.rsqrt()
    )


def _beyond_bounds(state: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    position = state[: len(lower)]
    return torch.maximum(position - upper, lower - position)


def _beyond_rates(state: Tensor, maximum: Tensor) -> Tensor:
    return state[len(maximum) :].abs() - maximum


def _beyond_speed(state: Tensor, maximum: Tensor) -> Tensor:
    # The floor keeps the gradient finite at rest.
    return state[len(state) // 2 :].square().sum(0, keepdim=True).clamp(min=1e-30).sqrt() - maximum


@dataclass(frozen=True)
class _Limit:
    """A hinge on how far a state is `beyond` its limit. The last datum is the margin."""

    beyond: Callable[..., Tensor]

    def __call__(self, *arguments: Tensor) -> Tensor:
        return (self.beyond(*arguments[:-1]) + arguments[-1]).relu()

    def excess(self, *arguments: Tensor) -> Tensor:
        return self.beyond(*arguments[:-1]).amax(0)


def _limit(name: str, beyond: Callable[..., Tensor]) -> Model:
    limit = _Limit(beyond)
    return Model(name, limit, excess=limit.excess)


@dataclass(frozen=True)
class _Reach:
    arm: Arm

    def __call__(self, state: Tensor, target: Tensor) -> Tensor:
        return frames(self.arm, state[: len(self.arm.axes)])[0][: len(target), -1] - target


_SMOOTHNESS = Model("smoothness", _smoothness)
_JOINT_LIMITS = _limit("joint_limits", _beyond_bounds)
_RATE_LIMITS = _limit("speed_limit", _beyond_rates)
_SPEED_LIMIT = _limit("speed_limit", _beyond_speed)
