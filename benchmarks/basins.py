"""How often the default solve ends in the right minimum, beside GTSAM's Levenberg-Marquardt.

python benchmarks/basins.py [--seeds 200]

Each solver is held against its own solve from the truth. GTSAM needs a guess: it gets the odometry,
started at the first GPS fix, with each landmark where it was first seen.
"""

import argparse

import gtsam
import numpy as np
import torch
from gtsam.noiseModel import Diagonal, Isotropic
from random_problems import FOCAL, KINDS, Bundle, Drive, compose, finds_the_basin

from torch_mlu_cross.factor import Pose

POINTS = 10**6


def as_gtsam(poses: Pose) -> list:
    if poses.dim == 2:
        return [gtsam.Pose2(*row) for row in poses.vector().tolist()]
    return [gtsam.Pose3(matrix) for matrix in poses.matrix().numpy()]


def values(poses: Pose, points: torch.Tensor) -> gtsam.Values:
    found = gtsam.Values()
    for key, pose in enumerate(as_gtsam(poses)):
        found.insert(key, pose)
    for key, point in enumerate(points.numpy()):
        found.insert(POINTS + key, point)
    return found


def drive_in_gtsam(drive: Drive) -> tuple[gtsam.NonlinearFactorGraph, gtsam.Values, gtsam.Values]:
    graph, dim = gtsam.NonlinearFactorGraph(), drive.truth.dim
    noise = Diagonal.Sigmas(drive.sigmas if dim == 2 else np.roll(drive.sigmas, 3))
    between = gtsam.BetweenFactorPose2 if dim == 2 else gtsam.BetweenFactorPose3
    for pair, measured in zip(drive.edges.T.tolist(), as_gtsam(drive.measured), strict=True):
        graph.add(between(*pair, measured, noise))
    noise = Isotropic.Sigma(dim, drive.fix_sigma)
    for key, fix in zip(drive.fixed_at.tolist(), drive.fixes.numpy(), strict=True):
        if dim == 2:
            graph.add(gtsam.PoseTranslationPrior2D(key, gtsam.Pose2(*fix, 0), noise))
        else:
            graph.add(gtsam.GPSFactor(key, fix, noise))
    noise = Diagonal.Sigmas([drive.BEARING_SIGMA] * (dim - 1) + [drive.RANGE_SIGMA])
    sighting = gtsam.BearingRangeFactor2D if dim == 2 else gtsam.BearingRangeFactor3D
    for (key, point), seen in zip(drive.views.T.tolist(), drive.seen.numpy(), strict=True):
        bearing = gtsam.Rot2.relativeBearing(seen) if dim == 2 else gtsam.Unit3(seen)
        graph.add(sighting(key, POINTS + point, bearing, np.linalg.norm(seen), noise))

    start = Pose.identity(dim)
    if len(drive.fixes):
        start = Pose(start.phi, drive.fixes[0])
    else:
        prior = gtsam.PriorFactorPose2 if dim == 2 else gtsam.PriorFactorPose3
        graph.add(prior(0, as_gtsam(start[None])[0], Isotropic.Sigma(3 * dim - 3, 1e-3)))
    path = compose(start, drive.measured[: len(drive.truth) - 1])
    firsts = np.unique(drive.views[1], return_index=True)[1]
    landmarks = path[drive.views[0, firsts]].transform(drive.seen[firsts])
    return graph, values(path, landmarks), values(drive.truth, drive.landmarks)


def bundle_in_gtsam(
    bundle: Bundle,
) -> tuple[gtsam.NonlinearFactorGraph, gtsam.Values, gtsam.Values]:
    graph, lens = gtsam.NonlinearFactorGraph(), gtsam.Cal3_S2(FOCAL, FOCAL, 0, 0, 0)
    for (key, point), pixel in zip(bundle.views.T.tolist(), bundle.pixels.numpy(), strict=True):
        noise = Isotropic.Sigma(2, 1)
        graph.add(gtsam.GenericProjectionFactorCal3_S2(pixel, noise, key, POINTS + point, lens))
    return graph, values(*bundle.guess), values(bundle.cameras, bundle.points)


def gtsam_finds_the_basin(problem: Drive | Bundle) -> bool:
    graph, *starts = (
        drive_in_gtsam(problem) if isinstance(problem, Drive) else bundle_in_gtsam(problem)
    )
    found, best = (
        graph.error(gtsam.LevenbergMarquardtOptimizer(graph, x).optimize()) for x in starts
    )
    return found <= 1.01 * best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=200)
    seeds = range(parser.parse_args().seeds)
    print("| problems | ours | GTSAM | our misses |\n| --- | --- | --- | --- |")
    for name, draw in KINDS.items():
        misses = [seed for seed in seeds if not finds_the_basin(draw(seed))]
        theirs = sum(gtsam_finds_the_basin(draw(seed)) for seed in seeds)
        print(f"| {name} | {len(seeds) - len(misses)} | {theirs} | {misses} |", flush=True)


if __name__ == "__main__":
    main()
