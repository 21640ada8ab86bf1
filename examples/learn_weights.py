"""Learn how far to trust each sensor, by training through the solver on batches of graphs."""

import pictures
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
arguments = pictures.parse(__doc__, "learn_weights", 60, "training steps")
POSES = 20
# Wheels are good at distance and poor at turns, a scanner is the other way round, and GPS is coarse.
TRUE_SIGMAS = torch.tensor([0.02, 0.02, 0.15, 0.3, 0.3, 0.01, 1.0, 1.0])


def drives(count):
    steps = Pose(0.3 * torch.randn(count, POSES - 1, 1), [1, 0])
    poses = [Pose.identity(2, count)]
    for k in range(POSES - 1):
        poses.append(poses[-1] + steps[:, k])
    positions = torch.stack([pose.t for pose in poses], 1)
    wheels, scanner, gps = (TRUE_SIGMAS * torch.randn(count, POSES, 8)).split([3, 3, 2], -1)
    odometry = [steps + Pose(error[:, 1:, 2:], error[:, 1:, :2]) for error in (wheels, scanner)]
    return positions, *odometry, positions + gps


def trajectory_error(sigmas, positions, wheels, scanner, fixes):
    graph = factor.Graph(batch=len(positions))
    x = graph.add_poses(POSES, dim=2)
    graph.fix(x[0])
    graph.add(factor.between(x[:-1], x[1:], wheels), sigmas=sigmas[:3])
    graph.add(factor.between(x[:-1], x[1:], scanner), sigmas=sigmas[3:6])
    graph.add(factor.gps(x, fixes), sigmas=sigmas[6:])
    return (graph.optimize()[x].t - positions).square().sum(-1).mean().sqrt()


held_out, log_sigmas = drives(200), torch.zeros(8, requires_grad=True)
optimizer, curve = torch.optim.Adam([log_sigmas], lr=0.15), []
for step in range(arguments.size + 1):
    if step % 5 == 0:
        curve.append((step, trajectory_error(log_sigmas.detach().exp(), *held_out).item()))
    optimizer.zero_grad()
    trajectory_error(log_sigmas.exp(), *drives(32)).backward()
    optimizer.step()

ideal = trajectory_error(TRUE_SIGMAS, *held_out).item()
print(
    f"held-out RMS error {curve[0][1]:.3f} -> {curve[-1][1]:.3f} m; the true sigmas give {ideal:.3f}"
)
axes = pictures.panels(1)
axes.plot(*zip(*curve, strict=True), ".-", label="learnt sigmas")
axes.axhline(ideal, color="0.5", linestyle="--", label="true sigmas")
axes.set(xlabel="training step", ylabel="held-out RMS error, m", ylim=(0, None))
axes.legend()
pictures.save(axes, arguments.output)
