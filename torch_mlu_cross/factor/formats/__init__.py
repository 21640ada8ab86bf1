"""Reading and writing graphs and trajectories."""

import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from ..errors import FileFormatError, GraphError
from ..graph import Graph, contents_of
from ..model.values import Snapshot, Values, snapshot_of
from . import bundles, colmap, files, readings, record_reader, record_writer
from .trajectories import write_kitti, write_tum

__all__ = ["read", "write", "write_kitti", "write_tum"]


def read(
    path: str | os.PathLike[str],
    *,
    repair: bool = False,
    noise: str | None = None,
    skip_unknown: bool = False,
    refine: Collection[str] | None = None,
    camera_models: Mapping[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] | None = None,
    convert: Callable[[str, list[float]], tuple[str, Sequence[float]]] | None = None,
) -> Graph:
    """Read a g2o, TORO, iSAM, BAL or Bundler file, or a COLMAP model's folder, as a float64 graph.

    The content tells which. A name that ends in .gz, .bz2 or .xz is unpacked, and "-" is
    standard input. Variables without a vertex line get a guess chained from the edges. Edges between
    consecutive ids are marked as trusted. `graph.notes` says what was decided, kept or skipped.

    Args:
        repair: mend information matrices that are indefinite, instead of refusing them.
        noise: what the noise of iSAM's records is: "sqrt-information", as iSAM writes it,
            "covariance" or "information". Left out, it is the one that is plausible.
        skip_unknown: skip unknown records and count them, instead of refusing the file.
        refine: what of a COLMAP model is free beside its frames and points, among "focal-length",
            "principal-point", "distortion" and "rig". Left out, it is all but the principal point.
        camera_models: for the name of a camera model in a COLMAP model, a projection function of
            your own, as `reprojection` takes it.
        convert: takes the name of each COLMAP camera's model and its parameters, and returns those
            that it is to have instead. The new model is built in, or one of `camera_models`.

    Raises:
        FileFormatError: with the file and the line.
    """
    if noise not in (None, *readings.FORMS):
        raise GraphError(f"unknown noise {noise!r}; choose from {', '.join(readings.FORMS)}")
    if is_folder(path):
        return colmap.read(path, refine, camera_models, convert)
    if any(x is not None for x in (refine, camera_models, convert)):
        raise GraphError(
            f"{path}: refine, camera_models and convert are for the folder of a COLMAP model"
        )
    try:
        return _read_file(path, repair, noise, skip_unknown)
    except FileFormatError:
        if not colmap.is_part_of_a_model(path):
            raise
    folder = os.path.dirname(path) or os.curdir
    raise FileFormatError(f"{path}: this is one file of a COLMAP model; pass its folder, {folder}")


def is_folder(path: str | os.PathLike[str]) -> bool:
    return path != files.STANDARD_STREAM and os.path.isdir(path)


def _read_file(
    path: str | os.PathLike[str], repair: bool, noise: str | None, skip_unknown: bool
) -> Graph:
    name, lines = files.name_of(path), files.read_lines(path)
    for blanks, line in enumerate(lines):
        if first := line.partition("#")[0].split(None, 3):
            whole = itertools.chain(itertools.repeat("", blanks), [line], lines)
            if bundles.is_header(first):
                return bundles.read(whole, name, is_bal=len(first) == 3)
            return record_reader.read(whole, name, repair, noise, skip_unknown)
    raise FileFormatError(f"{name}: the file has no records")


def write(path: str | os.PathLike[str], graph: Graph, values: Values | None = None) -> None:
    """Write a graph as g2o, with `values`, such as a result, or else its guess as the vertices.

    A graph from a file that g2o cannot hold is written in that file's format, and a COLMAP model to
    the folder `path`. A name that ends in .gz, .bz2 or .xz is compressed, and "-" is standard
    output. If writing fails, a file that was there stays whole.

    Raises:
        GraphError: the graph has a factor for which there is no record.
    """
    contents = contents_of(graph)
    form = contents.precision.format()._replace(dtype=torch.float64, device=torch.device("cpu"))
    if form.batched:
        raise GraphError("a file holds one graph, and this is a batch")
    with torch.no_grad():
        state = contents.state(None if values is None else snapshot_of(values), form)
        exact = Values(Snapshot(contents.rosters, state, False))
        if isinstance(contents.source, colmap.Source):
            colmap.write(path, graph, exact)
            return
        writer = bundles if isinstance(contents.source, bundles.Source) else record_writer
        files.write_lines(path, writer.lines(graph, exact))
