"""Keeps the engine's variables and factors the same as the graph's, by reading its journal."""

import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import GraphError
from ..manifolds.groups import Transform
from ..manifolds.protocol import Space
from ..model.factors import Measurement
from ..model.feed import Datum
from ..model.table import Selection, Table
from ..problem.contents import Contents
from ..problem.entry import Entry
from . import edits, kinds, starts, state
from .engine import Engine, variable_at
from .kinds import FactorKind, VariableType
from .records import numbers_at
from .rows import numbers_of

_ABSENT = object()
# A variable, by its table and its serial.
Key = tuple[Table, int]


class Changes:
    """Changes to dictionaries that can be taken back. None stands for no value."""

    def __init__(self) -> None:
        self._log: list[tuple[dict[Any, Any], Hashable, Any]] = []

    def put(self, target: dict[Any, Any], key: Hashable, value: Any) -> None:
        self._log.append((target, key, target.get(key, _ABSENT)))
        if value is None:
            target.pop(key, None)
        else:
            target[key] = value

    def finish(self, keep: bool) -> None:
        for target, key, old in () if keep else reversed(self._log):
            if old is _ABSENT:
                target.pop(key, None)
            else:
                target[key] = old
        self._log = []


class Shelf:
    """The variables of one table.

    Attributes:
        places: for each serial, the variable's address and its row in the published values.
        rows: all that were ever given to this table. `spare` has those that are free again.
    """

    def __init__(self, table: Table) -> None:
        self.table, self.type = table, VariableType(table.space)
        self.places: dict[int, tuple[int, int]] = {}
        self.rows: list[int] = []
        self.spare: dict[int, bool] = {}


class Added(NamedTuple):
    """One of the graph's entries. `addresses` has its factors by position, or 0 for one that is out."""

    entry: Entry
    kind: FactorKind | None
    addresses: list[int]


class Start(NamedTuple):
    """The state in which a variable is taken in, if that is known from a file or a batch solve."""

    estimate: np.ndarray
    point: np.ndarray
    delta: np.ndarray
    held: bool = False


class Mirror:
    """
    Attributes:
        keys: of each variable, by its address.
        added: by the numbers of the entries.
        size: of the published values.
        arrived, gone, sightings: of the last `take_in`: the variables that came and went, and each
            landmark of a new factor with the frame that sees it.
    """

    def __init__(self, contents: Contents, engine: Engine) -> None:
        self.contents, self.engine, self.changes = contents, engine, Changes()
        self.kinds, self.journal = kinds.Kinds(contents), contents.store.journals.open()
        self.shelves: dict[Table, Shelf] = {}
        self.keys: dict[int, Key] = {}
        self.added: dict[int, Added] = {}
        self.starts: dict[Key, Start] = {}
        self.size = 0
        self.arrived: list[Key] = []
        self.gone: list[Key] = []
        self.sightings: list[tuple[int, int]] = []
        self._is_new = True
        # The entries that have factors of no information, which the engine never sees.
        self._muted: dict[int, bool] = {}

    def take_in(self) -> None:
        """Edit the engine as the graph was edited, and place the new variables."""
        journal, at = self.journal, self.engine.address
        self.arrived, self.gone, self.sightings = [], [], []
        guesses, selections, numbers = journal.guesses, journal.variables, journal.factors
        if self._is_new:
            guesses, selections = self._all_variables()
            numbers = dict.fromkeys(self.contents.store.entries)
        for table, serials, datum in guesses:
            self._take_guesses(table, serials.tolist(), datum)
        for number in self._with_outdated(numbers):
            self._take_entry(number)
        changed = [(t, serial) for t, serials in selections for serial in serials.ravel().tolist()]
        for key in dict.fromkeys(changed):
            self._take_state(key)
        known = [key for key in self.arrived if key in self.starts]
        pairs = [(variable_at(self.address_of(key)), self.starts[key]) for key in known]
        begun = [(variable, start) for variable, start in pairs if not variable.fixed]
        for variable, start in begun:
            variable.guessed = state.CERTAIN
            numbers_at(variable.estimate, len(start.estimate))[:] = start.estimate
        starts.place(at)
        for variable, start in begun:
            numbers_at(variable.point, len(start.point))[:] = start.point
            numbers_at(variable.delta, len(start.delta))[:] = start.delta
            variable.held = start.held

    def finish(self, keep: bool) -> None:
        self.engine.finish(keep)
        self.changes.finish(keep)
        if keep:
            self.journal.clear()
            self._is_new, self.starts = False, {}

    def address_of(self, key: Key) -> int:
        """0 if it has not been taken in."""
        shelf = self.shelves.get(key[0])
        return shelf.places.get(key[1], (0,))[0] if shelf else 0

    def arguments_of(self, measurement: Measurement, roles: list[int]) -> np.ndarray:
        """A row for each factor, with each variable's address and then its role."""
        if not measurement.shape:
            row: list[int] = []
            for (table, serials), role in zip(measurement.arguments, roles, strict=True):
                row += self.shelves[table].places[serials.item()][0], role
            return np.array([row])
        found = np.empty((measurement.count, 2 * len(roles)), np.int64)
        found[:, 1::2] = roles
        for k, (table, serials) in enumerate(measurement.arguments):
            places = self.shelves[table].places
            # The variables of a factor that was removed may have gone.
            own = [places.get(serial, (0,))[0] for serial in serials.ravel().tolist()]
            found[:, 2 * k] = own
        return found

    def _add_prior(self, measurement: Measurement, number: int) -> int:
        """A marginal prior. Returns its address."""
        assert measurement.model.symmetry and measurement.size
        spaces: list[Space] = []
        for table, _ in measurement.arguments:
            self.shelves[table].type.allow_priors()
            spaces.append(table.space)
        roles = kinds.roles_of(measurement.model.symmetry, spaces)
        arguments, data = self.arguments_of(measurement, roles)[0], kinds.prior_data(measurement)
        at, breaks = self.engine.address, kinds.breaks_of(measurement.model.symmetry)
        return edits.add_factor(at, 0, measurement.size, breaks, arguments, data, number, 0)

    def muted_on(self, keys: list[Key]) -> list[tuple[int, int]]:
        """The number and position of the factors on these variables that have no information."""
        found = []
        for number in self._muted.keys() - self.added.keys():
            self.changes.put(self._muted, number, None)
        for number in self._muted:
            entry, _, addresses = self.added[number]
            for position in np.flatnonzero(entry.kept & (np.array(addresses) == 0)).tolist():
                own = [
                    (table, np.broadcast_to(serials, len(addresses))[position])
                    for table, serials in entry.measurement.arguments
                ]
                if not set(own).isdisjoint(keys):
                    found.append((number, position))
        return found

    def remove_variable(self, key: Key) -> None:
        shelf = self.shelves[key[0]]
        variable, row = shelf.places[key[1]]
        edits.remove_variable(self.engine.address, variable)
        self.changes.put(shelf.places, key[1], None)
        self.changes.put(shelf.spare, row, True)
        self.changes.put(self.keys, variable, None)

    def _all_variables(self) -> tuple[list[Any], list[Selection]]:
        """As a journal would have them, had it been open from the start."""
        guesses, selections = [], []
        wide = self.contents.precision.format()._replace(dtype=torch.float64)
        for table in self.contents.tables.values():
            serials, values = table.roster.serials, table.guess(wide)[:, 0].T
            guesses.append((table, serials, Datum(values, 1, True)))
            selections.append(Selection(table, serials[table.fixed_entries().any(0)]))
        return guesses, selections

    def _take_guesses(self, table: Table, serials: list[int], datum: Datum) -> None:
        shelf = self.shelves.get(table) or self.shelves.setdefault(table, Shelf(table))
        if datum is table.no_guess:
            for serial in filter(table.labels.has, serials):
                variable = self._add_variable(shelf, serial)
                edits.set_guess(self.engine.address, variable, shelf.type.identity, False)
            return
        at, space, identity = self.engine.address, table.space, shelf.type.identity.tolist()
        values = numbers_of(datum).astype(np.float64, "C").reshape(-1, space.size)
        if type(space).normalized is not Space.normalized:
            values = space.normalized(torch.from_numpy(values.T)).T.contiguous().numpy()
        for serial, guess in zip(serials, itertools.cycle(values)):
            if not table.labels.has(serial):
                continue
            numbers = guess.tolist()
            if not math.isfinite(sum(numbers)):
                if self._is_replaced(table, serial, datum):
                    continue
                raise GraphError(f"the guess for {table.label(serial)} is not finite")
            if serial not in shelf.places:
                self._add_variable(shelf, serial)
            is_given = isinstance(datum.value, Transform) or numbers != identity
            edits.set_guess(at, shelf.places[serial][0], guess, is_given)

    def _is_replaced(self, table: Table, serial: int, datum: Datum) -> bool:
        own = [
            given for t, serials, given in self.journal.guesses if t is table and serial in serials
        ]
        return own[-1] is not datum

    def _add_variable(self, shelf: Shelf, serial: int) -> int:
        if not shelf.spare:
            shelf.rows.append(self.size)
            self.size += 2 + shelf.table.space.size
            shelf.spare[shelf.rows[-1]] = True
        row = next(reversed(shelf.spare))
        variable = edits.add_variable(self.engine.address, shelf.type.address, serial, row)
        self.changes.put(shelf.spare, row, None)
        self.changes.put(shelf.places, serial, (variable, row))
        self.changes.put(self.keys, variable, (shelf.table, serial))
        self.arrived.append((shelf.table, serial))
        return variable

    def _take_state(self, key: Key) -> None:
        """Whether it is fixed, or gone."""
        (table, serial), at = key, self.address_of(key)
        if not at:
            return
        if not table.labels.has(serial):
            self.remove_variable(key)
            self.gone.append(key)
            return
        edits.touch(self.engine.address, at, False)
        variable, entries, size = variable_at(at), table.fixed_entries_of(serial), table.space.size
        is_whole = None in entries or len(entries) == size
        variable.fixed, variable.held = is_whole, False
        variable.waiting = not is_whole
        frozen = numbers_at(variable.frozen, variable.width)
        frozen[:] = 0
        if entries:
            kept: Any = slice(None) if is_whole else entries
            frozen[kept], variable.guessed = not is_whole, state.CERTAIN
            numbers_at(variable.estimate, size)[kept] = numbers_at(variable.guess, size)[kept]
            numbers_at(variable.slack, variable.width)[:] = 0
            edits.touch(self.engine.address, at, True)

    def _with_outdated(self, numbers: dict[int, None]) -> dict[int, None]:
        """With the entries whose function has changed since they were taken in.

        As in a batch solve, all factors of a function see what it takes from outside as that is now.
        """
        entries, seen = self.contents.store.entries, set()
        for number in list(numbers):
            entry = entries.get(number)
            if entry and entry.is_opaque and not entry.hard and not kinds.is_marginal_prior(entry):
                kind = self.kinds.read(entry)[0]
                kind.require_same_names(entry)
                if kind not in seen and kind.is_outdated():
                    self.kinds.forget(kind)
                    for other, added in list(self.added.items()):
                        if added.kind is kind:
                            self._remove_entry(other)
                            numbers = {**numbers, other: None}
                seen.add(kind)
        return numbers

    def _remove_entry(self, number: int) -> None:
        for factor in filter(None, self.added[number].addresses):
            edits.remove_factor(self.engine.address, factor)
        self.changes.put(self.added, number, None)

    def _take_entry(self, number: int) -> None:
        at, old = self.engine.address, self.added.get(number)
        entry = self.contents.store.entries.get(number)
        if old and entry and old.entry.measurement is entry.measurement:
            addresses = list(old.addresses)
            for position in np.flatnonzero(old.entry.kept & ~entry.kept).tolist():
                if addresses[position]:
                    edits.remove_factor(at, addresses[position])
                    addresses[position] = 0
            self.changes.put(self.added, number, Added(entry, old.kind, addresses))
            return
        if old:
            self._remove_entry(number)
        if not entry or not len(entry.kept):
            return
        measurement = entry.measurement
        if kinds.is_marginal_prior(entry):
            added = Added(entry, None, [self._add_prior(measurement, number)])
        else:
            kind, data = self.kinds.read(entry)
            arguments = self.arguments_of(measurement, kind.roles)
            counts, first = entry.kept.tolist(), kind.whitener
            addresses, described = [0] * len(counts), (kind.address, entry.size, kind.breaks)
            for k, is_kept in enumerate(counts):
                row = data[k]
                if is_kept and (row[first] or row[first:].any()):
                    addresses[k] = edits.add_factor(at, *described, arguments[k], row, number, k)
                elif is_kept:
                    self.changes.put(self._muted, number, True)
            for columns in kind.sightings:
                self.sightings += itertools.compress(arguments[:, columns].tolist(), addresses)
            added = Added(entry, kind, addresses)
        self.changes.put(self.added, number, added)
