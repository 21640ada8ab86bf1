"""Plan round obstacles for a disc and for an arm, each from a straight line that collides."""

import pictures
import torch

from torch_mlu_cross import factor

torch.set_default_dtype(torch.float64)
arguments = pictures.parse(__doc__, "plan", 40, "states")
ticks = torch.linspace(-2, 2, 201)
cells = torch.stack(torch.meshgrid(ticks, ticks, indexing="ij"), -1)


def discs(*circles) -> factor.DistanceGrid:
    inside = [(cells - torch.tensor([x, y])).norm(dim=-1) < radius for x, y, radius in circles]
    return factor.DistanceGrid.from_occupancy(
        torch.stack(inside).any(0), origin=[-2, -2], cell=0.02
    )


def plan(axes, name, start, goal, grid, body):
    start, goal = torch.tensor(start), torch.tensor(goal)
    line = start.lerp(goal, torch.linspace(0, 1, arguments.size)[:, None])
    graph = factor.Graph()
    x = graph.add_vectors(torch.cat([line, 0 * line], 1), name="state")
    graph.fix(x[[0, -1]])
    graph.add(factor.smoothness(x[:-1], x[1:], dt=5 / (len(x) - 1)))
    graph.add(factor.collision(x[:-1], x[1:], grid, body, margin=0.1), sigmas=0.05)
    graph.add(factor.speed_limit(x, 1.3, margin=0.05), sigmas=0.02)
    graph.add(
        factor.joint_limits(x, [-1.9] * len(start), [1.9] * len(start), margin=0.05), sigmas=0.02
    )
    before, result = graph.optimize(max_iterations=0), graph.optimize()
    print(
        f"{name}: {result.reason}, feasible {result.feasible}, "
        f"clearance {before.clearance:.3f} -> {result.clearance:.3f}"
    )
    axes.contourf(ticks, ticks, grid.values.T, [-9, 0], colors="0.4")
    axes.set(title=f"{name}: clearance {result.clearance:.2f}", aspect="equal")
    return line, result[x][:, : len(start)]


left, right = pictures.panels(2)
obstacles = discs((-0.7, -0.5, 0.45), (0.5, 0.2, 0.5), (0.6, 1.5, 0.3))
line, way = plan(left, "disc", [-1.7, -1.6], [1.7, 1.6], obstacles, 0.08)
left.plot(*line.T, "--", color="tab:red", label="straight")
left.plot(*way.T, ".-", color="tab:blue", label="planned")
left.legend(loc="lower right")

arm = factor.Arm(axes=[[0, 0, 1]] * 3, links=[[0.6, 0, 0]] * 3, radius=0.04)
line, way = plan(right, "arm", [-1.2, 0.1, 0.1], [1.2, 0.1, 0.1], discs((1.65, 0.1, 0.3)), arm)
right.plot(*arm.positions(line)[:, -1, :2].T, "--", color="tab:red")
for joints in arm.positions(way[::2]):
    right.plot(*joints[:, :2].T, ".-", color="tab:blue", alpha=0.5)
pictures.save(right, arguments.output)
