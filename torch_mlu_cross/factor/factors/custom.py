"""Factors from a user's own torch function."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .. import noise
from ..errors import GraphError
from ..model import Factors, Model, kind_of
from ..pose import Pose, unpack
from ..variables import Variables


def custom(function: Callable[..., Any], /, *variables: Variables, **data: Any) -> Factors:
    """Factors whose residual is `function(*values, **data)`, written for one factor.

    It gets a `Pose` or a vector for each variable, and returns a tensor or a `Pose`. It runs under
    `torch.vmap`, once for all factors that use it, and its Jacobians come from `torch.func`.

    Args:
        data: tensors or poses with an entry for each factor: their axes start with the graph's
            batch axis, if it has one, and the axis of the variables, if they have one. What all
            factors share, such as a network's parameters, belongs in the function's closure.
    """
    if not callable(function) or not variables:
        raise GraphError("custom takes a function and then at least one variable")
    if reserved := set(data) & set(noise.FORMS):
        raise GraphError(f"custom: give {min(reserved)} to Graph.add")
    name = getattr(function, "__name__", type(function).__name__)
    poses = [kind_of(v, f"{name}: each variable").is_pose for v in variables]
    poses += [isinstance(value, Pose) for value in data.values()]
    count, names = len(variables), tuple(data)

    def one(*tensors: Tensor) -> Tensor:
        values = [unpack(x) if is_pose else x for x, is_pose in zip(tensors, poses, strict=True)]
        residual = function(*values[:count], **dict(zip(names, values[count:], strict=True)))
        if not isinstance(residual, Tensor | Pose):
            raise GraphError(f"{name} must return a tensor, not a {type(residual).__name__}")
        return (residual.vector() if isinstance(residual, Pose) else residual).reshape(-1)

    def every(*tensors: Tensor) -> Tensor:
        rows = torch.vmap(one)(*(x.flatten(-2).movedim(-1, 0) for x in tensors))
        return rows.T.unflatten(1, tensors[0].shape[-2:]).to(tensors[0].dtype)

    key = (_identity(function), names, tuple(poses))
    model = Model(name, every, symmetry="unknown", key=key, opaque=True)
    return Factors(model, variables, None, {key: (value, None) for key, value in data.items()})


def _identity(function: Callable[..., Any]) -> Hashable:
    """Equal for the copies of a function that a loop makes, if they can only act alike."""
    if isinstance(function, types.MethodType):
        return function.__func__, id(function.__self__)
    if not isinstance(function, types.FunctionType) or function.__kwdefaults__:
        return id(function)
    reached = (function.__globals__, *(function.__closure__ or ()), *(function.__defaults__ or ()))
    return id(function.__code__), tuple(map(id, reached))
