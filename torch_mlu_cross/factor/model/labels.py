"""The names and ids of a table's variables, and which of them have left."""

import itertools

import numpy as np

from ..errors import GraphError

# So many of the variables that were last to leave can always be named.
_REMEMBERED = 500


class Labels:
    """By serial. Its memory follows the variables that are there in a window.

    Attributes:
        count: of all that were ever added.
    """

    def __init__(self) -> None:
        self.count = 0
        # The lists have the serials from `_first` on. Earlier ones are in `_older`, or forgotten.
        self._first, self._names, self._ids = 0, list[str](), list[int]()
        self._older: dict[int, tuple[str, int]] = {}
        # In the order in which they left, and whether that was by marginalisation.
        self._left: dict[int, bool] = {}
        # The (name, id - serial) of the forgotten. If there is only one, it gives their labels.
        self._patterns: set[tuple[str, int]] = set()

    def append(self, name: str, ids: list[int]) -> None:
        self._names += [name] * len(ids)
        self._ids += ids
        self.count += len(ids)

    def of(self, serial: int) -> tuple[str, int]:
        """The name and the id."""
        if serial >= self._first:
            return self._names[serial - self._first], self._ids[serial - self._first]
        if serial in self._older:
            return self._older[serial]
        if len(self._patterns) > 1:
            raise GraphError("this variable left the graph so long ago that its name is forgotten")
        ((name, offset),) = self._patterns
        return name, serial + offset

    def ids(self, serials: list[int]) -> list[int]:
        if self._first:
            return [self.of(serial)[1] for serial in serials]
        return [self._ids[serial] for serial in serials]

    def has(self, serial: int) -> bool:
        """Whether a variable is still there."""
        return serial not in self._left and (serial >= self._first or serial in self._older)

    def present(self) -> np.ndarray:
        """The serials of those that are there, rising."""
        if not (self._left or self._older):
            return np.arange(self._first, self.count)
        older = np.array([one for one in self._older if one not in self._left], np.int64)
        gone = [one - self._first for one in self._left if one >= self._first]
        return np.concatenate([older, np.delete(np.arange(self._first, self.count), gone)])

    def require_present(self, serials: np.ndarray) -> None:
        if self._left:
            for serial in serials.ravel().tolist():
                if not self.has(serial):
                    name, number = self.of(serial)
                    how = "marginalised out of" if self._left.get(serial, True) else "removed from"
                    raise GraphError(f"{name} {number} has been {how} the graph")

    def leave(self, serials: list[int], marginalised: bool) -> None:
        self._left.update(dict.fromkeys(serials, marginalised))
        if marginalised and len(self._left) > 2 * _REMEMBERED + len(self._older) // 2:
            self._forget()

    def _forget(self) -> None:
        every = self._older | dict(enumerate(zip(self._names, self._ids, strict=True), self._first))
        left, patterns = dict(self._left), set(self._patterns)
        for serial in itertools.islice(self._left, len(left) - _REMEMBERED):
            name, number = every.pop(serial)
            del left[serial]
            if len(patterns) < 2:
                patterns.add((name, number - serial))
        vars(self).update(
            _older=every, _left=left, _patterns=patterns, _first=self.count, _names=[], _ids=[]
        )
