"""COLMAP's text files: a line for each record, and a second for an image's keypoints."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...errors import FileFormatError, GraphError
from .. import files
from ..files import join
from ..records import shown
from .reconstruction import (
    CAMERA_MODELS,
    KEYPOINT,
    MAX_BYTES,
    NO_POINT,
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

_KINDS = {name: kind for kind, name in SENSOR_KINDS.items()}
_POSE = "QW QX QY QZ TX TY TZ"
_HEADERS = {
    "cameras": "CAMERA_ID MODEL WIDTH HEIGHT PARAMS...",
    "rigs": f"RIG_ID SENSORS REF_TYPE REF_ID (TYPE ID HAS_POSE [{_POSE}])...",
    "frames": f"FRAME_ID RIG_ID {_POSE} COUNT (SENSOR_TYPE SENSOR_ID DATA_ID)...",
    "images": f"IMAGE_ID {_POSE} CAMERA_ID NAME, and on the next line (X Y POINT3D_ID)...",
    "points3D": "POINT3D_ID X Y Z R G B ERROR (IMAGE_ID POINT2D_IDX)...",
}
_IMAGE_FIELDS = 10
_Lines = Iterable[tuple[int, str]]


def read(part: str, path: Path) -> tuple[Any, Place]:
    stripped = enumerate(map(str.strip, files.read_lines(path, MAX_BYTES)), 1)
    lines = ((number, line) for number, line in stripped if line and line[0] != "#")
    numbers = array("q")
    if part in ("points3D", "images"):
        found = (_read_images if part == "images" else _read_points)(path, lines, numbers)
        return found, Place(str(path), numbers)
    records = []
    for number, line in lines:
        fields = _Fields(path, number, line.partition("#")[0].split())
        records.append(_READERS[part](fields))
        numbers.append(number)
        if fields.left:
            fields.refuse(f"{shown(fields.word())} follows the end of the record")
    return records, Place(str(path), numbers)


def encoded(part: str, records: Any) -> bytes:
    lines = _point_lines(records) if part == "points3D" else map(_WRITERS[part], records)
    return files.encoded(itertools.chain([f"# {_HEADERS[part]}"], lines))


class _Fields:
    """Those of one line, taken from the left."""

    def __init__(self, path: Path, number: int, fields: list[str]) -> None:
        self._place, self._fields = f"{path}:{number}", fields[::-1]

    @property
    def left(self) -> int:
        return len(self._fields)

    def refuse(self, problem: str) -> NoReturn:
        raise FileFormatError(f"{self._place}: {problem}")

    def word(self) -> str:
        if not self._fields:
            self.refuse("the line ends inside a record; is it cut short?")
        return self._fields.pop()

    def integer(self, bits: int = 32, least: int = 0) -> int:
        text = self.word()
        try:
            if least <= (value := int(text)) < 2**bits:
                return value
        except ValueError:
            pass
        self._refuse_field(text, f"a whole number from {least} to {2**bits - 1}")

    def numbers(self, count: int) -> list[float]:
        found = []
        for text in (self.word() for _ in range(count)):
            try:
                found.append(float(text))
            except ValueError:
                self._refuse_field(text, "a number")
        return found

    def sensor(self) -> tuple[int, int]:
        if (kind := self.word()).upper() not in _KINDS:
            self._refuse_field(kind, "CAMERA or IMU")
        return _KINDS[kind.upper()], self.integer()

    def _refuse_field(self, text: str, due: str) -> NoReturn:
        hint = "; decimals take a point, and fields are separated by spaces or tabs"
        self.refuse(
            f"{shown(text)} stands where {due} is due{hint if set(text) & set(',;') else ''}"
        )


def _read_camera(fields: _Fields) -> Camera:
    one, name, width, height = (
        fields.integer(),
        fields.word(),
        fields.integer(64),
        fields.integer(64),
    )
    model = CAMERA_MODELS.get(name.upper())
    if model and fields.left != model.size:
        fields.refuse(f"camera {one} has {fields.left} parameters, and {name} takes {model.size}")
    return Camera(
        one, name.upper() if model else name, width, height, fields.numbers(fields.left or 1)
    )


def _read_rig(fields: _Fields) -> Rig:
    rig = Rig(fields.integer(), [])
    for place in range(fields.integer()):
        kind, one = fields.sensor()
        rig.sensors.append(
            Sensor(kind, one, fields.numbers(7) if place and fields.integer(1) else None)
        )
    return rig


def _read_frame(fields: _Fields) -> Frame:
    one, rig, pose = fields.integer(), fields.integer(), fields.numbers(7)
    return Frame(
        one, rig, pose, [(*fields.sensor(), fields.integer(64)) for _ in range(fields.integer())]
    )


def _read_images(path: Path, lines: _Lines, numbers: "array[int]") -> list[Image]:
    images, may_be_keypoints = list[Image](), False
    for number, line in lines:
        fields = line.split()
        # An image with no keypoints has a blank second line, which editors drop or add.
        if may_be_keypoints and not _starts_an_image(fields):
            images[-1] = images[-1]._replace(keypoints=_keypoints(path, number, fields))
            may_be_keypoints = False
            continue
        # A name may hold spaces.
        own = _Fields(path, number, line.split(None, _IMAGE_FIELDS - 1))
        head = own.integer(), own.numbers(7), own.integer(), own.word()
        images.append(Image(*head, np.zeros(0, KEYPOINT)))
        numbers.append(number)
        may_be_keypoints = True
    return images


def _starts_an_image(fields: list[str]) -> bool:
    are_triples = len(fields) % 3 == 0 and fields[-1].lstrip("-").isdecimal()
    return len(fields) >= _IMAGE_FIELDS and fields[0].isdecimal() and not are_triples


def _keypoints(path: Path, number: int, fields: list[str]) -> np.ndarray:
    keypoints = np.empty(len(fields) // 3, KEYPOINT)
    try:
        if len(fields) % 3:
            raise ValueError
        for axis in range(2):
            keypoints["pixel"][:, axis] = array("d", map(float, fields[axis::3]))
        keypoints["point"] = array(
            "Q", [NO_POINT if x == -1 else x for x in map(int, fields[2::3])]
        )
    except (ValueError, OverflowError):
        own = _Fields(path, number, fields)
        while True:
            own.numbers(2)
            own.integer(64, least=-1)
    return keypoints


def _read_points(path: Path, lines: _Lines, numbers: "array[int]") -> Points:
    ids, floats, colours, ends, tracks = array("Q"), array("d"), array("B"), array("q"), array("I")
    for number, line in lines:
        fields = (line.partition("#")[0] if "#" in line else line).split()
        try:
            one, x, y, z, red, green, blue, error, *track = fields
            ids.append(int(one))
            floats.extend((float(x), float(y), float(z), float(error)))
            colours.extend((int(red), int(green), int(blue)))
            tracks.extend(map(int, track))
            if len(track) % 2:
                raise ValueError
        except (ValueError, OverflowError):
            _refuse_point(_Fields(path, number, fields))
        ends.append(len(tracks) // 2)
        numbers.append(number)
    heads, by_point = np.empty(len(ids), POINT), np.array(floats).reshape(-1, 4)
    heads["id"], heads["position"], heads["error"] = ids, by_point[:, :3], by_point[:, 3]
    heads["colour"], heads["length"] = np.array(colours).reshape(-1, 3), np.diff(ends, prepend=0)
    return Points(heads, np.array(tracks, "<u4").view(TRACK_ELEMENT))


def _refuse_point(fields: _Fields) -> NoReturn:
    """Read a line again, field by field, up to its fault."""
    fields.integer(64)
    fields.numbers(3)
    for _ in range(3):
        fields.integer(8)
    fields.numbers(1)
    while True:
        fields.integer()


def _camera_line(camera: Camera) -> str:
    return join(*camera[:-1], *camera.parameters)


def _rig_line(rig: Rig) -> str:
    fields: list[object] = [rig.id, len(rig.sensors)]
    for place, (kind, one, pose) in enumerate(rig.sensors):
        fields += [SENSOR_KINDS[kind], one, *([int(bool(pose)), *(pose or ())] if place else ())]
    return join(*fields)


def _frame_line(frame: Frame) -> str:
    data = (join(SENSOR_KINDS[kind], sensor, one) for kind, sensor, one in frame.data)
    return join(frame.id, frame.rig, *frame.pose, len(frame.data), *data)


def _image_lines(image: Image) -> str:
    if image.name != image.name.strip() or len(image.name.splitlines()) != 1:
        raise GraphError(f"a text model cannot hold the name {image.name!r} of image {image.id}")
    xs, ys = image.keypoints["pixel"].T.tolist()
    points = (-1 if one == NO_POINT else one for one in image.keypoints["point"].tolist())
    keypoints = join(*itertools.chain.from_iterable(zip(xs, ys, points, strict=True)))
    return f"{join(image.id, *image.pose, image.camera, image.name)}\n{keypoints}"


def _point_lines(points: Points) -> Iterator[str]:
    elements = iter(points.tracks.view("<u4").tolist())
    columns = (points.heads[name].tolist() for name in POINT.names or ())
    for one, position, colour, error, length in zip(*columns, strict=True):
        yield join(one, *position, *colour, error, *itertools.islice(elements, 2 * length))


_READERS: dict[str, Callable[[_Fields], Any]] = {
    "cameras": _read_camera,
    "rigs": _read_rig,
    "frames": _read_frame,
}
_WRITERS: dict[str, Callable[[Any], str]] = {
    "cameras": _camera_line,
    "rigs": _rig_line,
    "frames": _frame_line,
    "images": _image_lines,
}
