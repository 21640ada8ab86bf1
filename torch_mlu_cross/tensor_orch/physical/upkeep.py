"""What the `cache` command asks of a store beyond a run's needs: to list cells, and to join caches."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .store import Store

ORDERS = {
    "coords": "in_numeric_order(coords)",
    "time": "seconds DESC",
    "size": "size DESC",
    "used": "used DESC",
}
_BATCH_CELLS, _BATCH_BYTES = 900, 1 << 26
_NUMBER = re.compile(r"(?:(?<==)-)?\d+(?:\.\d+)?(?:e[-+]\d+)?")


class Listed(NamedTuple):
    """A stored cell. One from format 1 has no `coords` or `seconds`."""

    coords: str | None
    seconds: float | None
    size: int
    used: float


class Merged(NamedTuple):
    """How many of a cache's cells were copied, were there already, and could not be read."""

    copied: int = 0
    present: int = 0
    damaged: int = 0


class Catalogue(Store):
    """A store that is looked through, and left in the format that it has."""

    _migrates = False

    def cells(self, function: str, order: str, limit: int) -> list[Listed]:
        """The first `limit` of a function's cells in one of the `ORDERS`."""
        query = f"SELECT {', '.join(Listed._fields)} FROM cells WHERE function = ?"
        with self._explained():
            self._database.create_function("in_numeric_order", 1, _in_numeric_order)
            rows = self._database.execute(
                f"{query} ORDER BY {ORDERS[order]} LIMIT ?", (function, limit)
            )
            return list(map(Listed._make, rows))

    def batches(self) -> Iterator[list[bytes]]:
        """All its keys, in lists whose values fit in memory together."""
        query, last = "SELECT key, size FROM cells WHERE key > ? ORDER BY key LIMIT ?", b""
        while True:
            with self._explained():
                rows = self._database.execute(query, (last, _BATCH_CELLS)).fetchall()
            keys, total = [], 0
            for last, size in rows:
                keys.append(last)
                if (total := total + size) > _BATCH_BYTES:
                    break
            if not keys:
                return
            yield keys


class Union(Store):
    """A store that takes in the cells of others."""

    def merge(self, source: Catalogue) -> Merged:
        """Copy each whole cell that is missing here. Each batch is one transaction."""
        copied = present = damaged = 0
        for keys in source.batches():
            theirs = {key: record for key, _, record in source.get(keys, touch=False)}
            ours = {key: record for key, _, record in self.get(keys, touch=False)}
            used_there, used_here = (dict(_rows(x, "key, used", keys)) for x in (source, self))
            # One key with two records was computed from two versions of code found at run time.
            wanted = [
                key
                for key, record in theirs.items()
                if key not in ours or (ours[key] != record and used_there[key] > used_here[key])
            ]
            self._copy(source, wanted)
            copied, present = copied + len(wanted), present + len(theirs) - len(wanted)
            damaged += len(keys) - len(theirs)
        return Merged(copied, present, damaged)

    def _copy(self, source: Store, keys: list[bytes]) -> None:
        named = list({name for row in _rows(source, "call, record", keys) for name in row if name})
        tables = {
            "cells": _rows(source, "*", keys),
            "parts": _rows(source, "*", keys, "parts WHERE key"),
            "notes": [(name, text) for name in named if (text := source.note(name))],
        }
        with self._transaction():
            self._database.executemany("DELETE FROM parts WHERE key = ?", zip(keys))
            for table, rows in tables.items():
                if rows:
                    marks = ", ".join("?" * len(rows[0]))
                    self._database.executemany(f"REPLACE INTO {table} VALUES ({marks})", rows)


def _rows(store: Store, columns: str, keys: list[bytes], place: str = "cells WHERE key") -> list:
    query = f"SELECT {columns} FROM {place} IN ({','.join('?' * len(keys))})"
    with store._explained():
        return store._database.execute(query, keys).fetchall()


def _in_numeric_order(coords: str | None) -> str:
    """Text that sorts as its numbers do, so that 9 comes before 10, and 1e-05 before 0.001."""

    def sortable(number: re.Match[str]) -> str:
        # The bits of a positive float count up with it, and those of a negative one down.
        bits = int.from_bytes(struct.pack(">d", float(number[0])), "big")
        return f"{bits ^ (2**64 - 1 if bits >> 63 else 2**63):016x}"

    return _NUMBER.sub(sortable, coords or "")
