"""Trajectories in the formats of the TUM and KITTI benchmarks, which `evo` reads."""

import os
from typing import Any

import torch
from torch.nn.functional import pad

from ..errors import GraphError
from ..manifolds.similarities import Similarity
from ..pose import Pose
from .files import join, write_lines


def write_tum(
    path: str | os.PathLike[str], poses: Pose | Similarity, timestamps: Any = None
) -> None:
    """Write (n,) poses as `timestamp x y z qx qy qz qw`. Timestamps default to 0, 1, ...

    2-D poses lie in the plane z = 0, and similarities lose their scale.
    """
    poses = _in_space(poses)
    stamps = range(len(poses)) if timestamps is None else timestamps
    stamps = stamps.tolist() if hasattr(stamps, "tolist") else list(stamps)
    if len(stamps) != len(poses):
        raise GraphError(f"{len(stamps)} timestamps were given for {len(poses)} poses")
    rows = torch.cat([poses.t, poses.quaternion_xyzw()], 1).tolist()
    write_lines(path, [join(stamp, *row) for stamp, row in zip(stamps, rows, strict=True)])


def write_kitti(path: str | os.PathLike[str], poses: Pose | Similarity) -> None:
    """Write (n,) poses as the 12 entries of [R | t], by rows. 2-D poses lie in the plane z = 0."""
    write_lines(path, [join(*row) for row in _in_space(poses).matrix()[:, :3].flatten(1).tolist()])


def _in_space(poses: Pose | Similarity) -> Pose:
    if isinstance(poses, Similarity):
        poses = Pose(poses.phi, poses.t)
    if not isinstance(poses, Pose) or len(poses.shape) != 1:
        raise GraphError("a trajectory is a Pose with one batch axis, such as result[graph.poses]")
    poses = poses.detach().to("cpu", torch.float64)
    return poses if poses.dim == 3 else Pose(pad(poses.phi, (2, 0)), pad(poses.t, (0, 1)))
