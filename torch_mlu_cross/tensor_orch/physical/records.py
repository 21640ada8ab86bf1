"""A cell's record: the `Use`s of the cell and of all behind it, which must hold for it to be a hit.

A hit spares the cells behind it, so nothing else would look at theirs.
"""

import contextlib
import json
import os
from collections.abc import Callable, Sequence

from .uses import Present, Use

_NONE: frozenset[Use] = frozenset()


def name_of(text: str) -> bytes:
    """Under which the cache keeps a note."""
    from xxhash import xxh3_64_digest

    return xxh3_64_digest(text.encode())


class Records:
    """Those of one run, by the cells' numbers. `read` gives the text of a stored note."""

    def __init__(self, read: Callable[[bytes], str | None], may_import: bool) -> None:
        self._read, self._present = read, Present(may_import)
        self._folder = ""
        with contextlib.suppress(OSError):
            self._folder = os.path.join(os.getcwd(), "")
        self._names: dict[int, bytes] = {}
        self._uses: dict[bytes, frozenset[Use]] = {}
        self._changes: dict[bytes, str] = {}
        self._holds: dict[Use, bool] = {}
        self._filled: dict[Use, Use | None] = {}
        self._made: dict[tuple[frozenset[Use], frozenset[bytes]], bytes | None] = {}

    def of(self, numbers: Sequence[int]) -> frozenset[Use]:
        return _NONE.union(*(self._uses[name] for name in self._names_of(numbers)))

    def accept(self, number: int, name: bytes) -> str:
        """Take a stored record as a cell's, or else say what has changed since it was made."""
        if name not in self._changes:
            self._changes[name] = self._first_change(name)
        if not self._changes[name]:
            self._names[number] = name
        return self._changes[name]

    def make(
        self, number: int, uses: frozenset[Use], inputs: Sequence[int], notes: dict[bytes, str]
    ) -> bytes | None:
        """The name of a computed cell's record, if it needs one. `notes` gains the text."""
        if not (uses or self._names):
            return None
        if (key := (uses, self._names_of(inputs))) not in self._made:
            every = self.of(inputs).union(filter(None, map(self._fill, map(self._absolute, uses))))
            self._made[key] = None
            if every:
                text = json.dumps(sorted(map(self._portable, every)), separators=(",", ":"))
                name = self._made[key] = name_of(text)
                notes[name], self._uses[name] = text, every
        if made := self._made[key]:
            self._names[number] = made
        return made

    def _names_of(self, numbers: Sequence[int]) -> frozenset[bytes]:
        return frozenset(filter(None, map(self._names.get, numbers)))

    def _first_change(self, name: bytes) -> str:
        if (text := self._read(name)) is None:
            return "the record of what it used is damaged"
        stored = [Use(*row)._replace(ignore=tuple(row[-1])) for row in json.loads(text)]
        uses = list(map(self._absolute, stored))
        self._uses[name] = frozenset(uses)
        # A function or a class says more than its whole file does.
        for shown, use in sorted(zip(stored, uses, strict=True), key=lambda x: x[0].is_a_path):
            if use not in self._holds:
                self._holds[use] = self._present.holds(use)
            if not self._holds[use]:
                return f"{shown}, which it used, changed"
        return ""

    def _fill(self, use: Use) -> Use | None:
        """With the digest of a file as the caller has it. None if it needs no place in a record."""
        if use.digest:
            return use
        if use not in self._filled:
            digest = self._present.digest_or_unique(use)
            self._filled[use] = None if digest is None else use._replace(digest=digest)
        return self._filled[use]

    def _absolute(self, use: Use) -> Use:
        return use._replace(name=os.path.join(self._folder, use.name)) if use.is_a_path else use

    def _portable(self, use: Use) -> Use:
        """A project may be moved, with its cache."""
        return use._replace(name=use.name.removeprefix(self._folder)) if use.is_a_path else use
