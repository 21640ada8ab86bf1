"""Goals, self-collisions, other starts, and what `feasible` promises."""

import math

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor, use_backend
from torch_mlu_cross.factor import Arm, DistanceGrid, GraphError, Pose
from torch_mlu_cross.factor.starts import detours

from .test_factors import assert_jacobian_is_right
from .test_planning import ARM, PLANAR, ball, densely, straight_plan
from .worlds import F64

# A slide under two turns, with a sphere on the base and off the line of each link.
CRANE = Arm(
    [[0, 0, 1], [1, 0, 0], [0, 1, 0]],
    [[0, 0, 0.5], [0.3, 0, 0], [0.4, 0, 0]],
    prismatic=[False, True, False],
    spheres=(
        [0, 1, 2, 3],
        [[0, 0, 0], [0, 0.1, 0.4], [0.1, 0, 0], [0.4, 0.1, 0]],
        [0.2, 0.1, 0.1, 0],
    ),
    tip_rotation=[0.3, 0.2, -1],
)


def walled():
    """A long wall with one door, far from the way along y = 0."""
    ticks = torch.linspace(-2, 2, 81, dtype=F64)
    x, y = torch.meshgrid(ticks, ticks, indexing="ij")
    return DistanceGrid.from_occupancy((x.abs() < 0.3) & ((y - 1.4).abs() > 0.3), [-2, -2], 0.05)


def through_the_wall(ends=(-1.5, 1.5), graph=None):
    """`ends` are the x of the start and the goal, for each graph if there are several."""
    ends = torch.tensor(ends, dtype=F64)
    graph = graph or factor.Graph(batch=len(ends) if ends.dim() > 1 else None)
    guess = torch.zeros(*ends.shape[:-1], 21, 4, dtype=F64)
    guess[..., 0] = ends[..., :1].lerp(ends[..., 1:], torch.linspace(0, 1, 21, dtype=F64))
    x = graph.add_vectors(guess, name="state")
    graph.fix(x[[0, -1]])
    graph.add(factor.smoothness(x[:-1], x[1:], 0.2))
    graph.add(factor.collision(x[:-1], x[1:], WALL, 0.1, margin=0.1), sigmas=0.02)
    return graph, x


WALL = walled()
FACTORS = {
    "spheres": lambda x: factor.collision(
        x[:-1], x[1:], ball([1, 0, 0], 0.5)[1], CRANE, margin=0.6
    ),
    "itself": lambda x: factor.self_collision(x[:-1], x[1:], CRANE, margin=2),
    "a pose": lambda x: factor.reach(x, CRANE, Pose([0.1, 0.2, 0.3], [1, 0, 1])),
    "a pose in the plane": lambda x: factor.reach(x, PLANAR, Pose([0.4], [1, 0])),
}


@pytest.mark.parametrize("name", FACTORS)
def test_jacobians(name):
    graph = factor.Graph()
    graph.add(FACTORS[name](graph.add_vectors(1.5 * torch.randn(12, 6, dtype=F64))))
    assert not graph.uncompiled() and graph.cost() > 0
    assert_jacobian_is_right(graph)


def test_a_goals_residual_is_the_tips_pose_seen_from_it():
    angles, target = torch.randn(3, dtype=F64), Pose([0.1, 0.2, 0.3], [1, 0, 1])
    graph = factor.Graph()
    graph.add(factor.reach(graph.add_vectors(angles.repeat(2)), CRANE, target), sigmas=range_of(6))
    error = (CRANE.pose(angles) - target).vector() / range_of(6)
    torch.testing.assert_close(graph.cost(), 0.5 * error.square().sum())


def range_of(count):
    return torch.arange(1, count + 1, dtype=F64)


def test_a_plan_ends_at_a_pose_of_the_tip():
    graph, x = straight_plan([0.2, 0.3, 0.4], [0.2, 0.3, 0.4])
    graph.free(x[-1])
    graph.fix(x[-1], entries=slice(3, None))
    graph.constrain(factor.reach(x[-1], PLANAR, Pose([2.0], [0.5, 1.2])))
    result = graph.optimize()
    angles = result[x[-1]][:3]
    assert result.feasible and angles.sum().item() == pytest.approx(2.0)
    assert PLANAR.positions(angles)[-1].tolist() == pytest.approx([0.5, 1.2, 0])


def test_an_arm_keeps_clear_of_itself():
    arm = Arm([[0, 0, 1]] * 3, [[0.6, 0, 0], [0.3, 0, 0], [0.6, 0, 0]], radius=0.04)

    def gap(states):
        joints = arm.positions(densely(states)[::5]).flatten(0, 1)
        along = torch.linspace(0, 1, 60, dtype=F64)[:, None]
        first, last = (joints[:, k, None].lerp(joints[:, k + 1, None], along) for k in (0, 2))
        return torch.cdist(first, last).min().item() - 0.08

    graph, x = straight_plan([0, 2.2, 0.3], [0, 0.3, 2.2])
    graph.add(factor.self_collision(x[:-1], x[1:], arm, margin=0.05), sigmas=0.01)
    graph.add(factor.prior(x[12], [0, 2.2, 2.2, 0, 0, 0]), sigmas=0.3)
    folded = graph.guess().replace(x[12], [0, 2.2, 2.2, 0, 0, 0])
    assert gap(folded[x]) < 0 and not graph.optimize(folded, max_iterations=0).feasible
    result = graph.optimize()
    assert result.feasible and result.clearance == pytest.approx(gap(result[x]), abs=0.008)
    with pytest.raises(GraphError, match="no two links"):
        factor.self_collision(x[:-1], x[1:], arm, margin=0.05, ignore=[("link 3", 1)])
    with pytest.raises(GraphError, match="ignore takes pairs of the links link 0, "):
        factor.self_collision(x[:-1], x[1:], arm, margin=0.05, ignore=[("hand", 1)])


@pytest.mark.parametrize("arm", [ARM, CRANE], ids=["round links", "spheres"])
def test_a_positive_clearance_is_never_wrong_however_far_apart_the_states_are(arm):
    distance, grid = ball([0.7, 0, 0.4], 0.12)
    graph = factor.Graph(batch=200)
    ends = torch.randn(200, 2, 6, dtype=F64) * torch.tensor([2, 0.4, 0.6, 0, 0, 0])
    x = graph.add_vectors(ends)
    graph.fix(x)
    graph.add(factor.collision(x[0], x[1], grid, arm, margin=0.01, samples=1))
    way = ends[:, :1, :3].lerp(ends[:, 1:, :3], torch.linspace(0, 1, 400, dtype=F64)[:, None])
    if arm.spheres:
        gaps = (distance(arm.centres(way)) - arm.spheres.radius)[..., 1:].amin((1, 2))
    else:
        joints, along = arm.positions(way), torch.linspace(0, 1, 20, dtype=F64).view(-1, 1, 1, 1, 1)
        points = joints[..., :-1, :].lerp(joints[..., 1:, :], along)
        gaps = distance(points).amin((0, 2, 3)) - arm.radius
    result = graph.optimize(initialize=False)
    assert (gaps < 0).sum() > 20 and not result.feasible[gaps < 0].any()
    assert result.feasible[gaps > 0.01].all()
    torch.testing.assert_close(result.clearance[gaps > 0], gaps[gaps > 0], atol=0.01, rtol=0)


def test_a_plan_that_ends_in_collision_is_tried_from_other_starts_as_one_batch(monkeypatch):
    graph, x = through_the_wall()
    stuck = graph.optimize(retries=0)
    assert not stuck.feasible and not graph.optimize(stuck).feasible
    sizes, descend = [], detours.descend
    monkeypatch.setattr(
        detours, "descend", lambda p, *r: sizes.append(p.form.graphs) or descend(p, *r)
    )
    result = graph.optimize()
    assert sizes == [16, 16, 1] and "of 16 other starts led to one that is" in result.notes[0]
    assert result.converged and result.feasible and WALL.distance(densely(result[x])).min() > 0.1
    assert result[x[[0, -1]]].equal(graph.guess()[x[[0, -1]]])
    assert result.cost == pytest.approx(graph.cost(result).item())
    assert graph.optimize()[x].equal(result[x])
    assert graph.optimize(stuck, initialize=True).feasible
    assert "other starts" not in graph.optimize(time_limit=0).seconds


def test_each_graph_and_each_separate_plan_gets_its_own_best_start(monkeypatch):
    monkeypatch.setattr(detours, "_MOST_JACOBIAN_ENTRIES", 1)
    ends = [(-1.5, 1.5), (0.6, 1.5), (1.0, -1.2), (0.0, 1.5)]
    alone = [through_the_wall(own)[0].optimize() for own in ends]
    assert [result.feasible for result in alone] == [True, True, True, False]
    assert alone[3].notes == ["no plan can be clear, as a fixed state is in collision: state 0"]
    batch = through_the_wall(ends)[0].optimize()
    assert batch.feasible.tolist() == [True, True, True, False]
    assert batch.cost.tolist() == pytest.approx([result.cost for result in alone], rel=1e-6)
    graph = factor.Graph()
    for own in ends[:3]:
        through_the_wall(own, graph)
    assert graph.optimize(retries=64).cost == pytest.approx(
        sum(x.cost for x in alone[:3]), rel=1e-2
    )


def test_where_no_start_helps_the_first_plan_stays():
    graph, x = through_the_wall()
    graph.add(factor.joint_limits(x, [-2, -0.5], [2, 0.5], margin=0.1), sigmas=0.001)
    result = graph.optimize(retries=4)
    assert not result.feasible and "0 of 4 other starts" in result.notes[0]
    assert result[x].equal(graph.optimize(retries=0)[x])
    with pytest.raises(GraphError, match="retries must be from 0 to 1024"):
        graph.optimize(retries=-1)


def test_a_plan_from_another_start_has_its_gradient():
    def halfway(weight):
        graph, x = through_the_wall()
        graph.add(factor.prior(x[5], [-1, 1, 0, 0]), sigmas=weight)
        return graph.optimize(tolerance=1e-15)[x[5]]

    weight = torch.tensor(1.0, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(halfway, weight, eps=1e-4, atol=1e-4, fast_mode=True)


def test_the_torch_evaluator_finds_the_same_way():
    graph, _ = through_the_wall()
    with use_backend("aten"):
        result = graph.optimize()
    assert result.feasible and result.cost == pytest.approx(graph.optimize().cost, rel=1e-6)


def test_a_plan_cannot_keep_its_speed_by_slipping():
    graph, x = straight_plan([0.0], [4.0])
    graph.add(factor.speed_limit(x, 0.5, margin=0.05), sigmas=1e-4)
    result = graph.optimize()
    speed = result[x][:, 0].diff().max().item() * 6
    assert result[x][:, 1].max() < 0.5 and speed > 0.9 and not result.feasible
    assert result.limit_excess == pytest.approx(speed / 1.05 - 0.5, abs=0.02)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"lower": [1, 0], "upper": 0.5}, "joint 0 needs lower <= upper"),
        ({"max_speed": [1, 2, 3]}, r"max_speed must be \(2,\)"),
        ({"prismatic": [True]}, "must have 2 entries"),
        ({"spheres": ([3], [[0, 0, 0]], [1])}, "a link from 0 to 2"),
        ({"spheres": ([1], [[0, 0, math.nan]], [1])}, "not finite"),
    ],
)
def test_mistakes_are_named(wrong, message):
    with pytest.raises(GraphError, match=message):
        Arm(np.eye(3)[:2], np.eye(3)[:2], **wrong)
