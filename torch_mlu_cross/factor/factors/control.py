"""Factors for optimal control. Pass dynamics to `Graph.constrain`, and costs to `Graph.add`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..errors import GraphError
from ..manifolds.vectors import Vectors
from ..model import noise
from ..model.factors import Factors, Measurement, measurement_of
from ..model.model import Model, times
from ..model.variables import VariablesLike, are_variables, space_of
from .custom import CustomResidual, custom_factors
from .geometry import prior_model


def linear_dynamics(
    state: VariablesLike,
    control: VariablesLike,
    next_state: VariablesLike,
    A: Any,
    B: Any,
    offset: Any = None,
) -> Factors:
    """`next_state = A state + B control + offset`. The matrices may differ from step to step."""
    n = space_of(state, "linear_dynamics: state", Vectors).size
    m = space_of(control, "linear_dynamics: control", Vectors).size
    space_of(next_state, "linear_dynamics: next_state", Vectors(n))
    data = {
        "A": (A, (n, n)),
        "B": (B, (n, m)),
        "offset": ([0] * n if offset is None else offset, (n,)),
    }
    return Factors(_LINEAR, [state, control, next_state], n, data)


def dynamics(
    function: Callable[..., Any],
    state: VariablesLike,
    control: VariablesLike,
    next_state: VariablesLike,
    /,
    **data: Any,
) -> Factors:
    """`next_state = function(state, control, **data)`, with `function` and `data` as in `custom`."""
    space_of(next_state, "dynamics: next_state", space_of(state, "dynamics: state"))
    return custom_factors(_Defect, function, [state, control, next_state], data)


def quadratic_cost(x: VariablesLike, weight: Any, target: Any = None) -> Factors:
    """The cost `e' weight e / 2` of a state or an input, where e is `x - target`.

    `weight` is (..., size, size) and positive semi-definite. `update` takes the new target as `value`.
    """
    space = space_of(x, "quadratic_cost: x")
    data = {"value": (space.identity().tolist() if target is None else target, space)}
    size = space.tangent_size
    return Factors(prior_model(space), [x], size, data, noise.choose(size, information=weight))


def constraint_of(given: Any, lower: Any, upper: Any) -> tuple[Measurement, tuple[Any, Any] | None]:
    """What `Graph.constrain` adds for its arguments, and the bounds unless it is an equality."""
    bounds = None if lower is None and upper is None else (lower, upper)
    if are_variables(given):
        space = space_of(given, "constrain: what is bounded")
        if not isinstance(space, Vectors):
            raise GraphError(
                f"only vectors take bounds themselves; for {space}, bound a factor such as "
                "prior(variables, value)"
            )
        if bounds is None:
            raise GraphError("constrain: variables need lower or upper; graph.fix keeps them still")
        model = replace(prior_model(space), name="bound")
        given = Factors(model, [given], space.size, {"value": ([0.0] * space.size, space)})
    measurement = measurement_of(given)
    if signed := measurement.model.signed:
        return replace(measurement, model=signed, size=None), bounds or (None, 0.0)
    return measurement, bounds


class _Defect(CustomResidual):
    """By how much the next state misses the one that the dynamics predict."""

    def of_one(self, values: list[Any], data: dict[str, Any]) -> Any:
        state, control, next_state = values
        predicted = self.function.call(state, control, **data)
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


_LINEAR = Model("linear_dynamics", _linear, affine=True)
