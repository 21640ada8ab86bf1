"""Works out a value for each cell, where it depends on dimensions that are found on the way."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from ...errors import SweepError
from ..dim import Dim, Given, Tabulated
from ..labels import MAX_CELLS
from ..nesting import holds_sweep


class Cell:
    """One label of each dimension in `labels`, and the first of any other.

    Attributes:
        met: the dimensions whose values have been asked for, by name.
    """

    def __init__(self, labels: dict[str, Any], met: dict[str, Dim]) -> None:
        self._labels, self.met = labels, met

    def position(self, given: Given) -> int:
        """Of this cell's among the values of a dimension, or of a table."""
        dims: Any = given._dims if isinstance(given, Tabulated) else [given]
        for dim in dims:
            known = self.met.setdefault(dim.name, dim)
            if known is not dim and len(known) != len(dim):
                raise _different(dim.name)
        flat = 0
        for name, axis in given._axes.items():
            at = axis.find(self._labels[name]) if name in self._labels else 0
            if at is None:
                raise _different(name)
            flat = flat * len(axis) + at
        return flat

    def of(self, value: Any) -> Any:
        """The value, with this cell's own in place of each dimension in it."""
        if isinstance(value, Given):
            return value._values[self.position(value)]
        if type(value) is dict:
            return {key: self.of(item) for key, item in value.items()}
        return type(value)(map(self.of, value)) if type(value) in (list, tuple) else value


def tabulated(compute: Callable[[Cell], Any]) -> Any:
    """What `compute` gives, for each cell of just those dimensions that it asks for."""
    met: dict[str, Dim] = {}
    while True:
        table, known = Tabulated(list(met.values()), []), len(met)
        sizes = {name: len(axis) for name, axis in table._axes.items()}
        if (size := math.prod(sizes.values())) > MAX_CELLS:
            raise SweepError(f"it would have {size:,} values, and the limit is {MAX_CELLS:,}")
        values = []
        for labels in itertools.product(*(axis.values for axis in table._axes.values())):
            values.append(compute(Cell(dict(zip(sizes, labels, strict=True)), met)))
            if len(met) > known:
                break
        else:
            if holds_sweep(values):
                raise SweepError("a value that is worked out for each cell holds a dimension")
            return Tabulated(table._dims, values) if met else values[0]


def _different(name: str) -> SweepError:
    return SweepError(f"two dimensions {name!r} have different labels; rename one")
