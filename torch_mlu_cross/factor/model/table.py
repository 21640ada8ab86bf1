"""A graph's variables of one type.

A variable has two numbers. Its *serial* counts all that were ever added to the table, and never
changes. Its *slot* is its place among those that are there now, and so in the solver's tensors.
"""

import functools
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds.protocol import Space
from ..tensors import is_finite
from .feed import Datum, Feed, Format, Layout, take
from .labels import Labels
from .reuse import Last

# The values of every variable: for each space (size, graphs, slots).
State = dict[Space, Tensor]


class Table:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.labels = Labels()
        # The serials that are fixed as a whole, under None, and those fixed in each entry.
        self._fixed: dict[int | None, set[int]] = {}
        self._guesses, self._next_key = Feed(), 0
        # The serials that each of the feed's keys is for. A later guess outdates an earlier one.
        self._guessed: dict[int, np.ndarray] = {}
        self._guesses_in_use = 0
        # Whether the feed has just the guesses with which the variables came.
        self._is_as_added = True
        # A copy's new serials mean other variables than the original's, so each copy starts a
        # branch here: its first serial, and a token.
        self._lineage = [(0, os.urandom(16))]
        self._last_guess: Last[Tensor] = Last()

    def append(self, ids: list[int], name: str, guess: Datum, layout: Layout) -> np.ndarray:
        """Add variables, and return their serials."""
        serials = np.arange(self.labels.count, self.labels.count + len(ids))
        self.labels.append(name, ids)
        self._forget("roster", "fixed")
        self._put_guess(serials, guess, layout)
        return serials

    def remove(self, serials: np.ndarray, marginalised: bool = False) -> None:
        self.labels.leave(serials.tolist(), marginalised)
        self.free(serials)
        self._is_as_added = False
        self._forget("roster", "_guess_rows")
        # A window may never be solved as a whole, which is when unused guesses otherwise go.
        if marginalised and len(self._guessed) > self._guesses_in_use * 2 + 64:
            _ = self._guess_rows
            self._guesses_in_use = len(self._guessed)

    def set_guess(self, serials: np.ndarray, guess: Datum, layout: Layout) -> None:
        self._is_as_added = False
        self._put_guess(serials, guess, layout)

    def _put_guess(self, serials: np.ndarray, guess: Datum, layout: Layout) -> None:
        if len(serials):
            self._guesses.put(self._next_key, guess.value, layout)
            self._guessed[self._next_key] = serials
            self._next_key += 1
            self._forget("_guess_rows")

    def fix(self, serials: np.ndarray, entries: list[int] | None) -> None:
        for entry in [None] if entries is None else entries:
            self._fixed.setdefault(entry, set()).update(serials.tolist())
        self._forget("fixed")

    def free(self, serials: np.ndarray) -> None:
        for fixed in self._fixed.values():
            fixed.difference_update(serials.tolist())
        self._forget("fixed")

    def fixed_entries_of(self, serial: int) -> list[int | None]:
        """None stands for all."""
        return [entry for entry, serials in self._fixed.items() if serial in serials]

    def fixed_entries(self) -> np.ndarray:
        """(size, slots): the stored numbers that stay at the guess."""
        mask = np.zeros((self.space.size, len(self.roster)), bool)
        for entry, serials in self._fixed.items():
            slots = np.searchsorted(self.roster.serials, np.fromiter(serials, np.int64))
            mask[slice(None) if entry is None else entry, slots] = True
        return mask

    @functools.cached_property
    def fixed(self) -> np.ndarray | None:
        """`fixed_entries`, as the same object while they stay the same, or None if there are none."""
        return self.fixed_entries() if any(self._fixed.values()) else None

    def guess(self, form: Format, reuse: bool = False) -> Tensor:
        """(size, graphs, slots). `reuse` is as for a `Feed`."""
        if not len(self.roster):
            shape = (self.space.size, form.graphs, 0)
            return torch.zeros(shape, dtype=form.dtype, device=form.device)
        rows, given = self._guess_rows, self._guesses.read(form, reuse)
        if reuse:
            return self._last_guess.of((rows, given), lambda: self._checked(given, rows))
        return self._checked(given, rows)

    def _checked(self, given: Tensor, rows: np.ndarray | None) -> Tensor:
        guess = self.space.normalized(given if rows is None else take(given, rows))
        if not is_finite(guess):
            slot = int((~guess.isfinite()).flatten(0, 1).any(0).nonzero()[0])
            raise GraphError(f"the guess for {self.roster.label(slot)} is not finite")
        return guess

    @functools.cached_property
    def roster(self) -> "Roster":
        return Roster(self, self.labels.present())

    @functools.cached_property
    def no_guess(self) -> Datum:
        return Datum(self.space.identity(), 1, True)

    def label(self, serial: int) -> str:
        return "{} {}".format(*self.labels.of(int(serial)))

    def shared_with(self, other: "Table") -> int:
        """How many of the first serials mean the same variables in both: some, if one is a copy."""
        shared = min(self.labels.count, other.labels.count)
        if other is self:
            return shared
        end = [(shared, None)]
        for own, others in zip(self._lineage + end, other._lineage + end, strict=False):
            if own != others:
                return min(own[0], others[0], shared)
        return shared

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lineage = [*self._lineage, (self.labels.count, os.urandom(16))]

    @functools.cached_property
    def _guess_rows(self) -> np.ndarray | None:
        """For each slot its row of the feed, or None if they are the same. Drops unused guesses."""
        if self._is_as_added:
            return None
        keys = np.repeat(list(self._guessed), [len(own) for own in self._guessed.values()])
        serials = np.concatenate(list(self._guessed.values()))
        order = np.argsort(serials, kind="stable")
        rows = order[np.searchsorted(serials[order], self.roster.serials, side="right") - 1]
        if np.array_equal(rows, np.arange(len(keys))):
            return None
        in_use = np.isin(keys, keys[rows])
        for key in np.unique(keys[~in_use]).tolist():
            self._guesses.drop(key)
            del self._guessed[key]
        return (np.cumsum(in_use) - 1)[rows]

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)


class Selection(NamedTuple):
    """Some of a table's variables, by serials of shape () or (n,)."""

    table: Table
    serials: np.ndarray


@dataclass(frozen=True, eq=False)
class Roster:
    """The variables that a table had at some moment, as the serial in each slot."""

    table: Table
    serials: np.ndarray

    def __len__(self) -> int:
        return len(self.serials)

    def label(self, slot: int) -> str:
        return self.table.label(self.serials[slot])

    def slots_of(self, serials: np.ndarray) -> np.ndarray:
        """For serials that are known to be here."""
        is_whole = not len(self) or self.serials[-1] == len(self) - 1
        return serials if is_whole else np.asarray(np.searchsorted(self.serials, serials))

    def has(self, selection: Selection) -> np.ndarray:
        """Which of the variables are here."""
        serials = selection.serials
        if not len(self):
            return np.zeros(serials.shape, bool)
        found = self.serials.take(self.slots_of(serials), mode="clip") == serials
        return found & (serials < self.table.shared_with(selection.table))
