"""Builds a graph from the records of a g2o, TORO or iSAM file."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import FileFormatError
from ..factors import geometry, sightings
from ..graph import Graph, contents_of
from ..manifolds.groups import pack
from ..model import noise
from ..model.variables import Variables
from ..pose import Pose, unpack
from . import chaining
from .records import Rows, parse

# A printed unit quaternion is off by its last digit. This much means the columns are wrong.
_NORM_SLACK = 0.05


class Source(NamedTuple):
    """The tags that a file had, and its `EQUIV` hints, which have no cost."""

    tags: frozenset[str]
    hints: list[tuple[int, int]]


def read(lines: list[str], path: str, repair: bool) -> Graph:
    return _Reader(parse(lines, path), path, repair).build()


class _Reader:
    def __init__(self, all_rows: list[Rows], path: str, repair: bool) -> None:
        self.all_rows, self.repair, self.graph = all_rows, repair, Graph()
        if not self._of("edge", "sighting"):
            raise FileFormatError(f"{path}: the file has no edges")
        first, *others = (rows for rows in all_rows if rows.record.dim)
        self.dim = first.record.dim
        for rows in others:
            if rows.record.dim != self.dim:
                rows.refuse(0, f"is {rows.record.dim}-D, but line {first.lines[0]} is {self.dim}-D")

        poses = [rows.ids(0) for rows in self._of("pose", "edge", "sighting")]
        poses += [rows.ids(1) for rows in self._of("edge")]
        landmarks = [rows.ids(0) for rows in self._of("landmark")]
        landmarks += [rows.ids(1) for rows in self._of("sighting")]
        # The place of each id among those of its role.
        self.places = {"pose": _places(poses), "landmark": _places(landmarks)}
        self._refuse_shared_ids()

    def build(self) -> Graph:
        edges = [(rows, self._ends(rows, "pose"), self._poses(rows)) for rows in self._of("edge")]
        for rows, (first, second), _ in edges:
            rows.require(first != second, "joins a pose to itself")
        seen = [(r, self._ends(r, "landmark"), self._sighting(r)) for r in self._of("sighting")]

        guess, known = self._vertices("pose", 3 * (self.dim - 1))
        if edges and not known.all():
            ends = np.concatenate([ends for _, ends, _ in edges], 1)
            guess = chaining.chain(guess, known, ends, torch.cat([pack(z) for *_, z in edges], 1))
        poses = self.graph.add_poses(unpack(guess), ids=self.places["pose"])
        variables = {"pose": poses}
        if self.places["landmark"]:
            variables["landmark"] = self._add_landmarks(guess, seen)

        for rows, (first, second), measured in edges:
            consecutive = [abs(i - j) == 1 for i, j in zip(rows.ids(0), rows.ids(1), strict=True)]
            # iSAM numbers its landmarks in among its poses, and calls what is odometry by name.
            trusted = np.array(consecutive) | (rows.tag == "ODOMETRY") & (abs(first - second) == 1)
            between = geometry.between(poses[first], poses[second], measured)
            self.graph.add(between, trusted=trusted, **self._noise(rows))
        for rows, (first, second), data in seen:
            make: Any = sightings.bearing_range if rows.tag == "BR" else sightings.landmark_position
            self.graph.add(
                make(poses[first], variables["landmark"][second], *data), **self._noise(rows)
            )
        self._fix(variables)

        hints = [pair for r in self._of("hint") for pair in zip(r.ids(0), r.ids(1), strict=True)]
        if hints:
            self.graph.notes.append(f"{len(hints)} EQUIV records are hints, and have no cost")
        contents_of(self.graph).source = Source(
            frozenset(rows.tag for rows in self.all_rows), hints
        )
        return self.graph

    def _of(self, *roles: str) -> list[Rows]:
        return [rows for rows in self.all_rows if rows.record.role in roles]

    def _index(self, rows: Rows, position: int, role: str) -> np.ndarray:
        return np.array(list(map(self.places[role].__getitem__, rows.ids(position))))

    def _ends(self, rows: Rows, second_role: str) -> np.ndarray:
        return np.stack([self._index(rows, 0, "pose"), self._index(rows, 1, second_role)])

    def _refuse_shared_ids(self) -> None:
        """g2o has one set of ids, so a landmark shares a pose's only if a vertex line says so."""
        declared = {one for rows in self._of("landmark") for one in rows.ids(0)}
        poses = self.places["pose"].keys() - declared
        for rows in self._of("sighting"):
            if rows.tag.startswith("EDGE"):
                clear = np.array([one not in poses for one in rows.ids(1)])
                rows.require(clear, "has a pose's id where a landmark's is due")

    def _poses(self, rows: Rows) -> Pose:
        numbers = torch.from_numpy(rows.numbers[:, : rows.record.numbers - rows.record.noise])
        t, rotation = numbers[:, : self.dim], numbers[:, self.dim :]
        if self.dim == 2:
            return Pose(rotation, t)
        if rotation.shape[1] == 4:
            unit = (rotation.norm(dim=1) - 1).abs() < _NORM_SLACK
            rows.require(unit.numpy(), "has a quaternion whose length is not 1")
            return Pose.from_quaternion_xyzw(rotation, t)
        roll, pitch, yaw = (Pose(turn, 0 * t) for turn in torch.diag_embed(rotation).unbind(1))
        return Pose((yaw + pitch + roll).phi, t)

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
            role, lambda r: self._poses(r).vector() if role == "pose" else r.numbers
        )
        values, known = (
            np.zeros((len(self.places[role]), size)),
            np.zeros(len(self.places[role]), bool),
        )
        if found:
            places = [self.places[role][one] for one in found]
            values[places], known[places] = [value for *_, value in found.values()], True
        return torch.from_numpy(values.T.copy()), known

    def _sighting(self, rows: Rows) -> list[Any]:
        numbers = torch.from_numpy(rows.numbers)
        if rows.tag == "BR":
            rows.require(rows.numbers[:, 1] >= 0, "has a negative range")
            return [numbers[:, 0], numbers[:, 1]]
        if self.dim == 2:
            return [numbers[:, :2]]
        sensors = self._distinct("sensor", lambda rows: self._poses(rows).vector())
        defined = np.array([one in sensors for one in rows.ids(2)])
        rows.require(defined, "names a PARAMS_SE3OFFSET that the file does not have")
        offsets = torch.tensor([sensors[one][2] for one in rows.ids(2)], dtype=torch.float64)
        return [numbers[:, :3], unpack(offsets.T)]

    def _add_landmarks(self, poses: Tensor, observations: list[Any]) -> Variables:
        guess, known = self._vertices("landmark", self.dim)
        for rows, (observer, seen), data in observations:
            firsts = np.unique(seen, return_index=True)[1]
            firsts = firsts[~known[seen[firsts]]]
            model = sightings.BEARING_RANGE if rows.tag == "BR" else sightings.LANDMARK
            own = [pack(x[firsts]) if isinstance(x, Pose) else x[firsts].t() for x in data]
            guess[:, seen[firsts]] = sightings.sighted_position(
                model, poses[:, observer[firsts]], *own
            )
            known[seen] = True
        return self.graph.add_vectors(guess.T, ids=self.places["landmark"], name="landmark")

    def _noise(self, rows: Rows) -> dict[str, Any]:
        record = rows.record
        if not record.noise:
            return {}
        numbers = rows.numbers[:, -record.noise :]
        if record.form == "sigmas":
            rows.require((numbers > 0).all(1), "has a sigma that is not positive")
            return {"sigmas": torch.from_numpy(numbers)}
        size = int(np.sqrt(2 * record.noise))
        # The matrix axes are first in memory, where the solver wants them.
        matrices, (down, across) = np.empty((size, size, len(numbers))), np.triu_indices(size)
        upper = numbers.T[list(record.order or range(record.noise))]
        matrices[down, across] = matrices[across, down] = upper
        invalid = noise.whitener(record.form, torch.from_numpy(matrices))[1].numpy()
        by_row = torch.from_numpy(matrices).permute(2, 0, 1)
        if record.form == "covariance":
            rows.require(~invalid, "has a covariance that is not positive definite")
        elif invalid.any():
            if rows.tag == "EDGE2" and invalid.all() and not numbers[:, 2].any():
                rows.refuse(
                    0,
                    "has its noise in the order xx xy xt yy yt tt, where TORO's is xx xy yy tt xt "
                    "yt. If it is information, rename the records EDGE_SE2; if covariance, ODOMETRY",
                )
            count = f"{invalid.sum():,} of the {len(invalid):,} {rows.tag} records"
            rows.require(
                ~invalid | self.repair,
                f"has an indefinite information matrix, so the cost has no minimum ({count} do); "
                "repair=True, or --repair on the command line, mends them",
            )
            by_row[invalid] = _repaired(by_row[invalid])
            self.graph.notes.append(f"repaired the indefinite information matrices of {count}")
        return {record.form: by_row}

    def _fix(self, variables: dict[str, Variables]) -> None:
        for rows in self._of("fix"):
            for row, one in enumerate(rows.flat_ids):
                roles = [role for role in variables if one in self.places[role]]
                if len(roles) != 1:
                    which = "is both a pose and a landmark" if roles else "no vertex or edge has"
                    rows.refuse(row, f"names {one}, which {which}")
                self.graph.fix(variables[roles[0]][self.places[roles[0]][one]])


def _places(ids: list[list[int]]) -> dict[int, int]:
    return {one: place for place, one in enumerate(sorted(set(itertools.chain(*ids))))}


def _repaired(matrices: Tensor) -> Tensor:
    """Keep the diagonal's sizes, which carry the units, and mend the correlations between them.

    Raising a negative eigenvalue only to zero would leave a direction unmeasured, so the
    eigenvalues of the correlation matrix are kept above a hundredth.
    """
    scale = matrices.diagonal(dim1=1, dim2=2).abs().sqrt()
    outer = scale[:, :, None] * scale[:, None]
    values, vectors = torch.linalg.eigh((matrices / outer).nan_to_num(0, 0, 0))
    mended = vectors * values.clamp(min=0.01)[:, None] @ vectors.mT
    spread = mended.diagonal(dim1=1, dim2=2).sqrt()
    return 0.5 * (mended + mended.mT) / (spread[:, :, None] * spread[:, None]) * outer
