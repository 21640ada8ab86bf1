"""Factors for optimal control. Pass dynamics to `Graph.constrain`, and costs to `Graph.add`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import noise, so3
from ..errors import GraphError
from ..model import Factors, Model, blocks, kind_of, times
from ..variables import Variables
from .custom import custom_with_key
from .geometry import prior


def linear_dynamics(
    state: Variables, control: Variables, next_state: Variables, A: Any, B: Any, offset: Any = None
) -> Factors:
    """`next_state = A state + B control + offset`. The matrices may differ from step to step."""
    n = kind_of(state, "linear_dynamics: state", is_pose=False).dim
    m = kind_of(control, "linear_dynamics: control", is_pose=False).dim
    kind_of(next_state, "linear_dynamics: next_state", False, n)
    data = {
        "A": (A, (n, n)),
        "B": (B, (n, m)),
        "offset": ([0] * n if offset is None else offset, (n,)),
    }
    return Factors(_LINEAR, [state, control, next_state], n, data)


def dynamics(
    function: Callable[..., Any],
    state: Variables,
    control: Variables,
    next_state: Variables,
    /,
    **data: Any,
) -> Factors:
    """`next_state = function(state, control, **data)`, with `function` and `data` as in `custom`."""
    kind_of(next_state, "dynamics: next_state", *kind_of(state, "dynamics: state"))
    return custom_with_key(_Defect(function), function, [state, control, next_state], data)


def quadratic_cost(x: Variables, weight: Any, target: Any = None) -> Factors:
    """The cost `e' weight e / 2` of a state or an input, where e is `x - target`.

    `weight` is (..., size, size) and positive semi-definite. `update` takes the new target as `value`.
    """
    kind = kind_of(x, "quadratic_cost: x")
    factors = prior(x, [0] * kind.dim if target is None else target)
    factors._noise = noise.choose(kind.size, information=weight)
    return factors


class _Defect:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, state: Any, control: Any, next_state: Any, /, **data: Any) -> Any:
        predicted = self.function(state, control, **data)
        if getattr(predicted, "shape", None) != next_state.shape:
            got = (
                tuple(predicted.shape) if hasattr(predicted, "shape") else type(predicted).__name__
            )
            raise GraphError(
                f"dynamics must return a state of shape {tuple(next_state.shape)}, not {got}"
            )
        return next_state - predicted


def _linear(x: Tensor, u: Tensor, after: Tensor, a: Tensor, b: Tensor, offset: Tensor) -> Tensor:
    return after - times(a, x) - times(b, u) - offset


def _linearize(*arguments: Tensor) -> tuple[Tensor, Tensor]:
    x, _, _, a, b, _ = arguments
    return _linear(*arguments), blocks([[-a, -b, so3.identity_like(x)]], x)


_LINEAR = Model("linear_dynamics", _linear, _linearize)
