"""The records of g2o, TORO and iSAM files, and their first reading into numbers."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np

from ..errors import FileFormatError
from .files import MAX_MAGNITUDE, OUT_OF_RANGE


class Record(NamedTuple):
    """A record's ids are followed by `numbers` numbers, of which the last `noise` are its noise.

    `order` gives, for each entry of a matrix's upper triangle by rows, its place in the record.
    """

    role: str
    dim: int
    ids: int
    numbers: int
    noise: int = 0
    form: str = "information"
    order: tuple[int, ...] | None = None


RECORDS = {
    "VERTEX_SE2": Record("pose", 2, 1, 3),
    "VERTEX2": Record("pose", 2, 1, 3),
    "VERTEX_SE3:QUAT": Record("pose", 3, 1, 7),
    "VERTEX3": Record("pose", 3, 1, 6),
    "VERTEX_XY": Record("landmark", 2, 1, 2),
    "VERTEX_TRACKXYZ": Record("landmark", 3, 1, 3),
    "PARAMS_SE3OFFSET": Record("sensor", 3, 1, 7),
    "EDGE_SE2": Record("edge", 2, 2, 9, 6),
    "EDGE2": Record("edge", 2, 2, 9, 6, order=(0, 1, 4, 2, 5, 3)),
    "ODOMETRY": Record("edge", 2, 2, 9, 6, "covariance"),
    "EDGE_SE3:QUAT": Record("edge", 3, 2, 28, 21),
    "EDGE3": Record("edge", 3, 2, 27, 21),
    "EDGE_SE2_XY": Record("sighting", 2, 2, 5, 3),
    "LANDMARK": Record("sighting", 2, 2, 5, 3, "covariance"),
    "EDGE_SE3_TRACKXYZ": Record("sighting", 3, 3, 9, 6),
    "BR": Record("sighting", 2, 2, 4, 2, "sigmas"),
    "EQUIV": Record("hint", 0, 2, 0),
    "FIX": Record("fix", 0, 1, 0),
}
# Some TORO files give no information on any edge, which means the identity.
_BARE_EDGE3 = Record("edge", 3, 2, 6)
_IDS = range(-(2**63), 2**64)


@dataclass
class Rows:
    """All records with one tag."""

    path: str
    tag: str
    record: Record
    lines: list[int] = field(default_factory=list)
    flat_ids: list[int] = field(default_factory=list)
    flat_numbers: "array[float]" = field(default_factory=lambda: array("d"))

    def ids(self, position: int) -> list[int]:
        return self.flat_ids[position :: self.record.ids]

    @property
    def numbers(self) -> np.ndarray:
        return np.array(self.flat_numbers).reshape(len(self.lines), self.record.numbers)

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise FileFormatError(f"{self.path}:{self.lines[row]}: {self.tag} {problem}")

    def require(self, valid: np.ndarray | np.bool_, problem: str) -> None:
        if not valid.all():
            self.refuse(int(valid.argmin()), problem)


def parse(lines: list[str], path: str) -> list[Rows]:
    """Sort a file's records by tag, in the order in which the tags first appear."""
    by_tag: dict[str, Rows] = {}
    for number, line in enumerate(lines, 1):
        fields = (line.partition("#")[0] if "#" in line else line).split()
        if not fields:
            continue
        rows = by_tag.get(fields[0]) or _rows_for(by_tag, fields, path, number)
        record = rows.record
        id_count = len(fields) - 1 if record.role == "fix" else record.ids
        rows.lines += [number] * (max(id_count, 1) if record.role == "fix" else 1)
        if len(fields) != 1 + id_count + record.numbers or not id_count:
            rows.refuse(-1, _wrong_count(rows, len(fields) - 1))
        try:
            rows.flat_ids.extend(map(int, fields[1 : 1 + id_count]))
            rows.flat_numbers.extend(map(float, fields[1 + id_count :]))
        except ValueError:
            rows.refuse(-1, _wrong_field(fields[1:], id_count))
    for rows in by_tag.values():
        rows.require((abs(rows.numbers) <= MAX_MAGNITUDE).all(1), f"has {OUT_OF_RANGE}")
        if min(rows.flat_ids) not in _IDS or max(rows.flat_ids) not in _IDS:
            fits = np.array([one in _IDS for one in rows.flat_ids]).reshape(len(rows.lines), -1)
            rows.require(fits.all(1), "has an id that does not fit in 64 bits")
    return list(by_tag.values())


def shown(text: str) -> str:
    """A piece of a file as a message quotes it."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def _rows_for(by_tag: dict[str, Rows], fields: list[str], path: str, number: int) -> Rows:
    # Files that were joined end to end can have a byte-order mark in the middle.
    tag = fields[0].upper().lstrip("\ufeff")
    if tag not in RECORDS:
        hint = "; fields are separated by spaces or tabs" if "," in tag or ";" in tag else ""
        raise FileFormatError(f"{path}:{number}: unknown record {shown(fields[0])}{hint}")
    bare = tag == "EDGE3" and len(fields) == 1 + _BARE_EDGE3.ids + _BARE_EDGE3.numbers
    return by_tag.setdefault(tag, Rows(path, tag, _BARE_EDGE3 if bare else RECORDS[tag]))


def _wrong_count(rows: Rows, found: int) -> str:
    due = rows.record.ids + rows.record.numbers
    if rows.record is _BARE_EDGE3:
        return f"has {found} fields, but the one on line {rows.lines[0]} has {due}; is either cut short?"
    return f"has {found} fields where {due} are due" + ("; is it cut short?" if found < due else "")


def _wrong_field(fields: list[str], id_count: int) -> str:
    for position, text in enumerate(fields):
        try:
            (int if position < id_count else float)(text)
        except ValueError:
            return f"has {shown(text)} where {'an integer id' if position < id_count else 'a number'} is due"
    raise AssertionError("every field converts")
