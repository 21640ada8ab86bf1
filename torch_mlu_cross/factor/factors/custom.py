"""Factors from a user's own torch function."""

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Hashable, Sequence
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
    return custom_with_key(function, function, variables, data)


def custom_with_key(
    function: Callable[..., Any],
    users_own: Callable[..., Any],
    variables: Sequence[Variables],
    data: dict[str, Any],
) -> Factors:
    """`custom` for a `function` made from `users_own`, which gives it its name and identity."""
    if not callable(users_own) or not variables:
        raise GraphError("custom takes a function and then at least one variable")
    if reserved := set(data) & set(noise.FORMS):
        raise GraphError(f"custom: give {min(reserved)} to Graph.add")
    name = getattr(users_own, "__name__", type(users_own).__name__)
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

    key = (function is users_own, _identity(users_own), names, tuple(poses))
    model = Model(name, every, symmetry="unknown", key=key, opaque=True)
    factors = Factors(model, variables, None, {key: (value, None) for key, value in data.items()})
    factors._captured = _captured(users_own)
    return factors


def _captured(function: Callable[..., Any]) -> dict[str, Any]:
    """What the names that a function takes from outside stand for at this moment."""
    if not isinstance(function, types.FunctionType):
        return {}
    code, outside = function.__code__, function.__globals__
    # Attribute names are in `co_names` too, so only the instructions tell which are globals.
    found = {name: outside[name] for name in _global_names(code) if name in outside}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]


def _identity(function: Callable[..., Any]) -> Hashable:
    """Equal for the copies of a function that a loop makes, if they can only act alike."""
    if isinstance(function, types.MethodType):
        return function.__func__, id(function.__self__)
    if not isinstance(function, types.FunctionType) or function.__kwdefaults__:
        return id(function)
    reached = (function.__globals__, *(function.__closure__ or ()), *(function.__defaults__ or ()))
    return id(function.__code__), tuple(map(id, reached))
