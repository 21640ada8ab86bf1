"""Builds a graph from the records of a g2o, TORO or iSAM file."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import FileFormatError, listed
from ..factors import geometry, navigation, sightings
from ..graph import Graph, contents_of
from ..manifolds.groups import pack
from ..model.factors import Factors
from ..model.variables import Variables
from ..pose import Pose, unpack
from . import chaining, readings, record_factors, record_noise
from .record_values import transforms
from .records import ODOMETRY_LINKS, SIM3, Parsed, Rows, parse, shown

# For each role of an edge, the roles of its ends.
_ENDS = {
    "edge": ("pose", "pose"),
    "sighting": ("pose", "landmark"),
    "prior": ("pose",),
    "position": ("pose",),
    "landmark prior": ("landmark",),
}


class Origin(NamedTuple):
    """What the records of one `add` had beside their factors: ids of offsets, and kinds of links."""

    tag: str
    offsets: list[int]
    links: list[int]


@dataclass
class Source:
    """What a file had beside its graph. A vertex is known by its role and id.

    Attributes:
        isam_form: what the noise of its 2-D edges was, if they were iSAM's.
        hints: its `EQUIV` records.
        offsets: each sensor offset's `Pose.vector`, by id.
        origins: by the number of the `add`.
        calibrations: the last four numbers of each Sim(3) vertex, by id.
        data: the lines with no cost that followed a vertex, an edge, which is known by the number
            of its `add` and its place there, or None.
        idle: the vertices that are fixed only because no edge had them.
    """

    tags: frozenset[str] = frozenset()
    isam_form: str | None = None
    hints: list[tuple[int, int]] = field(default_factory=list)
    offsets: dict[int, list[float]] = field(default_factory=dict)
    origins: dict[int, Origin] = field(default_factory=dict)
    calibrations: dict[int, list[float]] = field(default_factory=dict)
    data: dict[Hashable, list[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    idle: set[tuple[str, int]] = field(default_factory=set)


def read(
    lines: Iterable[str], path: str, repair: bool, noise: str | None, skip_unknown: bool
) -> Graph:
    reader = _Reader(parse(lines, path, skip_unknown), path, repair)
    reader.graph.notes += readings.settle(reader.parsed.all_rows, noise, repair)
    return reader.build()


class _Reader:
    def __init__(self, parsed: Parsed, path: str, repair: bool) -> None:
        self.parsed, self.repair, self.graph = parsed, repair, Graph()
        if not self._of(*_ENDS):
            skipped = f", once {_counted(parsed.skipped_counts)} are skipped"
            raise FileFormatError(
                f"{path}: the file has no edges{skipped if parsed.skipped else ''}"
            )
        first, *others = (rows for rows in parsed.all_rows if rows.record.group)
        assert first.record.group
        self.group = first.record.group
        for rows in others:
            if rows.record.group != self.group:
                rows.refuse(0, f"is {_kind(rows)}, but line {first.lines[0]} is {_kind(first)}")

        poses = [rows.ids(0) for rows in self._of("pose", "edge", "sighting")]
        poses += [rows.ids(1) for rows in self._of("edge")]
        landmarks = [rows.ids(0) for rows in self._of("landmark")]
        landmarks += [rows.ids(1) for rows in self._of("sighting")]
        # The place of each id among those of its role.
        self.places = {"pose": _places(poses), "landmark": _places(landmarks)}
        if not self.places["pose"]:
            raise FileFormatError(f"{path}: the file has no poses")
        self._refuse_shared_ids()
        for rows in self._of("landmark prior"):
            # RTAB-Map gives the GPS fix of a pose under this tag.
            if rows.ids(0)[0] not in self.places["landmark"]:
                rows.record = rows.record._replace(role="position")

        offsets = self._distinct("offset", lambda rows: transforms(rows).vector())
        self.source = contents_of(self.graph).source = Source(
            frozenset(rows.tag for rows in parsed.all_rows),
            offsets={one: value for one, (*_, value) in offsets.items()},
            skipped=parsed.skipped,
        )
        self.variables: dict[str, Variables] = {}

    def build(self) -> Graph:
        edges = [(rows, self._ends(rows), transforms(rows)) for rows in self._of("edge")]
        for rows, (first, second), _ in edges:
            rows.require(first != second, "joins a pose to itself")
        seen = [(rows, self._ends(rows), self._sighting(rows)) for rows in self._of("sighting")]
        priors = [(r, self._ends(r)) for r in self._of("prior", "position", "landmark prior")]

        guess, known = self._vertices("pose", self.group.size)
        if edges and not known.all():
            ends = np.concatenate([ends for _, ends, _ in edges], 1)
            measured = torch.cat([pack(z) for *_, z in edges], 1)
            guess = chaining.chain(self.group, guess, known, ends, measured)
        poses = self.variables["pose"] = self.graph.add_variables(
            self.group, self.group.unpack(guess), ids=self.places["pose"], name="pose"
        )
        if self.places["landmark"]:
            self.variables["landmark"] = self._add_landmarks(guess, seen)

        for rows, (first, second), measured in edges:
            between = geometry.between(poses[first], poses[second], measured)
            self._add(rows, between, _is_odometry(rows, first, second))
        for rows, (first, second), data in seen:
            make = _SIGHTINGS.get(rows.tag, sightings.landmark_position)
            self._add(rows, make(poses[first], self.variables["landmark"][second], *data))
        for rows, (places,) in priors:
            self._add(rows, self._prior(rows, self.variables[_ENDS[rows.record.role][0]][places]))
        self._hold_idle(self._fix(), [x[:2] for x in edges] + [x[:2] for x in seen] + priors)
        self._keep_the_rest()
        return self.graph

    def _of(self, *roles: str) -> list[Rows]:
        return [rows for rows in self.parsed.all_rows if rows.record.role in roles]

    def _ends(self, rows: Rows) -> np.ndarray:
        """(ends, records), each as its place among those of its role."""
        ends = []
        for position, role in enumerate(_ENDS[rows.record.role]):
            ids = rows.ids(position)
            ends.append(np.array(list(map(self.places[role].get, ids, itertools.repeat(-1)))))
            absent = ids[ends[-1].argmin()]
            rows.require(ends[-1] >= 0, f"names the {role} {absent}, which no vertex or edge has")
        return np.stack(ends)

    def _refuse_shared_ids(self) -> None:
        """g2o has one set of ids, so a landmark shares a pose's only if a vertex line says so."""
        declared = {one for rows in self._of("landmark") for one in rows.ids(0)}
        poses = self.places["pose"].keys() - declared
        for rows in self._of("sighting"):
            if rows.tag.startswith("EDGE"):
                clear = np.array([one not in poses for one in rows.ids(1)])
                rows.require(clear, "has a pose's id where a landmark's is due")

    def _distinct(self, role: str, values_of: Any) -> dict[int, tuple[Rows, int, list[float]]]:
        """Each id's record. It may be repeated, but not with other values."""
        found: dict[int, tuple[Rows, int, list[float]]] = {}
        for rows in self._of(role):
            for row, (one, value) in enumerate(
                zip(rows.ids(0), values_of(rows).tolist(), strict=True)
            ):
                earlier, earlier_row, earlier_value = found.setdefault(one, (rows, row, value))
                if earlier_value != value:
                    rows.refuse(row, f"{one} has other values on line {earlier.lines[earlier_row]}")
        return found

    def _vertices(self, role: str, size: int) -> tuple[Tensor, np.ndarray]:
        """The (size, n) values of a role's vertex lines, and which variables have one."""
        found = self._distinct(
            role, lambda r: transforms(r).vector() if role == "pose" else r.numbers
        )
        values, known = (
            np.zeros((len(self.places[role]), size)),
            np.zeros(len(self.places[role]), bool),
        )
        if found:
            places = [self.places[role][one] for one in found]
            values[places], known[places] = [value for *_, value in found.values()], True
        return torch.from_numpy(values.T.copy()), known

    def _offsets(self, rows: Rows) -> Pose:
        known, ids = self.source.offsets, rows.ids(-1)
        rows.require(
            np.array([one in known for one in ids]),
            "names a PARAMS_SE3OFFSET that the file does not have",
        )
        return unpack(torch.tensor([known[one] for one in ids], dtype=torch.float64).T)

    def _sighting(self, rows: Rows) -> list[Any]:
        measured = torch.from_numpy(rows.measured)
        if rows.tag == "BR":
            rows.require(rows.measured[:, 1] >= 0, "has a negative range")
        if rows.tag in _SIGHTINGS:
            return list(measured.unbind(1))
        return [measured, self._offsets(rows)] if rows.record.offset else [measured]

    def _prior(self, rows: Rows, variables: Variables) -> Factors:
        if rows.record.role == "prior":
            if rows.record.offset and (offsets := self._offsets(rows)).vector().any():
                return record_factors.sensor_prior(variables, transforms(rows), offsets)
            return geometry.prior(variables, transforms(rows))
        position = torch.from_numpy(rows.measured)
        if rows.record.role == "landmark prior":
            return geometry.prior(variables, position)
        if rows.record.offset and self._offsets(rows).t.any():
            self.graph.notes.append(
                f"{rows.tag} names a sensor offset that, as in g2o, has no effect"
            )
        is_whole = position.shape[1] == self.group.dim
        return (navigation.gps if is_whole else record_factors.level_position)(variables, position)

    def _add_landmarks(self, poses: Tensor, observations: list[Any]) -> Variables:
        guess, known = self._vertices("landmark", self.group.dim)
        for rows, (observer, seen), data in sorted(
            observations, key=lambda x: x[0].tag == _BEARING
        ):
            firsts = np.unique(seen, return_index=True)[1]
            firsts = firsts[~known[seen[firsts]]]
            model = sightings.BEARING_RANGE if rows.tag in _SIGHTINGS else sightings.LANDMARK
            own = [pack(x[firsts]) if isinstance(x, Pose) else x[firsts].t() for x in data]
            if rows.tag == _BEARING:
                # Anywhere along the ray will do until the solve intersects the rays.
                own.append(torch.ones_like(own[0]))
            guess[:, seen[firsts]] = sightings.sighted_position(
                model, poses[:, observer[firsts]], *own
            )
            known[seen] = True
        return self.graph.add_vectors(guess.T, ids=self.places["landmark"], name="landmark")

    def _add(self, rows: Rows, factors: Factors, trusted: Any = False) -> None:
        noise = record_noise.read(rows, self.repair, self.graph.notes)
        handle = self.graph.add(factors, trusted=trusted, **noise)
        number = contents_of(self.graph).store.number_of(handle)
        offsets = rows.ids(-1) if rows.record.offset else []
        self.source.origins[number] = Origin(rows.tag, offsets, rows.links)
        self._attach_data(rows, ((number, row) for row in itertools.count()))
        if rows.tag in ("ODOMETRY", "EDGE2") and not rows.record.order:
            self.source.isam_form = rows.record.form

    def _attach_data(self, rows: Rows, owners: Iterable[Hashable]) -> None:
        for line, owner in zip(rows.lines if self.parsed.data else (), owners, strict=False):
            if line in self.parsed.data:
                self.source.data.setdefault(owner, []).extend(self.parsed.data[line])

    def _fix(self) -> set[tuple[str, int]]:
        fixed, skipped = set(), {word for line in self.parsed.skipped for word in line.split()[1:2]}
        for rows in self._of("fix"):
            for row, one in enumerate(rows.flat_ids):
                roles = [role for role in self.variables if one in self.places[role]]
                if len(roles) == 1:
                    fixed.add((roles[0], one))
                elif not roles and str(one) in skipped:
                    self.source.skipped.append(f"FIX {one}")
                else:
                    which = "is both a pose and a landmark" if roles else "no vertex or edge has"
                    rows.refuse(row, f"names {one}, which {which}")
        for role, variables in self.variables.items():
            if places := [self.places[role][one] for own, one in fixed if own == role]:
                self.graph.fix(variables[places])
        return fixed

    def _hold_idle(self, fixed: set[tuple[str, int]], edges: list[tuple[Rows, np.ndarray]]) -> None:
        """A vertex with no edge stays where it is, as in g2o and GTSAM."""
        is_idle = {role: np.ones(len(own), bool) for role, own in self.variables.items()}
        for rows, ends in edges:
            for role, places in zip(_ENDS[rows.record.role], ends, strict=True):
                is_idle[role][places] = False
        for role, variables in self.variables.items():
            if len(idle := variables[is_idle[role]]):
                self.graph.fix(idle)
                self.source.idle |= {(role, one) for one in idle.ids} - fixed
                names = listed([f"{role} {one}" for one in idle.ids])
                self.graph.notes.append(f"fixed in place, as no edge has them: {names}")

    def _keep_the_rest(self) -> None:
        parsed, source, notes = self.parsed, self.source, self.graph.notes
        source.data[None] = parsed.data.get(0, [])
        for rows in self._of("pose", "landmark"):
            self._attach_data(rows, ((rows.record.role, one) for one in rows.ids(0)))
            if self.group == SIM3:
                source.calibrations = dict(
                    zip(rows.ids(0), rows.numbers[:, 7:].tolist(), strict=True)
                )
        source.hints = [x for r in self._of("hint") for x in zip(r.ids(0), r.ids(1), strict=True)]
        if source.hints:
            notes.append(f"{len(source.hints)} EQUIV records are hints, and have no cost")
        if links := sum(len(rows.links) for rows in parsed.all_rows):
            notes.append(f"{links:,} edges end in RTAB-Map's kind of link, which is kept")
        if parsed.data_counts:
            notes.append(f"kept data that has no cost: {_counted(parsed.data_counts)}")
        if parsed.skipped:
            notes.append(f"skipped unknown records: {_counted(parsed.skipped_counts)}")


_BEARING = "EDGE_BEARING_SE2_XY"
# Any other sighting is of a position.
_SIGHTINGS: dict[str, Callable[..., Factors]] = {
    "BR": sightings.bearing_range,
    _BEARING: sightings.bearing_only,
}


def _is_odometry(rows: Rows, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if rows.links:
        return np.isin(rows.links, ODOMETRY_LINKS)
    consecutive = [abs(i - j) == 1 for i, j in zip(rows.ids(0), rows.ids(1), strict=True)]
    # iSAM numbers its landmarks in among its poses, and calls what is odometry by name.
    return np.array(consecutive) | (rows.tag == "ODOMETRY") & (abs(first - second) == 1)


def _places(ids: list[list[int]]) -> dict[int, int]:
    return {one: place for place, one in enumerate(sorted(set(itertools.chain(*ids))))}


def _kind(rows: Rows) -> str:
    group = rows.record.group
    assert group
    return "Sim(3)" if group == SIM3 else f"{group.dim}-D"


def _counted(tags: collections.Counter[str]) -> str:
    return listed([f"{count:,} {shown(tag)[1:-1]}" for tag, count in tags.most_common()])
