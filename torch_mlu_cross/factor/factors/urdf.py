"""An arm from a URDF file. yourdfpy reads the robot, and trimesh its meshes."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from ..._extras import require
from ..errors import FileFormatError, GraphError
from ..pose import Pose
from .covering import covering

_LARGEST_FILE = 64 * 2**20
_MOST_SPHERES_PER_LINK = 64
_MOVING = ("revolute", "continuous", "prismatic")
_CHILDREN = {
    "robot": ("link", "joint"),
    "link": ("collision",),
    "collision": ("origin", "geometry"),
    "geometry": ("box", "cylinder", "sphere", "mesh"),
    "joint": ("parent", "child", "origin", "axis", "limit", "mimic"),
}
_SIZES = ("size", "radius", "length")
# How many numbers the attributes hold that are used here. yourdfpy would drop any extra ones.
_NUMBERS: dict[str, dict[str, tuple[int, ...]]] = {
    "origin": {"xyz": (3,), "rpy": (3,)},
    "axis": {"xyz": (3,)},
    "limit": dict.fromkeys(("lower", "upper", "velocity"), (1,)),
    "mimic": dict.fromkeys(("multiplier", "offset"), (1,)),
    "box": {"size": (3,)},
    "cylinder": {"radius": (1,), "length": (1,)},
    "sphere": {"radius": (1,)},
    "mesh": {"scale": (1, 3)},
}
# A link's triangles are cut until no edge is longer than this share of the link.
_LONGEST_EDGE = 1 / 32
_CYLINDER_SIDES = 24


class _Placed(NamedTuple):
    """A link with the arm's joints at zero: how many of those carry it, and its frame in the world."""

    carriers: int
    frame: np.ndarray


def arm_arguments(
    path: str | os.PathLike[str],
    tip: str | None,
    base: Pose | None,
    held: Mapping[str, float],
    packages: Mapping[str, str | os.PathLike[str]],
    spheres_per_link: int | None,
) -> dict[str, Any]:
    """Those of `Arm`, for those of `Arm.from_urdf`. With no `spheres_per_link` no shape is read."""
    if base is not None and not (isinstance(base, Pose) and base.t.shape == (3,)):
        raise GraphError(f"base must be one 3-D Pose, not {base!r}")
    if spheres_per_link not in (None, *range(1, _MOST_SPHERES_PER_LINK + 1)):
        raise GraphError(f"spheres_per_link must be from 1 to {_MOST_SPHERES_PER_LINK}")
    robot = _Robot(Path(path), with_shapes=spheres_per_link is not None)
    tip = robot.tip(tip)
    chain = robot.chain(tip, held)
    placed = robot.placed(
        chain, held, np.eye(4) if base is None else base.matrix().numpy(force=True)
    )
    frames = np.array([placed[link].frame for link in (*(joint.child for joint in chain), tip)])
    lower, upper, max_speed = zip(*map(robot.limits, chain), strict=True)
    arguments = {
        "axes": np.einsum("kij,kj->ki", frames[:-1, :3, :3], list(map(robot.axis, chain))),
        "links": np.diff(frames[:, :3, 3], axis=0),
        "base": frames[0, :3, 3],
        "prismatic": [joint.type == "prismatic" for joint in chain],
        **{"lower": lower, "upper": upper, "max_speed": max_speed},
        "tip_rotation": Pose.from_matrix(frames[-1]).phi,
        "joint_names": [joint.name for joint in chain],
        "link_names": [chain[0].parent, *(joint.child for joint in chain)],
    }
    if spheres_per_link is None:
        return arguments
    by_link = [
        robot.spheres(placed, number, packages, int(spheres_per_link))
        for number in range(len(chain) + 1)
    ]
    link, spheres = np.repeat(range(len(by_link)), list(map(len, by_link))), np.concatenate(by_link)
    if not link.any():
        raise FileFormatError(
            f"{path}: no link that moves has a <collision>; give radius= for round links instead"
        )
    centres = spheres[:, :3] - frames[np.maximum(link - 1, 0), :3, 3]
    return {**arguments, "spheres": (link, centres, spheres[:, 3])}


class _Robot:
    """A file's links and joints, which are known to make one tree."""

    def __init__(self, path: Path, with_shapes: bool) -> None:
        yourdfpy = require("yourdfpy", "urdf")
        with path.open("rb") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise FileFormatError(f"{path}: a URDF may have at most {_LARGEST_FILE >> 20} MiB")
        self._path, (text, self._lines) = path, _checked(path, text, with_shapes)
        try:
            robot = yourdfpy.URDF.load(io.BytesIO(text), build_scene_graph=False).robot
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise FileFormatError(
                f"{path}: an element or attribute is missing or malformed ({error!r})"
            ) from error
        self._links = {link.name: link for link in robot.links}
        self._joints = {joint.name: joint for joint in robot.joints}
        self._to_parent: dict[str, Any] = {}
        self._to_children: dict[str, list[Any]] = {name: [] for name in self._links}
        for joint in robot.joints:
            for link in {joint.parent, joint.child} - self._links.keys():
                raise self._error(joint, f"names the link {link!r}, which the file lacks")
            if joint.type not in (*_MOVING, "fixed", "floating", "planar"):
                raise self._error(joint, f"has the unknown type {joint.type!r}")
            if self._to_parent.setdefault(joint.child, joint) is not joint:
                raise self._error(joint, f"gives {joint.child!r} a second parent")
            self._to_children[joint.parent].append(joint)
        roots = [name for name in self._links if name not in self._to_parent]
        # Parents come before their children.
        self._order = roots[:1]
        for name in self._order:
            self._order += [joint.child for joint in self._to_children[name]]
        if not roots or len(self._order) < len(self._links):
            apart = ", ".join(sorted(self._links.keys() - set(self._order))[:8])
            raise FileFormatError(f"{path}: the links are not one tree; see {apart or '<robot>'}")

    def tip(self, wanted: str | None) -> str:
        ends = [name for name in self._order if not self._to_children[name]]
        if wanted in self._links or (wanted is None and len(ends) == 1):
            return wanted or ends[0]
        cause = "has several ends" if wanted is None else f"has no link {wanted!r}"
        raise GraphError(f"{self._path} {cause}; give tip= one of its links, such as {ends}")

    def chain(self, tip: str, held: Mapping[str, float]) -> list[Any]:
        """The joints that move the tip, from the root."""
        for name in held:
            if name not in self._joints or self._joints[name].type == "fixed":
                raise GraphError(f"held: {self._path} has no joint {name!r} that moves")
        chain, link = [], tip
        while joint := self._to_parent.get(link):
            link = joint.parent
            if joint.type == "fixed" or joint.name in held:
                continue
            if joint.type not in _MOVING or joint.mimic:
                kind = "mimics another" if joint.mimic else f"is {joint.type}"
                raise self._error(joint, f"{kind}; an arm can only keep it still, by held=")
            chain.append(joint)
        if not chain:
            raise GraphError(f"{self._path}: no joint moves the tip {tip!r}")
        return chain[::-1]

    def placed(
        self, chain: list[Any], held: Mapping[str, float], base: np.ndarray
    ) -> dict[str, _Placed]:
        moving, found = {joint.name for joint in chain}, {self._order[0]: _Placed(0, base)}
        for link in self._order[1:]:
            joint = self._to_parent[link]
            carriers, frame = found[joint.parent]
            frame = frame @ _origin(joint)
            if joint.name not in moving and (value := self._rest(joint, moving, held)):
                motion = [np.zeros(3), value * self.axis(joint)]
                motion = motion if joint.type == "prismatic" else motion[::-1]
                frame = frame @ Pose(*motion).matrix().numpy()
            found[link] = _Placed(carriers + (joint.name in moving), frame)
        return found

    def axis(self, joint: Any) -> np.ndarray:
        if not joint.axis.any():
            raise self._error(joint, "has an axis of zero")
        return joint.axis / np.linalg.norm(joint.axis)

    def limits(self, joint: Any) -> tuple[float, float, float]:
        """Its lower and upper position, and its speed. Exporters write a speed of 0 for none."""
        speed = (joint.limit and joint.limit.velocity) or math.inf
        if joint.type == "continuous":
            return -math.inf, math.inf, speed
        if joint.limit is None:
            raise self._error(joint, f"is {joint.type} and has no <limit>")
        lower, upper = joint.limit.lower or 0.0, joint.limit.upper or 0.0
        if lower > upper or speed < 0:
            raise self._error(joint, "has a lower limit above its upper, or a negative velocity")
        return lower, upper, speed

    def spheres(
        self, placed: Mapping[str, _Placed], number: int, packages: Mapping[str, Any], most: int
    ) -> np.ndarray:
        """(n, 4) in the world, for all that is fixed to one of the arm's links."""
        trimesh = require("trimesh", "urdf")
        spheres, meshes = [], []
        for name, (carriers, frame) in placed.items():
            for shape in self._links[name].collisions if carriers == number else ():
                pose, geometry = frame @ _origin(shape), shape.geometry
                if geometry.sphere:
                    spheres.append([*pose[:3, 3], geometry.sphere.radius])
                else:
                    meshes.append(self._mesh(name, geometry, packages).apply_transform(pose))
        if meshes:
            whole = trimesh.util.concatenate(meshes)
            longest = _LONGEST_EDGE * whole.scale
            corners, faces = trimesh.remesh.subdivide_to_size(whole.vertices, whole.faces, longest)
            spheres += covering(corners[faces], most).tolist()
        return np.reshape(spheres, (-1, 4))

    def _mesh(self, link: str, geometry: Any, packages: Mapping[str, Any]) -> Any:
        trimesh = require("trimesh", "urdf")
        if geometry.box:
            return trimesh.creation.box(geometry.box.size)
        if cylinder := geometry.cylinder:
            # A prism whose sides touch the cylinder from outside.
            radius = cylinder.radius / math.cos(math.pi / _CYLINDER_SIDES)
            return trimesh.creation.cylinder(radius, cylinder.length, _CYLINDER_SIDES)
        name, where = geometry.mesh.filename or "", self._where("link", link)
        file = next((x for x in self._places_of(name, packages) if x.is_file()), None)
        if file is None:
            raise FileFormatError(
                f"{where} needs the mesh {name!r}, which was not found; give packages="
                "{name: folder}, or radius= for round links instead"
            )
        try:
            scene = trimesh.load_scene(file, skip_materials=True)
            # Of the usual formats COLLADA alone states its unit.
            mesh = (scene.convert_units("meters") if scene.units else scene).to_mesh()
        except Exception as error:  # Each format's loader has errors of its own.
            raise FileFormatError(f"{where}: {file} cannot be read ({error!r})") from error
        if not len(mesh.faces) or not np.isfinite(mesh.vertices).all():
            raise FileFormatError(f"{where}: {file} has no triangles, or some that are not finite")
        scale = 1.0 if geometry.mesh.scale is None else geometry.mesh.scale
        return trimesh.Trimesh(mesh.vertices * scale, mesh.faces, process=False)

    def _places_of(self, name: str, packages: Mapping[str, Any]) -> list[Path]:
        """A ROS package is looked for by its name around the file, and then as a folder above it."""
        folder = self._path.absolute().parent
        scheme, _, rest = name.replace("\\", "/").rpartition("://")
        if scheme not in ("package", "model"):
            return [folder / rest] if scheme in ("", "file") else []
        package, _, inside = rest.partition("/")
        if package in packages:
            return [Path(packages[package], inside)]
        return [x / part for part in (rest, inside) for x in (folder, *folder.parents)]

    def _rest(self, joint: Any, moving: set[str], held: Mapping[str, float]) -> float:
        """The position of a joint that is not one of the arm's."""
        if joint.name in held:
            value = float(held[joint.name])
            lower, upper, _ = self.limits(joint) if joint.type in _MOVING else (0, 0, 0)
            if not lower <= value <= upper or math.isinf(value):
                raise GraphError(f"held: {joint.name} goes from {lower} to {upper}, not to {value}")
            return value
        if joint.type not in _MOVING:
            return 0.0
        if joint.mimic is None:
            return float(np.clip(0.0, *self.limits(joint)[:2]))
        leader = self._joints.get(joint.mimic.joint)
        if leader is None or leader.name in moving or (leader.mimic and leader.name not in held):
            raise self._error(joint, f"mimics {joint.mimic.joint!r}; give its position by held=")
        return joint.mimic.multiplier * self._rest(leader, moving, held) + joint.mimic.offset

    def _where(self, tag: str, name: str) -> str:
        return f"{self._path}, line {self._lines[tag, name]}: the {tag} {name!r}"

    def _error(self, joint: Any, cause: str) -> FileFormatError:
        return FileFormatError(f"{self._where('joint', joint.name)} {cause}")


def _origin(part: Any) -> np.ndarray:
    return np.eye(4) if part.origin is None else part.origin


def _checked(
    path: Path, text: bytes, with_shapes: bool
) -> tuple[bytes, dict[tuple[str, str], int]]:
    """The file with only what an arm needs, and the line of each link and joint.

    yourdfpy would read past what this refuses, and lose parts. It would stop at flaws in the rest.
    """
    parser, lines = expat.ParserCreate(), dict[tuple[str, str], int]()
    robot = ElementTree.Element("robot", name="arm")
    # The open elements, with None for those that are left out.
    inside: list[ElementTree.Element | None] = []

    def refuse(cause: str) -> None:
        raise FileFormatError(f"{path}, line {parser.CurrentLineNumber}: {cause}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        if not inside:
            if tag != "robot":
                refuse(f"a URDF starts with <robot>, not <{tag}>")
            return inside.append(robot)
        if tag.startswith("xacro:"):
            refuse(f"<{tag}> is a macro; expand the file with xacro first")
        parent = inside[-1]
        if parent is None or (tag == "collision" and not with_shapes):
            return inside.append(None)
        if tag not in _CHILDREN.get(parent.tag, ()):
            if parent.tag == "geometry":
                refuse(
                    f"<{tag}> is no shape of a URDF; those are {', '.join(_CHILDREN[parent.tag])}"
                )
            return inside.append(None)
        if parent is robot:
            if "name" not in attributes or (tag, attributes["name"]) in lines:
                refuse(f"each <{tag}> needs a name of its own")
            lines[tag, attributes["name"]] = parser.CurrentLineNumber
        for name, counts in _NUMBERS.get(tag, {}).items():
            if name in attributes and not _holds_numbers(attributes[name], counts):
                wanted = "a number" if counts == (1,) else "three numbers, parted by spaces"
                refuse(f"{name} of <{tag}> must be {wanted}, not {attributes[name]!r}")
            if name in _SIZES and min(map(float, attributes.get(name, "-1").split())) < 0:
                refuse(f"<{tag}> needs a {name} of 0 or more")
        plain = {name: value for name, value in attributes.items() if ":" not in name}
        return inside.append(ElementTree.SubElement(parent, tag, plain))

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: inside.pop()
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise FileFormatError(f"{path}, line {error.lineno}: not valid XML: {cause}") from None
    return ElementTree.tostring(robot), lines


def _holds_numbers(text: str, counts: tuple[int, ...]) -> bool:
    try:
        numbers = list(map(float, text.split()))
    except ValueError:
        return False
    return len(numbers) in counts and all(map(math.isfinite, numbers))
