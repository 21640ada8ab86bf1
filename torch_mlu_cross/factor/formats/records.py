"""The records of g2o, TORO and iSAM files, and their first reading into numbers."""

import collections
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import numpy as np

from ..errors import FileFormatError
from ..manifolds.groups import LieGroup
from ..manifolds.similarities import Similarities
from ..pose import POSES
from .files import MAX_MAGNITUDE, OUT_OF_RANGE

SE2, SE3, SIM3 = POSES[2], POSES[3], Similarities()
SQUARE_ROOT = "sqrt-information"


class Record(NamedTuple):
    """A record's ids are followed by `numbers` numbers, of which the last `noise` are its noise.

    Attributes:
        group: that of the poses in a file with this record.
        form: what the noise is. `record_noise` settles it where writers differ.
        order: for each entry of a matrix's upper triangle by rows, its place in the record.
        offset: its last id is that of a sensor offset.
    """

    role: str
    group: LieGroup | None
    ids: int
    numbers: int
    noise: int = 0
    form: str = "information"
    order: tuple[int, ...] | None = None
    offset: bool = False

    @property
    def noise_size(self) -> int:
        """The rows of its noise's matrix."""
        return math.isqrt(2 * self.noise)


def _triangle_order(axes: list[int]) -> tuple[int, ...]:
    """For a matrix that has our row k as its row `axes[k]`."""
    places, upper = np.zeros((len(axes), len(axes)), int), np.triu_indices(len(axes))
    places[upper] = places.T[upper] = range(len(upper[0]))
    return tuple(places[np.ix_(axes, axes)][upper].tolist())


_TORO_EDGE = Record("edge", SE2, 2, 9, 6, order=(0, 1, 4, 2, 5, 3))
_DATA = Record("data", None, 0, 0)
RECORDS = {
    # g2o.
    "VERTEX_SE2": Record("pose", SE2, 1, 3),
    "VERTEX_SE3:QUAT": Record("pose", SE3, 1, 7),
    # The last four numbers are a camera's focal lengths and principal point.
    "VERTEX_SIM3:EXPMAP": Record("pose", SIM3, 1, 11),
    "VERTEX_XY": Record("landmark", SE2, 1, 2),
    "VERTEX_TRACKXYZ": Record("landmark", SE3, 1, 3),
    "PARAMS_SE2OFFSET": Record("offset", SE2, 1, 3),
    "PARAMS_SE3OFFSET": Record("offset", SE3, 1, 7),
    "EDGE_SE2": Record("edge", SE2, 2, 9, 6),
    "EDGE_SE3:QUAT": Record("edge", SE3, 2, 28, 21),
    "EDGE_SIM3:EXPMAP": Record(
        "edge", SIM3, 2, 35, 28, order=_triangle_order([3, 4, 5, 0, 1, 2, 6])
    ),
    "EDGE_SE2_XY": Record("sighting", SE2, 2, 5, 3),
    "EDGE_SE3_TRACKXYZ": Record("sighting", SE3, 3, 9, 6, offset=True),
    "EDGE_BEARING_SE2_XY": Record("sighting", SE2, 2, 2, 1),
    "EDGE_PRIOR_SE2": Record("prior", SE2, 1, 9, 6),
    "EDGE_SE3_PRIOR": Record("prior", SE3, 2, 28, 21, offset=True),
    "EDGE_PRIOR_SE2_XY": Record("position", SE2, 1, 5, 3),
    "EDGE_SE3_XYZ_PRIOR": Record("position", SE3, 2, 9, 6, offset=True),
    "EDGE_PRIOR_XY": Record("landmark prior", SE2, 1, 5, 3),
    "EDGE_POINTXYZ_PRIOR": Record("landmark prior", SE3, 1, 9, 6),
    "FIX": Record("fix", None, 1, 0),
    **dict.fromkeys(["ROBOTLASER1", "VERTEX_TAG", "VERTEX_ELLIPSE"], _DATA),
    # hdl_graph_slam.
    "EDGE_SE3_PRIORXY": Record("position", SE3, 1, 5, 3),
    "EDGE_SE3_PRIORXYZ": Record("position", SE3, 1, 9, 6),
    # RTAB-Map, for a landmark that has an orientation.
    "EDGE_SE3": Record("edge", SE3, 2, 28, 21),
    # TORO. iSAM has `EDGE2` and `EDGE3` too.
    **dict.fromkeys(["VERTEX2", "VERTEX"], Record("pose", SE2, 1, 3)),
    "VERTEX3": Record("pose", SE3, 1, 6),
    **dict.fromkeys(["EDGE2", "EDGE"], _TORO_EDGE),
    "EDGE3": Record("edge", SE3, 2, 27, 21),
    "EQUIV": Record("hint", None, 2, 0),
    # GTSAM.
    "BR": Record("sighting", SE2, 2, 4, 2, "sigmas"),
    # iSAM.
    "ODOMETRY": Record("edge", SE2, 2, 9, 6, "covariance"),
    "LANDMARK": Record("sighting", SE2, 2, 5, 3, "covariance"),
    "POINT3": Record("sighting", SE3, 2, 9, 6, SQUARE_ROOT),
    "POSE3D_INIT": Record("pose", SE3, 1, 6),
    **dict.fromkeys(["EDGE3_INIT", "EDGE3_TRUE", "POSE3D_TRUE", "SOLVE"], _DATA),
}
# RTAB-Map ends each edge with the kind of link. The highest number is that for "undefined".
ODOMETRY_LINKS, UNDEFINED_LINK = (0, 6), 99
# Their noise may be left out, which means the identity.
_MAY_BE_BARE = ("EDGE3", "POINT3")
_IDS = range(-(2**63), 2**64)
_MOST_FIELDS = 1000
_SKIP = "; skip_unknown=True, or --skip-unknown on the command line, skips and counts such records"


@dataclass
class Rows:
    """All records with one tag.

    Attributes:
        links: RTAB-Map's kind of link, for all records or for none.
        bare: the rows that gave no noise.
    """

    path: str
    tag: str
    record: Record
    lines: list[int] = field(default_factory=list)
    flat_ids: list[int] = field(default_factory=list)
    flat_numbers: "array[float]" = field(default_factory=lambda: array("d"))
    links: list[int] = field(default_factory=list)
    bare: list[int] = field(default_factory=list)

    def ids(self, position: int) -> list[int]:
        return self.flat_ids[position % self.record.ids :: self.record.ids]

    @property
    def numbers(self) -> np.ndarray:
        return np.array(self.flat_numbers).reshape(len(self.lines), self.record.numbers)

    @property
    def measured(self) -> np.ndarray:
        """The numbers before the noise."""
        return self.numbers[:, : self.record.numbers - self.record.noise]

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise FileFormatError(f"{self.path}:{self.lines[row]}: {self.tag} {problem}")

    def require(self, valid: np.ndarray | np.bool_, problem: str) -> None:
        if not valid.all():
            self.refuse(int(valid.argmin()), problem)


@dataclass
class Parsed:
    """
    Attributes:
        all_rows: in the order in which the tags first appear.
        data: the lines of records with no cost, by the line of the vertex or edge that they follow,
            or by 0 if there is none.
        skipped: the lines of unknown records, and of the data that follows those.
    """

    all_rows: list[Rows] = field(default_factory=list)
    data: dict[int, list[str]] = field(default_factory=dict)
    data_counts: collections.Counter[str] = field(default_factory=collections.Counter)
    skipped: list[str] = field(default_factory=list)
    skipped_counts: collections.Counter[str] = field(default_factory=collections.Counter)


def parse(lines: Iterable[str], path: str, skip_unknown: bool) -> Parsed:
    """Sort a file's records by tag."""
    parsed, by_tag = Parsed(), dict[str, Rows]()
    owner: int | None = 0
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0] if "#" in line else line
        # Files that were joined end to end can have a byte-order mark in the middle.
        fields = text.lstrip("\ufeff").split(None, _MOST_FIELDS)
        if not fields:
            continue
        tag = fields[0] if fields[0] in RECORDS else fields[0].upper().lstrip("\ufeff")
        record = RECORDS.get(tag)
        if record is None:
            _require_skippable(fields[0], f"{path}:{number}", skip_unknown)
            parsed.skipped.append(line.strip())
            parsed.skipped_counts[fields[0]] += 1
            owner = None
        elif record is _DATA:
            kept = parsed.skipped if owner is None else parsed.data.setdefault(owner, [])
            kept.append(line.strip())
            parsed.data_counts[tag] += 1
        else:
            rows = by_tag.get(tag) or by_tag.setdefault(tag, Rows(path, tag, record))
            _append(rows, text.split()[1:] if tag == "FIX" else fields[1:], number)
            if record.noise or record.role in ("pose", "landmark"):
                owner = number
    parsed.all_rows = list(by_tag.values())
    for rows in parsed.all_rows:
        rows.require((abs(rows.numbers) <= MAX_MAGNITUDE).all(1), f"has {OUT_OF_RANGE}")
        if min(rows.flat_ids) not in _IDS or max(rows.flat_ids) not in _IDS:
            fits = np.array([one in _IDS for one in rows.flat_ids]).reshape(len(rows.lines), -1)
            rows.require(fits.all(1), "has an id that does not fit in 64 bits")
    return parsed


def shown(text: str) -> str:
    """A piece of a file as a message quotes it."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def _require_skippable(tag: str, place: str, skip_unknown: bool) -> None:
    if "," in tag or ";" in tag:
        hint = "; fields are separated by spaces or tabs"
    elif not (tag[0].isalpha() and tag.isprintable()):
        # Such as the second half of a record that an editor has wrapped.
        hint = "; a record is one line, and starts with its name"
    elif skip_unknown:
        return
    else:
        hint = _SKIP
    raise FileFormatError(f"{place}: unknown record {shown(tag)}{hint}")


def _append(rows: Rows, fields: list[str], number: int) -> None:
    record = rows.record
    id_count = max(len(fields), 1) if record.role == "fix" else record.ids
    rows.lines += [number] * (id_count if record.role == "fix" else 1)
    if len(fields) != id_count + record.numbers or rows.links:
        fields = _regular(rows, fields)
    try:
        rows.flat_ids.extend(map(int, fields[:id_count]))
        rows.flat_numbers.extend(map(float, fields[id_count:]))
    except ValueError:
        rows.refuse(-1, _wrong_field(fields, id_count))


def _regular(rows: Rows, fields: list[str]) -> list[str]:
    """The fields without RTAB-Map's last, or with the noise that was left out."""
    record, found = rows.record, len(fields)
    due = record.ids + record.numbers
    if rows.tag in _MAY_BE_BARE and found == due - record.noise:
        rows.bare.append(len(rows.lines) - 1)
        identity = np.eye(record.noise_size)[np.triu_indices(record.noise_size)]
        return [*fields, *map(str, identity.tolist())]
    is_linked = found == due + 1 and len(fields[-1]) <= 2 and fields[-1].isdecimal()
    if is_linked and rows.tag.startswith("EDGE_") and len(rows.links) == len(rows.lines) - 1:
        rows.links.append(int(fields[-1]))
        return fields[:-1]
    if rows.links and found == due:
        rows.refuse(
            -1,
            f"has {due} fields, but the one on line {rows.lines[0]} has one more, as RTAB-Map's do",
        )
    count = found if found < _MOST_FIELDS else f"{_MOST_FIELDS} or more"
    hint = "; is it cut short?" if found < due else ""
    rows.refuse(-1, f"has {count} fields where {due} are due{hint}")


def _wrong_field(fields: list[str], id_count: int) -> str:
    for position, text in enumerate(fields):
        try:
            (int if position < id_count else float)(text)
        except ValueError:
            due = "an integer id" if position < id_count else "a number"
            hint = "; decimals take a point, and fields are separated by spaces or tabs"
            return f"has {shown(text)} where {due} is due{hint if ',' in text else ''}"
    raise AssertionError("every field converts")
