"""`factor` beside GTSAM's Levenberg-Marquardt with `CeresDefaults`, run until it has our cost.

python benchmarks/bundle_adjustment.py [BAL_OR_BUNDLER_FILE...]

It always adds a generated problem of 100 cameras and 20,000 points.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import gtsam
import numpy as np
import torch
from gtsam.symbol_shorthand import P
from pose_graphs import timed

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose


def generate(
    path: Path, cameras: int = 100, points: int = 20_000, views: int = 5, arc: int = 25
) -> None:
    """A ring of cameras round a cloud. A point is seen from an `arc` of them, with a pixel of noise."""
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, cameras, endpoint=False)
    turns = np.stack([0.3 * np.sin(5 * angles), angles, 0 * angles], 1)
    to_camera = Pose([0, 0, 0], [0, 0, -8]) + Pose(turns, [0, 0, 0])
    cloud = rng.standard_normal((points, 3))
    offsets = np.sort(rng.integers(arc - views + 1, size=(points, views))) + np.arange(views)
    seer = ((rng.integers(cameras, size=(points, 1)) + offsets) % cameras).ravel()
    seen = np.repeat(np.arange(points), views)
    local = to_camera[seer].transform(cloud[seen]).numpy()
    p = -local[:, :2] / local[:, 2:]
    pixels = 800 * (1 - 0.1 * (p**2).sum(1, keepdims=True)) * p + rng.standard_normal(p.shape)
    guess = torch.cat([to_camera.phi, to_camera.t], 1).numpy() + rng.normal(0, 0.01, (cameras, 6))
    lens = np.stack([rng.normal(800, 10, cameras), np.zeros(cameras), np.zeros(cameras)], 1)
    numbers = np.append(np.hstack([guess, lens]), cloud + rng.normal(0, 0.05, cloud.shape))
    rows = [f"{c} {j} {x} {y}" for c, j, (x, y) in zip(seer, seen, pixels, strict=True)]
    path.write_text("\n".join([f"{cameras} {points} {len(rows)}", *rows, *map(str, numbers)]))


def compare(path: Path, rounds: int) -> None:
    is_bundler = path.read_text().startswith("#")
    data = (gtsam.SfmData.FromBundlerFile if is_bundler else gtsam.SfmData.FromBalFile)(str(path))
    theirs, guess = data.generalSfmFactors(gtsam.noiseModel.Unit.Create(2)), gtsam.Values()
    for k in range(data.numberCameras()):
        guess.insert(k, data.camera(k))
    for k in range(data.numberTracks()):
        guess.insert(P(k), data.track(k).point3())
    settings = gtsam.LevenbergMarquardtParams.CeresDefaults()
    settings.setErrorTol(factor.read(path).optimize().cost * (1 + 1e-6))

    def run_gtsam():
        optimizer = gtsam.LevenbergMarquardtOptimizer(theirs, guess, settings)
        optimizer.optimize()
        return optimizer

    runs = [(timed(factor.read(path).optimize), timed(run_gtsam)) for _ in range(rounds)]
    ours, others = (statistics.median(run[k][0] for run in runs) * 1e3 for k in (0, 1))
    (_, result), (_, optimizer) = runs[0]
    print(
        f"| {path.name} | {others / ours:.1f} | {ours:,.0f} | {result.iterations} | {result.cost:.9g} "
        f"| {others:,.0f} | {optimizer.iterations()} | {optimizer.error():.9g} |"
    )


if __name__ == "__main__":
    print("| problem | speed-up | ours, ms | steps | cost | GTSAM, ms | steps | cost |")
    print("| --- " * 8 + "|")
    for name in sys.argv[1:]:
        compare(Path(name), 9)
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder, "generated"))
        compare(Path(folder, "generated"), 3)
