"""Write a g2o file for `torch-mlu-cross solve`: a drifting robot that spirals round a sphere.

python examples/pose_graph.py
torch-mlu-cross solve out/sphere.g2o --plot out/sphere.png
"""

import argparse
import itertools
import math
from pathlib import Path

import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

SIGMAS = torch.tensor([0.05] * 3 + [0.01] * 3, dtype=torch.float64)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--output", type=Path, default=Path("out/sphere.g2o"))
parser.add_argument("--size", type=int, default=50, help="laps, and poses in each (default: 50)")
arguments = parser.parse_args()
lap, count = arguments.size, arguments.size**2

k = torch.arange(count, dtype=torch.float64)
_, y, z = torch.eye(3, dtype=torch.float64)
longitude, latitude = 2 * math.pi * k / lap, 2.8 * (k / count - 0.5)
truth = Pose(longitude[:, None] * z, 0 * z) + Pose(latitude[:, None] * y, 0 * z)
truth = truth + Pose(0 * z, [50, 0, 0])

# Odometry to the next pose, and a loop closure to the pose that is one lap on.
first = torch.cat([torch.arange(count - 1), torch.arange(count - lap)])
second = torch.cat([torch.arange(1, count), torch.arange(lap, count)])
torch.manual_seed(0)
error = SIGMAS * torch.randn(len(first), 6)
measured = (truth[second] - truth[first]) + Pose(error[:, 3:], error[:, :3])

graph = factor.Graph()
x = graph.add_poses(Pose.stack(list(itertools.accumulate(measured[: count - 1], initial=truth[0]))))
graph.add(factor.between(x[first], x[second], measured), sigmas=SIGMAS)
arguments.output.parent.mkdir(parents=True, exist_ok=True)
factor.write(arguments.output, graph)
print(f"saved {arguments.output}")
