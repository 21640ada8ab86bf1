"""What has changed in a graph, for those who follow it at a cost that follows the change."""

import weakref
from typing import Any

import numpy as np

from .feed import Datum
from .table import Selection, Table


class Journal:
    """The changes since its reader last cleared it.

    Attributes:
        guesses: in order, each guess that was given, which is how variables arrive.
        variables: those that were fixed, freed or removed.
        factors: the numbers of the entries that were added, changed or removed.
    """

    def __init__(self) -> None:
        self.guesses: list[tuple[Table, np.ndarray, Datum]] = []
        self.variables: list[Selection] = []
        self.factors: dict[int, None] = {}

    def clear(self) -> None:
        self.guesses, self.variables, self.factors = [], [], {}


class Journals:
    """A graph's journals. One is written for as long as its reader holds it, and is not copied."""

    def __init__(self) -> None:
        self._open: list[weakref.ref[Journal]] = []

    def open(self) -> Journal:
        journal = Journal()
        self._open = [*(one for one in self._open if one()), weakref.ref(journal)]
        return journal

    @property
    def are_read(self) -> bool:
        """Whether one has been opened, as by a smoother."""
        return bool(self._open)

    def guess(self, table: Table, serials: np.ndarray, guess: Datum) -> None:
        for reference in self._open:
            if journal := reference():
                journal.guesses.append((table, serials, guess))

    def variables(self, selection: Selection) -> None:
        for reference in self._open:
            if journal := reference():
                journal.variables.append(selection)

    def factors(self, number: int) -> None:
        for reference in self._open:
            if journal := reference():
                journal.factors[number] = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Journals, ()
