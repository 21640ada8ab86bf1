"""What pickle makes of an object, and the attributes that it leaves out."""

import contextlib
import copyreg
import enum
import functools
import io
import logging
import os
import pickle
import threading
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any, TypeVar

from ..._slots import declared_slots
from . import origins

_Found = TypeVar("_Found")
_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_SIGNALS = (
    *(type(threading.Lock()), type(threading.RLock())),
    *(threading.Event, threading.Condition, threading.Semaphore, threading.Barrier),
    *(logging.Logger, logging.Handler),
)


def for_each_type(function: Callable[[Any], _Found]) -> Callable[[Any], _Found]:
    """Remembers the answers for the classes last asked about."""
    return functools.lru_cache(maxsize=1024)(function)


def recipe_of(value: Any) -> Any:
    """As `__reduce_ex__` gives it. It may raise anything."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(4)


def holds_no_data(value: Any) -> bool:
    """Whether it is a lock, a logger or a stream that is only written, from which no result comes."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return isinstance(value, _SIGNALS)


@for_each_type
def cached_properties(kind: Any) -> frozenset[str]:
    """The names that a descriptor works out once, and then leaves in the instance's `__dict__`."""
    return frozenset(
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if hasattr(type(member), "__get__")
        and not (callable(member) or hasattr(type(member), "__set__"))
    )


@for_each_type
def may_leave_out(kind: Any) -> bool:
    """Whether its instances have attributes, and are pickled in some way of their own."""
    own = kind in copyreg.dispatch_table or any(
        getattr(kind, name, None) is not getattr(object, name, None) for name in _HOOKS
    )
    attributes = kind.__dictoffset__ != 0 or bool(_slots(kind))
    return own and attributes and not issubclass(kind, type | enum.Enum)


def left_out(value: Any, recipe: Any) -> dict[str, Any]:
    """The attributes that its recipe does not have as they are.

    A library is trusted to rebuild its private ones, which are often caches.
    """
    kind = type(value)
    if isinstance(recipe, str) or not may_leave_out(kind):
        return {}
    state = recipe[2] if len(recipe) > 2 else None
    halves = [x for x in (state if type(state) is tuple else [state]) if isinstance(x, dict)]
    by_user, users_class = _is_pickled_by_user(kind), not origins.is_library(kind.__module__)
    if not (halves or users_class):
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return {
        name: member
        for name, member in attributes.items()
        if not any(name in half and (half[name] is member or not by_user) for half in halves)
        and (by_user or not (halves and str(name).startswith("_")))
        and (users_class or not callable(member))
        and not (name in cached_properties(kind) or holds_no_data(member))
    }


def completed(value: Any, recipe: Any, carries: Callable[[str, Any], bool]) -> Any:
    """The recipe, with a last step that sets each attribute left out that the reader `carries`."""
    extra = {name: x for name, x in left_out(value, recipe).items() if carries(name, x)}
    if not extra or len(recipe) > 5:
        return recipe
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    return make, arguments, (state, extra), items, pairs, restore


def with_left_out(value: Any, pickler: type[pickle.Pickler]) -> Any:
    """For `reducer_override`: a recipe that has all that the `pickler` can write of the object."""

    def carries(name: str, member: Any) -> bool:
        try:
            with open(os.devnull, "wb") as nowhere:
                pickler(nowhere, 5).dump(member)
        except Exception:
            return False
        return True

    if may_leave_out(kind := type(value)) and (
        hasattr(value, "__dict__") or not origins.is_library(kind.__module__)
    ):
        return completed(value, recipe_of(value), carries)
    return NotImplemented


def restore(value: Any, both: tuple[Any, dict[str, Any]]) -> None:
    """Set an object's state as pickle does, and then further attributes. Stored values name it."""
    state, extra = both
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for half in state if type(state) is tuple else [state]:
            extra = {**(half or {}), **extra}
    for name, member in extra.items():
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, member)
        else:
            vars(value)[name] = member


@for_each_type
def _is_pickled_by_user(kind: type) -> bool:
    owners = [base for base in kind.__mro__ if not vars(base).keys().isdisjoint(_HOOKS)]
    if kind in copyreg.dispatch_table:
        owners.append(kind)
    return not all(origins.is_library(owner.__module__) for owner in owners)


@for_each_type
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    """Those that the user's classes declare."""
    return {
        name: member
        for base in kind.__mro__
        if (slots := declared_slots(base)) and not origins.is_library(base.__module__)
        for name, member in slots.items()
    }
