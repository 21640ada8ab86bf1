"""A picture of a graph before and after its solve."""

import os
from typing import Any

import numpy as np

from ... import _extras
from ..graph import Graph, contents_of
from ..manifolds.groups import LieGroup
from ..manifolds.vectors import Vectors
from ..model.values import Values
from ..model.variables import space_of
from ..result import Result
from . import scene_drawing
from .files import replacing


def save(path: str | os.PathLike[str], graph: Graph, result: Result) -> None:
    """Write a PNG of a scene, or else of the poses, the edges between them and the landmarks."""
    is_scene = scene_drawing.is_scene(graph)
    size = (16 if is_scene else 11, 5.5)
    figure = _extras.require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    (scene_drawing.draw if is_scene else _draw_both)(figure, graph, result)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100, bbox_inches="tight")


def _draw_both(figure: Any, graph: Graph, result: Result) -> None:
    """Rejected edges are red."""
    dim = space_of(graph.poses, "the poses", LieGroup).dim
    panels = figure.subplots(1, 2, subplot_kw={"projection": "3d"} if dim == 3 else {})
    _draw(panels[0], graph, graph.guess(), set())
    _draw(panels[1], graph, result, {(id(one.factors), one.position) for one in result.rejected})
    panels[0].set_title(f"before: cost {result.initial_cost:,.6g}")
    panels[1].set_title(f"after: cost {result.cost:,.6g}")


def _draw(axes: Any, graph: Graph, values: Values, rejected: set[tuple[int, int]]) -> None:
    positions = values[graph.poses].t.detach().cpu().numpy()
    contents, dim = contents_of(graph), positions.shape[1]
    for factors, entry in zip(graph.factors, contents.store.entries.values(), strict=True):
        arguments, kept = entry.measurement.arguments, np.flatnonzero(entry.kept)
        if [table.space for table, _ in arguments] == [space_of(graph.poses, "the poses")] * 2:
            first, second = (
                table.roster.slots_of(np.broadcast_to(serials, len(entry.kept))[kept])
                for table, serials in arguments
            )
            is_false = np.array([(id(factors), index) in rejected for index in kept.tolist()], bool)
            is_step = abs(first - second) == 1
            gaps = np.full((len(first), dim), np.nan)
            segments = np.stack([positions[first], positions[second], gaps], 1)
            styles = [
                (is_false, "tab:red", 0.4),
                (~is_step, "0.7", 0.4),
                (is_step, "tab:blue", 0.7),
            ]
            for number, (which, colour, width) in enumerate(styles):
                chosen = segments[which & ~is_false if number else which].reshape(-1, dim)
                axes.plot(*chosen.T, color=colour, linewidth=width)
    if Vectors(dim) in contents.tables:
        points = values[graph.landmarks].detach().cpu().numpy()
        axes.plot(*points.T, ".", color="tab:orange", markersize=3 if len(points) < 500 else 1)
        axes.plot(*positions.T, ".", color="tab:blue", markersize=6 if len(positions) < 50 else 0.5)
    axes.set_aspect("equal", adjustable="datalim")
