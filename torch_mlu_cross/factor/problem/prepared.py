"""A batch of like factors as the graph keeps it between solves: added to, and never rebuilt."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..compiler.captures import Watch
from ..copies import changed
from ..errors import GraphError
from ..manifolds.protocol import Space
from ..model import noise
from ..model.feed import Datum, Feed, Format, Layout
from ..model.noise import Noise
from ..model.reuse import Last
from ..model.table import Roster, Selection
from ..tensors import is_finite
from .batch import FactorBatch, outside_state
from .entry import Entry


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
        self._last_slots: Last[np.ndarray] = Last()
        self._last_whitener: Last[Tensor] = Last()
        self._last_muted: Last[Tensor | None] = Last()
        self._last: Last[FactorBatch] = Last()
        self._outside: Hashable = None
        self._watch = Watch()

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

    def read(self, form: Format, rosters: Mapping[Space, Roster], reuse: bool) -> FactorBatch:
        """The factors with their data as it is now, which is checked.

        With `reuse` it is the last batch, if nothing has changed.
        """
        for complaint in self._complaints.values():
            raise GraphError(complaint)
        first, rows = self.first, self._rows()
        spaces = tuple([argument.table.space for argument in first.measurement.arguments])
        own = [rosters[space] for space in spaces]
        slots = self._last_slots.of(
            (rows, *own),
            lambda: np.array([r.slots_of(x) for r, x in zip(own, rows.serials, strict=True)]),
        )
        data = tuple([feed.read(form, reuse) for feed in self._feeds])

        def make() -> FactorBatch:
            model = first.measurement.model
            fields = spaces, slots, rows.origin, data, None, first.loss, first.hard, rows.trusted
            is_whole = np.count_nonzero(rows.kept) == len(rows.kept)
            read_as = model, first.loss, outside
            batch = FactorBatch(model, first.size, *fields, model.symmetry, read_as=read_as)
            return self._checked(batch if is_whole else batch.select(rows.kept), rosters)

        outside = (
            outside_state(first.measurement.model, spaces, first.loss, self._watch)
            if reuse
            else None
        )
        if outside is None:
            return make()
        if outside != self._outside:
            self._outside, self._last = outside, Last()
        return self._last.of((slots, *data), make)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_outside": None}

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

    def _checked(self, batch: FactorBatch, rosters: Mapping[Space, Roster]) -> FactorBatch:
        """For a batch whose last datum is still its noise, or a bound. Refuses what is not valid."""

        def refuse(bad: Tensor, what: str, requirement: str) -> None:
            if bad.any():
                at = int(bad.flatten(0, -2).any(0).nonzero()[0])
                raise GraphError(f"{describe(batch, at, rosters)}: {what} must be {requirement}")

        def whitener_of(given: Noise, value: Tensor) -> Tensor:
            if given.form == "sigmas" and noise.are_sigmas(value):
                return value.reciprocal()
            found, invalid = noise.whitener(given.form, value, self._feeds[-1].epsilon)
            refuse(invalid, given.form, given.requirement)
            return found

        measurement, data, whitener = self.first.measurement, list(batch.data), None
        bounds: tuple[Tensor, ...] = ()
        if given := measurement.noise:
            value = data.pop()
            whitener = self._last_whitener.of([value], lambda: whitener_of(given, value))
        if measurement.bounds:
            *data, lower, upper = data
            refuse(~(upper - lower >= 0), "lower", "at most upper, with a number between them")
            bounds = lower, upper
        batch = changed(batch, data=tuple(data), whitener=whitener, bounds=bounds)
        if whitener is not None:
            vars(batch)["muted"] = self._last_muted.of([whitener], lambda: batch.muted)
        for k, (name, expected) in enumerate(measurement.expected.items()):
            is_known = expected is None or data[k] is self._feeds[k].known_finite
            if not is_known and not is_finite(data[k]):
                if batch.muted is not None:
                    data[k] = data[k].masked_fill(batch.muted & ~data[k].isfinite(), 0.0)
                refuse(~data[k].isfinite(), name, "finite")
                batch = replace(batch, data=tuple(data))
        return batch

    def _compare_captured(self, number: int, entry: Entry) -> None:
        pairs = zip(entry.captured(), self.first.captured(), strict=True)
        for (owner, now), (_, before) in pairs:
            if name := now.changed_since(before):
                self._complaints[number] = (
                    f"{owner} uses the outside name {name!r}, which changed between factors, so "
                    f"all would see its last value; pass it as data or as a default, {name}=..."
                )


def _rows_of(entries: Mapping[int, Entry]) -> _Rows:
    total, end = sum(len(entry.kept) for entry in entries.values()), 0
    arguments = len(next(iter(entries.values())).measurement.arguments)
    numbers, flags = np.empty((arguments + 2, total), np.int64), np.empty((2, total), bool)
    for number, entry in entries.items():
        own = slice(end, end := end + len(entry.kept))
        for row, argument in enumerate(entry.measurement.arguments):
            numbers[row, own] = argument.serials
        numbers[-2, own], numbers[-1, own] = number, np.arange(len(entry.kept))
        flags[0, own], flags[1, own] = entry.trusted, entry.kept
    return _Rows(numbers[:-2], numbers[-2:], flags[0], flags[1])


def describe(batch: FactorBatch, factor: int, rosters: Mapping[Space, Roster]) -> str:
    """One factor, for a message."""
    slots = zip(batch.spaces, batch.slots[:, factor], strict=True)
    return f"{batch.model.name} on {' and '.join(rosters[s].label(slot) for s, slot in slots)}"
