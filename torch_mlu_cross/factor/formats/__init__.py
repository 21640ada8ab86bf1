"""Reading and writing graphs and trajectories."""

import os

from ..errors import FileFormatError
from ..graph import Graph, contents_of
from ..model.values import Values
from . import bundles, files, record_reader, record_writer
from .trajectories import write_kitti, write_tum

__all__ = ["read", "write", "write_kitti", "write_tum"]


def read(path: str | os.PathLike[str], *, repair: bool = False) -> Graph:
    """Read a g2o, TORO, iSAM, BAL or Bundler file as a float64 graph. The content tells which.

    Variables without a vertex line get a guess chained from the edges. Edges between consecutive
    ids are marked as trusted.

    Args:
        repair: mend information matrices that are indefinite, instead of refusing them.

    Raises:
        FileFormatError: with the file and the line.
    """
    lines = files.read_lines(path)
    first = next(filter(None, (line.partition("#")[0].split() for line in lines)), None)
    if first is None:
        raise FileFormatError(f"{path}: the file has no records")
    if bundles.is_header(first):
        return bundles.read(lines, os.fspath(path), is_bal=len(first) == 3)
    return record_reader.read(lines, os.fspath(path), repair)


def write(path: str | os.PathLike[str], graph: Graph, values: Values | None = None) -> None:
    """Write a graph as g2o, with `values`, such as a result, or else its guess as the vertices.

    A graph from a file that g2o cannot hold is written in that file's format. If writing fails,
    a file that was there stays whole.

    Raises:
        GraphError: the graph has a factor for which there is no record.
    """
    writer = bundles if isinstance(contents_of(graph).source, bundles.Source) else record_writer
    files.write_lines(path, writer.lines(graph, graph.guess() if values is None else values))
