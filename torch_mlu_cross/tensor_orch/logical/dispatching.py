"""How to call methods, and functions that dispatch on the type of their first argument."""

import functools
import inspect
from types import FunctionType
from typing import Any

from ..physical import origins


def is_dispatching(function: Any) -> bool:
    """Whether it takes its first argument only by position, whatever its signature says."""
    return origins.is_single_dispatch(function) or _method_behind(function) is not None


def is_method(function: Any) -> bool:
    """Whether, as an attribute of a class, it wants an instance."""
    if isinstance(function, functools.singledispatchmethod):
        return True
    is_plain = type(function) is FunctionType
    return is_plain and next(iter(inspect.signature(function).parameters), "") == "self"


def signature(function: Any) -> inspect.Signature:
    """`inspect` gives a bound `singledispatchmethod` the `self` that it already has."""
    method = _method_behind(function)
    if method is None:
        return inspect.signature(function)
    whole = inspect.signature(getattr(method.func, "__func__", method.func))
    bound = not isinstance(method.func, staticmethod)
    return whole.replace(parameters=list(whole.parameters.values())[bound:])


def _method_behind(function: Any) -> Any:
    owner = getattr(getattr(function, "register", None), "__self__", None)
    return owner if isinstance(owner, functools.singledispatchmethod) else None
