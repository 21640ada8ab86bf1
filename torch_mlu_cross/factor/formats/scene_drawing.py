"""A picture of a scene's cameras and points, and of its reprojection errors, before and after."""

from typing import Any

import numpy as np
import torch

from ..graph import Graph, contents_of
from ..model.table import Selection
from ..model.values import Values
from ..model.variables import Variables
from ..model.views import View
from ..pose import Pose
from ..result import Result
from .pixel_errors import pixel_errors

# More would take long to draw, and show no more.
_MOST_POINTS = 20_000
# A few points of any scene are far off, and would shrink the rest to a dot.
_FRAMED_PERCENTILES = (2, 98)
# One stroke along a camera's pyramid: its apex, and the corners of its image.
_CORNERS = np.array([[0, 0, 0], [-4, -3, 8], [4, -3, 8], [4, 3, 8], [-4, 3, 8], [np.nan] * 3]) / 8
_PYRAMID = _CORNERS[[0, 1, 2, 0, 3, 4, 0, 5, 2, 3, 5, 4, 1, 5]]


def is_scene(graph: Graph) -> bool:
    entries = contents_of(graph).store.entries.values()
    return any(isinstance(entry.measurement.model.residual, View) for entry in entries)


def draw(figure: Any, graph: Graph, result: Result) -> None:
    stages = {"before": (graph.guess(), result.initial_cost), "after": (result, result.cost)}
    scenes = [_cameras_and_points(graph, values) for values, _ in stages.values()]
    # The layout does not see the labels of 3-D axes.
    figure.get_layout_engine().set(wspace=0.15)
    # Both panels show the same box, so that what moved can be seen.
    cameras, points = scenes[-1]
    framed = np.concatenate([np.percentile(points, _FRAMED_PERCENTILES, axis=0), cameras.t.numpy()])
    box = np.stack([framed.min(0), framed.max(0)])
    box += np.array([[-0.05], [0.05]]) * (np.ptp(box, axis=0).max() or 1.0)
    for panel, (name, (_, cost)) in enumerate(stages.items()):
        axes = figure.add_subplot(1, 3, panel + 1, projection="3d")
        _draw_scene(axes, *scenes[panel], box)
        axes.set_title(f"{name}: cost {cost:,.6g}")
    errors = {name: pixel_errors(graph, values)[1] for name, (values, _) in stages.items()}
    _draw_errors(figure.add_subplot(1, 3, 3), errors)


def _cameras_and_points(graph: Graph, values: Values) -> tuple[Pose, np.ndarray]:
    """The pose of each camera that sees something, a rig's among them, and the points that are seen."""
    cameras, points = [], []
    for entry in contents_of(graph).store.entries.values():
        view, count = entry.measurement.model.residual, entry.measurement.count
        if not isinstance(view, View):
            continue
        given = {
            name: Selection(table, np.broadcast_to(serials, count)[entry.kept])
            for name, (table, serials) in zip(view.order, entry.measurement.arguments, strict=False)
        }
        pose, point, sensor = given["pose"], given["point"], given.get("sensor")
        mounts = sensor.serials if sensor else 0
        firsts = np.unique(pose.serials * (np.max(mounts) + 1) + mounts, return_index=True)[1]
        own = values[Variables(pose)[firsts]]
        cameras.append(own + values[Variables(sensor)[firsts]] if sensor else own)
        points.append(values[Variables(Selection(point.table, np.unique(point.serials)))])
    joined = torch.cat([one.vector() for one in cameras]).detach().to("cpu", torch.float64)
    return Pose(joined[:, 3:], joined[:, :3]), torch.cat(points).detach().cpu().numpy()


def _draw_scene(axes: Any, cameras: Pose, points: np.ndarray, box: np.ndarray) -> None:
    points = points[((points >= box[0]) & (points <= box[1])).all(1)]
    points = points[:: len(points) // _MOST_POINTS + 1]
    dot = 3 if len(points) < 1000 else 1
    axes.plot(*points.T, ".", color="tab:orange", markersize=dot, markeredgewidth=0, label="points")
    extent = box[1] - box[0]
    length = extent.max() * (0.04 if len(cameras) < 100 else 0.015)
    rotations = cameras.rotation_matrix().numpy()
    strokes = cameras.t.numpy()[:, None] + length * _PYRAMID @ rotations.swapaxes(1, 2)
    axes.plot(*strokes.reshape(-1, 3).T, color="tab:blue", linewidth=0.6, label="cameras")
    # An image's y axis points down, which tells how the world stands.
    down = rotations[:, :, 1].mean(0)
    vertical = int(abs(down).argmax())
    # Reversing two axes turns the world over, where one would mirror it.
    turned = (vertical, (vertical + 1) % 3) if down[vertical] > 0 else ()
    limits = [own[::-1] if k in turned else own for k, own in enumerate(box.T)]
    axes.set(xlim=limits[0], ylim=limits[1], zlim=limits[2], xlabel="x", ylabel="y", zlabel="z")
    axes.view_init(elev=25, vertical_axis="xyz"[vertical])
    axes.set_aspect("equal")
    axes.locator_params(nbins=4)
    axes.legend(loc="upper left", markerscale=6 / dot, frameon=False)


def _draw_errors(axes: Any, errors: dict[str, np.ndarray]) -> None:
    every = np.concatenate(list(errors.values()))
    every = every[np.isfinite(every) & (every > 0)]
    low, high = (np.percentile(every, 0.1), every.max()) if len(every) else (1.0, 1.0)
    bins = np.geomspace(low / 1.5, high * 1.5, 60)
    for (name, own), colour in zip(errors.items(), ("0.5", "tab:green"), strict=True):
        label = f"{name}: median {np.median(own):.3g}, mean {own.mean():.3g}"
        axes.stairs(
            np.histogram(own.clip(min=low), bins)[0],
            bins,
            fill=True,
            alpha=0.6,
            color=colour,
            label=label,
        )
    axes.set(xscale="log", xlabel="pixels", ylabel="observations", title="reprojection errors")
    axes.set_box_aspect(0.8)
    axes.margins(y=0.2)
    axes.legend(loc="upper left", frameon=False)
