"""Seeded problems of three kinds, each with its truth, for `basins.py` and the tests."""

from dataclasses import dataclass

import numpy as np
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

FOCAL = 500.0


def jitter(rng: np.random.Generator, dim: int, count: int, turn: float, reach: float) -> Pose:
    return Pose(rng.normal(0, turn, (count, 2 * dim - 3)), rng.normal(0, reach, (count, dim)))


def compose(start: Pose, steps: Pose) -> Pose:
    """The poses that `steps` lead through, by doubling."""
    path = Pose(torch.cat([start.phi[None], steps.phi]), torch.cat([start.t[None], steps.t]))
    for shift in 2 ** np.arange(len(steps).bit_length()):
        later = path[:-shift] + path[shift:]
        path = Pose(torch.cat([path.phi[:shift], later.phi]), torch.cat([path.t[:shift], later.t]))
    return path


@dataclass
class Drive:
    """Odometry and loop closures, with GPS fixes or with bearings and ranges to landmarks."""

    truth: Pose
    edges: np.ndarray
    measured: Pose
    sigmas: list[float]
    fixed_at: np.ndarray
    fixes: torch.Tensor
    fix_sigma: float
    landmarks: torch.Tensor
    views: np.ndarray
    seen: torch.Tensor

    BEARING_SIGMA, RANGE_SIGMA = 0.02, 0.1

    @classmethod
    def draw(cls, seed: int, gps: bool) -> "Drive":
        """In 2-D or 3-D, 30 to 200 poses on winding laps, with 0.01 to 0.1 radians of noise a step."""
        rng, dim = np.random.default_rng([seed, gps]), 2 + seed % 2
        count, turn = int(rng.integers(30, 200)), 10 ** rng.uniform(-2, -1)
        steps = jitter(rng, dim, count - 1, rng.uniform(0.02, 0.1), 0.05)
        steps.t[:, 0] += 1
        steps.phi[:, -1] += 2 * np.pi * rng.uniform(0.3, 3) / count
        origin = jitter(rng, dim, 1, 2.0, 3e6)[0] if gps else Pose.identity(dim)
        truth = compose(origin, steps)

        near = (torch.cdist(truth.t - origin.t, truth.t - origin.t) < 3).triu(10).nonzero().numpy()
        loops = rng.permutation(near)[: int(rng.integers(20)) * gps]
        edges = np.concatenate([np.arange(count - 1)[:, None] + [0, 1], loops]).T
        measured = (truth[edges[1]] - truth[edges[0]]) + jitter(
            rng, dim, edges.shape[1], turn, 0.05
        )

        fixed_at = np.linspace(0, count - 1, int(rng.integers(4, count // 3)) * gps).astype(int)
        fix_sigma = rng.uniform(0.2, 2)
        fixes = truth.t[fixed_at] + torch.tensor(rng.normal(0, fix_sigma, (len(fixed_at), dim)))

        beside = rng.choice(count, 0 if gps else int(rng.integers(5, 30)))
        landmarks = truth.t[beside] + torch.tensor(rng.uniform(-3, 3, (len(beside), dim)))
        views = (torch.cdist(truth.t, landmarks) < 6).nonzero().T.numpy()
        local = truth[views[0]].inverse().transform(landmarks[views[1]])
        seen = jitter(rng, dim, len(local), cls.BEARING_SIGMA, 0).transform(local)
        errors = torch.tensor(rng.normal(0, cls.RANGE_SIGMA, (len(seen), 1)))
        seen = seen * (1 + errors / seen.norm(dim=1, keepdim=True)).abs()
        sigmas = [0.05] * dim + [turn] * (2 * dim - 3)
        return cls(
            truth, edges, measured, sigmas, fixed_at, fixes, fix_sigma, landmarks, views, seen
        )

    def graph(self, from_truth: bool) -> factor.Graph:
        """Otherwise it has no guess."""
        graph, dim = factor.Graph(), self.truth.dim
        x = graph.add_poses(self.truth if from_truth else len(self.truth), dim=dim)
        graph.add(
            factor.between(x[self.edges[0]], x[self.edges[1]], self.measured), sigmas=self.sigmas
        )
        graph.add(factor.gps(x[self.fixed_at], self.fixes), sigmas=self.fix_sigma)
        marks = graph.add_vectors(self.landmarks * from_truth, name="landmark")
        bearing = self.seen if dim == 3 else self.seen[:, 1].atan2(self.seen[:, 0])
        graph.add(
            factor.bearing_range(
                x[self.views[0]], marks[self.views[1]], bearing, self.seen.norm(dim=1)
            ),
            sigmas=[self.BEARING_SIGMA] * (dim - 1) + [self.RANGE_SIGMA],
        )
        return graph


@dataclass
class Bundle:
    """Pinhole cameras and the points that they see, with a guess for both."""

    cameras: Pose
    points: torch.Tensor
    guess: tuple[Pose, torch.Tensor]
    views: np.ndarray
    pixels: torch.Tensor

    @classmethod
    def draw(cls, seed: int) -> "Bundle":
        """4 to 10 cameras that circle the points or drive at them, guessed up to 0.1 radians off."""
        rng = np.random.default_rng([seed, 2])
        count, points = int(rng.integers(4, 11)), torch.tensor(rng.uniform(-3, 3, (80, 3)))
        along, zero = np.linspace(-1, 1, count)[:, None], np.zeros(3)
        if seed % 2:
            cameras = Pose(along * [0, rng.uniform(0.2, 1), 0], zero) + Pose(zero, [0, 0, -10])
        else:
            cameras = Pose(zero, along * [0, 0, 2.5] + [0, 0, -9])
        cameras = cameras + jitter(rng, 3, count, 0.05, 0.2)
        seers = rng.random((len(points), count)).argsort(1)[:, :4]
        views = np.stack([seers.ravel(), np.repeat(np.arange(len(points)), 4)])
        local = cameras[views[0]].inverse().transform(points[views[1]])
        pixels = FOCAL * local[:, :2] / local[:, 2:] + torch.tensor(
            rng.normal(0, 1, (len(local), 2))
        )
        off = rng.uniform(0.02, 0.1)
        guess = (
            cameras + jitter(rng, 3, count, off, 3 * off),
            points + jitter(rng, 3, 80, 0, 5 * off).t,
        )
        return cls(cameras, points, guess, views, pixels)

    def graph(self, from_truth: bool) -> factor.Graph:
        graph, (cameras, points) = (
            factor.Graph(),
            (self.cameras, self.points) if from_truth else self.guess,
        )
        x, marks = graph.add_poses(cameras), graph.add_vectors(points, name="landmark")
        graph.add(
            factor.reprojection(x[self.views[0]], marks[self.views[1]], [FOCAL, 0, 0], self.pixels)
        )
        return graph


KINDS = {
    "pose graphs with GPS": lambda seed: Drive.draw(seed, gps=True),
    "landmarks": lambda seed: Drive.draw(seed, gps=False),
    "bundles": Bundle.draw,
}


def finds_the_basin(problem: Drive | Bundle) -> bool:
    """Whether the default converges within 1% of the cost that it reaches from the truth."""
    found = problem.graph(from_truth=False).optimize()
    best = problem.graph(from_truth=True).optimize(initialize=False)
    return found.converged and found.cost <= 1.01 * best.cost
