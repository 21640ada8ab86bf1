"""Factors from a user's own torch function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds.groups import Transform, group_of
from ..manifolds.protocol import Space
from ..model import noise
from ..model.closures import UserFunction
from ..model.factors import Factors, as_any_value
from ..model.model import Model
from ..model.variables import VariablesLike, space_of


def custom(function: Callable[..., Any], /, *variables: VariablesLike, **data: Any) -> Factors:
    """Factors whose residual is `function(*values, **data)`, written for one factor.

    It gets each variable as a result gives it, such as a `Pose` or a vector, and returns a tensor
    or a `Pose`. It is traced and compiled with its Jacobian, or else runs under `torch.vmap`, so it
    cannot branch on values. `Graph.uncompiled` tells which.

    Args:
        data: tensors or poses with an entry for each factor: their axes start with the graph's
            batch axis, if it has one, and the axis of the variables, if they have one. What all
            factors share, such as a network's parameters, belongs in the function's closure.
    """
    return custom_factors(CustomResidual, function, variables, data)


@dataclass(frozen=True)
class CustomResidual:
    """A user's function of one factor, as a `Model.residual`.

    Attributes:
        spaces: of the variables and then of the data, with None for a plain tensor.
        names: of the data.
    """

    function: UserFunction
    spaces: tuple[Space | None, ...]
    names: tuple[str, ...]

    def __call__(self, *tensors: Tensor) -> Tensor:
        rows = torch.vmap(self._of_tensors)(*(x.flatten(-2).movedim(-1, 0) for x in tensors))
        return rows.T.unflatten(1, tensors[0].shape[-2:]).to(tensors[0].dtype)

    def of_one(self, values: list[Any], data: dict[str, Any]) -> Any:
        return self.function.call(*values, **data)

    def _of_tensors(self, *tensors: Tensor) -> Tensor:
        values = [s.unpack(x) if s else x for s, x in zip(self.spaces, tensors, strict=True)]
        count = len(values) - len(self.names)
        residual = self.of_one(values[:count], dict(zip(self.names, values[count:], strict=True)))
        if not isinstance(residual, Tensor | Transform):
            name = self.function.name
            raise GraphError(f"{name} must return a tensor, not a {type(residual).__name__}")
        return (residual.vector() if isinstance(residual, Transform) else residual).reshape(-1)


def custom_factors(
    residual: type[CustomResidual],
    function: Callable[..., Any],
    variables: Sequence[VariablesLike],
    data: dict[str, Any],
) -> Factors:
    """`custom`, with the way in which the function makes a residual left open."""
    if not callable(function) or not variables:
        raise GraphError("custom takes a function and then at least one variable")
    if reserved := set(data) & set(noise.FORMS):
        raise GraphError(f"custom: give {min(reserved)} to Graph.add")
    own = UserFunction(function)
    values = [as_any_value(value, f"{own.name}: {key}") for key, value in data.items()]
    spaces = (
        *(space_of(one, f"{own.name}: each variable") for one in variables),
        *(group_of(value) if isinstance(value, Transform) else None for value in values),
    )
    model = Model(own.name, residual(own, spaces, tuple(data)), symmetry=None, opaque=True)
    anything = {key: (value, None) for key, value in data.items()}
    return Factors(model, variables, None, anything, captured=own.captured())
