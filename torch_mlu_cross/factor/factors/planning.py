"""Factors for motion planning. A state is a vector of positions, or angles, and then their rates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses, so3
from ..manifolds.groups import is_list_of_transforms
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import Model
from ..model.variables import VariablesLike, space_of
from ..pose import POSES, Pose
from ..tensors import as_float_tensor
from .arm import Arm, tip

# Data has to be finite, so this stands for a limit that is missing.
_NO_LIMIT = 1e30


def smoothness(
    state: VariablesLike, next_state: VariablesLike, dt: Any, density: Any = 1.0
) -> Factors:
    """A constant-velocity prior: the acceleration is white noise of this spectral `density`.

    It brings its own noise. Its cost is the least `integral |acceleration|^2 / (2 density)` of any
    motion between the two states in `dt` seconds.
    """
    size = positions_in(state, "smoothness", next_state)
    data = {"dt": (dt, ()), "density": (density, ())}
    if not all((as_float_tensor(value, name) > 0).all() for name, (value, _) in data.items()):
        raise GraphError("smoothness: dt and density must be positive")
    return Factors(_SMOOTHNESS, [state, next_state], 2 * size, data)


def joint_limits(state: VariablesLike, lower: Any, upper: Any, *, margin: float = 0.0) -> Factors:
    """Keeps positions `margin` inside their bounds, each a number or (..., positions).

    A bound may be infinite. The residual is by how much they are not inside. A penalty always yields a
    little, so it needs a margin. As a constraint it needs none, and has an entry for each lower bound
    and then for each upper one.
    """
    size = positions_in(state, "joint_limits")
    data = {"lower": _limits(lower, (size,)), "upper": _limits(upper, (size,))}
    factors = Factors(_JOINT_LIMITS, [state], size, {**data, "margin": (margin, ())})
    low, high = (as_float_tensor(x, "a limit") for x, _ in data.values())
    if not (high - low >= 2 * margin).all() or margin < 0:
        raise GraphError(
            "joint_limits: each upper limit must be two margins or more above the lower"
        )
    return factors


def speed_limit(
    state: VariablesLike, maximum: Any, *, margin: float = 0.0, each: bool = False
) -> Factors:
    """Keeps the speed `margin` below `maximum`, or with `each` every rate below its (..., rates).

    A maximum may be infinite. As a constraint, `each` has an entry for each rate's lower bound and
    then for each one's upper.
    """
    size = positions_in(state, "speed_limit")
    data = {"maximum": _limits(maximum, (size,) if each else ()), "margin": (margin, ())}
    if not (as_float_tensor(maximum, "maximum") > margin).all() or margin < 0:
        raise GraphError("speed_limit: the maximum must exceed the margin, which is 0 or more")
    return Factors(_RATE_LIMITS if each else _SPEED_LIMIT, [state], size if each else 1, data)


def reach(state: VariablesLike, arm: Arm, target: Any) -> Factors:
    """Draws an arm's tip to `target`: a `Pose`, or (..., 3) for its position alone.

    For a pose the residual is `arm.pose(angles) - target`, translation first. A 2-D pose or a
    (..., 2) position is met by the tip's x and y, and its turn about z.
    """
    size = positions_in(state, "reach")
    if not isinstance(arm, Arm) or size != len(arm.axes):
        raise GraphError(f"reach: this state needs an Arm of {size} joints")
    first = target[0] if is_list_of_transforms(target) else target
    if isinstance(first, Pose):
        model, space = Model("reach", _ReachPose(arm), opaque=True), POSES[first.dim]
        return Factors(model, [state], space.size, {"target": (target, space)})
    dim = 2 if as_float_tensor(target, "target").shape[-1:] == (2,) else 3
    model = Model("reach", _Reach(arm), opaque=True)
    return Factors(model, [state], dim, {"target": (target, (dim,))})


def positions_in(state: VariablesLike, name: str, *others: VariablesLike) -> int:
    """How many a state has. The factor `name` refuses anything but states of one size."""
    space = space_of(state, f"{name}: state", Vectors)
    for other in others:
        space_of(other, f"{name}: next_state", space)
    if space.size % 2:
        raise GraphError(
            f"{name}: a state is positions and then rates, so its length is even, not {space.size}"
        )
    return space.size // 2


def _limits(given: Any, shape: tuple[int, ...]) -> tuple[Any, tuple[int, ...]]:
    """As a datum that ends in `shape`. Plain numbers stay so, and have no say in the graph's dtype."""
    tensor = as_float_tensor(given, "a limit")
    if tensor.isinf().any():
        tensor = tensor.clamp(-_NO_LIMIT, _NO_LIMIT)
    if shape and not tensor.dim():
        tensor = tensor.expand(shape)
    return tensor if isinstance(given, Tensor) or tensor.requires_grad else tensor.tolist(), shape


def _smoothness(state: Tensor, next_state: Tensor, dt: Tensor, density: Tensor) -> Tensor:
    # Measured against the mean velocity, the two errors are independent.
    gained = (next_state - state)[len(state) // 2 :]
    errors = torch.cat([_slip(state, next_state, dt) * math.sqrt(12), gained])
    return errors * (dt * density).rsqrt()


def _slip(state: Tensor, next_state: Tensor, dt: Tensor, *_: Tensor) -> Tensor:
    (position, velocity), (next_position, next_velocity) = state.chunk(2), next_state.chunk(2)
    return (next_position - position) / dt - 0.5 * (velocity + next_velocity)


def _past_bounds(values: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """How far values are below each lower bound, and then above each upper one."""
    is_missing = torch.cat([-lower, upper]) > 0.5 * _NO_LIMIT
    # A constant of ordinary size spares the solver a constraint that is 1e30 away.
    return torch.cat([lower - values, values - upper]).masked_fill(is_missing, -1.0)


def _past_positions(state: Tensor, lower: Tensor, upper: Tensor, margin: Tensor) -> Tensor:
    return _past_bounds(state[: len(lower)], lower + margin, upper - margin)


def _past_rates(state: Tensor, maximum: Tensor, margin: Tensor) -> Tensor:
    return _past_bounds(state[len(maximum) :], margin - maximum, maximum - margin)


def _past_speed(state: Tensor, maximum: Tensor, margin: Tensor) -> Tensor:
    # The floor keeps the gradient finite at rest.
    speed = state[len(state) // 2 :].square().sum(0, keepdim=True).clamp(min=1e-30).sqrt()
    return (speed - (maximum - margin)).masked_fill(maximum > 0.5 * _NO_LIMIT, -1.0)


@dataclass(frozen=True)
class _Limit:
    """A hinge on how far a state is `past` each of so many `sides`. The last datum is the margin."""

    past: Callable[..., Tensor]
    sides: int

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self.past(*arguments).unflatten(0, (self.sides, -1)).amax(0).relu()

    def excess(self, *arguments: Tensor) -> Tensor:
        return self.past(*arguments[:-1], torch.zeros_like(arguments[-1])).amax(0)


def _limit(name: str, past: Callable[..., Tensor], sides: int) -> Model:
    limit = _Limit(past, sides)
    hinge = Model(name, limit, excess=limit.excess, limits_rates=past is not _past_positions)
    return replace(hinge, signed=replace(hinge, residual=past, affine=sides == 2))


@dataclass(frozen=True)
class _Reach:
    arm: Arm

    def __call__(self, state: Tensor, target: Tensor) -> Tensor:
        return tip(self.arm, state[: len(self.arm.axes)])[0][: len(target)] - target


@dataclass(frozen=True)
class _ReachPose:
    arm: Arm

    def __call__(self, state: Tensor, target: Tensor) -> Tensor:
        position, rotor = tip(self.arm, state[: len(self.arm.axes)])
        if len(target) == 3:
            heading = 2 * rotor.v[2:].atan2(rotor.w)
            return poses.minus(torch.cat([position[:2], heading]), target)
        back = so3.exp(-target[3:])
        offset = so3.rotate(back, position - target[:3])
        return torch.cat([offset, so3.log(so3.compose(back, rotor))])


_SMOOTHNESS = Model("smoothness", _smoothness, slip=_slip)
_JOINT_LIMITS = _limit("joint_limits", _past_positions, 2)
_RATE_LIMITS = _limit("speed_limit", _past_rates, 2)
_SPEED_LIMIT = _limit("speed_limit", _past_speed, 1)
