"""Fuse an IMU, GPS, LiDAR odometry and a camera in one graph, on a simulated figure of eight."""

import math

import pictures
import torch
from matplotlib.patches import Ellipse

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
arguments = pictures.parse(__doc__, "localise", 60, "key frames")
frames, rate, seconds = arguments.size, 100, 30.0

# The truth, at the IMU's rate. The vehicle faces along +x, and its camera looks straight down.
dt = seconds / (frames * rate)
phase = torch.arange(frames * rate + 2) * dt * 2 * math.pi / seconds
path = torch.stack([30 * phase.sin(), 12 * (2 * phase).sin(), 10 + phase.cos()], 1)
velocity = torch.gradient(path, spacing=dt, dim=0, edge_order=2)[0]
heading = Pose(velocity[:, 1:2].atan2(velocity[:, :1]) * torch.tensor([0, 0, 1]), path)
fine = heading + Pose([math.pi, 0, 0], [0, 0, 0])
truth = fine[: frames * rate + 1 : rate]


def noisy(x, sigma):
    return x + sigma * torch.randn_like(x)


force = velocity.diff(dim=0) / dt + torch.tensor([0, 0, 9.81])
felt = Pose(-fine.phi[:-1], [0, 0, 0]).transform(force)[:-1] + torch.tensor([0.05, -0.03, 0.02])
turning = (fine[1:] - fine[:-1]).phi[:-1] / dt
inertial = factor.preintegrate(
    noisy(felt, 0.01 / dt**0.5),
    noisy(turning, 0.001 / dt**0.5),
    dt,
    accelerometer_sigma=0.01,
    gyroscope_sigma=0.001,
    counts=[rate] * frames,
)
steps = truth[1:] - truth[:-1]
scans = Pose(noisy(steps.phi, 0.01), noisy(steps.t, 0.1))
antenna, lens = [0.5, 0, -0.3], [300, -0.05, 0]
fixes = noisy(truth[::10].transform(antenna), 0.5)
markers = truth.t[5::20] * torch.tensor([1, 1, 0]) + torch.tensor([1, 2, 0])
seer, seen = (torch.cdist(truth.t[:, :2], markers[:, :2]) < 8).nonzero().T
ray = truth[seer].inverse().transform(markers[seen])
p = ray[:, :2] / ray[:, 2:]
pixels = noisy(300 * (1 - 0.05 * p.square().sum(1, keepdim=True)) * p, 1.0)

dead_reckoning = [truth[0]]
for scan in scans:
    dead_reckoning.append(dead_reckoning[-1] + scan)
dead_reckoning = Pose.stack(dead_reckoning)

graph = factor.Graph()
x, v = graph.add_poses(dead_reckoning), graph.add_vectors(frames + 1, dim=3, name="velocity")
bias, points = graph.add_vectors([0] * 6, name="bias"), graph.add_vectors(markers, name="marker")
graph.fix(points)
graph.add(factor.between(x[:-1], x[1:], scans), sigmas=[0.1] * 3 + [0.01] * 3)
graph.add(factor.imu(x[:-1], v[:-1], x[1:], v[1:], bias, inertial))
graph.add(factor.gps(x[::10], fixes, lever_arm=antenna), sigmas=0.5)
graph.add(factor.reprojection(x[seer], points[seen], lens, pixels))
result = graph.optimize()

errors = [
    (poses.t - truth.t).square().sum(1).mean().sqrt() for poses in (dead_reckoning, result[x])
]
print(f"{result.reason}; RMS error {errors[0]:.3f} m from LiDAR alone and {errors[1]:.3f} m fused")
print("accelerometer bias", result[bias][:3].numpy().round(3))

axes = pictures.panels(1)
axes.figure.set_size_inches(9, 4.8)
axes.plot(*path[:, :2].T, color="0.75", linewidth=4, label="truth")
axes.plot(*dead_reckoning.t[:, :2].T, "--", color="tab:red", label="LiDAR alone")
axes.plot(*result[x].t[:, :2].T, ".", color="tab:blue", label="fused, with 10 sigma")
axes.plot(*fixes[:, :2].T, "x", color="tab:green", label="GPS")
axes.plot(*markers[:, :2].T, "s", color="tab:orange", label="markers")
to_world = result[x].rotation_matrix()
spreads = (to_world @ result.covariance(x)[:, :3, :3] @ to_world.mT)[:, :2, :2]
for centre, (variances, directions) in zip(
    result[x].t, map(torch.linalg.eigh, spreads), strict=True
):
    angle = math.degrees(directions[1, 0].atan2(directions[0, 0]))
    axes.add_patch(Ellipse(centre[:2], *(20 * variances.sqrt()).tolist(), angle=angle, alpha=0.2))
axes.set(aspect="equal", xlabel="x, m", ylabel="y, m")
axes.legend(ncols=5, loc="upper center", bbox_to_anchor=(0.5, 1.12), frameon=False)
pictures.save(axes, arguments.output)
