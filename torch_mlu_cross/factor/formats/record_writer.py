"""Writes a graph as g2o records, or as TORO or iSAM ones where g2o cannot hold it."""

import numpy as np
import torch
from torch import Tensor

from .. import noise
from ..errors import GraphError
from ..factors import geometry
from ..graph import Graph
from ..model import Factors
from ..pose import Pose
from ..variables import Table, Values, Variables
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
    if graph._batch is not None:
        raise GraphError("a file holds one graph, and this is a batch")
    return _Writer(graph, values).lines()


class _Writer:
    def __init__(self, graph: Graph, values: Values) -> None:
        self.graph = graph
        self.values = Values(graph._tables, graph._state(values), batched=False)
        self.poses = graph.poses
        self.dim = self.poses._table.kind.dim
        for kind, table in graph._tables.items():
            if kind.dim != self.dim:
                raise GraphError(f"a {self.dim}-D file has no record for {kind}")
            if len(set(table.ids)) < len(table.ids):
                raise GraphError(f"a file needs distinct ids, and some of these {kind} share one")
        self.tables = sorted(graph._tables.values(), key=lambda table: not table.kind.is_pose)
        self.sensors: dict[tuple[float, ...], int] = {}

        self.dialect = self._choose_dialect()
        self.tags = _TAGS[self.dialect, self.dim]

    def _choose_dialect(self) -> str:
        source: frozenset[str] = getattr(self.graph._source, "tags", frozenset())
        ids = [set(table.ids) for table in self.tables]
        shared = set.intersection(*ids) if len(ids) == 2 else set()
        fixed = {table.ids[index] for table in self.tables for index in table.fixed}
        if shared and (not source or shared & fixed):
            raise GraphError(
                f"g2o has one set of ids, and {min(shared)} is both a pose and a landmark: "
                "give add_vectors other ids"
            )
        has_bearings = any(f._model == geometry.BEARING_RANGE for f in self.graph._added)
        if self.dim == 3 or "EDGE_SE2" in source or not (shared or has_bearings):
            return "g2o"
        return "isam" if "ODOMETRY" in source else "toro"

    def lines(self) -> list[str]:
        edges = [line for factors in self.graph._added for line in self._edges(factors)]
        sensors = [join("PARAMS_SE3OFFSET", one, *offset) for offset, one in self.sensors.items()]
        vertices = [line for table in self.tables for line in self._vertices(table)]
        hints = getattr(self.graph._source, "hints", []) if self.dialect == "toro" else []
        fixed = [table.ids[index] for table in self.tables for index in sorted(table.fixed)]
        ending = [join("EQUIV", *pair) for pair in hints] + [join("FIX", one) for one in fixed]
        return sensors + vertices + edges + ending

    def _vertices(self, table: Table) -> list[str]:
        tag = self.tags[0 if table.kind.is_pose else 1]
        numbers = _numbers(self.values[Variables(table, np.arange(len(table.ids)))]).tolist()
        return [join(tag, one, *row) for one, row in zip(table.ids, numbers, strict=True)]

    def _edges(self, factors: Factors) -> list[str]:
        count, data = factors._trusted.size, factors._data
        ids = [variables.ids for variables in factors.variables]

        def rows(tensor: Tensor) -> Tensor:
            return tensor.detach().cpu().double().expand(count, -1)

        if factors._hard:
            raise GraphError("no record holds a hard constraint")
        if factors._model == geometry.BEARING_RANGE:
            tag, measured = "BR", [data[name].reshape(-1, 1) for name in ("bearing", "distance")]  # type: ignore[union-attr]
        elif factors._model in (geometry.BETWEEN, geometry.LANDMARK):
            tag = self.tags[2 if factors._model == geometry.BETWEEN else 3]
            measured = [_numbers(data["measured"])]
        else:
            raise GraphError(
                f"no record holds a {factors._model.name} factor; "
                "write_tum and write_kitti save the trajectory alone"
            )
        if tag == "EDGE_SE3_TRACKXYZ":
            offsets = rows(_numbers(data.get("sensor", Pose.identity(3)))).tolist()
            ids.append([self.sensors.setdefault(tuple(x), len(self.sensors)) for x in offsets])
        elif "sensor" in data:
            raise GraphError("no 2-D record holds a landmark's sensor offset")
        numbers = torch.cat([*map(rows, measured), rows(_noise_numbers(factors, tag))], 1).tolist()
        return [join(tag, *own, *row) for *own, row in zip(*ids, numbers, strict=True)]


def _numbers(value: Pose | Tensor) -> Tensor:
    value = value.detach().to("cpu", torch.float64)
    if not isinstance(value, Pose):
        return value
    return torch.cat([value.t, value.phi if value.dim == 2 else value.quaternion_xyzw()], -1)


def _noise_numbers(factors: Factors, tag: str) -> Tensor:
    record, size = RECORDS[tag], factors._size
    assert size is not None
    form, value = factors._noise or ("sigmas", torch.ones(size))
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
