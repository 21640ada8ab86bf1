"""Fits configured values to a function's parameters: builds dataclasses, and sets one field."""

import dataclasses
import difflib
import inspect
import sys
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...errors import SweepError
from ...physical.calls import Stack
from ...physical.fingerprint import File
from ..dim import Dim, Given
from ..nesting import holds_sweep
from . import overrides
from .declarations import Path, children
from .per_cell import tabulated
from .references import ABSENT, key_in

EMPTY: Any = inspect.Parameter.empty
_UNIONS = (typing.Union, types.UnionType)


class Expected:
    """What a parameter's or a field's annotation and default say of its value.

    Args:
        owner: the function or class, in whose module an annotation in text is looked up.

    Attributes:
        kind: a dataclass or `File`, which a configuration cannot spell, or else None.
    """

    def __init__(self, hint: Any = None, default: Any = EMPTY, owner: Any = None) -> None:
        self.default, self._owner = default, owner
        if isinstance(hint, str):
            module = sys.modules.get(getattr(owner, "__module__", ""))
            try:
                hint = eval(hint, dict(getattr(owner, "__globals__", vars(module or types))))
            except Exception:  # It may name what only a type checker imports.
                hint = None
        options = typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else [hint]
        options = [x for x in options if x is not type(None)]
        self._hint = options[0] if len(options) == 1 else None
        kinds = (type(default), self._hint)
        self.kind: Any = next((x for x in kinds if x is File or _is_dataclass(x)), None)

    def inside(self, key: Any, kind: Any = None) -> "Expected":
        """Of a field of the dataclass, or of an item of the container."""
        kind = kind or self.kind
        if kind in (None, File):
            default = self.default.get(key, EMPTY) if isinstance(self.default, dict) else EMPTY
            return Expected(self._item_hint(), default, self._owner)
        fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
        if key not in fields:
            raise SweepError(f"{kind.__name__} has no field {key!r}{suggestion(key, fields)}")
        field, default = fields[key], EMPTY
        if isinstance(self.default, kind):
            default = getattr(self.default, key)
        elif field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            default = field.default
        return Expected(field.type, default, kind)

    @property
    def says_nothing(self) -> bool:
        return self.kind is None and (self._item_hint() is None or self.inside(0).says_nothing)

    def _item_hint(self) -> Any:
        """For a list[X], a tuple[X, ...] or a dict[str, X]."""
        origin, hints = typing.get_origin(self._hint), typing.get_args(self._hint)
        if origin is tuple:
            return hints[0] if hints[1:] == (...,) else None
        return hints[-1] if hints and origin in (list, dict, Sequence, Mapping) else None


class _Draft(dict[str, Any]):
    """The fields of a dataclass that is to be built again."""

    def __init__(self, value: Any) -> None:
        fields = dataclasses.fields(value)
        super().__init__({field.name: getattr(value, field.name) for field in fields if field.init})
        self.kind = type(value)


def fitted(value: Any, expected: Expected) -> Any:
    """A dict becomes the dataclass, and text the `File`, that is expected."""
    if isinstance(value, Given) and not expected.says_nothing:
        return tabulated(lambda cell: fitted(cell.of(value), expected))
    if expected.kind is File:
        return File(value) if isinstance(value, str) else value
    if type(value) in (list, tuple) and not expected.says_nothing:
        return type(value)(fitted(item, expected.inside(at)) for at, item in enumerate(value))
    if type(value) not in (dict, _Draft):
        return value
    kind = getattr(value, "kind", expected.kind)
    fields = {key: fitted(item, expected.inside(key, kind)) for key, item in value.items()}
    if kind is None:
        return fields
    fields = {**(_Draft(expected.default) if type(expected.default) is kind else {}), **fields}
    if holds_sweep(fields):
        # Its `__post_init__` is to see each cell's values, and never a dimension.
        return Stack([kind, fields], recipe=(("call", 0, 1),))
    try:
        return kind(**fields)
    except Exception as error:
        raise SweepError(f"a {kind.__name__} cannot be built: {error}") from error


def patched(old: Any, path: Path, new: Any, expected: Expected, keep_dim: bool) -> Any:
    """A copy of `old`, which may be `EMPTY`, with `new` at `path` inside it. It is yet to be fitted.

    With `keep_dim`, one value in place of a dimension is its only coordinate.
    """
    if not path:
        return _in_place_of(expected.default if old is EMPTY else old, new, keep_dim)
    if isinstance(old, Dim):
        return _each_patched(old, path, new, expected)
    if old is EMPTY and not expected.kind and expected.default is not EMPTY:
        old = expected.default
    if old is EMPTY or old is None:
        return {path[0]: patched(EMPTY, path[1:], new, expected.inside(path[0]), keep_dim)}
    if _is_dataclass(type(old)):
        old = _Draft(old)
    if not isinstance(old, Mapping | list | tuple):
        raise SweepError(f"{old!r} has no key {path[0]!r}")
    items = old if type(old) is _Draft else dict(old if isinstance(old, Mapping) else children(old))
    key = path[0] if (own := key_in(items, path[0])) is ABSENT else own
    inner = expected.inside(key, getattr(old, "kind", None))
    if own is ABSENT and not expected.kind and inner.default is EMPTY:
        raise SweepError(f"there is no key {key!r}{suggestion(key, items)}")
    items[key] = patched(items.get(key, EMPTY), path[1:], new, inner, keep_dim)
    if isinstance(old, Mapping):
        return items
    return getattr(type(old), "_make", type(old))(fitted(x, Expected()) for x in items.values())


def suggestion(name: Any, known: Iterable[Any]) -> str:
    close = difflib.get_close_matches(str(name), list(map(str, known)), 1)
    return "".join(f"; did you mean {match!r}?" for match in close)


def _in_place_of(old: Any, new: Any, keep_dim: bool) -> Any:
    """A dimension of the program's keeps its name, by which it may be reduced, and its pairing."""
    if not isinstance(old, Dim):
        return new
    if isinstance(new, Dim) and not new._along:
        coords = new._given
    elif keep_dim and not old._along and not holds_sweep(new):
        coords = [new]
    else:
        return new
    return Dim(old.name, overrides.chosen(old._given, coords), along=old._along)


def _each_patched(old: Dim, path: Path, new: Any, expected: Expected) -> Any:
    """A new dimension, so that tables show the new field."""

    def own(at: int, value: Any) -> Any:
        return fitted(patched(old._values[at], path, value, expected, False), expected)

    swept = holds_sweep(new)
    first = tabulated(lambda cell: cell.of(new))._values[0] if swept else new
    values = [own(at, first) for at in range(len(old))]
    named = isinstance(old._given, dict)
    coords = dict(zip(old.coords, values, strict=True)) if named else values
    dim = Dim(old.name, coords, along=old._along)
    if not swept:
        return dim
    (axis,) = dim._axes.values()
    field = ".".join((old.name, *path))
    axis.columns = {k: x for k, x in axis.columns.items() if not f"{k}.".startswith(f"{field}.")}
    return tabulated(lambda cell: own(cell.position(dim), cell.of(new)))


def _is_dataclass(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)
