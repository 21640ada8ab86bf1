"""A COLMAP model with a graph's values in it, and all else as it was read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...errors import GraphError
from ...graph import Graph, contents_of
from ...model.values import Values
from ...model.variables import Variables, selection_of
from ...pose import Pose, unpack
from ..pixel_errors import pixel_errors
from .reconstruction import NO_POINT, Camera, Image, Points, Reconstruction, Rig
from .scene import as_numbers, as_poses
from .to_graph import Source

# A pose that has been inverted and back differs by a few roundings.
_UNCHANGED = 1e-14


def reconstruction_of(graph: Graph, values: Values) -> Reconstruction:
    """It always has rigs and frames. What was removed from the graph is gone from it."""
    return _Refined(graph, values).reconstruction()


class _Refined:
    def __init__(self, graph: Graph, values: Values) -> None:
        self.graph, self.values, self.contents = graph, values, contents_of(graph)
        self.source: Source = self.contents.source
        self.scene, self.model = self.source.scene, self.source.scene.model
        own = [self.source.frames, self.source.mounts, self.source.points]
        own += [variables for _, variables in self.source.intrinsics]
        if sum(map(len, self.contents.rosters.values())) > sum(self._present(x).sum() for x in own):
            raise GraphError(
                "a COLMAP model cannot hold the variables that were added to this graph; "
                "remove them after the solve"
            )

    def reconstruction(self) -> Reconstruction:
        scene, source = self.scene, self.source
        frame_poses = self._poses(source.frames, scene.frames)
        mount_poses = self._poses(source.mounts, scene.mounts)
        frames = _with_poses(scene.frames, frame_poses)
        images = _with_poses(self.model.images, scene.image_poses(frame_poses, mount_poses))
        rigs = [Rig(rig.id, list(rig.sensors)) for rig in scene.rigs]
        for rig, place, _, pose in _with_poses(scene.mounts, mount_poses):
            rigs[rig].sensors[place] = rigs[rig].sensors[place]._replace(pose=pose)
        cameras, heads = self._cameras(), self.model.points.heads.copy()
        heads["position"] = self._numbers(source.points, heads["position"])

        has_frame, has_point = self._present(source.frames), self._present(source.points)
        has_image = has_frame[scene.frame_of]
        kept, pixels = self._observations()
        kept &= has_point[scene.point_of] & has_image[scene.image_of]
        is_same = (
            (frames, rigs, cameras) == (scene.frames, scene.rigs, self.model.cameras)
            and np.array_equal(heads["position"], self.model.points.heads["position"])
            and np.array_equal(pixels, scene.pixels)
            and kept.all()
        )
        if not is_same:
            self._update_errors(heads)
        heads["length"] = np.bincount(scene.point_of[kept], minlength=len(heads))
        self._update_keypoints(images, kept, pixels)
        return replace(
            self.model,
            cameras=cameras,
            rigs=rigs,
            frames=[frames[row] for row in np.flatnonzero(has_frame)],
            images=[images[row] for row in np.flatnonzero(has_image)],
            points=Points(heads[has_point], self.model.points.tracks[kept]),
        )

    def _present(self, variables: Variables) -> np.ndarray:
        selection = selection_of(variables, "the variables")
        return self.contents.rosters[selection.table.space].has(selection)

    def _numbers(self, variables: Variables, old: np.ndarray) -> np.ndarray:
        """The values, and the `old` ones of what has been removed."""
        present, new = self._present(variables), old.copy()
        found = self.values[variables[present]]
        new[present] = (found.vector() if isinstance(found, Pose) else found).numpy()
        return new

    def _poses(self, variables: Variables, records: Sequence[Any]) -> Pose:
        return unpack(
            torch.from_numpy(self._numbers(variables, as_poses(records).vector().numpy()).T)
        )

    def _cameras(self) -> list[Camera]:
        cameras = list(self.model.cameras)
        for rows, variables in self.source.intrinsics:
            old = np.array([cameras[row].parameters for row in rows])
            new = self._numbers(variables, old)
            for at in np.flatnonzero((new != old).any(1)):
                cameras[rows[at]] = cameras[rows[at]]._replace(parameters=new[at].tolist())
        return cameras

    def _observations(self) -> tuple[np.ndarray, np.ndarray]:
        """Which are kept, and their pixels. Factors that were removed as a whole were replaced."""
        kept, pixels = np.ones(len(self.scene.pixels), bool), self.scene.pixels.copy()
        for number, own in self.source.observations.items():
            if entry := self.contents.store.entries.get(number):
                kept[own] = entry.kept
                pixels[own] = entry.measurement.data["pixel"].tensor.detach().cpu().numpy()
        return kept, pixels

    def _update_errors(self, heads: np.ndarray) -> None:
        """A point's error is the mean over its observations, in pixels."""
        (numbers, places), errors = pixel_errors(self.graph, self.values)
        totals, counts = np.zeros((2, len(heads)))
        for number, own in self.source.observations.items():
            points = self.scene.point_of[own[places[numbers == number]]]
            totals += np.bincount(points, errors[numbers == number], len(heads))
            counts += np.bincount(points, minlength=len(heads))
        heads["error"] = np.where(counts > 0, totals / counts.clip(min=1), heads["error"])

    def _update_keypoints(self, images: list[Image], kept: np.ndarray, pixels: np.ndarray) -> None:
        scene = self.scene
        changed = np.flatnonzero(~kept | (pixels != scene.pixels).any(1))
        changed = changed[np.argsort(scene.image_of[changed])]
        rows, firsts = np.unique(scene.image_of[changed], return_index=True)
        for row, own in zip(rows, np.split(changed, firsts)[1:], strict=True):
            keypoints = images[row].keypoints.copy()
            keypoints["pixel"][scene.keypoint_of[own]] = pixels[own]
            keypoints["point"][scene.keypoint_of[own[~kept[own]]]] = NO_POINT
            images[row] = images[row]._replace(keypoints=keypoints)


def _with_poses(records: Sequence[Any], poses: Pose) -> list[Any]:
    """A record whose pose has not moved keeps its very numbers."""
    old = as_poses(records)
    scale = 1 + old.t.abs().amax(1)
    moved = ((poses - old).vector().abs().amax(1) > _UNCHANGED * scale).tolist()
    return [
        record._replace(pose=new) if has_moved else record
        for record, has_moved, new in zip(records, moved, as_numbers(poses).tolist(), strict=True)
    ]
