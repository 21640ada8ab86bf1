"""Writes a graph as g2o records, or as TORO or iSAM ones where g2o cannot hold it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..factors.geometry import Between
from ..factors.sightings import BEARING_RANGE, LANDMARK
from ..graph import Graph, contents_of
from ..manifolds.vectors import Vectors
from ..model import noise
from ..model.table import Selection
from ..model.values import Snapshot, Values, snapshot_of
from ..model.variables import Variables, space_of
from ..pose import POSES, Pose, Poses
from ..problem.prepared import Entry
from .files import join
from .records import RECORDS

# The tag of each role, by dialect and dimension.
_TAGS = {
    ("g2o", 2): ("VERTEX_SE2", "VERTEX_XY", "EDGE_SE2", "EDGE_SE2_XY"),
    ("g2o", 3): ("VERTEX_SE3:QUAT", "VERTEX_TRACKXYZ", "EDGE_SE3:QUAT", "EDGE_SE3_TRACKXYZ"),
    ("toro", 2): ("VERTEX2", "VERTEX_XY", "EDGE2", "LANDMARK"),
    ("isam", 2): ("VERTEX2", "VERTEX_XY", "ODOMETRY", "LANDMARK"),
}


def lines(graph: Graph, values: Values) -> list[str]:
    """Sensor offsets, vertices, edges and lastly `FIX`, at which GTSAM stops reading."""
    if contents_of(graph).precision.format().batched:
        raise GraphError("a file holds one graph, and this is a batch")
    return _Writer(graph, values).lines()


class _Writer:
    """Lists have the poses first, and then the landmarks if there are any."""

    def __init__(self, graph: Graph, values: Values) -> None:
        self.contents = contents = contents_of(graph)
        exact = contents.precision.format()._replace(
            dtype=torch.float64, device=torch.device("cpu")
        )
        self.values = Values(
            Snapshot(contents.rosters, contents.state(snapshot_of(values), exact), False)
        )
        self.dim = space_of(graph.poses, "the poses", Poses).dim
        tables = {space: table for space, table in contents.tables.items() if len(table.roster)}
        writable = (POSES[self.dim], Vectors(self.dim))
        for space in tables.keys() - writable:
            raise GraphError(f"a {self.dim}-D file has no record for {space}")
        self.variables: list[Variables] = []
        self.fixed: list[int] = []
        for table in (tables[space] for space in writable if space in tables):
            own, fixed = Variables(Selection(table, table.roster.serials)), table.fixed_entries()
            if len(set(own.ids)) < len(own):
                raise GraphError(
                    f"a file needs distinct ids, and some of these {table.space} share one"
                )
            if (fixed != fixed[0]).any():
                raise GraphError(f"no record holds {table.space} that are fixed in some entries")
            self.variables.append(own)
            self.fixed += own[fixed[0]].ids
        self.sensors: dict[tuple[float, ...], int] = {}

        self.dialect = self._choose_dialect()
        self.tags = _TAGS[self.dialect, self.dim]

    def _choose_dialect(self) -> str:
        source: frozenset[str] = getattr(self.contents.source, "tags", frozenset())
        ids = [set(own.ids) for own in self.variables]
        shared = set.intersection(*ids) if len(ids) == 2 else set()
        if shared and (not source or shared.intersection(self.fixed)):
            raise GraphError(
                f"g2o has one set of ids, and {min(shared)} is both a pose and a landmark: "
                "give add_vectors other ids"
            )
        models = {entry.measurement.model for entry in self.contents.store.entries.values()}
        if self.dim == 3 or "EDGE_SE2" in source or not (shared or BEARING_RANGE in models):
            return "g2o"
        return "isam" if "ODOMETRY" in source else "toro"

    def lines(self) -> list[str]:
        edges = [
            line for entry in self.contents.store.entries.values() for line in self._edges(entry)
        ]
        sensors = [join("PARAMS_SE3OFFSET", one, *offset) for offset, one in self.sensors.items()]
        vertices = [
            join(tag, one, *row)
            for tag, own in zip(self.tags, self.variables, strict=False)
            for one, row in zip(own.ids, _numbers(self.values[own]).tolist(), strict=True)
        ]
        hints = getattr(self.contents.source, "hints", []) if self.dialect == "toro" else []
        ending = [join("EQUIV", *pair) for pair in hints] + [join("FIX", one) for one in self.fixed]
        return sensors + vertices + edges + ending

    def _edges(self, entry: Entry) -> list[str]:
        model, count = entry.measurement.model, entry.measurement.count
        data = {name: datum.value for name, datum in entry.measurement.data.items()}
        ids = [
            Variables(Selection(table, np.broadcast_to(serials, count)[entry.kept])).ids
            for table, serials in entry.measurement.arguments
        ]

        def rows(tensor: Tensor) -> Tensor:
            return tensor.expand(count, -1)[torch.from_numpy(entry.kept)]

        if entry.hard:
            raise GraphError("no record holds a hard constraint")
        if model == BEARING_RANGE:
            tag, measured = (
                "BR",
                [_numbers(data[n]).reshape(-1, 1) for n in ("bearing", "distance")],
            )
        elif model == LANDMARK or (
            isinstance(model.residual, Between) and isinstance(model.residual.space, Poses)
        ):
            tag, measured = self.tags[3 if model == LANDMARK else 2], [_numbers(data["measured"])]
        else:
            raise GraphError(
                f"no record holds a {model.name} factor; "
                "write_tum and write_kitti save the trajectory alone"
            )
        if tag == "EDGE_SE3_TRACKXYZ":
            offsets = rows(_numbers(data.get("sensor", Pose.identity(3)))).tolist()
            ids.append([self.sensors.setdefault(tuple(x), len(self.sensors)) for x in offsets])
        elif "sensor" in data:
            raise GraphError("no 2-D record holds a landmark's sensor offset")
        numbers = torch.cat([*map(rows, measured), rows(_noise_numbers(entry, tag))], 1).tolist()
        return [join(tag, *own, *row) for *own, row in zip(*ids, numbers, strict=True)]


def _numbers(value: Any) -> Tensor:
    value = value.detach().to("cpu", torch.float64)
    if not isinstance(value, Pose):
        return value
    return torch.cat([value.t, value.phi if value.dim == 2 else value.quaternion_xyzw()], -1)


def _noise_numbers(entry: Entry, tag: str) -> Tensor:
    record, size = RECORDS[tag], entry.size
    form, value, *_ = entry.measurement.noise or noise.Noise("sigmas", torch.ones(size))
    given = noise.Noise(form, value.detach().cpu().double())
    if form == record.form == "sigmas":
        return given.value.expand(*given.value.shape[:-1], size)
    matrix = given.value if form == record.form else noise.information(given, size)
    if record.form == "sigmas":
        if matrix[..., 0, 1].any():
            raise GraphError("a BR record holds two sigmas, and this noise is correlated")
        return matrix.diagonal(dim1=-2, dim2=-1).rsqrt()
    if record.form == "covariance" != form:
        matrix, singular = torch.linalg.inv_ex(matrix)
        if singular.any():
            raise GraphError(f"a {tag} record holds a covariance, and this information has none")
    upper = matrix[(..., *np.triu_indices(size))]
    return upper[..., np.argsort(record.order or range(record.noise))]
