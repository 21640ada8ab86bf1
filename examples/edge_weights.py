"""All three parts: a network learns to weigh edges through the solver, and its settings are swept.

Each edge of a 3-D pose graph is a scan match. Its noise depends on two things that the matcher
reports, in a way that the network is not told. It sees only the error of the solved trajectory.
"""

import math

import pictures
import torch
from torch import nn

from torch_mlu_cross import factor
from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.factor import Pose

POSES = 16
ANGLES = torch.arange(POSES) * 2 * math.pi / POSES
TRUTH = Pose(
    ANGLES[:, None] * torch.tensor([0, 0, 1]),
    torch.stack([5 * ANGLES.cos(), 5 * ANGLES.sin(), (2 * ANGLES).sin()], 1),
)
# Each pose is matched with the three that follow it round the loop.
FIRST = torch.arange(POSES).repeat(3)
SECOND = (FIRST + torch.tensor([1, 2, 3]).repeat_interleave(POSES)) % POSES


def true_sigmas(features):
    """Little overlap spoils the translation, and blur spoils the rotation."""
    overlap, blur = features.unbind(-1)
    sigmas = torch.stack([0.3 * (-4 * overlap).exp(), 0.002 + 0.1 * blur**4], -1)
    return sigmas.repeat_interleave(3, -1)


def scans(count):
    features = torch.rand(count, len(FIRST), 2)
    error = true_sigmas(features) * torch.randn(count, len(FIRST), 6)
    return features, (TRUTH[SECOND] - TRUTH[FIRST]) + Pose(error[..., 3:], error[..., :3])


def trajectory_error(weigh, features, measured):
    graph = factor.Graph(batch=len(features))
    x = graph.add_poses(POSES, dim=3)
    graph.add(factor.prior(x[0], TRUTH[0]), sigmas=1e-3)
    graph.add(factor.between(x[FIRST], x[SECOND], measured), sigmas=weigh(features))
    return (graph.optimize()[x].t - TRUTH.t).square().sum(-1).mean().sqrt()


@orch.define
def held_out():
    with orch.seeded(1000):
        return scans(100)


@orch.define
def train(width, lr, seed, steps):
    with orch.seeded(seed):
        network = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 6), nn.Softplus())
        optimizer = torch.optim.Adam(network.parameters(), lr)
        for _ in range(steps):
            optimizer.zero_grad()
            trajectory_error(network, *scans(8)).backward()
            optimizer.step()
    return network


@orch.define
def evaluate(weigh, data):
    with torch.no_grad():
        return trajectory_error(weigh, *data)


@orch.define(reduce="seed")
def mean_and_spread(errors):
    return torch.stack([errors.mean(0), errors.std(0)])


arguments = pictures.parse(__doc__, "edge_weights", 60, "training steps")
networks = train(
    orch.Dim("width", [2, 16]),
    orch.Dim("lr", [0.01, 0.03, 0.1]),
    orch.Dim("seed", range(3)),
    arguments.size,
)
given = orch.Dim("weights", {"equal": lambda features: 1.0, "true": true_sigmas})
with orch.Runtime(cache=arguments.output.parent / "cache"):
    learnt = mean_and_spread(evaluate(networks, held_out())).run()
    baselines = evaluate(given, held_out()).run()
print(f"{learnt.hits} cells from the cache, {learnt.computed} computed")
equal, true = baselines.tensor.tolist()
best = learnt.tensor[..., 0].min()
print(f"held-out RMS error: equal weights {equal:.3f} m, learnt {best:.3f} m, true {true:.3f} m")

axes = pictures.panels(1)
for width in learnt.coords["width"]:
    means, spreads = learnt.sel(width=width).tensor.T
    axes.errorbar(learnt.coords["lr"], means, spreads, marker="o", label=f"{width} hidden units")
axes.axhline(equal, color="0.5", linestyle=":", label="equal weights")
axes.axhline(true, color="0.5", linestyle="--", label="true sigmas")
axes.set(xscale="log", xlabel="learning rate", ylabel="held-out RMS error, m", ylim=(0, None))
axes.legend()
pictures.save(axes, arguments.output)
