"""The values of a sweep, with their labels."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _extras
from ..errors import CellError, SweepError
from ..physical import stacking
from . import labels
from .labels import Labelled, Labels


class Result(Labelled):
    """A value for each combination of labels.

    Args:
        coords: the labels of each dimension, by name.
        cells: one value for each combination, flat, with the last dimension varying fastest.

    Attributes:
        hits, computed: how many cells the run loaded and computed. A hit spares all behind it.
        failures: the errors of the cells that failed, under `keep_going`.
    """

    def __init__(self, coords: Mapping[str, Sequence[Any]], cells: Sequence[Any]) -> None:
        self._axes = {name: Labels(name, values) for name, values in coords.items()}
        self._cells = stacking.objects(cells).reshape(self.shape)
        self.hits = self.computed = 0
        self.failures: list[CellError] = []

    @classmethod
    def _of(cls, axes: dict[str, Labels], cells: Sequence[Any]) -> "Result":
        result = cls({name: axis.values for name, axis in axes.items()}, cells)
        result._axes = axes
        return result

    @functools.cached_property
    def tensor(self) -> Tensor:
        """Of shape (*shape, *a cell's shape). Python floats become float64, and ints int64.

        Raises:
            SweepError: the cells do not stack.
            CellError: one of them failed, under `keep_going`.
        """
        try:
            return stacking.stack(self._values(), self.shape)
        except TypeError as error:
            raise SweepError(f"these cells do not stack ({error}); reach them by sel()") from None

    def sel(self, /, **wanted: Any) -> Any:
        """Select by label: a `Result` if any dimension is left, and otherwise the cell's own value.

        One label drops its dimension, and a list of labels keeps it, in the order of the list.
        """
        chosen, cells = labels.picks(self._axes, wanted), self._cells
        for axis, name in enumerate(self.dims):
            cells = cells.take(chosen[name].ravel(), axis) if name in chosen else cells
        part = Result._of(labels.selected(self._axes, chosen), cells.ravel().tolist())
        return part if part.dims else part._values()[0]

    def to_xarray(self) -> Any:
        """A `DataArray`. The cells' own axes are cell_0, cell_1, ... Cells that do not stack are objects."""
        xarray, data = _extras.require("xarray", "tables"), self._array()
        own = [f"cell_{axis}" for axis in range(data.ndim - len(self.dims))]
        return xarray.DataArray(
            data, dict(zip(self.dims, self._indexes(), strict=True)), [*self.dims, *own]
        )

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each cell: a column for each key of a dict, or else "value"."""
        pandas, indexes = _extras.require("pandas", "tables"), self._indexes()
        index = (
            pandas.MultiIndex.from_product(indexes)
            if len(indexes) > 1
            else next(iter(indexes), None)
        )
        rows = [cell if isinstance(cell, dict) else {"value": cell} for cell in self._cells.flat]
        return pandas.DataFrame([{k: _to_numpy(v) for k, v in row.items()} for row in rows], index)

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        return f"<Result ({self._sizes()}): {self.hits} hits, {self.computed} computed{failed}>"

    def _values(self) -> list[Any]:
        values = self._cells.ravel().tolist()
        for value in values:
            if type(value) is CellError:
                raise value
        return values

    def _array(self) -> np.ndarray:
        try:
            return np.asarray(_to_numpy(self.tensor))
        except (SweepError, CellError):
            return self._cells.copy()

    def _indexes(self) -> list[Any]:
        pandas = _extras.require("pandas", "tables")
        return [
            pandas.Index(list(a.values), name=n, tupleize_cols=False) for n, a in self._axes.items()
        ]


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)[()]
