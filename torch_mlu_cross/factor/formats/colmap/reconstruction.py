"""A COLMAP model as its files have it.

A pose is seven numbers, qw qx qy qz tx ty tz, and maps the world, or a rig, into the frame that it
belongs to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from ...errors import FileFormatError

# The file of each of these is its name and ".bin" or ".txt". Rigs and frames came with COLMAP 3.12.
PARTS = ("cameras", "images", "points3D")
RIG_PARTS = ("rigs", "frames")
MAX_BYTES = 16 << 30
SENSOR_KINDS = {-1: "INVALID", 0: "CAMERA", 1: "IMU"}
CAMERA = 0
NO_POINT = 2**64 - 1

# These are laid out as in the binary files.
KEYPOINT = np.dtype([("pixel", "<f8", 2), ("point", "<u8")])
POINT = np.dtype(
    [
        ("id", "<u8"),
        ("position", "<f8", 3),
        ("colour", "u1", 3),
        ("error", "<f8"),
        ("length", "<u8"),
    ]
)
TRACK_ELEMENT = np.dtype([("image", "<u4"), ("keypoint", "<u4")])


class CameraModel(NamedTuple):
    """The parameters are the focal lengths, the principal point if there are any, and the rest."""

    number: int
    focals: int
    size: int


CAMERA_MODELS = {
    "SIMPLE_PINHOLE": CameraModel(0, 1, 3),
    "PINHOLE": CameraModel(1, 2, 4),
    "SIMPLE_RADIAL": CameraModel(2, 1, 4),
    "RADIAL": CameraModel(3, 1, 5),
    "OPENCV": CameraModel(4, 2, 8),
    "OPENCV_FISHEYE": CameraModel(5, 2, 8),
    "FULL_OPENCV": CameraModel(6, 2, 12),
    "FOV": CameraModel(7, 2, 5),
    "SIMPLE_RADIAL_FISHEYE": CameraModel(8, 1, 4),
    "RADIAL_FISHEYE": CameraModel(9, 1, 5),
    "THIN_PRISM_FISHEYE": CameraModel(10, 2, 12),
    "RAD_TAN_THIN_PRISM_FISHEYE": CameraModel(11, 2, 16),
    "SIMPLE_DIVISION": CameraModel(12, 1, 4),
    "DIVISION": CameraModel(13, 2, 5),
    "SIMPLE_FISHEYE": CameraModel(14, 1, 3),
    "FISHEYE": CameraModel(15, 2, 4),
    "EUCM": CameraModel(16, 2, 6),
    "EQUIRECTANGULAR": CameraModel(17, 0, 2),
}


class Camera(NamedTuple):
    id: int
    model: str
    width: int
    height: int
    parameters: Sequence[float]


class Sensor(NamedTuple):
    """`pose` is None for a rig's reference, and for a sensor whose place is not known."""

    kind: int
    id: int
    pose: Sequence[float] | None


class Rig(NamedTuple):
    """Its first sensor is the reference, whose frame is the rig's."""

    id: int
    sensors: list[Sensor]


class Frame(NamedTuple):
    """A rig at one moment. `data` has a sensor's kind and id, and the id of the image that it took."""

    id: int
    rig: int
    pose: Sequence[float]
    data: list[tuple[int, int, int]]


class Image(NamedTuple):
    id: int
    pose: Sequence[float]
    camera: int
    name: str
    keypoints: np.ndarray


class Points(NamedTuple):
    """`tracks` has the elements of one point after another, as many as its length says."""

    heads: np.ndarray
    tracks: np.ndarray


class Place(NamedTuple):
    """A file and, if it is text, the line of each record."""

    path: str
    lines: Sequence[int] = ()


@dataclass
class Reconstruction:
    """With no rigs and no frames, each image has a pose of its own."""

    cameras: list[Camera]
    images: list[Image]
    points: Points
    rigs: list[Rig]
    frames: list[Frame]
    places: dict[str, Place]

    def records(self, part: str) -> Sequence[Camera | Image | Rig | Frame]:
        """Those of any part but the points."""
        return getattr(self, part)

    def refuse(self, part: str, row: int, problem: str) -> NoReturn:
        path, lines = self.places[part]
        if part == "points3D":
            subject = f"point {self.points.heads['id'][row]}"
        else:
            subject = f"{part[:-1]} {self.records(part)[row].id}"
        raise FileFormatError(f"{path}{f':{lines[row]}' if lines else ''}: {subject} {problem}")

    def require(self, part: str, valid: np.ndarray | np.bool_, problem: str) -> None:
        if not valid.all():
            self.refuse(part, int(valid.argmin()), problem)
