"""The bundle adjustment of a COLMAP model, as a graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import FileFormatError, GraphError, listed
from ...factors.camera import reprojection
from ...factors.geometry import prior
from ...factors.lenses import LENSES
from ...graph import Graph, contents_of
from ...model.variables import Variables
from ...pose import Pose
from ..records import shown
from .reconstruction import CAMERA_MODELS
from .scene import Scene, as_poses

REFINABLE = ("focal-length", "principal-point", "distortion", "rig")
# As COLMAP's own adjuster.
REFINED = ("focal-length", "distortion", "rig")
Projection = Callable[[Tensor, Tensor], Tensor]

# The observations that it takes to determine a point, and a pose.
_LEAST_FOR_A_POINT, _LEAST_FOR_A_POSE = 2, 3
# Leaving out one thing can starve another, but only a contrived model goes on like that for long.
_MOST_ROUNDS = 20
# Far above what six printed digits lose.
_SAME_POSE = 1e-3
# Real lenses have coefficients of up to a few units, which this leaves free.
_DENOMINATOR_SIGMA = 10


class Source(NamedTuple):
    """A model, and the variables of its frames, mounts and points in the order of their rows.

    Attributes:
        suffix: that of its files.
        intrinsics: the rows of each set of like cameras, with their variables.
        observations: those of each `add`, by its number.
    """

    scene: Scene
    suffix: str
    frames: Variables
    mounts: Variables
    points: Variables
    intrinsics: list[tuple[np.ndarray, Variables]]
    observations: dict[int, np.ndarray]


def graph_of(
    scene: Scene, suffix: str, refine: Collection[str], own_models: Mapping[str, Projection]
) -> Graph:
    return _Builder(scene, refine, own_models).build(suffix)


class _Builder:
    def __init__(
        self, scene: Scene, refine: Collection[str], own_models: Mapping[str, Projection]
    ) -> None:
        self.scene, self.model, self.graph = scene, scene.model, Graph()
        self.refine, self.own_models = refine, own_models
        self.noun = "frame" if self.model.frames else "image"
        names = {camera.model for camera in self.model.cameras}
        for name in own_models.keys() - names:
            raise GraphError(
                f"camera_models has {name!r}, and the cameras are {listed(sorted(names))}"
            )
        for name in sorted(own_models.keys() & LENSES.keys() & CAMERA_MODELS.keys()):
            self.graph.notes.append(
                f"projected {name} by your function. A written model keeps that name, so COLMAP "
                "will use its own formula"
            )
        for row in np.unique(scene.camera_of).tolist():
            name = self.model.cameras[row].model
            if name not in own_models and (name not in LENSES or name not in CAMERA_MODELS):
                self.model.refuse(
                    "cameras",
                    row,
                    f"has the model {shown(name)}, which is not built in; in Python, "
                    f"read(..., camera_models={{{shown(name)}: function}}) takes its projection",
                )

    def build(self, suffix: str) -> Graph:
        scene, graph, heads = self.scene, self.graph, self.model.points.heads
        frame_poses, mount_poses = as_poses(scene.frames), as_poses(scene.mounts)
        image_poses = scene.image_poses(frame_poses, mount_poses)
        self._note_stale_images(image_poses)
        positions = np.ascontiguousarray(heads["position"])
        used = self._determined(self._in_front(image_poses, positions))
        if not len(used):
            raise FileFormatError(
                f"{self.model.places['points3D'].path}: the model has no observations to adjust, "
                "which takes points that two images have in front of them"
            )
        frames = self._add(graph.add_poses, frame_poses, [x.id for x in scene.frames], self.noun)
        mounts = self._add(
            graph.add_poses, mount_poses, [x.camera for x in scene.mounts], "rig sensor"
        )
        points = self._add(graph.add_vectors, torch.from_numpy(positions), heads["id"], "landmark")
        source = contents_of(graph).source = Source(scene, suffix, frames, mounts, points, [], {})

        image_of = scene.image_of[used]
        self.seen = np.bincount(image_of, minlength=len(self.model.images))
        like: dict[tuple[str, int], list[int]] = {}
        for row, camera in enumerate(self.model.cameras):
            like.setdefault((camera.model, len(camera.parameters)), []).append(row)
        for (name, _), rows in like.items():
            self._add_cameras(source, name, np.array(rows), used, image_of)

        self._hold(frames, self._counts(scene.frame_of, len(frames)) == 0, self.noun)
        self._hold(points, np.bincount(scene.point_of[used], minlength=len(points)) == 0, "point")
        self._hold_mounts(mounts)
        self._steady_denominators(source)
        return graph

    def _add(
        self, add: Callable[..., Variables], guess: Any, ids: Sequence[int] | np.ndarray, name: str
    ) -> Variables:
        """They are added in the order of their ids, and returned in that of their rows."""
        order = np.argsort(ids, kind="stable")
        return add(guess[order], ids=np.asarray(ids)[order], name=name)[
            np.argsort(order, kind="stable")
        ]

    def _note_stale_images(self, image_poses: Pose) -> None:
        """A tool that knows no rigs may have changed the poses in the images' file alone."""
        apart = (as_poses(self.model.images) - image_poses).vector().abs().amax(1)
        stale = np.flatnonzero(apart > _SAME_POSE * (1 + image_poses.t.abs().amax(1)))
        if len(stale):
            names = listed([f"image {self.model.images[row].id}" for row in stale])
            self.graph.notes.append(
                f"took from its frame, as COLMAP does, the differing pose of {names}"
            )

    def _in_front(self, image_poses: Pose, positions: np.ndarray) -> np.ndarray:
        """The observations that are left once those behind their camera are out, as in COLMAP."""
        scene = self.scene
        forward = image_poses.rotation_matrix()[..., 2].numpy()
        depth = np.einsum(
            "ij,ij->i", forward.take(scene.image_of, 0), positions.take(scene.point_of, 0)
        )
        depth -= (forward * image_poses.t.numpy()).sum(1)[scene.image_of]
        all_round = np.array([x.model == "EQUIRECTANGULAR" for x in self.model.cameras], bool)
        in_front = np.flatnonzero((depth > 0) | all_round[scene.camera_of][scene.image_of])
        if behind := len(depth) - len(in_front):
            self.graph.notes.append(
                f"left out of the cost {behind:,} observations that are behind their camera"
            )
        return in_front

    def _determined(self, used: np.ndarray) -> np.ndarray:
        """Without those of a point or a frame that has too few. Any values would fit them."""
        scene, before = self.scene, len(used)
        for _ in range(_MOST_ROUNDS):
            ends = scene.point_of[used], scene.frame_of[scene.image_of[used]]
            enough = np.ones(len(used), bool)
            for rows, least in zip(ends, (_LEAST_FOR_A_POINT, _LEAST_FOR_A_POSE), strict=True):
                enough &= (np.bincount(rows) >= least)[rows]
            if enough.all():
                break
            used = used[enough]
        if len(used) < before:
            self.graph.notes.append(
                f"left out of the cost {before - len(used):,} observations of points with fewer than "
                f"{_LEAST_FOR_A_POINT}, or of {self.noun}s with fewer than {_LEAST_FOR_A_POSE}"
            )
        return used

    def _add_cameras(
        self, source: Source, name: str, rows: np.ndarray, used: np.ndarray, image_of: np.ndarray
    ) -> None:
        """The intrinsics of like cameras, and a factor for each of their observations."""
        scene, graph, cameras = self.scene, self.graph, [self.model.cameras[row] for row in rows]
        guess = torch.tensor([x.parameters for x in cameras], dtype=torch.float64)
        intrinsics = self._add(graph.add_vectors, guess, [x.id for x in cameras], "intrinsics")
        source.intrinsics.append((rows, intrinsics))
        place = np.full(len(self.model.cameras), -1)
        place[rows] = np.arange(len(rows))
        place_of = place[scene.camera_of]
        for is_mounted in (False, True):
            chosen = (place_of >= 0) & ((scene.mount_of >= 0) == is_mounted) & (self.seen > 0)
            if not chosen.any():
                continue
            own = used[chosen[image_of]]
            images = scene.image_of[own]
            factors = reprojection(
                source.frames[scene.frame_of][images],
                source.points[scene.point_of[own]],
                intrinsics[place_of][images],
                torch.from_numpy(scene.pixels.take(own, 0)),
                model=self.own_models.get(name, name),
                sensor=source.mounts[scene.mount_of][images] if is_mounted else None,
            )
            source.observations[contents_of(graph).store.number_of(graph.add(factors))] = own

        size = guess.shape[1]
        if held := [k for k, kind in enumerate(_kinds(name, size)) if kind not in self.refine]:
            graph.fix(intrinsics, entries=held)
        # The residuals that are left once the images' own poses have had theirs.
        spare = 2 * (self.seen - _LEAST_FOR_A_POSE).clip(min=0)
        left = np.bincount(scene.camera_of, spare, len(self.model.cameras))[rows]
        self._hold(intrinsics, left < size - len(held), "camera")
        if (idle := self._counts(scene.camera_of, len(self.model.cameras))[rows] == 0).any():
            graph.fix(intrinsics[idle])

    def _steady_denominators(self, source: Source) -> None:
        """FULL_OPENCV divides one polynomial by another, and a common factor of the two cancels.

        Left alone, both grow without end to fit the noise with a pole, and no solve converges.
        """
        name = "FULL_OPENCV"
        if "distortion" not in self.refine or name in self.own_models:
            return
        is_below = [x in ("k4", "k5", "k6") for x in LENSES[name].parameters]
        information = torch.diag(torch.tensor(is_below).double()) / _DENOMINATOR_SIGMA**2
        for rows, intrinsics in source.intrinsics:
            if self.model.cameras[rows[0]].model == name:
                given = [self.model.cameras[row].parameters for row in rows]
                self.graph.add(prior(intrinsics, given), information=information, trusted=True)
                self.graph.notes.append(
                    f"gave k4, k5 and k6 of {name} a prior of sigma {_DENOMINATOR_SIGMA}, as they "
                    "can otherwise cancel k1, k2 and k3 and grow without end"
                )

    def _hold_mounts(self, mounts: Variables) -> None:
        scene = self.scene
        if "rig" not in self.refine:
            self.graph.fix(mounts)
            return
        # Where a rig's reference sees nothing, nothing tells its frames from its mounts.
        by_reference = scene.frame_of[(scene.mount_of < 0) & (self.seen > 0)].tolist()
        anchored = {scene.frames[row].rig for row in by_reference}
        adrift = np.array([scene.rigs[x.rig].id not in anchored for x in scene.mounts], bool)
        few = self._counts(scene.mount_of + 1, len(mounts) + 1)[1:] < _LEAST_FOR_A_POSE
        self._hold(mounts, adrift | few, "rig sensor")

    def _counts(self, row_of_image: np.ndarray, rows: int) -> np.ndarray:
        """The observations in the cost, for each of the things that images belong to."""
        return np.bincount(row_of_image, self.seen, rows)

    def _hold(self, variables: Variables, which: np.ndarray, noun: str) -> None:
        if which.any():
            self.graph.fix(variables[which])
            names = listed([f"{noun} {one}" for one in variables[which].ids])
            self.graph.notes.append(f"fixed, as too few observations determine them: {names}")


def _kinds(name: str, size: int) -> list[str | None]:
    """Which of `REFINABLE` each parameter is. All of a model that COLMAP lacks count as distortion."""
    if name not in CAMERA_MODELS:
        return ["distortion"] * size
    focals = CAMERA_MODELS[name].focals
    if not focals:
        # They are the image's size.
        return [None] * size
    return [
        *["focal-length"] * focals,
        *["principal-point"] * 2,
        *["distortion"] * (size - focals - 2),
    ]
