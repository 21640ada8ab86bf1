"""Cells along named dimensions: finding a dimension by name, and selecting."""

from typing import Any

import numpy as np

from ..errors import SweepError
from .labels import Labels, is_label

Axes = dict[str, Labels]


class Swept:
    """A base for what gives each cell of a call another value."""

    _axes: Axes
    # Which combinations of labels are cells, as booleans with an axis for each dimension.
    # None means all of them.
    _exists: np.ndarray | None = None

    def _sources(self) -> list["Swept"]:
        """Those from which it is made."""
        return []


class Labelled:
    """Cells along named dimensions."""

    _axes: Axes
    _exists: np.ndarray | None = None

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the dimensions, in the order in which the arguments brought them."""
        return tuple(self._axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of labels on each dimension."""
        return tuple(map(len, self._axes.values()))

    @property
    def coords(self) -> dict[str, list[Any]]:
        """The labels of each dimension, by name."""
        return {name: list(axis.values) for name, axis in self._axes.items()}

    def _positions(self) -> np.ndarray:
        """The flat, row-major position of each cell that exists."""
        if self._exists is None:
            return np.arange(np.prod(self.shape, dtype=np.int64))
        return np.flatnonzero(self._exists)

    def _sizes(self) -> str:
        sizes = ", ".join(f"{name}: {len(axis)}" for name, axis in self._axes.items())
        return sizes if self._exists is None else f"{sizes}; {self._exists.sum()} cells"


def look_up(axes: Axes, name: str) -> tuple[Labels, Labels] | None:
    """A dimension, and its labels or its column of that name. "width" may stand for "model.width"."""
    if name in axes:
        return axes[name], axes[name]
    columns = [(axis, column) for axis in axes.values() for column in axis.columns.values()]
    found = [pair for pair in columns if pair[1].name == name] or [
        pair for pair in columns if pair[1].name.endswith(f".{name}")
    ]
    if len(found) > 1:
        raise SweepError(f"{name!r} may be any of {[column.name for _, column in found]}")
    return found[0] if found else None


def require(axes: Axes, name: str) -> tuple[Labels, Labels]:
    if found := look_up(axes, name):
        return found
    raise SweepError(f"there is no dimension {name!r}; there are {names_of(axes)}")


def names_of(axes: Axes) -> tuple[str, ...]:
    """Of the dimensions and their columns."""
    return tuple(name for axis in axes.values() for name in (axis.name, *axis.columns))


def whole_value(axis: Labels, name: str) -> Labels | None:
    """The column that stands for numbered values as a whole, such as the names of classes."""
    own = [column for key, column in axis.columns.items() if key.startswith(f"{name}.")]
    sole = name in axis.objects and len(own) == 1
    return own[0] if sole and own[0].name in (f"{name}.name", f"{name}.value") else None


def picks(axes: Axes, wanted: dict[str, Any]) -> dict[str, np.ndarray]:
    """Positions for `sel`, by dimension: with no axis where one label was asked for and found."""
    chosen: dict[str, list[int]] = {}
    single = set()
    for name, given in wanted.items():
        axis, column = require(axes, name)
        given = given.tolist() if hasattr(given, "tolist") else given
        several = isinstance(given, list | range)
        found = [at for x in (given if several else [given]) for at in _matches(axis, column, x)]
        if axis.name in chosen:
            allowed = set(found)
            if not (found := [at for at in chosen[axis.name] if at in allowed]):
                raise SweepError(f"there is no cell at {spelt(wanted)}")
        chosen[axis.name] = found
        single |= set() if several else {axis.name}
    return {
        name: np.array(found[0] if name in single and len(found) == 1 else found, np.int64)
        for name, found in chosen.items()
    }


def selected(axes: Axes, chosen: dict[str, np.ndarray]) -> Axes:
    """The axes that are left after `picks`."""
    left = {name: axis for name, axis in axes.items() if name not in chosen or chosen[name].ndim}
    for name in left.keys() & chosen.keys():
        left[name] = left[name].subset(chosen[name])
        left[name].require_distinct()
    return left


def taken(cells: np.ndarray, axes: Axes, chosen: dict[str, np.ndarray]) -> np.ndarray:
    """What is left of an array over `axes` after `picks`, with its axes all kept."""
    for at, name in enumerate(axes):
        cells = cells.take(chosen[name].ravel(), at) if name in chosen else cells
    return cells


def existing(mask: np.ndarray | None, cause: str) -> np.ndarray | None:
    """A mask as `_exists` has it."""
    if mask is None or mask.all():
        return None
    if not mask.any():
        raise SweepError(f"no cell is left {cause}")
    return mask


def coords_at(axes: Axes, flat: int, fields: bool = False) -> dict[str, Any]:
    """A cell's labels, with those of paired dimensions and, if asked, the fields of its values."""
    positions = np.unravel_index(flat, tuple(map(len, axes.values()))) if axes else ()
    return {
        column.name: column.values[int(at)]
        for axis, at in zip(axes.values(), positions, strict=True)
        for column in (axis, *(axis.columns[n] for n in (axis.columns if fields else axis.paired)))
    }


def spelt(coords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={label!r}" for name, label in coords.items())


def _matches(axis: Labels, column: Labels, label: Any) -> list[int]:
    found = column.matches(label)
    if not found and (whole := whole_value(axis, column.name)):
        found = whole.matches(label)
    if not found and not is_label(label):
        found = [at for at, x in enumerate(axis.objects.get(column.name) or ()) if x is label]
    if not found:
        raise SweepError(f"dimension {column.name!r} has no label {label!r}; it has {column}")
    return found
