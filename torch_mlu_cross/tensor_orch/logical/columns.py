"""Describes the values of a dimension for a table, where they are no labels themselves."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..physical.assembly import fields_of
from .labels import Labels, is_label

# More than this is data, such as a vocabulary, and not settings.
_MOST_FIELDS, _MOST_DEPTH = 200, 6
_MISSING = object()


def describing(name: str, values: Sequence[Any], numbered: bool) -> dict[str, Labels]:
    """A column for each field, as "model.width". One that a value lacks is None there.

    Values that have labels of their own are described only if they have named fields.
    """
    if not numbered and not any(map(_has_names, values[:1])):
        return {}
    mixed = len(set(map(type, values))) > 1
    columns: dict[str, list[Any]] = {}
    for at, value in enumerate(values):
        for key, label in _described(name, value, mixed, 0):
            key = f"{name}.value" if key == name else key
            if key not in columns and len(columns) < _MOST_FIELDS:
                columns[key] = [None] * len(values)
            if key in columns:
                columns[key][at] = label
    return {key: Labels(key, labels) for key, labels in columns.items()}


def _described(name: str, value: Any, mixed: bool, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        value = {"name": value.func, **dict(enumerate(value.args)), **value.keywords}
    named = _has_names(value)
    if not named and (label := _as_label(value)) is not _MISSING:
        yield (name if depth or not hasattr(value, "__name__") else f"{name}.name"), label
        return
    if depth == _MOST_DEPTH:
        return
    if (mixed or depth) and not isinstance(value, Mapping | list | tuple) and _is_object(value):
        yield f"{name}.class", type(value).__name__
    fields = fields_of(tuple(value) if isinstance(value, list) else value)
    if fields is None and _is_object(value):
        # By the attributes of whatever else, but not by theirs, which lead anywhere.
        attributes = getattr(value, "__dict__", None) or {
            key: getattr(value, key, None) for key in getattr(value, "__slots__", ())
        }
        fields = {
            key: x
            for key, x in attributes.items()
            if not key.startswith("_") and _as_label(x) is not _MISSING
        }
    if fields and len(fields) <= _MOST_FIELDS:
        for key, item in fields.items():
            yield from _described(f"{name}.{key}", item, False, depth + 1)


def _has_names(value: Any) -> bool:
    return fields_of(value) is not None and (
        not isinstance(value, tuple) or hasattr(value, "_fields")
    )


def _is_object(value: Any) -> bool:
    return not hasattr(value, "shape") and not isinstance(value, Mapping | list | tuple)


def _as_label(value: Any, depth: int = 0) -> Any:
    """Itself, a list as a tuple, or the name of a class or function."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, list | tuple):
        if len(value) > _MOST_FIELDS or depth == _MOST_DEPTH:
            return _MISSING
        items = tuple(_as_label(item, depth + 1) for item in value)
        return _MISSING if any(item is _MISSING for item in items) else items
    if is_label(value):
        return value
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else _MISSING
