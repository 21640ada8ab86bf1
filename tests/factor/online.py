"""What the tests of the smoother share."""

import numpy as np
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.sparse.compiled import one_blas_thread

AHEAD = Pose(0.3, [1.0, 0.0])


def close(actual, expected, atol=1e-9, rtol=0):
    actual, expected = (x.vector() if hasattr(x, "vector") else x for x in (actual, expected))
    torch.testing.assert_close(actual, torch.as_tensor(expected).to(actual), atol=atol, rtol=rtol)


def begun(anchored=True, **options):
    """A graph of one 2-D pose, its smoother, and the list of its poses."""
    graph = factor.Graph()
    poses = [graph.add_poses(1, dim=2)[0]]
    if anchored:
        graph.add(factor.prior(poses[0], Pose.identity(2)), sigmas=0.01)
    return graph, factor.Smoother(graph, **options), poses


def advance(graph, poses, loops=(3,)):
    """One more pose round a circle, with odometry and loop closures whose noise follows from its id."""
    random = np.random.default_rng(len(poses))
    poses.append(graph.add_poses(1, dim=2)[0])
    for back in (1, *loops):
        if back < len(poses):
            true = Pose.identity(2)
            for _ in range(back % 21):
                true = true + AHEAD
            noise = 0.01 * random.standard_normal(3)
            measured = true + Pose(noise[2], noise[:2])
            graph.add(factor.between(poses[-1 - back], poses[-1], measured), sigmas=0.01)


class Linear:
    """A graph of 2-D vectors, and beside it all its factors that ever counted as dense rows."""

    def __init__(self, seed):
        self.random, self.graph = np.random.default_rng(seed), factor.Graph()
        self.variables, self.rows, self.alive = [], {}, []

    def add_variable(self):
        self.variables.append(self.graph.add_vectors(1, dim=2)[0])
        self.alive.append(len(self.variables) - 1)
        return self.alive[-1]

    def add_factor(self, *ends):
        value, sigmas = self.random.normal(size=2), self.random.uniform(0.1, 2, 2)
        make = factor.prior if len(ends) == 1 else factor.between
        handle = self.graph.add(make(*(self.variables[k] for k in ends), value), sigmas=sigmas)
        self.rows[handle] = ends, value, sigmas
        return handle

    def change(self, handle):
        ends, _, sigmas = self.rows[handle]
        value = self.random.normal(size=2)
        handle.update(**{"value" if len(ends) == 1 else "measured": value}, sigmas=2 * sigmas)
        self.rows[handle] = ends, value, 2 * sigmas

    def solved(self):
        """For the variables that are alive: the means, the joint covariance, and which are loose."""
        matrix = np.zeros((len(self.rows) + 1, 2, len(self.variables), 2))
        right = np.zeros((len(matrix), 2))
        for row, target, (ends, value, sigmas) in zip(
            matrix, right, self.rows.values(), strict=False
        ):
            for end, sign in zip(ends[::-1], (1, -1), strict=False):
                row[:, end] += sign * np.diag(1 / sigmas)
            target[:] = value / sigmas
        matrix = matrix.reshape(right.size, -1)
        inverse = np.linalg.pinv(matrix, 1e-10)
        own = np.arange(matrix.shape[1]).reshape(-1, 2)[self.alive]
        loose = (inverse @ matrix).diagonal()[own[:, 0]] < 1 - 1e-6
        return (
            (inverse @ right.ravel())[own],
            (inverse @ inverse.T)[np.ix_(own.flat, own.flat)],
            loose,
        )

    @one_blas_thread()
    def check(self, estimate):
        means, covariance, loose = self.solved()
        alive = [self.variables[k] for k in self.alive]
        assert estimate.is_waiting(alive).tolist() == loose.tolist()
        close(estimate[alive][~loose], means[~loose])
        known = np.repeat(~loose, 2)
        close(
            estimate.joint_covariance(alive)[known][:, known],
            covariance[known][:, known],
            rtol=1e-9,
        )
