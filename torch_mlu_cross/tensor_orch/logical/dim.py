"""`Dim`: a named dimension to sweep over."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SweepError
from ..physical.calls import Lazy, Task
from ..physical.engine import Engine
from ..physical.node import Node
from . import columns, sampling
from .axes import Swept, require
from .labels import MAX_CELLS, Labels, is_label, shown
from .nesting import holds_sweep, swept_in

_NARROW = {"float16": torch.float16, "float32": torch.float32}


class Given(Swept):
    """Values that are known beforehand: `_values` has one for each cell, in row-major order."""

    _values: Sequence[Any]


class Dim(Given):
    """As an argument, or anywhere inside one, it makes a cell for each coordinate.

    Args:
        name: kept as `name`. Dimensions of one name align by label, and others give a product.
        coords: a sequence, whose items are their own labels if they are numbers, text, paths or
            tuples of those, and are otherwise numbered; a dict from labels to values; a tensor,
            which gives each cell one of its rows; or a `define`d function, or a call of one, that
            returns any of these. That runs now, and is cached inside a `Runtime` block.
        along: a dimension of the same length, with which this one is paired in order. It then adds
            no cells, and its labels, which may repeat, are a further column of that one.
    """

    _along: "Dim | None" = None

    def __init__(self, name: str, coords: Any, *, along: "Dim | None" = None) -> None:
        if not isinstance(name, str) or not name:
            raise SweepError(f"a dimension's name must be text, not {name!r}")
        coords = _evaluated(name, coords)
        self.name, self._given = name, _checked(name, coords)
        given, numbered = self._given, False
        rounding = _NARROW.get(coords.dtype.name) if isinstance(coords, np.ndarray) else None
        self._values = list(given.values()) if isinstance(given, dict) else given
        if isinstance(given, Tensor):
            self._values, numbered = given.unbind(), given.dim() > 1
            labels = range(len(given)) if numbered else given.tolist()
            rounding = given.dtype if given.is_floating_point() else None
        elif isinstance(given, dict):
            labels = list(given)
            if not all(map(is_label, labels)):
                raise SweepError(
                    f"dimension {name!r}: a label must be a number, text, a path or a tuple"
                )
        else:
            numbered = not (isinstance(given, range) or all(map(is_label, given)))
            labels = range(len(given)) if numbered else given
        own = Labels(name, labels, rounding)
        if isinstance(given, list | dict):
            self._values = _with_cells(name, self._values)
            own.columns = columns.describing(name, self._values, numbered)
        own.objects = {name: self._values} if numbered else {}
        if along is None:
            own.require_distinct()
            self._axes = {name: own}
        else:
            axis = _paired(own, _axis_of(name, along))
            self._along, self._axes = along, {axis.name: axis}

    @classmethod
    def random(
        cls,
        name: str,
        choices: Sequence[Any] | None = None,
        *,
        low: float | None = None,
        high: float | None = None,
        log: bool = False,
        along: "Dim",
        seed: int = 0,
    ) -> "Dim":
        """A dimension paired with `along`, such as `Dim("trial", range(20))`, and drawn at random.

        Each value depends only on the seed, `name` and its label in `along`. So more trials, or
        another random dimension, leave the earlier points as they were.

        Args:
            choices: a sequence or a `range`, whose items are equally likely.
            low, high: in its place, the bounds of a uniform float.
            log: make the logarithm uniform, between bounds or over a `range`.
        """
        labels = _axis_of(name, along).values
        return cls(name, sampling.draws(name, labels, seed, choices, low, high, log), along=along)

    @property
    def coords(self) -> list[Any]:
        """The labels, in order."""
        return list(self._labels().values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        along = f", along {self._along.name!r}" if self._along else ""
        return f"Dim({self.name!r}, {self._labels()}{along})"

    def _labels(self) -> Labels:
        return require(self._axes, self.name)[1]

    def _sources(self) -> list[Swept]:
        return [self._along] if self._along else []


class Tabulated(Given):
    """A value for each combination of some dimensions, such as text that refers to them.

    Saved scripts import it from here.
    """

    def __init__(self, dims: Sequence[Dim], values: Sequence[Any]) -> None:
        self._dims, self._values, self._axes = list(dims), values, {}
        for dim in dims:
            for name, axis in dim._axes.items():
                known = self._axes.get(name, axis)
                self._axes[name] = known.joined(axis, known.positions_in(axis))

    def __repr__(self) -> str:
        return f"<a value for each of {tuple(self._axes)}: {shown(self._values)}>"

    def _sources(self) -> list[Swept]:
        return list(self._dims)


def _axis_of(name: str, along: Any) -> Labels:
    if not isinstance(along, Dim):
        raise SweepError(f"dimension {name!r} goes along a Dim, not a {type(along).__name__}")
    (axis,) = along._axes.values()
    return axis


def _paired(own: Labels, axis: Labels) -> Labels:
    """`axis`, with `own` and its columns as further columns."""
    if len(own) != len(axis):
        raise SweepError(
            f"dimension {own.name!r} has {len(own)} coordinates, and cannot be paired with "
            f"{axis.name!r}, which has {len(axis)}"
        )
    if own.name == axis.name:
        raise SweepError(f"dimension {own.name!r} needs another name than the one it goes along")
    extra = Labels(axis.name, axis.values)
    extra.columns = {own.name: Labels(own.name, own.values, own.rounding), **own.columns}
    extra.paired, extra.objects = (own.name,), own.objects
    return axis.joined(extra, np.arange(len(axis)))


def _with_cells(name: str, values: Sequence[Any]) -> Sequence[Any]:
    """A call that is one cell may be a coordinate. Nothing else that is swept may be in one."""
    if not holds_sweep(values):
        return values
    cells = [x.node() if _is_one_cell(x) else x for x in values]
    for inner in swept_in([x for x in cells if not isinstance(x, Node)]):
        raise SweepError(
            f"a coordinate of {name!r} holds {inner!r}; sweep that by itself, and leave out the "
            "cells that you do not want with where()"
        )
    return cells


def _is_one_cell(value: Any) -> bool:
    return isinstance(value, Swept) and not value._axes


def _evaluated(name: str, coords: Any) -> Any:
    coords = coords() if isinstance(coords, Task) and callable(coords) else coords
    if isinstance(coords, Lazy) and not isinstance(coords, Node):
        sweep: Any = coords
        if sweep.dims:
            raise SweepError(
                f"the coordinates of {name!r} must be one cell, not a sweep over {sweep.dims}"
            )
        coords = sweep.node()
    if isinstance(coords, Node):
        with Engine._current(cache=None) as engine:
            return engine._compute_one(coords)
    return coords


def _checked(name: str, coords: Any) -> Any:
    """A private copy, as a tensor, a dict, a range or a list."""
    unordered = isinstance(coords, str | bytes | set | frozenset) or getattr(coords, "ndim", 1) == 0
    if unordered or not isinstance(coords, Iterable):
        raise SweepError(
            f"dimension {name!r} needs an ordered sequence, not a {type(coords).__name__}"
        )
    if isinstance(coords, range | Tensor):
        coords = coords[: MAX_CELLS + 1]
    elif isinstance(coords, Mapping):
        coords = dict(coords)
    else:
        coords = [
            x.item() if isinstance(x, np.generic) else x
            for x in itertools.islice(coords, MAX_CELLS + 1)
        ]
    if not 0 < len(coords) <= MAX_CELLS:
        raise SweepError(f"dimension {name!r} must have from 1 to {MAX_CELLS:,} coordinates")
    return coords.clone() if isinstance(coords, Tensor) else coords
