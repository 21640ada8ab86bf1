"""The values of a sweep, with their labels."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import CellError, SweepError
from ..physical import assembly, stacking
from . import axes, conditions, display, tables
from .axes import Axes, Labelled
from .labels import Labels


class Result(Labelled):
    """A value for each cell.

    Args:
        coords: the labels of each dimension, by name.
        cells: one value for each combination, flat, with the last dimension varying fastest.

    Attributes:
        hits, computed: how many cells the run loaded and computed. A hit spares all behind it.
        failures: the errors of the cells that failed, under `keep_going`.
    """

    # Indexing gives a field, so Python would otherwise iterate over those.
    __iter__ = None

    def __init__(self, coords: Mapping[str, Sequence[Any]], cells: Sequence[Any]) -> None:
        self._axes = {n: x if isinstance(x, Labels) else Labels(n, x) for n, x in coords.items()}
        self._cells = stacking.objects(cells).reshape(self.shape)
        self.hits = self.computed = 0
        self.failures: list[CellError] = []

    @classmethod
    def _of(cls, along: Axes, values: Sequence[Any], exists: np.ndarray | None) -> "Result":
        """`values` has one for each cell that exists."""
        cells: Any = values
        if exists is not None:
            cells = np.empty(exists.size, object)
            cells[exists.ravel()] = stacking.objects(values)
        result = cls(along, cells)  # type: ignore[arg-type]
        result._exists = exists
        return result

    @functools.cached_property
    def tensor(self) -> Tensor:
        """Of shape (*shape, *a cell's shape). Python floats become float64, and ints int64.

        A cell that failed or does not exist is NaN, and integers are then float64.

        Raises:
            SweepError: the cells do not stack.
        """
        try:
            return stacking.stack_with_gaps(*self._finished(), self.shape)
        except TypeError as error:
            way = "take a field, as result[name], or " * tables.has_fields(self._finished()[1])
            raise SweepError(
                f"these cells do not stack ({error}); {way}reach them by sel()"
            ) from None

    def sel(self, /, **wanted: Any) -> Any:
        """Select by label: a `Result` if any dimension is left, and otherwise the cell's own value.

        One label drops its dimension, and a list of labels keeps it, in the order of the list. A
        paired dimension or a field selects too, and keeps the dimension if several cells match.

        Raises:
            CellError: the one cell failed, under `keep_going`.
        """
        chosen = axes.picks(self._axes, wanted)
        cells = axes.taken(self._cells, self._axes, chosen)
        part = self._with(axes.selected(self._axes, chosen), cells)
        if self._exists is not None:
            left = axes.taken(self._exists, self._axes, chosen).reshape(part.shape)
            part._exists = axes.existing(left, f"at {axes.spelt(wanted)}")
        if part.dims:
            return part
        if isinstance(value := part._cells[()], CellError):
            raise value
        return value

    def where(self, condition: Any) -> "Result":
        """Keep the cells that meet a condition, which is given as to a node's `where`."""
        mask = np.broadcast_to(conditions.mask(self._axes, condition), self.shape)
        part = self._with(self._axes, self._cells)
        mask = mask & (True if self._exists is None else self._exists)
        part._exists = axes.existing(mask, "that meets the condition")
        return part

    def __getitem__(self, key: Any) -> "Result":
        """A field of each cell's dict, dataclass or tuple."""
        positions, values = self._finished()
        cells = self._cells.flatten()
        cells[positions] = stacking.objects([assembly.field(value, key) for value in values])
        part = self._with(self._axes, cells)
        part._exists = self._exists
        return part

    def best(self, field: Any = None, *, maximize: bool = False) -> dict[str, Any]:
        """The coordinates of the cell with the least value, or the greatest, which `sel` takes back.

        They include paired dimensions and the fields of a dimension's values. Cells that are NaN or
        that failed are passed over, and of equals the first is taken.

        Args:
            field: which field to compare, where cells have several.
        """
        positions, values = (self if field is None else self[field])._finished()
        scores = np.array([tables.score(value, "a cell") for value in values])
        valid = np.flatnonzero(scores == scores)
        if not len(valid):
            raise SweepError("no cell is best: each one failed or is NaN")
        at = valid[scores[valid].argmax() if maximize else scores[valid].argmin()]
        return axes.coords_at(self._axes, positions[at], fields=True)

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each cell that exists, indexed by the dimensions.

        Its columns are the paired dimensions, the fields of a dimension's values, and each field of
        the cells, or else "value". A cell that failed has NaN.
        """
        return tables.data_frame(self)

    def to_xarray(self) -> Any:
        """A `DataArray`. The cells' own axes are cell_0, cell_1, ... Cells that do not stack are objects."""
        return tables.data_array(self)

    def to_dataset(self) -> Any:
        """An xarray `Dataset` with a variable for each field, or else "value", that saves to netCDF.

        Labels that netCDF cannot hold, such as tuples and paths, become text.
        """
        return tables.dataset(self)

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        return f"<Result ({self._sizes()}): {self.hits} hits, {self.computed} computed{failed}>"

    def _repr_html_(self) -> str:
        return display.html(repr(self), self)

    def _with(self, along: Axes, cells: np.ndarray) -> "Result":
        """Another view of the same run."""
        part = Result._of(along, cells.ravel().tolist(), None)
        part.hits, part.computed, part.failures = self.hits, self.computed, self.failures
        return part

    def _finished(self) -> tuple[np.ndarray, list[Any]]:
        """The flat positions and the values of the cells that have a value."""
        positions = self._positions()
        values = self._cells.ravel()[positions].tolist()
        done = [not isinstance(value, CellError) for value in values]
        if all(done):
            return positions, values
        return positions[done], [value for value in values if not isinstance(value, CellError)]
