"""A batch of like factors as the graph keeps it between solves: added to, and never rebuilt."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds.protocol import Space
from ..model import noise
from ..model.closures import Captured
from ..model.factors import Measurement
from ..model.feed import Datum, Feed, Format, Layout, components_first, spread
from ..model.losses import CustomLoss, Loss
from ..model.table import Roster, Selection
from .batch import FactorBatch


@dataclass(frozen=True)
class Entry:
    """What one `Graph.add` put in the graph. `trusted` and `kept` have an entry for each factor."""

    measurement: Measurement
    size: int
    loss: Loss | None
    hard: bool
    trusted: np.ndarray
    kept: np.ndarray

    @property
    def is_opaque(self) -> bool:
        return self.measurement.model.opaque or isinstance(self.loss, CustomLoss)

    def captured(self) -> list[tuple[str, Captured]]:
        """The user's functions by name, each with what it took from outside."""
        found = [(self.measurement.model.name, self.measurement.captured)]
        if isinstance(self.loss, CustomLoss):
            found.append((f"the loss {self.loss.function.name}", self.loss.captured))
        return found


def inputs_of(measurement: Measurement, form: Format) -> list[tuple[Datum, Layout]]:
    """The data and then any noise or bounds, checked against the factors' shape."""
    named = list(measurement.data.items())
    if measurement.noise:
        named.append((measurement.noise.form, measurement.noise.datum))
    if measurement.bounds:
        named += zip(measurement.bounds._fields, measurement.bounds, strict=True)
    return [
        (datum, Layout.of(datum, measurement.shape, form, f"{measurement.model.name}: {name}"))
        for name, datum in named
    ]


def require_valid_noise(entry: Entry, layout: Layout, form: Format) -> None:
    """Refuse a bad noise where the user gives it. A solve checks again, as tensors can change."""
    measurement, given = entry.measurement, entry.measurement.noise
    if given is None or given.is_plainly_valid():
        return
    rows = components_first(spread(given.value.detach()[None], layout, form))
    invalid = noise.whitener(given.form, rows, torch.finfo(given.value.dtype).eps)[1]
    for position in np.flatnonzero(invalid.any(0).cpu().numpy() & entry.kept):
        names = [
            table.label(np.broadcast_to(serials, measurement.count)[position])
            for table, serials in measurement.arguments
        ]
        raise GraphError(
            f"{measurement.model.name} on {' and '.join(names)}: {given.form} must be "
            f"{given.requirement}"
        )


def likeness(entry: Entry, inputs: list[tuple[Datum, Layout]]) -> Hashable:
    """Equal for entries that can share a batch."""
    measurement = entry.measurement
    return (
        (measurement.model, entry.size, entry.loss, entry.hard),
        tuple(argument.table.space for argument in measurement.arguments),
        measurement.noise and measurement.noise.form,
        measurement.bounds is None,
        tuple((x.own, d.tensor.is_floating_point() or d.tensor.dtype) for d, x in inputs),
    )


class _Rows(NamedTuple):
    """Arrays whose last axis is the factors. See `FactorBatch`."""

    serials: np.ndarray
    origin: np.ndarray
    trusted: np.ndarray
    kept: np.ndarray


class PreparedBatch:
    """Entries of one `likeness`, in the order of their numbers."""

    def __init__(self, key: Hashable, inputs: int) -> None:
        self.key = key
        self.entries: dict[int, Entry] = {}
        self._feeds = [Feed() for _ in range(inputs)]
        self._joined: _Rows | None = None
        self._unjoined: list[int] = []
        self._complaints: dict[int, str] = {}

    def put(self, number: int, entry: Entry, inputs: list[tuple[Datum, Layout]]) -> None:
        """Add an entry, or replace it."""
        old, last = self.entries.get(number), next(reversed(self.entries), -1)
        if old is None and self.entries:
            self._compare_captured(number, entry)
        self.entries[number] = entry
        for feed, (datum, layout) in zip(self._feeds, inputs, strict=True):
            feed.put(number, datum.value, layout)
        if number > last:
            self._unjoined.append(number)
        elif old is None or old.kept is not entry.kept:
            self.entries = dict(sorted(self.entries.items()))
            self._joined, self._unjoined = None, []

    def drop(self, number: int) -> None:
        del self.entries[number]
        self._complaints.pop(number, None)
        for feed in self._feeds:
            feed.drop(number)
        self._joined, self._unjoined = None, []

    def touching(self, selection: Selection) -> np.ndarray:
        """The origins, (2, n), of the factors on any of these variables."""
        rows, arguments = self._rows(), self.first.measurement.arguments
        own = [argument.table is selection.table for argument in arguments]
        return rows.origin[:, np.isin(rows.serials[own], selection.serials).any(0) & rows.kept]

    def read(self, form: Format, rosters: Mapping[Space, Roster]) -> FactorBatch:
        """The factors with their data as it is now, which is checked."""
        for complaint in self._complaints.values():
            raise GraphError(complaint)
        first, rows = self.first, self._rows()
        measurement = first.measurement
        spaces = tuple(argument.table.space for argument in measurement.arguments)
        slots = [rosters[s].slots_of(own) for s, own in zip(spaces, rows.serials, strict=True)]
        batch = FactorBatch(
            measurement.model,
            first.size,
            spaces,
            np.stack(slots),
            rows.origin,
            tuple(feed.read(form) for feed in self._feeds),
            None,
            first.loss,
            first.hard,
            rows.trusted,
            measurement.model.symmetry,
        )
        batch = batch if rows.kept.all() else batch.select(rows.kept)
        return _with_whitener(batch, measurement, rosters, self._feeds)

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))

    @property
    def data(self) -> list[Feed]:
        """The feeds but for the noise's and the bounds'."""
        return self._feeds[: len(self.first.measurement.data)]

    def _rows(self) -> _Rows:
        numbers = list(self.entries) if self._joined is None else self._unjoined
        if self._joined is None or numbers:
            new = _rows_of({number: self.entries[number] for number in numbers})
            if self._joined:
                new = _Rows(*(np.concatenate(x, -1) for x in zip(self._joined, new, strict=True)))
            self._joined, self._unjoined = new, []
        return self._joined

    def _compare_captured(self, number: int, entry: Entry) -> None:
        pairs = zip(entry.captured(), self.first.captured(), strict=True)
        for (owner, now), (_, before) in pairs:
            if name := now.changed_since(before):
                self._complaints[number] = (
                    f"{owner} uses the outside name {name!r}, which changed between factors, so "
                    f"all would see its last value; pass it as data or as a default, {name}=..."
                )


def _rows_of(entries: Mapping[int, Entry]) -> _Rows:
    counts = [len(entry.kept) for entry in entries.values()]
    ends = np.cumsum(counts)
    serials = np.empty((len(next(iter(entries.values())).measurement.arguments), ends[-1]), int)
    for entry, count, end in zip(entries.values(), counts, ends.tolist(), strict=True):
        for row, argument in zip(serials, entry.measurement.arguments, strict=True):
            row[end - count : end] = argument.serials
    places = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    return _Rows(
        serials,
        np.stack([np.repeat(list(entries), counts), places]),
        np.concatenate([entry.trusted for entry in entries.values()]),
        np.concatenate([entry.kept for entry in entries.values()]),
    )


def _with_whitener(
    batch: FactorBatch, measurement: Measurement, rosters: Mapping[Space, Roster], feeds: list[Feed]
) -> FactorBatch:
    """For a batch whose last datum is still its noise, or a bound. Refuses what is not valid."""

    def refuse(bad: Tensor, what: str, requirement: str) -> None:
        if bad.any():
            at = int(bad.flatten(0, -2).any(0).nonzero()[0])
            raise GraphError(f"{describe(batch, at, rosters)}: {what} must be {requirement}")

    data, whitener = list(batch.data), None
    if measurement.noise:
        form = measurement.noise.form
        whitener, invalid = noise.whitener(form, data.pop(), feeds[-1].epsilon)
        refuse(invalid, form, measurement.noise.requirement)
    if measurement.bounds:
        *data, lower, upper = data
        refuse(~(upper - lower >= 0), "lower", "at most upper, with a number between them")
        batch = replace(batch, bounds=(lower, upper))
    batch = replace(batch, whitener=whitener)
    for k, (name, expected) in enumerate(measurement.expected.items()):
        # A sum is finite if its terms are, and is much quicker to test.
        if expected is not None and not data[k].sum().isfinite():
            if batch.muted is not None:
                data[k] = data[k].masked_fill(batch.muted & ~data[k].isfinite(), 0.0)
            refuse(~data[k].isfinite(), name, "finite")
    return replace(batch, data=tuple(data))


def describe(batch: FactorBatch, factor: int, rosters: Mapping[Space, Roster]) -> str:
    """One factor, for a message."""
    slots = zip(batch.spaces, batch.slots[:, factor], strict=True)
    return f"{batch.model.name} on {' and '.join(rosters[s].label(slot) for s, slot in slots)}"
