"""Structure-from-motion problems in the BAL and Bundler formats.

Both map the world to a camera that looks along -z with y up. A half turn about x, and a change of
sign in the pixel's y, give the convention of `reprojection`.
"""

import itertools
from array import array
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from ..errors import FileFormatError, GraphError, listed
from ..factors import camera
from ..graph import Graph, contents_of
from ..model.values import Values
from ..model.variables import Variables
from ..pose import Pose
from .files import MAX_MAGNITUDE, OUT_OF_RANGE, join
from .records import shown

_FLIP = torch.tensor([1.0, -1.0, -1.0], dtype=torch.float64)


class Source(NamedTuple):
    """The cameras' intrinsics and the count of points, and Bundler's colours and keys of views."""

    intrinsics: Variables
    points: int
    colours: np.ndarray | None
    keys: np.ndarray | None


class _Scene(NamedTuple):
    """`views` has a row (camera, point, x, y) for each observation."""

    to_camera: Pose
    intrinsics: np.ndarray
    points: np.ndarray
    views: np.ndarray
    colours: np.ndarray | None = None
    keys: np.ndarray | None = None


def is_header(fields: list[str]) -> bool:
    """Whether a file's first line counts cameras, points and, in BAL, observations."""
    return len(fields) in (2, 3) and all(field.isdecimal() for field in fields)


def read(lines: Iterable[str], path: str, is_bal: bool) -> Graph:
    numbers = _Numbers(lines, path)
    scene = _read_bal(numbers) if is_bal else _read_bundler(numbers)
    graph = Graph()
    flipped = _FLIP[:, None] * scene.to_camera.matrix()[:, :3]
    cameras = graph.add_poses(Pose.from_matrix(flipped).inverse(), name="camera")
    intrinsics = graph.add_vectors(torch.from_numpy(scene.intrinsics), name="intrinsics")
    points = graph.add_vectors(torch.from_numpy(scene.points), name="landmark")
    seer, seen = scene.views[:, :2].T.astype(np.int64)
    pixels = torch.from_numpy(scene.views[:, 2:]) * _FLIP[:2]
    graph.add(camera.reprojection(cameras[seer], points[seen], intrinsics[seer], pixels))

    for name, used, rows in (("cameras", seer, (cameras, intrinsics)), ("points", seen, (points,))):
        unused = np.setdiff1d(np.arange(len(rows[0])), used)
        if len(unused):
            for variables in rows:
                graph.fix(variables[unused])
            graph.notes.append(
                f"the {name} {listed(list(map(str, unused)))} have no observations, and stay put"
            )
    contents_of(graph).source = Source(intrinsics, len(points), scene.colours, scene.keys)
    return graph


def lines(graph: Graph, values: Values) -> list[str]:
    """A graph that `read` made, in the format that it came in."""
    contents, cameras, points = contents_of(graph), graph.poses, graph.landmarks
    source: Source = contents.source
    entry = contents.store.entries.get(0)
    if len(graph.factors) != 1 or not entry or entry.measurement.noise:
        raise GraphError(
            "BAL and Bundler files cannot hold the factors or noise added to this graph"
        )
    if max(cameras.ids) >= len(source.intrinsics) or max(points.ids) >= source.points:
        raise GraphError("BAL and Bundler files cannot hold the variables added to this graph")
    # These files number by position, so the gaps that removals have left close up.
    seer, seen = (
        np.searchsorted(every.ids, own[entry.kept].ids).tolist()
        for every, own in zip((cameras, points), graph.factors[0].variables, strict=False)
    )
    pixels = (entry.measurement.data["pixel"].tensor * _FLIP[:2])[entry.kept].tolist()
    to_camera = _FLIP[:, None] * values[cameras].inverse().matrix()[:, :3]
    intrinsics, positions = values[source.intrinsics[cameras.ids]], values[points].tolist()
    if source.colours is None or source.keys is None:
        pose = Pose.from_matrix(to_camera)
        parameters = torch.cat([pose.phi, pose.t, intrinsics], 1).tolist() + positions
        views = [join(*pair, *pixel) for *pair, pixel in zip(seer, seen, pixels, strict=True)]
        return [
            join(len(cameras), len(points), len(views)),
            *views,
            *map(str, itertools.chain(*parameters)),
        ]

    # Bundler marks a camera that it could not place by zeros throughout.
    rows = torch.cat([intrinsics[:, None], to_camera[..., :3], to_camera[:, None, :, 3]], 1)
    rows = rows * (intrinsics[:, :1, None] != 0) + 0.0
    text = ["# Bundle file v0.3", join(len(cameras), len(points))]
    text += [join(*row) for row in rows.flatten(0, 1).tolist()]
    tracks: list[list[str]] = [[] for _ in positions]
    for one, point, key, pixel in zip(
        seer, seen, source.keys[entry.kept].tolist(), pixels, strict=True
    ):
        tracks[point].append(join(one, int(key), *pixel))
    for position, colour, track in zip(
        positions, source.colours[points.ids].tolist(), tracks, strict=True
    ):
        text += [join(*position), join(*(f"{x:g}" for x in colour)), join(len(track), *track)]
    return text


class _Numbers:
    """All numbers of a file, which these formats may break into lines anywhere."""

    def __init__(self, lines: Iterable[str], path: str) -> None:
        self.path, self._lines, values, ends = path, array("q"), array("d"), array("q")
        for number, line in enumerate(lines, 1):
            fields = line.partition("#")[0].split()
            try:
                values.extend(map(float, fields))
            except ValueError:
                bad = fields[len(values) - (ends[-1] if ends else 0)]
                raise FileFormatError(f"{path}:{number}: {shown(bad)} is not a number") from None
            if fields:
                ends.append(len(values))
                self._lines.append(number)
        self.values, self._ends = np.array(values), np.array(ends)
        self.require(abs(self.values) <= MAX_MAGNITUDE, np.arange(len(values)), OUT_OF_RANGE)

    def refuse(self, position: int, problem: str) -> NoReturn:
        row = np.searchsorted(self._ends, min(position, len(self.values) - 1), side="right")
        raise FileFormatError(f"{self.path}:{self._lines[row]}: {problem}")

    def require(self, valid: np.ndarray, positions: np.ndarray, problem: str) -> None:
        if not valid.all():
            self.refuse(int(positions[valid.argmin()]), problem)

    def require_length(self, due: int, exact: bool, header: str) -> None:
        if len(self.values) < due:
            self.refuse(due, f"the file ends here, too soon for the {header} of its header")
        if exact and len(self.values) > due:
            self.refuse(due, f"there is more here than the {header} of the header")

    def indices(self, positions: np.ndarray, count: int, what: str) -> np.ndarray:
        found = self.values[positions]
        valid = (found >= 0) & (found < count) & (found == np.floor(found))
        self.require(valid, positions, f"a {what} index must be a whole number below {count}")
        return found


def _read_bal(numbers: _Numbers) -> _Scene:
    cameras, points, views = map(int, numbers.values[:3])
    header = f"{cameras:,} cameras, {points:,} points and {views:,} observations"
    numbers.require_length(3 + 4 * views + 9 * cameras + 3 * points, True, header)
    if not views:
        numbers.refuse(2, "the file has no observations")
    starts = 3 + 4 * np.arange(views)
    numbers.indices(starts, cameras, "camera")
    numbers.indices(starts + 1, points, "point")
    seen, parameters, positions = np.split(numbers.values[3:], [4 * views, 4 * views + 9 * cameras])
    phi, t, intrinsics = np.split(parameters.reshape(-1, 9), 3, 1)
    return _Scene(Pose(phi, t), intrinsics, positions.reshape(-1, 3), seen.reshape(-1, 4))


def _read_bundler(numbers: _Numbers) -> _Scene:
    values = numbers.values
    cameras, points = map(int, values[:2])
    header, at = f"{cameras:,} cameras and {points:,} points", 2 + 15 * cameras
    numbers.require_length(at + 7 * points, False, header)
    starts, counts = np.zeros(points, np.int64), np.zeros(points, np.int64)
    for point in range(points):
        numbers.require_length(at + 7, False, header)
        count = values[at + 6]
        if not 0 <= count < len(values) or count != int(count):
            numbers.refuse(at + 6, f"point {point} cannot have {count:g} views")
        starts[point], counts[point], at = at, count, at + 7 + 4 * int(count)
    numbers.require_length(at, True, header)
    if not counts.any():
        numbers.refuse(1, "the file has no observations")

    seen = np.repeat(np.arange(points), counts)
    view_starts = starts[seen] + 7 + 4 * (np.arange(len(seen)) - (np.cumsum(counts) - counts)[seen])
    seer = numbers.indices(view_starts, cameras, "camera")
    rows = values[2 : 2 + 15 * cameras].reshape(cameras, 5, 3)
    placed = rows[:, 0, 0] != 0
    numbers.require(
        placed[seer.astype(int)], view_starts, "this view is from a camera that is all zeros"
    )
    rotations = np.where(placed[:, None, None], rows[:, 1:4], np.eye(3))
    with np.errstate(all="ignore"):
        skew = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max((1, 2))
        proper = (skew < 1e-2) & (np.linalg.det(rotations) > 0)
    numbers.require(proper, 5 + 15 * np.arange(cameras), "this matrix is not a rotation")
    views = np.stack([seer, seen, values[view_starts + 2], values[view_starts + 3]], 1)
    per_point = values[starts[:, None] + np.arange(6)]
    to_camera = Pose.from_rotation_matrix(rotations, rows[:, 4])
    return _Scene(
        to_camera, rows[:, 0], per_point[:, :3], views, per_point[:, 3:], values[view_starts + 1]
    )
