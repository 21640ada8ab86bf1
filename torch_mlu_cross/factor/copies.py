"""Copies of frozen dataclasses, for the paths that every small solve takes."""

from typing import Any, TypeVar

_T = TypeVar("_T")


def changed(record: _T, **fields: Any) -> _T:
    """As `dataclasses.replace`, in a fifth of the time. It runs no `__post_init__`, and drops caches."""
    copy, own = object.__new__(type(record)), vars(record)
    names = record.__dataclass_fields__  # type: ignore[attr-defined]
    vars(copy).update(own if len(own) == len(names) else {x: own[x] for x in names}, **fields)
    return copy
