"""COLMAP's binary files: a count and then the records, with no padding and the low byte first."""

import os
import struct
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...errors import FileFormatError, GraphError
from .reconstruction import (
    CAMERA_MODELS,
    KEYPOINT,
    MAX_BYTES,
    POINT,
    SENSOR_KINDS,
    TRACK_ELEMENT,
    Camera,
    Frame,
    Image,
    Place,
    Points,
    Rig,
    Sensor,
)

_COUNT, _SHORT_COUNT, _FLAG = struct.Struct("<Q"), struct.Struct("<I"), struct.Struct("<?")
_POSE, _SENSOR, _DATUM = struct.Struct("<7d"), struct.Struct("<iI"), struct.Struct("<iIQ")
_CAMERA, _RIG = struct.Struct("<IiQQ"), struct.Struct("<II")
_FRAME, _IMAGE = struct.Struct("<II7d"), struct.Struct("<I7dI")
_MODEL_NAMES = {model.number: name for name, model in CAMERA_MODELS.items()}


def read(part: str, path: Path) -> tuple[Any, Place]:
    if os.path.getsize(path) > MAX_BYTES:
        raise FileFormatError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")
    with open(path, "rb") as file:
        cursor = _Cursor(path, file.read(os.path.getsize(path)))
    if part == "points3D":
        found: Any = _read_points(cursor)
    else:
        read_one, least = _READERS[part]
        found = [read_one(cursor) for _ in range(cursor.count(_COUNT, least, part))]
    if cursor.at < len(cursor.data):
        cursor.refuse(f"there are {len(cursor.data) - cursor.at:,} bytes after the last record")
    return found, Place(str(path))


def encoded(part: str, records: Any) -> bytes:
    if part == "points3D":
        return _encoded_points(records)
    pieces = (piece for record in records for piece in _WRITERS[part](record))
    return b"".join([_COUNT.pack(len(records)), *pieces])


class _Cursor:
    def __init__(self, path: Path, data: bytes) -> None:
        self.path, self.data, self.at = path, data, 0

    def refuse(self, problem: str) -> NoReturn:
        raise FileFormatError(f"{self.path}: at byte {self.at:,}, {problem}")

    def take(self, layout: struct.Struct) -> tuple[Any, ...]:
        if self.at + layout.size > len(self.data):
            self.refuse("the file ends inside a record; is it cut short?")
        self.at += layout.size
        return layout.unpack_from(self.data, self.at - layout.size)

    def count(self, layout: struct.Struct, least: int, what: str) -> int:
        """A count of things that take at `least` so many bytes each."""
        (count,) = self.take(layout)
        if count * least > (left := len(self.data) - self.at):
            self.refuse(
                f"{count:,} {what} are promised, and only {left:,} bytes are left; is it cut short?"
            )
        return count

    def sensor(self, layout: struct.Struct) -> Any:
        found = self.take(layout)
        if found[0] not in SENSOR_KINDS:
            self.refuse(f"{found[0]} is no kind of sensor")
        return found


def _read_camera(cursor: _Cursor) -> Camera:
    one, number, width, height = cursor.take(_CAMERA)
    if number not in _MODEL_NAMES:
        cursor.refuse(f"camera {one} has the unknown model number {number}")
    name = _MODEL_NAMES[number]
    return Camera(
        one, name, width, height, cursor.take(struct.Struct(f"<{CAMERA_MODELS[name].size}d"))
    )


def _read_rig(cursor: _Cursor) -> Rig:
    (one,), sensors = cursor.take(_SHORT_COUNT), list[Sensor]()
    for _ in range(cursor.count(_SHORT_COUNT, _SENSOR.size, "sensors")):
        kind, sensor = cursor.sensor(_SENSOR)
        has_pose = sensors and cursor.take(_FLAG)[0]
        sensors.append(Sensor(kind, sensor, cursor.take(_POSE) if has_pose else None))
    return Rig(one, sensors)


def _read_frame(cursor: _Cursor) -> Frame:
    one, rig, *pose = cursor.take(_FRAME)
    count = cursor.count(_SHORT_COUNT, _DATUM.size, "images")
    return Frame(one, rig, pose, [cursor.sensor(_DATUM) for _ in range(count)])


def _read_image(cursor: _Cursor) -> Image:
    one, *pose, camera = cursor.take(_IMAGE)
    if (end := cursor.data.find(b"\0", cursor.at)) < 0:
        cursor.refuse(f"the name of image {one} has no end; is it cut short?")
    name, cursor.at = cursor.data[cursor.at : end].decode(errors="surrogateescape"), end + 1
    count = cursor.count(_COUNT, KEYPOINT.itemsize, "keypoints")
    keypoints = np.frombuffer(cursor.data, KEYPOINT, count, cursor.at)
    cursor.at += keypoints.nbytes
    return Image(one, pose, camera, name, keypoints)


def _read_points(cursor: _Cursor) -> Points:
    """Only the lengths are read one by one, as each tells where the next point starts."""
    count, data, lengths = cursor.count(_COUNT, POINT.itemsize, "points"), cursor.data, array("Q")
    at, head, element = (
        cursor.at + POINT.itemsize - _COUNT.size,
        POINT.itemsize,
        TRACK_ELEMENT.itemsize,
    )
    unpack, append = _COUNT.unpack_from, lengths.append
    try:
        for _ in range(count):
            (length,) = unpack(data, at)
            append(length)
            at += head + element * length
    except (struct.error, OverflowError):
        pass
    end = at - head + _COUNT.size
    if len(lengths) < count or end > len(data):
        cursor.at = len(data)
        cursor.refuse(f"the file ends inside its {count:,} points; is it cut short?")
    body, in_head = np.frombuffer(data, np.uint8)[cursor.at : end], _head_bytes(np.array(lengths))
    cursor.at = end
    return Points(body[in_head].view(POINT), body[~in_head].view(TRACK_ELEMENT))


def _encoded_points(points: Points) -> bytes:
    in_head = _head_bytes(points.heads["length"])
    body = np.empty(len(in_head), np.uint8)
    body[in_head], body[~in_head] = points.heads.view(np.uint8), points.tracks.view(np.uint8)
    return _COUNT.pack(len(points.heads)) + body.tobytes()


def _head_bytes(lengths: np.ndarray) -> np.ndarray:
    """For each byte of the points, whether it belongs to a `POINT` and not to a track."""
    runs = np.full((len(lengths), 2), POINT.itemsize)
    runs[:, 1] = lengths * TRACK_ELEMENT.itemsize
    return np.repeat(np.tile([True, False], len(lengths)), runs.ravel())


def _camera_pieces(camera: Camera) -> Iterator[bytes]:
    if camera.model not in CAMERA_MODELS:
        raise GraphError(
            f"a binary model has no number for the camera model {camera.model}; write to a new "
            "folder, which gets text"
        )
    yield _CAMERA.pack(camera.id, CAMERA_MODELS[camera.model].number, camera.width, camera.height)
    yield struct.pack(f"<{len(camera.parameters)}d", *camera.parameters)


def _rig_pieces(rig: Rig) -> Iterator[bytes]:
    yield _RIG.pack(rig.id, len(rig.sensors))
    for place, (kind, one, pose) in enumerate(rig.sensors):
        yield _SENSOR.pack(kind, one)
        if place:
            yield _FLAG.pack(bool(pose)) + (_POSE.pack(*pose) if pose else b"")


def _frame_pieces(frame: Frame) -> Iterator[bytes]:
    yield _FRAME.pack(frame.id, frame.rig, *frame.pose) + _SHORT_COUNT.pack(len(frame.data))
    yield from (_DATUM.pack(*datum) for datum in frame.data)


def _image_pieces(image: Image) -> Iterator[bytes]:
    yield _IMAGE.pack(image.id, *image.pose, image.camera)
    yield image.name.encode(errors="surrogateescape") + b"\0" + _COUNT.pack(len(image.keypoints))
    yield image.keypoints.tobytes()


# Each with the least bytes that a record takes.
_READERS: dict[str, tuple[Callable[[_Cursor], Any], int]] = {
    "cameras": (_read_camera, _CAMERA.size),
    "rigs": (_read_rig, _RIG.size),
    "frames": (_read_frame, _FRAME.size + _SHORT_COUNT.size),
    "images": (_read_image, _IMAGE.size + 1 + _COUNT.size),
}
_WRITERS: dict[str, Callable[[Any], Iterator[bytes]]] = {
    "cameras": _camera_pieces,
    "rigs": _rig_pieces,
    "frames": _frame_pieces,
    "images": _image_pieces,
}
