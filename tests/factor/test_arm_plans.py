"""Goals, self-collisions, other starts, and what `feasible` promises."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from torch_mlu_cross import factor, use_backend
from torch_mlu_cross.factor import Arm, DistanceGrid, GraphError, Pose
from torch_mlu_cross.factor.factors.gaps import Body
from torch_mlu_cross.factor.model.factors import measurement_of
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


def through_the_wall(ends=(-1.5, 1.5), graph=None, hard=False):
    """`ends` are the x of the start and the goal, for each graph if there are several."""
    ends = torch.tensor(ends, dtype=F64)
    graph = graph or factor.Graph(batch=len(ends) if ends.dim() > 1 else None)
    guess = torch.zeros(*ends.shape[:-1], 21, 4, dtype=F64)
    guess[..., 0] = ends[..., :1].lerp(ends[..., 1:], torch.linspace(0, 1, 21, dtype=F64))
    x = graph.add_vectors(guess, name="state")
    graph.fix(x[[0, -1]])
    graph.add(factor.smoothness(x[:-1], x[1:], 0.2))
    wall = factor.collision(x[:-1], x[1:], WALL, 0.1, margin=0.1)
    graph.constrain(wall) if hard else graph.add(wall, sigmas=0.02)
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
    assert (
        sizes == [16, 16, 1] and "of 16 other starts led clear of the obstacles" in result.notes[0]
    )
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


@pytest.mark.parametrize("hard", [False, True])
def test_a_plan_cannot_keep_its_speed_by_slipping(hard):
    graph, x = straight_plan([0.0], [4.0])
    limit = factor.speed_limit(x, 0.5, margin=0.01)
    graph.constrain(limit) if hard else graph.add(limit, sigmas=1e-4)
    result = graph.optimize()
    speed = result[x][:, 0].diff().max().item() * 6
    assert result[x][:, 1].max() < 0.5 and speed > 0.9 and not result.feasible
    assert result.limit_excess == pytest.approx(speed / 1.05 - 0.5, abs=0.02)
    assert "it needs more time" in result.notes[0]


@pytest.mark.parametrize("density", [1e-6, 1, 1e6])
def test_hard_obstacles_and_limits_hold_whatever_the_weights_and_give_scipys_optimum(density):
    distance, grid = ball([0.1, -0.05], 0.6)
    graph, x = straight_plan([-1.5, -1.5], [1.5, 1.5], count=13)
    graph.factors[0].update(density=density)
    obstacle = graph.constrain(factor.collision(x[:-1], x[1:], grid, 0.1, margin=0.05, samples=2))
    speed = graph.constrain(factor.speed_limit(x, 1.6))
    walls = graph.constrain(factor.joint_limits(x, [-math.inf, -1.5], [1.5, 1.5]))
    graph.add(factor.prior(x[-3], [25, 1, 0, 0]), sigmas=density**0.5)
    result = graph.optimize()
    assert result.converged and result.feasible and not result.notes and result.limit_excess == 0
    assert all(result.active(handle).any() for handle in (obstacle, speed, walls))
    assert result[x][:, 0].max() == 1.5
    assert result[x][:, 2:].norm(dim=1).max().item() == pytest.approx(1.6, abs=1e-10)
    assert distance(densely(result[x])).min() > 0.1
    if density != 1:
        return

    def states(inner):
        return np.vstack([result[x[0]], inner.reshape(-1, 4), result[x[-1]]])

    def cost(inner):
        (q, v), dt = np.split(states(inner), 2, 1), 1 / 3
        slip = np.diff(q, axis=0) - dt * (v[1:] + v[:-1]) / 2
        pull = np.square(states(inner)[-3] - [25, 1, 0, 0]).sum() / 2
        return (
            6 * np.square(slip).sum() / dt**3 + np.square(np.diff(v, axis=0)).sum() / dt / 2 + pull
        )

    def room(inner):
        q, v = np.split(states(inner), 2, 1)
        samples = np.vstack([q[:-1] + share * np.diff(q, axis=0) for share in (0.25, 0.75)])
        gaps = np.linalg.norm(samples - [0.1, -0.05], axis=1) - 0.75
        return np.concatenate([gaps, 1.6**2 - np.square(v[1:-1]).sum(1), 1.5 - q[1:-1].ravel()])

    near = result[x[1:-1]].numpy().ravel() + 0.01
    theirs = minimize(cost, near, constraints={"type": "ineq", "fun": room}, tol=1e-9)
    assert result.cost == pytest.approx(theirs.fun, rel=1e-5)


def test_an_arm_under_hard_limits_reaches_a_pose_from_a_guess_that_stands_still():
    distance, grid = ball([1.2, 0, 0.2], 0.3)
    graph, x = straight_plan([-1, 0, 0.3], [-1, 0, 0.3])
    graph.free(x[-1])
    graph.fix(x[-1], entries=slice(3, None))
    graph.constrain(factor.reach(x[-1], ARM, ARM.positions([1, 0, 0.3])[-1]))
    graph.constrain(factor.collision(x[:-1], x[1:], grid, ARM, margin=0.08))
    graph.constrain(factor.joint_limits(x, [-2, -0.2, -2], [2, 1.5, 2]))
    rates = graph.constrain(factor.speed_limit(x, [0.7, 3, math.inf], each=True))
    result = graph.optimize(retries=0)
    assert result.converged and result.feasible and result.active(rates).any()
    assert result[x][:, 3].max() == 0.7 and result[x][:, 1].min() >= -0.2
    assert distance(ARM.positions(densely(result[x]))).min() > 0.05
    assert result.iterations < graph.optimize(initialize=False).iterations


def test_a_hard_plan_is_tried_from_other_starts_too():
    graph, x = through_the_wall(hard=True)
    graph.constrain(x, lower=-1.8, upper=1.8)
    assert not graph.optimize(retries=0).feasible
    result = graph.optimize()
    assert result.converged and result.feasible and result.violation < 1e-10
    assert WALL.distance(densely(result[x])).min() > 0.18


def test_an_obstacle_between_a_constraints_samples_is_explained():
    graph, x = straight_plan([-1.5, 0.0], [1.5, 0.0], count=3)
    graph.constrain(factor.collision(x[:-1], x[1:], ball([0.3, 0], 0.1)[1], margin=0, samples=1))
    result = graph.optimize(retries=0)
    assert result.violation == 0 and not result.feasible and "needs more samples" in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("hard", [False, True])
def test_plans_that_are_called_feasible_are_clear_of_the_exact_shapes(hard):
    scenes = pytest.importorskip("benchmarks.arm_scenes")
    arm = Arm.from_urdf(scenes.URDF)
    check, solved = scenes.Check(scenes.URDF, arm), 0
    for seed in range(10):
        scene, grid, start, goal = scenes.task(arm, seed)
        graph, x = scenes.graph_for(arm, grid, start, arm.pose(goal) if hard else goal, hard)
        result = graph.optimize()
        solved += result.feasible
        assert not result.feasible or min(check.gaps(scene, result[x].numpy())) > 0
    assert solved >= 9
    assert check.gaps(scene, np.array([start, goal]))[0] < 0.03
    assert check.gaps(scene, np.array([[0, 2, 0, 2.5, 0, 2, 0], [0, 1, 0, 2.5, 0, 2, 0]]))[1] < 0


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


def test_a_map_that_is_written_to_in_place_is_seen_by_the_next_solve():
    grid = ball([0.1, 1.5], 0.4)[1]
    graph, x = straight_plan([-1.5, 0], [1.5, 0])
    graph.constrain(factor.collision(x[:-1], x[1:], grid, margin=0.1))
    straight = graph.optimize()
    grid.values.copy_(ball([0.1, 0.1], 0.4)[1].values)
    bent = graph.optimize(straight, initialize=True)
    assert straight.clearance == pytest.approx(1.1, abs=0.01) and bent[x][:, 1].min() < -0.35
    assert bent.clearance == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("kind", ["spheres", "itself"])
def test_no_gap_changes_faster_than_its_bound(kind):
    graph = factor.Graph()
    gaps = measurement_of(FACTORS[kind](graph.add_vectors(2, dim=6))).model.clearance.gaps
    angles, which = 6 * torch.rand(3, 4000, 1, dtype=F64) - 3, torch.arange(gaps.count)[None]
    nudged = [gaps(angles + step[:, None, None], which) for step in 1e-6 * torch.eye(3, dtype=F64)]
    slopes = (torch.stack(nudged) - gaps(angles, which)).abs().amax(1) / 1e-6
    assert (slopes.numpy() <= gaps.rates(np.full(3, 3.0)) + 1e-5).all()


def test_spheres_that_are_always_close_cost_nothing():
    arm = Arm([[0, 0, 1]] * 2, [[0, 0, 0.11]] * 2, spheres=([0, 2], np.zeros((2, 3)), [0.05, 0.05]))
    graph = factor.Graph()
    x = graph.add_vectors(2, dim=4)
    graph.add(factor.self_collision(x[0], x[1], arm, margin=0.05))
    assert graph.cost() == 0


def test_the_cheapest_of_the_other_starts_is_taken_and_what_is_fixed_stays():
    def plan(*doors):
        ticks = torch.linspace(-2, 2, 81, dtype=F64)
        across, along = torch.meshgrid(ticks, ticks, indexing="ij")
        shut = torch.stack([(along - door).abs() > 0.3 for door in doors]).all(0)
        grid = DistanceGrid.from_occupancy((across.abs() < 0.3) & shut, [-2, -2], 0.05)
        graph, x = straight_plan([-1.5, 0], [1.5, 0])
        graph.fix(x[2], entries=0)
        graph.add(factor.collision(x[:-1], x[1:], grid, 0.1, margin=0.1), sigmas=0.02)
        result = graph.optimize(retries=48)
        assert result.feasible and result.notes and result[x[2]][0] == -1.25
        return result.cost

    assert plan(1.6, -1.2) == pytest.approx(plan(-1.2), rel=1e-3)


def test_a_hard_plan_that_no_start_mends_stays_as_it_was():
    graph, x = through_the_wall(hard=True)
    graph.constrain(factor.joint_limits(x, [-2, -0.5], [2, 0.5]))
    result = graph.optimize(retries=2)
    assert not result.feasible and result[x].equal(graph.optimize(retries=0)[x])


def test_a_hard_plans_start_does_not_depend_on_the_scale_of_its_cost():
    graph, x = straight_plan([-1.5, -1.5], [1.5, 1.5], count=13)
    graph.constrain(factor.collision(x[:-1], x[1:], ball([0.1, 0], 0.6)[1], margin=0.05, samples=2))
    first = graph.optimize().history[0]
    graph.factors[0].update(density=1e-6)
    assert graph.optimize().history[0] == pytest.approx(1e6 * first, rel=1e-3)


def test_no_sphere_moves_faster_than_its_lever():
    angles = 6 * torch.rand(2000, 3, dtype=F64) - 3
    moved = CRANE.centres(angles + 1e-6 * torch.eye(3, dtype=F64)[:, None]) - CRANE.centres(angles)
    speeds, levers = 1e6 * moved.norm(dim=-1).amax(1).numpy(), Body(CRANE).levers(np.full(3, 3.0))
    assert (speeds <= levers + 1e-5).all()
