"""Generated camera scenes."""

import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.factors.lenses import LENSES

from .worlds import F64, random_poses


class Scene:
    """Cameras on an arc that look at a cloud of points, each point seen by a few of them."""

    def __init__(self, cameras=6, points=80, views=4, noise=0.5):
        angles = torch.linspace(-1, 1, cameras, dtype=F64)
        turns = Pose(torch.stack([0.3 * (5 * angles).sin(), angles, 0 * angles], 1), [0, 0, 0])
        self.cameras = turns + Pose([0, 0, 0], [0, 0, -6])
        self.points = torch.randn(points, 3, dtype=F64)
        self.intrinsics = torch.tensor([500, -0.1, 0.02], dtype=F64).repeat(cameras, 1)
        self.seer = torch.rand(points, cameras).argsort(1)[:, :views].flatten()
        self.seen = torch.arange(points).repeat_interleave(views)
        self.pixels = self.project(self.seer, self.points[self.seen])
        self.pixels += noise * torch.randn_like(self.pixels)

    def project(self, seer, points):
        local = self.cameras[seer].inverse().transform(points)
        p, (f, k1, k2) = local[:, :2] / local[:, 2:], self.intrinsics[seer].split(1, 1)
        square = p.square().sum(1, keepdim=True)
        return f * (1 + k1 * square + k2 * square**2) * p

    def graph(self, free=True, error=0.02):
        graph = factor.Graph()
        x = graph.add_poses(
            self.cameras + random_poses(3, len(self.cameras), turn=error, reach=error)
        )
        points = graph.add_vectors(
            self.points + error * torch.randn_like(self.points), name="landmark"
        )
        intrinsics = graph.add_vectors(self.intrinsics) if free else self.intrinsics
        graph.add(
            factor.reprojection(x[self.seer], points[self.seen], intrinsics[self.seer], self.pixels)
        )
        return graph


def intrinsics_of(name):
    """Plausible ones, with some of every distortion."""
    usual = {"f": 500, "fx": 500, "fy": 480, "cx": 320, "cy": 240, "omega": 0.9, "baseline": 0.2}
    names = LENSES[name].parameters
    return torch.tensor(
        [usual.get(x, (-1) ** n * 0.2 / n**2) for n, x in enumerate(names, 1)], dtype=F64
    )


def pixels_of(model, points, intrinsics):
    """Of (..., 3) points in the camera's frame."""
    intrinsics = torch.as_tensor(intrinsics, dtype=F64).expand(points[..., 0].numel(), -1)
    rows = points.reshape(-1, 3)
    if callable(model):
        return torch.vmap(model)(rows, intrinsics).unflatten(0, points.shape[:-1])
    return LENSES[model.upper()](rows.T, intrinsics.T).T.unflatten(0, points.shape[:-1])
