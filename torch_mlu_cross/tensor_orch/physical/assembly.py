"""Puts a cell's arguments together from the values of other cells."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import SweepError
from . import stacking
from .calls import Recipe, Stack, Vertex, vertices_in


def resolved(argument: Any, value_of: Callable[[Vertex], Any]) -> Any:
    """What a function receives for one of a node's arguments."""
    if isinstance(argument, Vertex):
        return value_of(argument)
    if type(argument) is not Stack:
        return argument
    items = [resolved(item, value_of) for item in argument.items]
    if argument.recipe:
        return assemble(argument.recipe, items)
    return stacking.stack_or_list(items, argument.shape)


def without_failed(
    arguments: Sequence[Any], failed: Callable[[Vertex], bool]
) -> tuple[Any, ...] | None:
    """A reduction's arguments, all without the positions at which any has failed.

    None if no position is left, or if an argument that is not reduced has failed.
    """

    def is_whole(argument: Any) -> bool:
        return not any(map(failed, vertices_in([argument])))

    blocks = {at: x for at, x in enumerate(arguments) if type(x) is Stack and not x.recipe}
    keep = np.logical_and.reduce([list(map(is_whole, block.items)) for block in blocks.values()])
    if not keep.any() or not all(is_whole(x) for at, x in enumerate(arguments) if at not in blocks):
        return None
    left = list(arguments)
    for at, block in blocks.items():
        items = stacking.objects(block.items).reshape(block.shape)
        items = stacking.kept(items, keep.reshape(block.shape))
        left[at] = Stack(items.ravel().tolist(), items.shape)
    return tuple(left)


def assemble(recipe: Recipe, items: Sequence[Any]) -> Any:
    """The value that a recipe makes of these items."""
    made = list(items)
    for operation, *operands in recipe:
        made.append(_OPERATIONS[operation](*[made[at] for at in operands]))
    return made[-1]


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict, a dataclass or a tuple, by name or else by position. None for all else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def field(value: Any, key: Any) -> Any:
    """A named part of a cell's value, or else what indexing it gives."""
    fields = fields_of(value)
    if fields is not None and key in fields:
        return fields[key]
    # As a table's column names a field of a field: "test.loss".
    for name in fields or () if isinstance(key, str) else ():
        if key.startswith(f"{name}."):
            return field(fields[name], key[len(f"{name}.") :])  # type: ignore[index]
    # Indexing a defaultdict would make up a value.
    if not isinstance(value, Mapping):
        try:
            return (
                getattr(value, key) if isinstance(key, str) and not _indexes(value) else value[key]
            )
        except (AttributeError, LookupError, TypeError):
            pass
    known = f"; it has {list(fields)[:20]}" if fields else ""
    raise SweepError(f"a cell's {type(value).__name__} has no field {key!r}{known}")


def _indexes(value: Any) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, tuple)


def _dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


class _Reduced:
    """Copying it builds the object of which it holds the pickle recipe."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return self.parts


# Keys and saved scripts hold these names.
_OPERATIONS: dict[str, Any] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": _dict,
    "field": field,
    "call": lambda function, keywords: function(**keywords),
    "object": lambda *parts: copy.copy(_Reduced(*parts)),
}
