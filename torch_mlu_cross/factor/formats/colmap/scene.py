"""A COLMAP model with its ids looked up, and its five files checked against each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...pose import Pose
from ..files import MAX_MAGNITUDE, OUT_OF_RANGE
from ..record_values import NORM_SLACK
from .reconstruction import CAMERA, NO_POINT, Frame, Reconstruction, Rig, Sensor


class Mount(NamedTuple):
    """A camera of a rig other than its reference, by the row of the rig and the place in it."""

    rig: int
    place: int
    camera: int
    pose: Sequence[float]


class Scene:
    """Everything is known by its row in its file. An observation is an element of a track.

    Attributes:
        rigs, frames: the model's or, if it has none, a rig for each camera and a frame for each
            image, with the same ids, as COLMAP makes them.
        camera_of, frame_of, mount_of: for each image. A rig's reference has the mount -1.
        image_of, point_of, keypoint_of: for each observation. The keypoint counts within its image.
        pixels: (observations, 2).
    """

    def __init__(self, model: Reconstruction) -> None:
        self.model = model
        rows = {part: _rows_by_id(model, part) for part in ("cameras", "images", "rigs", "frames")}
        _check_numbers(model)
        for row, image in enumerate(model.images):
            if image.camera not in rows["cameras"]:
                model.refuse("images", row, f"names the camera {image.camera}, which is not there")
        self.camera_of = np.array([rows["cameras"][x.camera] for x in model.images], np.int64)
        self.rigs, self.frames = model.rigs, model.frames
        if not (model.rigs or model.frames):
            self.rigs = [Rig(x.id, [Sensor(CAMERA, x.id, None)]) for x in model.cameras]
            self.frames = [
                Frame(x.id, x.camera, x.pose, [(CAMERA, x.camera, x.id)]) for x in model.images
            ]
        self._place_images()
        self._follow_tracks()

    def image_poses(self, frames: Pose, mounts: Pose) -> Pose:
        """From those of the `frames` in the world, and of the `mounts` in their rigs."""
        with_reference = Pose(
            *(torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (mounts.phi, mounts.t))
        )
        return frames[self.frame_of] + with_reference[self.mount_of]

    def _place_images(self) -> None:
        model, self.mounts = self.model, list[Mount]()
        # By the ids of the rig and the camera. None is a camera whose place is not known.
        mount_of: dict[tuple[int, int], int | None] = {}
        mounted = set[int]()
        for row, rig in enumerate(self.rigs):
            for place, (kind, camera, pose) in enumerate(rig.sensors):
                if kind != CAMERA:
                    continue
                if (rig.id, camera) in mount_of or (pose and camera in mounted):
                    model.refuse("rigs", row, f"mounts the camera {camera} a second time")
                mount_of[rig.id, camera] = len(self.mounts) if pose else None if place else -1
                if pose:
                    mounted.add(camera)
                    self.mounts.append(Mount(row, place, camera, pose))

        rig_ids, frame_of = {rig.id for rig in self.rigs}, dict[int, int]()
        for row, frame in enumerate(self.frames):
            if frame.rig not in rig_ids:
                model.refuse("frames", row, f"names the rig {frame.rig}, which is not there")
            for kind, _, image in frame.data:
                if kind == CAMERA and frame_of.setdefault(image, row) != row:
                    model.refuse("frames", row, f"has the image {image}, as another frame does")

        self.frame_of, self.mount_of = np.zeros((2, len(model.images)), np.int64)
        for row, (one, _, camera, *_) in enumerate(model.images):
            if one not in frame_of:
                model.refuse(
                    "images", row, "is in no frame; are the rigs and frames another model's?"
                )
            rig_id = self.frames[frame_of[one]].rig
            if (mount := mount_of.get((rig_id, camera))) is None:
                model.refuse(
                    "images", row, f"has the camera {camera}, which has no pose in rig {rig_id}"
                )
            self.frame_of[row], self.mount_of[row] = frame_of[one], mount

    def _follow_tracks(self) -> None:
        """COLMAP stores each observation twice: in its point's track, and at its image's keypoint."""
        model, (heads, tracks) = self.model, self.model.points
        self.point_of = np.repeat(np.arange(len(heads)), heads["length"].astype(np.int64))
        self.keypoint_of = tracks["keypoint"]
        self.image_of = _rows_of(np.array([x.id for x in model.images], np.int64), tracks["image"])

        def require(valid: np.ndarray, problem: str) -> None:
            if not valid.all():
                image, keypoint = tracks[valid.argmin()]
                row = int(self.point_of[valid.argmin()])
                model.refuse(
                    "points3D", row, f"names keypoint {keypoint} of image {image}, {problem}"
                )

        require(self.image_of >= 0, "and that image is not there")
        # Most keypoints of a real model have no point, so only the others are gathered.
        matched = [np.flatnonzero(x.keypoints["point"] != NO_POINT) for x in model.images]
        counts = np.array([len(x.keypoints) for x in model.images], np.int64)
        require(self.keypoint_of < counts[self.image_of], "which has fewer keypoints")
        starts, pairs = np.cumsum(counts) - counts, list(zip(model.images, matched, strict=True))
        flat = _joined([start + own for start, own in zip(starts, matched, strict=True)], np.int64)
        row_of = np.full(counts.sum(), -1, np.int64 if len(flat) >> 31 else np.int32)
        row_of[flat] = np.arange(len(flat))
        rows = row_of[starts[self.image_of] + self.keypoint_of]
        require(rows >= 0, "which has no point")
        points = _joined([x.keypoints["point"][own] for x, own in pairs], np.uint64)
        require(points[rows] == heads["id"][self.point_of], "which has another point")
        named = np.bincount(rows, minlength=len(flat))
        if named.max(initial=0) > 1:
            require(named[rows] == 1, "twice")
        if not named.all():
            at = named.argmin()
            row = int(np.searchsorted(starts, flat[at], "right")) - 1
            fault = "whose track lacks it" if points[at] in heads["id"] else "which is not there"
            model.refuse(
                "images",
                row,
                f"has at keypoint {flat[at] - starts[row]} the point {points[at]}, {fault}",
            )
        pixels = [np.zeros((0, 2)), *(x.keypoints["pixel"].take(own, 0) for x, own in pairs)]
        self.pixels = np.concatenate(pixels).take(rows, 0)
        if not abs(self.pixels).max(initial=0) <= MAX_MAGNITUDE:
            require((abs(self.pixels) <= MAX_MAGNITUDE).all(1), f"which has {OUT_OF_RANGE}")


def as_poses(records: Sequence[Any]) -> Pose:
    """The inverse of each record's `pose`, which maps its own frame outward as a `Pose` does."""
    numbers = _pose_numbers([record.pose for record in records])
    return Pose.from_quaternion_wxyz(numbers[:, :4], numbers[:, 4:]).inverse()


def as_numbers(poses: Pose) -> np.ndarray:
    """(n, 7), as COLMAP has these poses."""
    inverse = poses.inverse()
    return torch.cat([inverse.quaternion_wxyz(), inverse.t], 1).numpy()


def _pose_numbers(poses: Sequence[Sequence[float]]) -> np.ndarray:
    return np.array(poses, np.float64).reshape(-1, 7)


def _joined(arrays: list[np.ndarray], dtype: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays])


def _rows_by_id(model: Reconstruction, part: str) -> dict[int, int]:
    rows: dict[int, int] = {}
    for row, record in enumerate(model.records(part)):
        if rows.setdefault(record.id, row) != row:
            model.refuse(part, row, "is there twice")
    return rows


def _rows_of(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The row of each wanted id, or -1."""
    most = int(max(ids.max(initial=0), wanted.max(initial=0)))
    # A table is ten times as fast as a search, where the ids are dense enough for one.
    if most <= len(wanted):
        table = np.full(most + 1, -1)
        table[ids] = np.arange(len(ids))
        return table[wanted]
    order = np.append(np.argsort(ids), -1)
    rows = order[np.searchsorted(ids[order[:-1]], wanted)]
    return np.where(np.append(ids, -1)[rows] == wanted, rows, -1)


def _check_numbers(model: Reconstruction) -> None:
    for row, camera in enumerate(model.cameras):
        if not all(abs(x) <= MAX_MAGNITUDE for x in camera.parameters):
            model.refuse("cameras", row, f"has {OUT_OF_RANGE}")
    posed = {
        "images": list(enumerate(x.pose for x in model.images)),
        "frames": list(enumerate(x.pose for x in model.frames)),
        "rigs": [
            (row, x.pose) for row, rig in enumerate(model.rigs) for x in rig.sensors if x.pose
        ],
    }
    for part, pairs in posed.items():
        numbers = _pose_numbers([pose for _, pose in pairs])
        for row in np.flatnonzero(~(abs(numbers) <= MAX_MAGNITUDE).all(1)).tolist():
            model.refuse(part, pairs[row][0], f"has {OUT_OF_RANGE}")
        lengths = np.linalg.norm(numbers[:, :4], axis=1)
        for row in np.flatnonzero(abs(lengths - 1) >= NORM_SLACK).tolist():
            model.refuse(part, pairs[row][0], "has a quaternion whose length is not 1")
    heads = model.points.heads
    model.require(
        "points3D", (abs(heads["position"]) <= MAX_MAGNITUDE).all(1), f"has {OUT_OF_RANGE}"
    )
    is_first = np.zeros(len(heads), bool)
    is_first[np.unique(heads["id"], return_index=True)[1]] = True
    model.require("points3D", is_first, "is there twice")
