"""Plan for a 7-joint arm from a URDF: past a pillar and into a shelf, under hard limits."""

import itertools
from pathlib import Path

import pictures
import torch
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from torch_mlu_cross import factor

torch.set_default_dtype(torch.float64)
arguments = pictures.parse(__doc__, "arm", 32, "states")
arm = factor.Arm.from_urdf(Path(__file__).with_name("arm.urdf"))
seconds = torch.linspace(0, 2.0, arguments.size)

# Each box is its lowest and its highest corner: a pillar, and two boards of a shelf.
boxes = torch.tensor(
    [
        [[0.45, -0.1, 0.0], [0.65, 0.1, 1.1]],
        [[-0.35, 0.55, 0.28], [0.35, 0.9, 0.33]],
        [[-0.35, 0.55, 0.67], [0.35, 0.9, 0.72]],
    ]
)
ticks = torch.linspace(-1.2, 1.2, 81)
points = torch.stack(torch.meshgrid(ticks, ticks, ticks + 0.6, indexing="ij"), -1)
past = torch.maximum(boxes[:, 0] - points[..., None, :], points[..., None, :] - boxes[:, 1])
to_boxes = (past.relu().norm(dim=-1) + past.amax(-1).clamp(max=0)).amin(-1)
to_floor = points[..., 2]
grid = factor.DistanceGrid(torch.minimum(to_boxes, to_floor), [-1.2, -1.2, -0.6], cell=0.03)

start = torch.tensor([-1.1, 0.7, 0.0, 1.3, 0.0, 0.9, 0.0] + [0.0] * 7)
goal = factor.Pose([-torch.pi / 2, 0, 0], [0.0, 0.75, 0.5])  # The tool points along +y.

graph = factor.Graph()
x = graph.add_vectors(start.expand(arguments.size, -1), name="state")
graph.fix(x[0])
graph.fix(x[-1], entries=slice(7, None))  # It ends at rest, in any posture.
graph.add(factor.smoothness(x[:-1], x[1:], dt=seconds[1]))
graph.constrain(factor.reach(x[-1], arm, goal))
graph.constrain(factor.collision(x[:-1], x[1:], grid, arm, margin=0.02))
graph.constrain(factor.self_collision(x[:-1], x[1:], arm, margin=0.02))
graph.constrain(factor.joint_limits(x, arm.lower, arm.upper))
graph.constrain(factor.speed_limit(x, arm.max_speed, each=True))
result = graph.optimize()

angles, rates = result[x].chunk(2, 1)
shares, miss = rates / arm.max_speed, (arm.pose(angles[-1]) - goal).vector().norm()
print(f"{result.reason}, feasible {result.feasible}", *result.notes, sep="; ")
print(f"clearance {result.clearance:.3f} m, miss {miss:.0e}, top speed {shares.abs().max():.3f}")

left, right = pictures.panels(2)
left.remove()
scene = right.figure.add_subplot(1, 2, 1, projection="3d", computed_zorder=False)
for box, axis, side in itertools.product(boxes, range(3), range(2)):
    corners = torch.tensor([[side, 0, 0], [side, 0, 1], [side, 1, 1], [side, 1, 0]]).roll(axis, 1)
    scene.add_collection(Poly3DCollection([box.gather(0, corners)], color="0.4", alpha=0.15))
for k in torch.linspace(0, len(x) - 1, 6).round().long().tolist():
    joints = torch.cat([torch.zeros(1, 3), arm.positions(angles[k])])
    scene.plot(*joints.T, "o-", color="tab:blue", alpha=0.25 + 0.75 * k / len(x), lw=4, ms=5)
scene.plot(*arm.pose(angles).t.T, color="tab:red")
scene.set(title="the arm, darker as time passes, and its tool's way", aspect="equal")
scene.set(xticks=[0, 0.5], yticks=[-0.5, 0, 0.5], zticks=[0, 0.5, 1])
scene.view_init(22, -160)
right.plot(seconds, shares, label=arm.joint_names)
right.hlines([-1, 1], 0, seconds[-1], colors="0.4", linestyles="--")
right.set(title="each joint's rate, as a share of its limit", xlabel="s")
right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
pictures.save(right, arguments.output)
