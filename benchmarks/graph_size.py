"""Time and memory of a generated 2-D graph at two sizes, each in a process of its own.

python benchmarks/graph_size.py
"""

import multiprocessing
import resource
import statistics
import time

import numpy as np
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose


def city(count: int) -> factor.Graph:
    """A walk on a street grid whose area grows with it. Each return to a corner closes a loop."""
    rng, side = np.random.default_rng(0), int((count / 2) ** 0.5)
    corner, heading, last_visit, poses, loops = np.array([side // 2] * 2), 0, {}, [], []
    directions = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    for index in range(count):
        poses.append([*corner, heading * np.pi / 2])
        if tuple(corner) in last_visit:
            loops.append((last_visit[tuple(corner)], index))
        last_visit[tuple(corner)] = index
        heading = (heading + rng.choice([0, 0, 0, 1, 3])) % 4
        while not ((ahead := corner + directions[heading]).min() >= 0 and ahead.max() < side):
            heading = (heading + 1) % 4
        corner = ahead
    truth = Pose(np.array(poses)[:, 2], np.array(poses)[:, :2])
    first, second = torch.tensor([(k, k + 1) for k in range(count - 1)] + loops).T
    error = rng.standard_normal((len(first), 3)) * [0.05, 0.05, 0.02]
    measured = (truth[second] - truth[first]) + Pose(error[:, 2], error[:, :2])
    graph = factor.Graph()
    x = graph.add_poses(count, dim=2)
    graph.add(factor.between(x[first], x[second], measured), sigmas=[0.05, 0.05, 0.02])
    return graph


def measure(count: int) -> float:
    city(1000).optimize()
    times = []
    for _ in range(5):
        graph = city(count)
        start = time.perf_counter()
        result = graph.optimize()
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{graph}: {statistics.median(times):.2f} s, {peak:.2f} GiB, {result.reason} in "
        f"{result.iterations} steps at cost {result.cost:,.0f}"
    )
    return statistics.median(times)


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = pool.map(measure, [10_000, 100_000], chunksize=1)
    print(f"{large / small:.1f} times as long")
