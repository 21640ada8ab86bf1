"""A result as a pandas or an xarray object."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _extras
from ..errors import CellError, SweepError
from ..physical import stacking
from ..physical.assembly import fields_of
from .axes import names_of
from .labels import is_label


def data_frame(result: Any) -> Any:
    pandas, indexes = _extras.require("pandas", "tables"), _indexes(result)
    positions = result._positions()
    index: Any = (
        pandas.MultiIndex.from_product(indexes) if len(indexes) > 1 else next(iter(indexes), None)
    )
    index = index if result._exists is None else index[positions]
    places = np.unravel_index(positions, result.shape) if result.dims else ()
    settings = {
        name: stacking.objects(column.values)[at].tolist()
        for axis, at in zip(result._axes.values(), places, strict=True)
        for name, column in axis.columns.items()
    }
    rows = [
        {f"value.{k}" if k in settings else k: to_numpy(v) for k, v in _row(cell).items()}
        for cell in result._cells.ravel()[positions]
    ]
    frame = pandas.DataFrame(rows if any(rows) else {"value": [math.nan] * len(rows)}, index)
    for at, (name, values) in enumerate(settings.items()):
        frame.insert(at, name, values)
    return frame


def data_array(result: Any) -> Any:
    xarray = _extras.require("xarray", "tables")
    positions, values = result._finished()
    data = _array(positions, values, result.shape)
    own = [f"cell_{axis}" for axis in range(data.ndim - len(result.dims))]
    coords = dict(zip(result.dims, _indexes(result), strict=True))
    for name, axis in result._axes.items():
        coords |= {key: (name, _index(x).to_numpy()) for key, x in axis.columns.items()}
    return xarray.DataArray(data, coords, [*result.dims, *own])


def dataset(result: Any) -> Any:
    xarray = _extras.require("xarray", "tables")
    fields: dict[str, tuple[list[int], list[Any]]] = {}
    for position, cell in zip(*result._finished(), strict=True):
        for name, value in leaves(cell):
            places, values = fields.setdefault(name, ([], []))
            if value is not None:
                places.append(position)
                values.append(value)
    taken, dims = names_of(result._axes), list(map(_storable_name, result.dims))
    variables = {}
    for name, (places, values) in (fields or {"value": ([], [])}).items():
        name = _storable_name(f"value.{name}" if name in taken else name)
        if name in variables:
            raise SweepError(f"two fields would both be saved as {name!r}; rename one")
        data = _storable_values(name, np.array(places, np.int64), values, result.shape)
        own = [f"{name}_{axis}" for axis in range(data.ndim - len(dims))]
        variables[name] = ([*dims, *own], data)
    coords = {
        _storable_name(column.name): (dim, _storable_labels(column.values))
        for dim, axis in zip(dims, result._axes.values(), strict=True)
        for column in (axis, *axis.columns.values())
    }
    return xarray.Dataset(variables, coords)


def has_fields(values: Sequence[Any]) -> bool:
    return any(fields_of(value) is not None for value in values[:1])


def leaves(cell: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A cell's fields, and theirs as "test.loss". One that has none is "value"."""
    fields = fields_of(cell)
    if fields is None or (prefix and type(cell) in (tuple, torch.Size)):
        yield prefix[:-1] or "value", cell
    else:
        for key, value in fields.items():
            yield from leaves(value, f"{prefix}{key}.")


def to_numpy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)[()]


def score(value: Any, what: str) -> Any:
    """The one number by which a value is ranked."""
    one = isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1
    value = value.item() if one else value
    if isinstance(value, int | float):
        return value
    if value is None:
        return math.nan
    fields = fields_of(value)
    hint = f"; name one of the fields {list(fields)}" if fields else ""
    raise SweepError(f"single numbers are compared, and {what} has a {type(value).__name__}{hint}")


def _row(cell: Any) -> Any:
    fields = {} if isinstance(cell, CellError) else fields_of(cell)
    if fields is None:
        return {"value": cell}
    # A field that has named fields stays whole too, as programs have always found it.
    nested = {key: x for key, x in fields.items() if isinstance(x, Mapping) or is_dataclass(x)}
    return {**fields, **{k: x for key in nested for k, x in leaves(nested[key], f"{key}.")}}


def _array(positions: np.ndarray, values: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.asarray(to_numpy(stacking.stack_with_gaps(positions, values, shape)))
    except TypeError:
        cells = np.full(math.prod(shape), math.nan, object)
        cells[positions] = stacking.objects(values)
        return cells.reshape(shape)


def _storable_values(
    name: str, positions: np.ndarray, values: list[Any], shape: tuple[int, ...]
) -> np.ndarray:
    """Numbers or text. Arrays of several lengths, as curves may be, are padded with NaN."""
    data = _array(positions, values, shape)
    if data.dtype != object:
        return data.astype(np.float32) if data.dtype == np.float16 else data
    try:
        arrays = [np.asarray(to_numpy(value)) for value in values]
    except (ValueError, RuntimeError):
        arrays = [np.empty((), object)]
    if all(x.dtype.kind in "biuf" and x.ndim == arrays[0].ndim for x in arrays):
        sizes = [max(own) for own in zip(*(x.shape for x in arrays), strict=True)]
        padded = np.full((data.size, *sizes), math.nan)
        for position, array in zip(positions, arrays, strict=True):
            padded[(position, *map(slice, array.shape))] = array
        return padded.reshape(*shape, *sizes)
    if all(map(is_label, values)):
        texts = np.full(data.size, "", object)
        texts[positions] = list(map(str, values))
        return texts.reshape(shape)
    raise SweepError(
        f"the field {name!r} is a {type(values[0]).__name__}, which netCDF cannot hold; "
        "take the others, as result[name]"
    )


def _storable_labels(labels: Sequence[Any]) -> np.ndarray:
    kinds = set(map(type, labels)) - {type(None)}
    if kinds <= {bool} and None not in labels:
        return np.array(labels)
    if kinds <= {int, float}:
        numbers = np.array([math.nan if label is None else label for label in labels])
        if numbers.dtype != object:
            return numbers
    return stacking.objects(list(map(str, labels)))


def _storable_name(name: str) -> str:
    """netCDF takes a slash, as in "val/loss", for the path of a group."""
    return name.replace("/", ".")


def _indexes(result: Any) -> list[Any]:
    return list(map(_index, result._axes.values()))


def _index(labels: Any) -> Any:
    pandas = _extras.require("pandas", "tables")
    return pandas.Index(list(labels.values), name=labels.name, tupleize_cols=False)
