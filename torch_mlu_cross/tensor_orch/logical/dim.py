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
from .labels import MAX_CELLS, Labels, is_label

_NARROW = {"float16": torch.float16, "float32": torch.float32}


class Dim:
    """As an argument, it makes a cell for each coordinate. Nothing else broadcasts.

    Args:
        name: kept as `name`. Dimensions of one name align by label, and others give a product.
        coords: a sequence, whose items are their own labels if they are numbers, text, paths or
            tuples of those, and are otherwise numbered; a dict from labels to values; a tensor,
            which gives each cell one of its rows; or a `define`d function, or a call of one, that
            returns any of these. That runs now, and is cached inside a `Runtime` block.
    """

    def __init__(self, name: str, coords: Any) -> None:
        if not isinstance(name, str) or not name:
            raise SweepError(f"a dimension's name must be text, not {name!r}")
        coords = _evaluated(name, coords)
        self.name, self._given = name, _checked(name, coords)
        given = self._given
        rounding = _NARROW.get(coords.dtype.name) if isinstance(coords, np.ndarray) else None
        self._values: Sequence[Any] = list(given.values()) if isinstance(given, dict) else given
        if isinstance(given, Tensor):
            self._values = given.unbind()
            labels = given.tolist() if given.dim() == 1 else range(len(given))
            rounding = given.dtype if given.is_floating_point() else None
        elif isinstance(given, dict):
            labels = list(given)
            if not all(map(is_label, labels)):
                raise SweepError(
                    f"dimension {name!r}: a label must be a number, text, a path or a tuple"
                )
        else:
            labels = (
                given
                if isinstance(given, range) or all(map(is_label, given))
                else range(len(given))
            )
        self._axes = {name: Labels(name, labels, rounding)}
        self._axes[name].require_distinct()

    @property
    def coords(self) -> list[Any]:
        """The labels, in order."""
        return list(self._axes[self.name].values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Dim({self.name!r}, {self._axes[self.name]})"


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
