"""Writes a graph as g2o records, or as TORO or iSAM ones where g2o cannot hold it."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..factors.geometry import Between, Prior
from ..factors.navigation import GPS
from ..factors.sightings import BEARING, BEARING_RANGE, LANDMARK
from ..graph import Graph, contents_of
from ..manifolds.groups import LieGroup
from ..manifolds.vectors import Vectors
from ..model.table import Selection
from ..model.values import Values
from ..model.variables import Variables, space_of
from ..pose import unpack
from ..problem.entry import Entry
from . import readings, record_noise
from .files import join
from .record_factors import LEVEL_POSITION, SENSOR_PRIOR
from .record_reader import Origin, Source
from .record_values import numbers_of
from .records import RECORDS, SE2, SE3, SIM3, UNDEFINED_LINK, Record

# The tag of each role.
_G2O: dict[Any, dict[str, str]] = {
    SE2: {
        "pose": "VERTEX_SE2",
        "landmark": "VERTEX_XY",
        "edge": "EDGE_SE2",
        "sighting": "EDGE_SE2_XY",
        "prior": "EDGE_PRIOR_SE2",
        "position": "EDGE_PRIOR_SE2_XY",
        "landmark prior": "EDGE_PRIOR_XY",
    },
    SE3: {
        "pose": "VERTEX_SE3:QUAT",
        "landmark": "VERTEX_TRACKXYZ",
        "edge": "EDGE_SE3:QUAT",
        "sighting": "EDGE_SE3_TRACKXYZ",
        "prior": "EDGE_SE3_PRIOR",
        "position": "EDGE_SE3_XYZ_PRIOR",
        "landmark prior": "EDGE_POINTXYZ_PRIOR",
    },
    SIM3: {"pose": "VERTEX_SIM3:EXPMAP", "edge": "EDGE_SIM3:EXPMAP"},
}
_TORO = {"pose": "VERTEX2", "edge": "EDGE2", "sighting": "LANDMARK"}
_ISAM = {**_TORO, "edge": "ODOMETRY"}
# g2o's own for a Sim(3) vertex: unit focal lengths, and the principal point at zero.
_NO_CALIBRATION = [1, 1, 0, 0]
_NO_ORIGIN = Origin("", [], [])


def lines(graph: Graph, values: Values) -> list[str]:
    """Sensor offsets, vertices, edges and lastly `FIX`, at which GTSAM stops reading."""
    return _Writer(graph, values).lines()


class _Writer:
    def __init__(self, graph: Graph, values: Values) -> None:
        self.contents, self.values = contents_of(graph), values
        self.source: Source = self.contents.source or Source()
        self.entries = self.contents.store.entries
        self.group = space_of(graph.poses, "the poses", LieGroup)
        self.tags = dict(_G2O[self.group])
        self.variables: dict[str, Variables] = {}
        self.fixed: list[int] = []
        self._find_variables()
        self.offsets = dict(self.source.offsets)
        self.offset_ids = {tuple(value): one for one, value in reversed(self.offsets.items())}
        # That of the noise of `ODOMETRY` and `LANDMARK`.
        self.isam_form = "covariance"
        self._choose_dialect()
        # An edge that was added to RTAB-Map's gets their last column too.
        self.linked = {
            self._tag(self.entries[number], origin)
            for number, origin in self.source.origins.items()
            if origin.links and number in self.entries
        }

    def lines(self) -> list[str]:
        # Edges come first here, as they name the offsets.
        edges = [line for number in self.entries for line in self._edges(number)]
        offsets = [
            join(f"PARAMS_SE{self.group.dim}OFFSET", one, *numbers_of(unpack(vector)).tolist())
            for one, value in self.offsets.items()
            for vector in [torch.tensor(value, dtype=torch.float64)]
        ]
        vertices = [line for role in self.variables for line in self._vertices(role)]
        hints = self.source.hints if self.tags["edge"] == _TORO["edge"] else []
        ending = [join("EQUIV", *pair) for pair in hints] + self.source.skipped
        ending += [join("FIX", one) for one in self.fixed]
        return self.source.data.get(None, []) + offsets + vertices + edges + ending

    def _find_variables(self) -> None:
        tables = {s: table for s, table in self.contents.tables.items() if len(table.roster)}
        writable: dict[str, Any] = {"pose": self.group}
        if "landmark" in self.tags:
            writable["landmark"] = Vectors(self.group.dim)
        for space in tables.keys() - writable.values():
            raise GraphError(f"a file of {self.group} has no record for {space}")
        for role, table in ((r, tables[space]) for r, space in writable.items() if space in tables):
            own, fixed = Variables(Selection(table, table.roster.serials)), table.fixed_entries()
            if len(set(own.ids)) < len(own):
                raise GraphError(
                    f"a file needs distinct ids, and some of these {table.space} share one"
                )
            if (fixed != fixed[0]).any():
                raise GraphError(f"no record holds {table.space} that are fixed in some entries")
            self.variables[role] = own
            idle = {one for own_role, one in self.source.idle if own_role == role}
            for entry in self.entries.values() if idle else ():
                for argument, ids in zip(entry.measurement.arguments, _ids(entry), strict=True):
                    idle -= set(ids) if argument.table is table else set()
            self.fixed += [one for one in own[fixed[0]].ids if one not in idle]

    def _choose_dialect(self) -> None:
        ids = [set(own.ids) for own in self.variables.values()]
        shared = set.intersection(*ids) if len(ids) == 2 else set()
        if shared and (not self.source.tags or shared.intersection(self.fixed)):
            raise GraphError(
                f"g2o has one set of ids, and {min(shared)} is both a pose and a landmark: "
                "give add_vectors other ids"
            )
        has_ranges = any(e.measurement.model == BEARING_RANGE for e in self.entries.values())
        has_g2o_edges = any(tag.startswith("EDGE_") for tag in self.source.tags)
        if self.group != SE2 or has_g2o_edges or not (shared or has_ranges):
            return
        form = self.source.isam_form
        if not form:
            self.tags |= _TORO
            return
        record = RECORDS["ODOMETRY"]._replace(form=form)
        edges = [
            e for e in self.entries.values() if isinstance(e.measurement.model.residual, Between)
        ]
        headings = [_noise(entry, "ODOMETRY", record)[:, -1].numpy() for entry in edges]
        # Where the file would be read back in another form, g2o's records say what is meant.
        if readings.form_by_headings(np.concatenate([np.zeros(0), *headings])) == form:
            self.tags, self.isam_form = self.tags | _ISAM, form

    def _vertices(self, role: str) -> list[str]:
        own, source, found = self.variables[role], self.source, []
        for one, row in zip(own.ids, numbers_of(self.values[own]).tolist(), strict=True):
            rest = source.calibrations.get(one, _NO_CALIBRATION) if self.group == SIM3 else []
            found += [join(self.tags[role], one, *row, *rest), *source.data.get((role, one), ())]
        return found

    def _edges(self, number: int) -> list[str]:
        entry, origin = self.entries[number], self.source.origins.get(number, _NO_ORIGIN)
        data = {name: numbers_of(datum.value) for name, datum in entry.measurement.data.items()}
        tag = self._tag(entry, origin)
        record, kept = RECORDS[tag], np.flatnonzero(entry.kept).tolist()
        if tag in ("ODOMETRY", "LANDMARK"):
            record = record._replace(form=self.isam_form)
        ids = _ids(entry)
        if "sensor" in data or (record.offset and not origin.offsets):
            ids.append(self._offset_ids(entry, origin))
        elif record.offset:
            ids.append([origin.offsets[row] for row in kept])
        measured = [
            _kept(entry, x.reshape(-1, 1) if name in ("bearing", "distance") else x)
            for name, x in data.items()
            if name not in ("sensor", "lever_arm")
        ]
        numbers = torch.cat([*measured, _noise(entry, tag, record)], 1).tolist()
        found = []
        for row, *own, values in zip(kept, *ids, numbers, strict=True):
            link = (
                [origin.links[row] if origin.links else UNDEFINED_LINK]
                if tag in self.linked
                else []
            )
            found += [join(tag, *own, *values, *link), *self.source.data.get((number, row), ())]
        return found

    def _tag(self, entry: Entry, origin: Origin) -> str:
        model, data = entry.measurement.model, entry.measurement.data
        is_of_poses = entry.measurement.arguments[0].table.space == self.group
        if entry.hard:
            raise GraphError("no record holds a hard constraint")
        tag = None
        if isinstance(model.residual, Between) and is_of_poses:
            tag = self.tags["edge"]
        elif isinstance(model.residual, Prior) or model == SENSOR_PRIOR:
            tag = self.tags.get("prior" if is_of_poses else "landmark prior")
        elif model in (GPS, LEVEL_POSITION):
            if "lever_arm" in data and data["lever_arm"].tensor.any():
                raise GraphError("no record holds the lever arm of a gps factor")
            tag = origin.tag or self.tags["position"]
        elif model == LANDMARK:
            if "sensor" in data and self.group == SE2:
                raise GraphError("no 2-D record holds a landmark's sensor offset")
            tag = self.tags["sighting"]
        elif model == BEARING_RANGE:
            tag = "BR"
        elif model == BEARING and entry.measurement.arguments[1].table.space == Vectors(2):
            tag = "EDGE_BEARING_SE2_XY"
        if tag is None:
            raise GraphError(
                f"no record holds a {model.name} factor on these variables; "
                "write_tum and write_kitti save the trajectory alone"
            )
        return tag

    def _offset_ids(self, entry: Entry, origin: Origin) -> list[int]:
        """The id of each factor's sensor offset: the file's, or else a new one."""
        sensor: Any = entry.measurement.data.get("sensor")
        vectors = sensor.value.vector() if sensor else self.group.identity()
        free = (one for one in itertools.count() if one not in self.offsets)
        found = []
        for row, vector in zip(
            np.flatnonzero(entry.kept), _kept(entry, numbers_of(vectors)).tolist(), strict=True
        ):
            if origin.offsets and self.offsets[origin.offsets[row]] == vector:
                found.append(origin.offsets[row])
                continue
            if tuple(vector) not in self.offset_ids:
                one = self.offset_ids[tuple(vector)] = next(free)
                self.offsets[one] = vector
            found.append(self.offset_ids[tuple(vector)])
        return found


def _ids(entry: Entry) -> list[list[int]]:
    count = entry.measurement.count
    return [
        Variables(Selection(table, np.broadcast_to(serials, count)[entry.kept])).ids
        for table, serials in entry.measurement.arguments
    ]


def _kept(entry: Entry, numbers: Tensor) -> Tensor:
    """A row for each factor that has not been removed."""
    return numbers.expand(entry.measurement.count, -1)[torch.from_numpy(entry.kept)]


def _noise(entry: Entry, tag: str, record: Record) -> Tensor:
    return _kept(entry, record_noise.numbers_of(entry.measurement.noise, entry.size, tag, record))
