"""Camera reprojection: a pinhole with radial distortion."""

from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses
from ..manifolds.protocol import Motion
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import Model, Symmetry, blocks
from ..model.variables import VariablesLike, are_variables, space_of
from ..pose import POSES
from ..tensors import as_float_tensor
from .sightings import chain_to_pose_and_point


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
        model, variables, data = _FREE_INTRINSICS, [camera, point, intrinsics], {}
    else:
        size = sum(as_float_tensor(intrinsics, "reprojection: intrinsics").shape[-1:])
        model, variables = _FIXED_INTRINSICS, [camera, point]
        data = {"intrinsics": (intrinsics, (size,))}
    if size not in (3, 6):
        raise GraphError(
            f"reprojection: intrinsics are (f, k1, k2) or (fx, fy, cx, cy, k1, k2), not {size} numbers"
        )
    return Factors(model, variables, 2, {**data, "pixel": (pixel, (2,))})


def _project(local: Tensor, intrinsics: Tensor, pixel: Tensor) -> tuple[Tensor, ...]:
    focal, k1, k2 = intrinsics[: len(intrinsics) // 3], intrinsics[-2], intrinsics[-1]
    p = local[:2] / local[2]
    square = (p * p).sum(0)
    stretch = 1 + square * k1.addcmul(k2, square)
    error = focal * stretch * p - pixel
    return error if len(intrinsics) == 3 else error + intrinsics[2:4], focal, p, square, stretch


def _reproject(camera: Tensor, point: Tensor, intrinsics: Tensor, pixel: Tensor) -> Tensor:
    return _project(poses.to_local(camera, point), intrinsics, pixel)[0]


def _linearize(
    camera: Tensor, point: Tensor, intrinsics: Tensor, pixel: Tensor, free: bool = False
) -> tuple[Tensor, Tensor]:
    local = poses.to_local(camera, point)
    error, focal, p, square, stretch = _project(local, intrinsics, pixel)
    eye = torch.eye(2, dtype=p.dtype, device=p.device)[..., None, None]
    bend = 2 * intrinsics[-2].addcmul(intrinsics[-1], square, value=2)
    by_xy = ((bend * p)[:, None] * p).addcmul_(eye, stretch).mul_((focal / local[2])[:, None])
    by_local = torch.cat([by_xy, -(by_xy * p).sum(1, keepdim=True)], 1)
    row = chain_to_pose_and_point(camera, local, by_local)
    if free:
        by_focal, by_k1 = (stretch * p)[:, None], (focal * square * p)[:, None]
        row += [by_focal] if len(focal) == 1 else [by_focal * eye, eye]
        row += [by_k1, by_k1 * square]
    return error, blocks([row], error)


def _linearize_free(*arguments: Tensor) -> tuple[Tensor, Tensor]:
    camera, point, intrinsics, pixel = arguments
    return _linearize(camera, point, intrinsics, pixel, free=True)


def _depth(camera: Tensor, point: Tensor, *_: Tensor) -> Tensor:
    return poses.to_local(camera, point)[2]


# The camera and the point are part of the world. Intrinsics say nothing of where those are.
_SYMMETRY = Symmetry(Motion.SIMILARITY, (0, 1))
_FREE_INTRINSICS = Model("reprojection", _reproject, _linearize_free, _SYMMETRY, depth=_depth)
_FIXED_INTRINSICS = Model("reprojection", _reproject, _linearize, _SYMMETRY, depth=_depth)
