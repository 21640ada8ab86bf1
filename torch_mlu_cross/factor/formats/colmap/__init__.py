"""COLMAP's sparse models: a folder of binary or text files."""

import contextlib
import errno
import math
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ...errors import FileFormatError, GraphError, listed
from ...graph import Graph, contents_of
from ...model.values import Values
from .. import files
from ..files import PathLike
from . import binary, from_graph, text
from .reconstruction import CAMERA_MODELS, PARTS, RIG_PARTS, Camera, Reconstruction
from .scene import Scene
from .to_graph import REFINABLE, REFINED, Projection, Source, graph_of

__all__ = [
    "REFINABLE",
    "REFINED",
    "Source",
    "is_part_of_a_model",
    "paths_in",
    "read",
    "require_writable",
    "write",
]

# Of a folder that has both, COLMAP reads the first.
_CODECS: dict[str, Any] = {".bin": binary, ".txt": text}


def read(
    folder: PathLike,
    refine: Collection[str] | None,
    camera_models: Mapping[str, Projection] | None,
    convert: Callable[..., Any] | None,
) -> Graph:
    refine = REFINED if refine is None else [refine] if isinstance(refine, str) else list(refine)
    for unknown in (one for one in refine if one not in REFINABLE):
        raise GraphError(f"cannot refine {unknown!r}; choose from {', '.join(REFINABLE)}")
    own_models = {} if camera_models is None else camera_models
    if not isinstance(own_models, Mapping) or not all(map(callable, own_models.values())):
        raise GraphError("camera_models maps the name of a model to its projection function")
    folder = Path(folder)
    suffixes = _whole_models(folder)
    if not suffixes:
        raise FileFormatError(f"{folder}: {_why_no_model(folder)}")
    suffix = suffixes[0]
    rig_parts = _present(folder, RIG_PARTS, suffix)
    if len(rig_parts) == 1:
        (absent,) = set(RIG_PARTS) - set(rig_parts)
        raise FileFormatError(
            f"{folder}: the model has {rig_parts[0]}{suffix} and no {absent}{suffix}"
        )
    found: dict[str, Any] = {part: [] for part in RIG_PARTS}
    places = {}
    for part in (*PARTS, *rig_parts):
        found[part], places[part] = _CODECS[suffix].read(part, folder / f"{part}{suffix}")
    cameras, images, points, rigs, frames = (found[part] for part in (*PARTS, *RIG_PARTS))
    if convert is not None:
        cameras = [_converted(camera, convert) for camera in cameras]
    model = Reconstruction(cameras, images, points, rigs, frames, places)
    graph = graph_of(Scene(model), suffix, refine, own_models)
    if len(suffixes) > 1:
        graph.notes.insert(0, "read the binary files and not the text ones, as COLMAP does")
    return graph


def _converted(camera: Camera, convert: Callable[..., Any]) -> Camera:
    if not callable(convert):
        raise GraphError("convert is a function of a camera model's name and its parameters")
    found = convert(camera.model, list(camera.parameters))
    try:
        name, numbers = found
        parameters = [float(x) for x in numbers]
        if not (name.isidentifier() and parameters and all(map(math.isfinite, parameters))):
            raise ValueError
    except (AttributeError, TypeError, ValueError):
        raise GraphError(
            f"convert must return a model's name, as one word, and its finite parameters; for "
            f"camera {camera.id} it gave {found!r}"
        ) from None
    known = CAMERA_MODELS.get(name.upper())
    if known and len(parameters) != known.size:
        raise GraphError(
            f"convert gave camera {camera.id} {len(parameters)} parameters, and COLMAP's "
            f"{name.upper()} takes {known.size}"
        )
    return camera._replace(model=name.upper() if known else name, parameters=parameters)


def paths_in(folder: PathLike) -> list[str]:
    """Those of all the files that a model may have."""
    return [
        os.path.join(folder, part + suffix) for part in (*PARTS, *RIG_PARTS) for suffix in _CODECS
    ]


def is_part_of_a_model(path: PathLike) -> bool:
    """Whether a file is named as one of a model's."""
    return os.path.basename(path) in paths_in("")


def write(folder: PathLike, graph: Graph, values: Values) -> None:
    require_writable(folder)
    folder, model = Path(folder), from_graph.reconstruction_of(graph, values)
    source: Source = contents_of(graph).source
    contents = {}
    # No file of a model that was there may stay, or COLMAP would read it with the new ones.
    suffixes = [own for own in _CODECS if _present(folder, (*PARTS, *RIG_PARTS), own)]
    is_numbered = all(camera.model in CAMERA_MODELS for camera in model.cameras)
    for suffix in suffixes or [source.suffix if is_numbered else ".txt"]:
        has_rigs = "rigs" in model.places or _present(folder, RIG_PARTS, suffix)
        for part in (*PARTS, *RIG_PARTS) if has_rigs else PARTS:
            records = model.points if part == "points3D" else model.records(part)
            contents[folder / f"{part}{suffix}"] = _CODECS[suffix].encoded(part, records)
    new = [one for one in (folder, *folder.parents) if not one.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_all(contents)
    except BaseException:
        for one in new:
            with contextlib.suppress(OSError):
                one.rmdir()
        raise


def require_writable(folder: PathLike) -> None:
    """Raise the error that writing a model there would, without touching anything."""
    if files.descriptor_of(folder) is not None:
        raise GraphError(f"{folder}: a COLMAP model is several files, so its output is a folder")
    nearest = next(
        x for x in (Path(folder), *Path(folder).absolute().parents) if os.path.lexists(x)
    )
    if not nearest.is_dir():
        problem = f"{os.strerror(errno.ENOTDIR)}, and a COLMAP model is written to one"
        raise NotADirectoryError(errno.ENOTDIR, problem, os.fspath(nearest))
    if not os.access(nearest, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(folder))
    for path in filter(os.path.exists, paths_in(folder)):
        files.require_writable(path)


def _present(folder: Path, parts: Collection[str], suffix: str) -> list[str]:
    return [part for part in parts if os.path.exists(folder / f"{part}{suffix}")]


def _whole_models(folder: Path) -> list[str]:
    return [suffix for suffix in _CODECS if len(_present(folder, PARTS, suffix)) == len(PARTS)]


def _why_no_model(folder: Path) -> str:
    for suffix in _CODECS:
        if present := _present(folder, PARTS, suffix):
            absent = " and ".join(f"{part}{suffix}" for part in PARTS if part not in present)
            return f"the COLMAP model lacks {absent}"
    # COLMAP's mapper writes its models to sparse/0, sparse/1 and so on.
    inner = [
        x for pattern in ("*", "sparse/*") for x in sorted(folder.glob(pattern)) if _whole_models(x)
    ]
    hint = f"; pass the folder of one: {listed(list(map(str, inner)))}" if inner else ""
    return f"Is a directory, with no COLMAP model's cameras, images and points3D in it{hint}"
