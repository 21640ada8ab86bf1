"""Plans, checked against the obstacles' exact shapes."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Arm, DistanceGrid, GraphError

from .test_factors import assert_jacobian_is_right
from .worlds import F64

ARM = Arm([[0, 0, 1], [0, 1, 0], [0, 2, 0]], [[0, 0, 0.3], [0.8, 0, 0], [0.7, 0, 0]], radius=0.05)
PLANAR = Arm([[0, 0, 1]] * 3, [[0.6, 0, 0]] * 3, radius=0.05, base=[0.1, 0, 0])


def ball(centre, radius):
    """Its exact distance function, and that on a grid."""

    def distance(points):
        return (points - torch.tensor(centre, dtype=F64)).norm(dim=-1) - radius

    axes = [torch.linspace(-2, 2, 81, dtype=F64)] * len(centre)
    points = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
    return distance, DistanceGrid(distance(points), [-2] * len(centre), 0.05)


def straight_plan(start, goal, count=25):
    graph, start, goal = (
        factor.Graph(),
        torch.tensor(start, dtype=F64),
        torch.tensor(goal, dtype=F64),
    )
    line = start.lerp(goal, torch.linspace(0, 1, count, dtype=F64)[:, None])
    x = graph.add_vectors(torch.cat([line, 0 * line], 1))
    graph.fix(x[[0, -1]])
    graph.add(factor.smoothness(x[:-1], x[1:], 4 / (count - 1)))
    return graph, x


def densely(states):
    positions = states.chunk(2, 1)[0]
    return positions[:-1].lerp(positions[1:], torch.linspace(0, 1, 100, dtype=F64)[:, None, None])


@pytest.mark.parametrize("dim", [2, 3])
def test_a_grid_interpolates_with_the_right_gradient(dim):
    distance, grid = ball([0.3, -0.2, 0.1][:dim], 0.5)
    points = 1 + 0.8 * torch.rand(50, dim, dtype=F64)
    torch.testing.assert_close(grid.distance(points), distance(points), atol=1e-5, rtol=0)
    assert torch.autograd.gradcheck(grid.distance, points[:5].requires_grad_())
    assert grid.distance([9] * dim).item() == pytest.approx(
        distance(torch.full((dim,), 2.0)).item()
    )
    coarse = DistanceGrid.from_occupancy(grid.values < 0, grid.origin, grid.cell)
    assert (coarse.values - grid.values).abs().max() < grid.cell


def test_an_arms_kinematics_are_scipys():
    angles = torch.randn(3, dtype=F64)
    turn, expected = Rotation.identity(), [np.zeros(3)]
    for axis, link, angle in zip(ARM.axes.numpy(), ARM.links.numpy(), angles.tolist(), strict=True):
        turn = turn * Rotation.from_rotvec(axis / np.linalg.norm(axis) * angle)
        expected.append(expected[-1] + turn.apply(link))
    np.testing.assert_allclose(ARM.positions(angles), expected, atol=1e-14)
    by_autograd = torch.func.jacrev(lambda q: ARM.positions(q)[-1])(angles)
    torch.testing.assert_close(ARM.jacobian(angles[None])[0], by_autograd)


FACTORS = {
    "smoothness": lambda x: factor.smoothness(x[:-1], x[1:], torch.rand(4) + 0.1, 2.0),
    "point": lambda x: factor.collision(x[:-1], x[1:], ball([0, 0, 0], 0.5)[1], 0.1, margin=1),
    "arm": lambda x: factor.collision(x[:-1], x[1:], ball([1, 0, 0], 0.5)[1], ARM, margin=0.6),
    "planar": lambda x: factor.collision(x[:-1], x[1:], ball([1, 0], 0.5)[1], PLANAR, margin=0.6),
    "joints": lambda x: factor.joint_limits(
        x, [-0.3, -math.inf, 0], [0.3, 0, math.inf], margin=0.1
    ),
    "one limit for all": lambda x: factor.joint_limits(x, -math.inf, torch.tensor(0.2)),
    "speed": lambda x: factor.speed_limit(x, 0.5, margin=0.1),
    "rates": lambda x: factor.speed_limit(x, [0.2, 0.3, 0.4], margin=0.1, each=True),
    "reach": lambda x: factor.reach(x, ARM, [1, 0, 1]),
    "reach in the plane": lambda x: factor.reach(x, PLANAR, [1, 0]),
}


@pytest.mark.parametrize("name", FACTORS)
def test_jacobians(name):
    graph = factor.Graph()
    graph.add(FACTORS[name](graph.add_vectors(0.7 * torch.randn(5, 6, dtype=F64))))
    assert_jacobian_is_right(graph)


def test_smoothness_alone_gives_the_cubic_of_least_acceleration():
    graph, x = straight_plan([0.0], [1.0], count=9)
    result, s = graph.optimize(), torch.linspace(0, 1, 9, dtype=F64)
    torch.testing.assert_close(result[x][:, 0], 3 * s**2 - 2 * s**3)
    assert result.cost == pytest.approx(6 / 4**3)
    assert (result.clearance, result.limit_excess, result.feasible) == (math.inf, 0, True)


@pytest.mark.parametrize("dim", [2, 3])
def test_a_point_robot_finds_a_way_round_within_its_speed(dim):
    distance, grid = ball([0.1, -0.05, 0.02][:dim], 0.6)
    graph, x = straight_plan([-1.5] * dim, [1.5] * dim)
    graph.add(factor.collision(x[:-1], x[1:], grid, 0.1, margin=0.1), sigmas=0.02)
    limit = 1.05 * dim**0.5
    graph.add(factor.speed_limit(x, limit, margin=0.05), sigmas=0.01)
    before, result = graph.optimize(max_iterations=0), graph.optimize()
    assert not before.feasible and distance(densely(before[x])).min() < 0
    assert result.converged and result.feasible
    assert (
        0
        < result.clearance
        == pytest.approx(distance(densely(result[x])).min().item() - 0.1, abs=2e-3)
    )
    assert limit - 0.1 < result[x][:, dim:].norm(dim=1).max() < limit


@pytest.mark.parametrize(
    ("arm", "centre"), [(ARM, [1.2, 0, 0.2]), (PLANAR, [1.7, 0.1])], ids=["3-D", "planar"]
)
def test_an_arm_finds_a_way_round_within_its_joint_limits(arm, centre):
    distance, grid = ball(centre, 0.3)
    graph, x = straight_plan([-1, 0, 0.3], [1, 0, 0.3])
    graph.add(factor.collision(x[:-1], x[1:], grid, arm, margin=0.08), sigmas=0.02)
    graph.add(factor.joint_limits(x, [-2, -0.2, -2], [2, 1.5, 2], margin=0.05), sigmas=0.01)

    def clearance(states):
        joints = arm.positions(densely(states))[..., : len(centre)]
        along = torch.linspace(0, 1, 40, dtype=F64).view(-1, 1, 1, 1, 1)
        return (
            distance(joints[..., :-1, :].lerp(joints[..., 1:, :], along)).min().item() - arm.radius
        )

    result = graph.optimize()
    assert clearance(graph.guess()[x]) < 0 and result.converged and result.feasible
    assert 0 < result.clearance == pytest.approx(clearance(result[x]), abs=3e-3)
    assert result[x][:, 1].min() > -0.2


def test_a_plan_that_cannot_keep_its_limits_says_so():
    graph, x = straight_plan([0.0], [4.0])
    graph.add(factor.speed_limit(x, 0.5, margin=0.01), sigmas=1.0)
    result = graph.optimize()
    assert result.converged and not result.feasible
    assert result.limit_excess == pytest.approx(result[x][:, 1].max().item() - 0.5)


def test_an_obstacle_that_falls_between_the_samples_is_still_reported():
    graph, x = straight_plan([-1.5, 0.0], [1.5, 0.0], count=2)
    graph.add(factor.collision(x[0], x[1], ball([0.7, 0], 0.1)[1], margin=0.05, samples=1))
    assert not graph.optimize().feasible


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: factor.collision(x, x, ball([0, 0], 1)[1], margin=0.1), "has 4 entries, not 6"),
        (lambda x: factor.collision(x, x, ball([0] * 3, 1)[1], -1, margin=0), "a radius of 0 or"),
        (lambda x: factor.smoothness(x, x, 0), "must be positive"),
        (lambda x: factor.joint_limits(x, [0] * 3, [0.1] * 3, margin=0.1), "two margins"),
        (lambda x: Arm([[0, 0, 0]], [[1, 0, 0]]), "direction of an axis"),
        (lambda x: DistanceGrid(torch.zeros(4, 4), [0, 0, 0], 1), "an origin"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(GraphError, match=message):
        make(factor.Graph().add_vectors(2, dim=6))
