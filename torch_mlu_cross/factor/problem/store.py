"""A graph's factors: each `add` under a number that never changes, sorted into batches."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..copies import changed
from ..errors import GraphError
from ..manifolds.protocol import Space
from ..model import losses
from ..model.bounds import Bounds
from ..model.factors import Factors
from ..model.feed import Datum, Format, Layout
from ..model.journal import Journals
from ..model.table import Roster, Selection
from .batch import FactorBatch
from .entry import Entry, fits_any_shape, inputs_of, likeness, require_valid_noise
from .precision import Precision
from .prepared import PreparedBatch


class AddedFactors(Factors):
    """The handle on an entry. Its rows keep their positions when some are removed."""

    def __init__(self, store: "FactorStore", number: int) -> None:
        self._store, self._number = store, number
        self._measurement = store.entries[number].measurement

    def update(self, **changes: Any) -> None:
        store = self._store
        entry = store.entries[store.number_of(self)]
        measurement = entry.measurement.updated(
            changes, options=["loss", *Bounds._fields * entry.hard]
        )
        entry = changed(entry, measurement=measurement)
        # A custom factor may have a datum of that name.
        if "loss" in changes and "loss" not in measurement.data:
            if entry.hard:
                raise GraphError("a constraint has no loss")
            entry = replace(entry, loss=losses.accept(changes["loss"], store.precision.format()))
        store.put(self._number, entry)
        self._measurement = measurement


class FactorStore:
    """A change that is refused leaves the store as it was."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.entries: dict[int, Entry] = {}
        self.handles: dict[int, AddedFactors] = {}
        self.journals = Journals()
        self._next_number = 0
        self._batch_of: dict[int, PreparedBatch] = {}
        # The inputs of entries that no batch has yet. A smoother's graph may never need batches.
        self._unsorted: dict[int, list[tuple[Datum, Layout]] | None] = {}

    def add(self, entry: Entry) -> AddedFactors:
        number = self._next_number
        self.put(number, entry)
        self._next_number += 1
        self.handles[number] = AddedFactors(self, number)
        return self.handles[number]

    def put(self, number: int, entry: Entry) -> None:
        form, old = self.precision.format(), self.entries.get(number)
        can_wait = self.journals.are_read and fits_any_shape(entry.measurement)
        inputs = None if can_wait else inputs_of(entry.measurement, form)
        if entry.measurement.noise is not (old and old.measurement.noise):
            require_valid_noise(entry, form)
        if np.count_nonzero(entry.kept):
            self._unsorted[number] = inputs
        self.entries[number] = entry
        self.journals.factors(number)

    def number_given(self, factors: Factors) -> int | None:
        """That of a handle, even one that has been removed since. None unless it is this store's."""
        if isinstance(factors, AddedFactors) and factors._store is self:
            return factors._number
        return None

    def number_of(self, factors: Factors) -> int:
        """That of a handle which is still here."""
        number = self.number_given(factors)
        if number is None:
            raise GraphError("these are not factors that this graph's add or constrain returned")
        if number not in self.entries:
            raise GraphError("these factors have been removed from the graph")
        return number

    def remove(self, number: int, positions: np.ndarray | list[int]) -> None:
        """Remove some of an entry's factors, and the entry with its last."""
        entry = self.entries[number]
        kept = entry.kept.copy()
        kept[positions] = False
        if np.count_nonzero(kept):
            self.put(number, replace(entry, kept=kept))
        else:
            self._unsorted.pop(number, None)
            self._leave_batch(number)
            del self.entries[number], self.handles[number]
            self.journals.factors(number)

    def remove_touching(self, selection: Selection) -> None:
        for batch in self._sorted():
            numbers, positions = batch.touching(selection)
            distinct, firsts = np.unique(numbers, return_index=True)
            for number, own in zip(distinct.tolist(), np.split(positions, firsts)[1:], strict=True):
                self.remove(number, own)

    def read(
        self, form: Format, rosters: Mapping[Space, Roster], reuse: bool = False
    ) -> list[FactorBatch]:
        """The batches with their data as it is now, in the order in which each first appears."""
        ordered = sorted(self._sorted(), key=lambda batch: next(iter(batch.entries)))
        return [batch.read(form, rosters, reuse) for batch in ordered]

    @property
    def is_opaque(self) -> bool:
        return any(entry.is_opaque for entry in self.one_of_each_batch())

    @property
    def needs_float64(self) -> bool:
        """Whether any datum would visibly suffer in float32."""
        return any(feed.needs_float64 for batch in self._sorted() for feed in batch.data)

    def one_of_each_batch(self) -> list[Entry]:
        return [batch.first for batch in self._sorted()]

    def __getstate__(self) -> dict[str, Any]:
        # Its keys hash by the addresses of functions, which another process does not share.
        return {name: value for name, value in vars(self).items() if name != "_batches"}

    @functools.cached_property
    def _batches(self) -> dict[Hashable, PreparedBatch]:
        return {batch.key: batch for batch in dict.fromkeys(self._batch_of.values())}

    def _sorted(self) -> list[PreparedBatch]:
        for number, inputs in self._unsorted.items():
            entry = self.entries[number]
            inputs = inputs or inputs_of(entry.measurement, self.precision.format())
            key = likeness(entry, inputs)
            if (batch := self._batches.get(key)) is None:
                batch = self._batches[key] = PreparedBatch(key, len(inputs))
            if self._batch_of.get(number) is not batch:
                self._leave_batch(number)
            batch.put(number, entry, inputs)
            self._batch_of[number] = batch
        self._unsorted.clear()
        return list(self._batches.values())

    def _leave_batch(self, number: int) -> None:
        if batch := self._batch_of.get(number):
            batch.drop(number)
            if not batch.entries:
                del self._batches[batch.key]
            del self._batch_of[number]
