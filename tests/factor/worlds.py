"""Generated graphs, and a cost that shares no code with the package."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.graph import contents_of

F64 = torch.float64


def random_poses(dim, *shape, turn=1.0, reach=1.0):
    phi, t = (torch.randn(*shape, size, dtype=F64) for size in (2 * dim - 3, dim))
    return Pose(turn * phi, reach * t)


def as_matrix(pose):
    """The 4x4 matrices, by SciPy. A 2-D pose lies in the plane."""
    phi, t = pose.phi.detach().numpy(), pose.t.detach().numpy()
    if pose.dim == 2:
        phi = np.concatenate([0 * t, phi], -1)
        t = np.concatenate([t, 0 * t[..., :1]], -1)
    matrix = np.tile(np.eye(4), (*pose.shape, 1, 1))
    rotations = Rotation.from_rotvec(phi.reshape(-1, 3).copy()).as_matrix()
    matrix[..., :3, :3], matrix[..., :3, 3] = rotations.reshape(*pose.shape, 3, 3), t
    return matrix


def reference_errors(poses, first, second, measured):
    x = as_matrix(poses)
    error = np.linalg.inv(x[first] @ as_matrix(measured)) @ x[second]
    both = np.concatenate([error[:, :3, 3], Rotation.from_matrix(error[:, :3, :3]).as_rotvec()], 1)
    return both if poses.dim == 3 else both[:, [0, 1, 5]]


class World:
    """A random walk with loop closures. Its edges are odometry and then the closures."""

    def __init__(self, dim, count=12, loops=6, sigma=0.05):
        self.dim, self.count, self.sigma = dim, count, sigma
        walk = [Pose.identity(dim)]
        for step in random_poses(dim, count - 1, turn=0.6):
            walk.append(walk[-1] + step)
        self.truth = Pose.stack(walk)
        starts = torch.randint(0, count - 2, (loops,))
        ends = (starts + torch.randint(2, 15, (loops,))).clamp(max=count - 1)
        self.first = torch.cat([torch.arange(count - 1), starts])
        self.second = torch.cat([torch.arange(1, count), ends])
        error = random_poses(dim, len(self.first), turn=sigma, reach=sigma)
        self.measured = (self.truth[self.second] - self.truth[self.first]) + error

    def graph(self, guess=None, dtype=None, **options):
        graph = factor.Graph(dtype=dtype)
        x = graph.add_poses(self.count if guess is None else guess, dim=self.dim)
        if not {"sigmas", "covariance", "information"} & set(options):
            options["sigmas"] = self.sigma
        graph.add(factor.between(x[self.first], x[self.second], self.measured), **options)
        return graph

    def errors(self, poses):
        return reference_errors(poses, self.first, self.second, self.measured)


def problem_and_guess(graph):
    contents = contents_of(graph)
    form = contents.working_format(None)
    return contents.problem(form), contents.state(None, form)


def random_information(size, *shape):
    root = torch.randn(*shape, size, size, dtype=F64)
    return root @ root.mT + torch.eye(size, dtype=F64)


def assert_same_poses(actual, expected, atol=1e-9):
    np.testing.assert_allclose(as_matrix(actual.to(F64)), as_matrix(expected), atol=atol, rtol=0)
