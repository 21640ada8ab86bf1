"""Finds the dimensions and nodes inside an argument, and how to build it anew around their values."""

import copyreg
import dataclasses
import functools
import gc
import types
from collections.abc import Iterator
from typing import Any

from ..errors import SweepError
from ..physical.calls import Recipe, Stack, Task, Vertex
from ..physical.pickling import recipe_of
from .axes import Swept

_MOST_DEPTH = 100
# Code, which leads to every global of the program.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.CodeType, Task)


def swept_in(value: Any) -> Iterator[Any]:
    """The dimensions and nodes that an object of any kind holds, as the garbage collector sees it."""
    level, seen = [value], set()
    while level:
        containers = []
        # What is not tracked, such as a number or a tuple of numbers, holds none.
        for item in filter(gc.is_tracked, level):
            if id(item) not in seen:
                seen.add(id(item))
                if issubclass(type(item), Swept | Vertex):
                    yield item
                elif not issubclass(type(item), _OPAQUE):
                    containers.append(item)
        level = gc.get_referents(*containers)


def holds_sweep(value: Any) -> bool:
    return next(swept_in(value), None) is not None


def taken_apart(value: Any) -> tuple[list[Any], Recipe]:
    """Its items, of which some are swept, and the recipe that makes it of them.

    With no recipe, it has nothing swept that a copy of it would have.
    """
    parts = _Parts()
    parts.add(value, 0)
    # A step is numbered from -1 downwards until it is known how many items come first.
    count = len(parts.items)
    recipe = tuple(
        (operation, *(at if at >= 0 else count - at - 1 for at in operands))
        for operation, *operands in parts.steps
    )
    texts = [item for item in parts.items if isinstance(item, str)]
    swept = [item for item in parts.items if isinstance(item, Swept | Vertex)]
    for text in texts:
        if any(repr(item) in text for item in swept):
            raise SweepError(
                f"the text {text!r} was made from a dimension and not from its values; "
                "make it inside the cell, or in a property"
            )
    return parts.items, recipe if swept else ()


class _Parts:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self.steps: list[tuple[Any, ...]] = []
        # By id, each object's place, which is None while it is being taken apart. The object is kept
        # so that the id stays its own.
        self._places: dict[int, tuple[int | None, Any]] = {}

    def add(self, value: Any, depth: int) -> int:
        if id(value) in self._places:
            place = self._places[id(value)][0]
            if place is None:
                raise SweepError(f"a {type(value).__name__} holds both a dimension and itself")
            return place
        if depth > _MOST_DEPTH:
            raise SweepError(f"a dimension is nested more than {_MOST_DEPTH} deep")
        self._places[id(value)] = None, value
        if type(value) is Stack and value.recipe:
            place = self._inlined(value, depth)
        elif isinstance(value, Swept | Vertex) or not holds_sweep(value):
            self.items.append(value)
            place = len(self.items) - 1
        else:
            operation, operands = _step(value)
            place = self._append(operation, [self.add(x, depth + 1) for x in operands])
        self._places[id(value)] = place, value
        return place

    def _inlined(self, stack: Stack, depth: int) -> int:
        places = [self.add(item, depth + 1) for item in stack.items]
        for operation, *operands in stack.recipe:
            places.append(self._append(operation, [places[at] for at in operands]))
        return places[-1]

    def _append(self, operation: str, operands: list[int]) -> int:
        self.steps.append((operation, *operands))
        return -len(self.steps)


def _step(value: Any) -> tuple[str, Any]:
    """The operation that makes the value, and what of."""
    kind = type(value)
    if kind in (list, tuple):
        return kind.__name__, value
    if kind is dict:
        return "dict", [x for pair in value.items() for x in pair]
    if dataclasses.is_dataclass(kind) and hasattr(kind, "__post_init__"):
        return "call", (kind, _constructor_arguments(value))
    try:
        parts: Any = (*recipe_of(value), None, None, None)[:5]
        function, arguments, state, items, pairs = parts
        if function is copyreg.__newobj__:  # type: ignore[attr-defined]
            # A script could not pickle that function.
            function, arguments = (
                functools.partial(arguments[0].__new__, arguments[0]),
                arguments[1:],
            )
        return "object", (function, arguments, state, items and list(items), pairs and list(pairs))
    except Exception:
        raise SweepError(
            f"a {kind.__name__} holds a dimension or a node, and cannot be copied for each cell; "
            "pass that as an argument of its own"
        ) from None


def _constructor_arguments(value: Any) -> dict[str, Any]:
    """For a dataclass whose `__post_init__` has to see each cell's values."""
    given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    try:
        again = type(value)(**given)
        changed = [name for name, x in given.items() if not _alike(getattr(again, name), x)]
        problem = f"its __post_init__ changes {changed[0]!r}" if changed else ""
    except Exception as error:
        problem = f"that raises {error!r}"
    if problem:
        raise SweepError(
            f"a {type(value).__name__} holds a dimension, so it is built again from its fields for "
            f"each cell, but {problem}"
        )
    return given


def _alike(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b) is True)
