"""Factors as rows of plain numbers, each with its data and then its whitener, and back again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import torch

from ..errors import GraphError
from ..manifolds.groups import Transform, group_of
from ..manifolds.protocol import Space
from ..model import noise
from ..model.closures import Captured
from ..model.factors import Expected, Measurement
from ..model.feed import Datum
from ..model.losses import Loss
from ..model.model import Model
from ..model.table import Selection
from ..pose import Pose
from ..problem.contents import Contents
from ..problem.entry import Entry
from ..problem.store import AddedFactors


class Sort(NamedTuple):
    """What like factors share.

    Attributes:
        layout: for each part of a row its axes, and its dtype unless that is a floating one.
        expected: as a `Measurement` has it.
    """

    model: Model
    size: int
    loss: Loss | None
    spaces: tuple[Space, ...]
    layout: tuple[tuple[tuple[int, ...], torch.dtype | None], ...]
    expected: tuple[tuple[str, Expected], ...]

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """The parts of one row or several, each with its own axes."""
        parts, end = [], 0
        for axes, _ in self.layout:
            part = rows[..., end : (end := end + math.prod(axes))]
            parts.append(part.reshape(rows.shape[:-1] + axes))
        return parts


def rows_of(entry: Entry) -> tuple[Sort, np.ndarray]:
    """A copy of the numbers as they are now. Only the noise is checked."""
    measurement = entry.measurement
    if entry.hard:
        raise GraphError(
            f"{describe(measurement, int(entry.kept.argmax()))} is a hard constraint, which a "
            "smoother cannot take; remove it, and add it with small sigmas"
        )
    rank, layout = len(measurement.shape), list[Any]()
    for datum in measurement.data.values():
        value = datum.value
        if isinstance(value, Transform):
            layout.append(((group_of(value).size,), None))
        else:
            axes = tuple(value.shape[rank if datum.rank is None else value.ndim - datum.rank :])
            layout.append((axes, None if value.is_floating_point() else value.dtype))
    is_matrix = measurement.noise is not None and measurement.noise.form != "sigmas"
    layout.append(((entry.size,) * (1 + is_matrix), None))
    spaces = tuple([argument.table.space for argument in measurement.arguments])
    expected = tuple(measurement.expected.items())
    sort = Sort(measurement.model, entry.size, entry.loss, spaces, tuple(layout), expected)

    if measurement.count == 1:
        row: list[float] = []
        for datum in measurement.data.values():
            row += _listed(datum)
        return sort, np.array([row + _whitener(entry).ravel().tolist()], np.float64)
    rows = np.empty((measurement.count, sum([math.prod(axes) for axes, _ in layout])))
    arrays = *map(numbers_of, measurement.data.values()), _whitener(entry)
    for target, numbers in zip(sort.split(rows), arrays, strict=True):
        target[:] = numbers
    return sort, rows


def _listed(datum: Datum) -> list[float]:
    """For one factor, this is several times as quick as `numbers_of`."""
    value, found = datum.value, []
    if isinstance(value, Pose):
        parts = [value.t, value.phi]
    else:
        parts = [value.vector() if isinstance(value, Transform) else value]
    for part in parts:
        found += (part if part.ndim == 1 else part.flatten()).tolist()
    return found


def add_rows(
    contents: Contents, sort: Sort, serials: Sequence[Any], rows: np.ndarray, trusted: Any = False
) -> AddedFactors:
    """Add one row or several as an entry. `serials` has those of each argument."""
    *parts, whitener = sort.split(rows)
    data = {}
    for (name, expected), part, (axes, dtype) in zip(
        sort.expected, parts, sort.layout, strict=False
    ):
        value = torch.from_numpy(part.copy()).to(dtype)
        if isinstance(expected, Space):
            value = expected.unpack(value.movedim(-1, 0))
        data[name] = Datum(value, None if expected is None else len(axes), True)
    forms = {}
    if len(sort.layout[-1][0]) == 2:
        forms["information"] = whitener.swapaxes(-1, -2) @ whitener
    elif (whitener != 1).any():
        forms["sigmas"] = 1 / whitener
    pairs = zip(sort.spaces, serials, strict=True)
    arguments = tuple([Selection(contents.tables[space], np.array(own)) for space, own in pairs])
    measurement = Measurement(
        sort.model,
        arguments,
        rows.shape[:-1],
        sort.size,
        dict(sort.expected),
        data,
        None,
        Captured(),
    )
    return contents.add_factors(measurement, forms, sort.loss, trusted)


def numbers_of(datum: Datum) -> np.ndarray:
    value = datum.value
    tensor = value.vector() if isinstance(value, Transform) else value
    tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    # A view of the user's own tensor would forbid them to resize it ever after.
    return (tensor.clone() if tensor is value and not datum.plain else tensor).numpy(force=True)


def describe(measurement: Measurement, position: int) -> str:
    """One factor, for a message."""
    names = [
        table.label(np.broadcast_to(serials, measurement.count)[position])
        for table, serials in measurement.arguments
    ]
    return f"{measurement.model.name} on {' and '.join(names)}"


def _whitener(entry: Entry) -> np.ndarray:
    """As `noise.whitener`, with its own axes last, and without torch for all that is plainly valid."""
    given = entry.measurement.noise
    if given is None:
        return np.ones(entry.size)
    if given.is_one_small_matrix and (root := noise.plain_root(given.value)) is not None:
        if given.form == "information":
            return root
        return scipy.linalg.lapack.dpotrf(scipy.linalg.lapack.dpotri(root)[0])[0]
    value = numbers_of(given.datum).astype(np.float64, copy=False)
    if given.form == "sigmas" and noise.are_sigmas(given.value):
        return (1 / value).repeat(entry.size // value.shape[-1], -1)

    rank = given.datum.rank or 0
    rows = torch.from_numpy(value.reshape(-1, *value.shape[-rank:]).copy()).movedim(0, -1)
    found, invalid = noise.whitener(given.form, rows, torch.finfo(given.value.dtype).eps)
    for position in np.flatnonzero(invalid.numpy() & entry.kept):
        name = describe(entry.measurement, int(position))
        raise GraphError(f"{name}: {given.form} must be {given.requirement}")
    whiteners = found.movedim(-1, 0).numpy().reshape(value.shape)
    return np.broadcast_to(whiteners, (*value.shape[:-1], entry.size))
