"""Camera reprojection."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds.protocol import Motion
from ..manifolds.vectors import Vectors
from ..model.closures import UserFunction
from ..model.factors import Factors
from ..model.model import Model, Symmetry
from ..model.variables import VariablesLike, are_variables, space_of
from ..model.views import View, in_camera
from ..pose import POSES
from ..tensors import as_float_tensor
from . import lenses
from .custom import CustomResidual

# The camera and the point are part of the world. Intrinsics and sensors say nothing of where it is.
_SYMMETRY = Symmetry(Motion.SIMILARITY, (0, 1))


def reprojection(
    camera: VariablesLike,
    point: VariablesLike,
    intrinsics: Any,
    pixel: Any,
    *,
    model: str | Callable[[Tensor, Tensor], Tensor] | None = None,
    sensor: Any = None,
) -> Factors:
    """A point's image, (..., 2). The residual is the predicted pixel less the measured one.

    The camera's pose maps its frame to the world, and it looks along +z with x to the right and y
    down, as in OpenCV.

    Args:
        intrinsics: the model's. Variables are solved for, and numbers stay fixed.
        model: the name of one of COLMAP's, such as "PINHOLE" or "OPENCV_FISHEYE"; or "STEREO", with
            (fx, fy, cx, cy, baseline) and the pixel (left x, right x, y); or a torch function from
            one point in the camera's frame, and its intrinsics, to the pixel. Left out, the
            intrinsics are (f, k1, k2) with c = 0, or (fx, fy, cx, cy, k1, k2), and with
            p = (x, y) / z the pixel is `f * (1 + k1 |p|^2 + k2 |p|^4) * p + c`.
        sensor: where the camera is mounted, so that its pose is `camera + sensor`. Variables are
            solved for, and a `Pose` stays fixed.
    """
    space_of(camera, "reprojection: camera", POSES[3])
    space_of(point, "reprojection: point", Vectors(3))
    variables, data = {"pose": camera, "point": point}, dict[str, Any]()
    if are_variables(intrinsics):
        size = space_of(intrinsics, "reprojection: intrinsics", Vectors).size
        variables["intrinsics"] = intrinsics
    else:
        size = _last_axis(intrinsics, "intrinsics")
        data["intrinsics"] = intrinsics, (size,)
    own = UserFunction(model) if callable(model) else None
    lens = None if own else _lens(model, size)
    data["pixel"] = pixel, (lens.pixel_size if lens else _last_axis(pixel, "pixel"),)
    if are_variables(sensor):
        space_of(sensor, "reprojection: sensor", POSES[3])
        variables["sensor"] = sensor
    elif sensor is not None:
        data["sensor"] = sensor, POSES[3]

    project = CustomResidual(own, (None, None), ()) if own else lens
    assert project
    view = View(project, (*variables, *data))
    depth = functools.partial(_depth, view)
    return Factors(
        Model("reprojection", view, symmetry=_SYMMETRY, opaque=bool(own), depth=depth),
        list(variables.values()),
        lens.pixel_size if lens else None,
        data,
        captured=own.captured() if own else None,
    )


def _last_axis(numbers: Any, name: str) -> int:
    size = sum(as_float_tensor(numbers, f"reprojection: {name}").shape[-1:])
    if not size:
        raise GraphError(f"reprojection: {name} must be a row of at least one number")
    return size


def _lens(name: Any, size: int) -> lenses.Lens:
    if name is None:
        if size not in lenses.BY_SIZE:
            raise GraphError(
                f"reprojection: intrinsics are (f, k1, k2) or (fx, fy, cx, cy, k1, k2), not {size} "
                "numbers; for others, name the model"
            )
        return lenses.BY_SIZE[size]
    lens = lenses.lens_named(name)
    if size != len(lens.parameters):
        raise GraphError(
            f"reprojection: the intrinsics of {name} are ({', '.join(lens.parameters)}), not "
            f"{size} numbers"
        )
    return lens


def _depth(view: View, *tensors: Tensor) -> Tensor:
    """A camera that tells a point from its opposite, as a fisheye does, can see behind itself."""
    inputs, project = view.named(tensors), view.project
    local = in_camera(inputs)
    if isinstance(project, lenses.Lens):
        return local[2] if project.flatten is lenses.perspective else local.abs().amax(0)
    alike = torch.isclose(project(local, inputs.intrinsics), project(-local, inputs.intrinsics))
    return torch.where(alike.all(0), local[2], local.abs().amax(0))
