"""Camera reprojection: a pinhole with radial distortion."""

from typing import Any

from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses
from ..manifolds.protocol import Motion
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import Model, Symmetry
from ..model.variables import VariablesLike, are_variables, space_of
from ..pose import POSES
from ..tensors import as_float_tensor


def reprojection(
    camera: VariablesLike, point: VariablesLike, intrinsics: Any, pixel: Any
) -> Factors:
    """A point's image, (..., 2). The residual is the predicted pixel less the measured one.

    The camera's pose maps its frame to the world, and it looks along +z with x to the right and y
    down, as in OpenCV. With p = (x, y) / z the pixel is `f * (1 + k1 |p|^2 + k2 |p|^4) * p + c`.

    Args:
        intrinsics: (f, k1, k2) with c = 0, or (fx, fy, cx, cy, k1, k2). Variables are solved for,
            and numbers stay fixed.
    """
    space_of(camera, "reprojection: camera", POSES[3])
    space_of(point, "reprojection: point", Vectors(3))
    if are_variables(intrinsics):
        size = space_of(intrinsics, "reprojection: intrinsics", Vectors).size
        variables, data = [camera, point, intrinsics], {}
    else:
        size = sum(as_float_tensor(intrinsics, "reprojection: intrinsics").shape[-1:])
        variables = [camera, point]
        data = {"intrinsics": (intrinsics, (size,))}
    if size not in (3, 6):
        raise GraphError(
            f"reprojection: intrinsics are (f, k1, k2) or (fx, fy, cx, cy, k1, k2), not {size} numbers"
        )
    return Factors(_REPROJECTION, variables, 2, {**data, "pixel": (pixel, (2,))})


def _reproject(camera: Tensor, point: Tensor, intrinsics: Tensor, pixel: Tensor) -> Tensor:
    focal, k1, k2 = intrinsics[: len(intrinsics) // 3], intrinsics[-2], intrinsics[-1]
    local = poses.to_local(camera, point)
    p = local[:2] / local[2]
    square = (p * p).sum(0)
    error = focal * (1 + square * k1.addcmul(k2, square)) * p - pixel
    return error if len(intrinsics) == 3 else error + intrinsics[2:4]


def _depth(camera: Tensor, point: Tensor, *_: Tensor) -> Tensor:
    return poses.to_local(camera, point)[2]


# The camera and the point are part of the world. Intrinsics say nothing of where those are.
_SYMMETRY = Symmetry(Motion.SIMILARITY, (0, 1))
_REPROJECTION = Model("reprojection", _reproject, symmetry=_SYMMETRY, depth=_depth)
