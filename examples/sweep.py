"""Sweep the solver over graphs, noise levels and seeds. Run it again with one more level:

python examples/sweep.py
python examples/sweep.py "solve.noise.dim=[1e-2, 3e-2, 1e-1, 2e-1]"
"""

import argparse
import math
from pathlib import Path

import pictures
import torch

from torch_mlu_cross import factor
from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.factor import Pose


def trajectory(shape: str, poses: int) -> Pose:
    k = torch.arange(poses, dtype=torch.float64)
    if shape == "ring":
        angle = k * 4 * math.pi / poses
        return Pose(angle, torch.stack([angle.sin(), 1 - angle.cos()], 1) * poses / (4 * math.pi))
    row, column = k // 20, k % 20
    return Pose(
        math.pi * (row % 2), torch.stack([torch.where(row % 2 == 0, column, 19 - column), row], 1)
    )


@orch.define
def solve(shape, noise, seed, poses):
    """The RMS position error of one noisy graph."""
    truth = trajectory(shape, poses)
    first, second = (torch.cdist(truth.t, truth.t) < 1.1).triu(1).nonzero().T
    with orch.seeded(seed):
        error = noise * torch.randn(len(first), 3, dtype=torch.float64)
    graph = factor.Graph()
    x = graph.add_poses(poses, dim=2)
    measured = (truth[second] - truth[first]) + Pose(0.2 * error[:, 2], error[:, :2])
    graph.add(factor.between(x[first], x[second], measured), sigmas=[noise, noise, 0.2 * noise])
    return (graph.optimize()[x].t - truth.t).square().sum(1).mean().sqrt()


@orch.define(reduce="seed")
def mean_and_spread(errors):
    return torch.stack([errors.mean(0), errors.std(0)])


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("overrides", nargs="*", help="such as solve.poses=100")
parser.add_argument("--output", type=Path, default=Path("out/sweep.png"))
arguments = parser.parse_args()

with orch.Config(Path(__file__).with_suffix(".yaml"), arguments.overrides):
    summary = mean_and_spread(solve())
result = orch.Runtime(cache=arguments.output.parent / "cache").run(summary)
print(f"{result.hits} cells from the cache, {result.computed} computed")

axes = pictures.panels(1)
for shape in result.coords["shape"]:
    axes.errorbar(
        result.coords["noise"], *result.sel(shape=shape).tensor.T, marker="o", label=shape
    )
axes.set(xscale="log", yscale="log", xlabel="noise, m", ylabel="RMS error over seeds, m")
axes.legend()
pictures.save(axes, arguments.output)
