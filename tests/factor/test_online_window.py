"""The smoother's window, and `Graph.marginalize`."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose, Smoother

from .online import AHEAD, Linear, advance, begun, close

SEEDS = [*range(3), *(pytest.param(k, marks=pytest.mark.slow) for k in range(3, 100))]


def stir(world):
    """A few random additions, and changes to factors that are still there."""
    random = world.random
    for _ in range(random.integers(1, 7)):
        action, handles = random.uniform(), [x for x in world.graph.factors if x in world.rows]
        if action < 0.8 or not handles:
            world.add_factor(*random.choice(world.alive, 1 + (action > 0.1)))
        elif action < 0.9:
            world.change(handles[random.integers(len(handles))])
        else:
            world.graph.remove(handle := handles[random.integers(len(handles))])
            del world.rows[handle]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_on_a_linear_graph_loses_nothing(seed):
    world, times, kept = Linear(seed), {}, set()
    lag = world.random.uniform(1, 8)
    smoother, now = Smoother(world.graph, lag=lag), 0.0
    for _ in range(40):
        now += world.random.choice([0.3, 1, 9], p=[0.6, 0.35, 0.05])
        for _ in range(world.random.choice([1, 2, 30], p=[0.7, 0.27, 0.03])):
            times[new := world.add_variable()] = now
            stir(world)
            if world.random.uniform() < 0.05:
                smoother.keep(world.variables[new])
                kept.add(new)
        if kept and world.random.uniform() < 0.1:
            smoother.release(world.variables[kept.pop()])
        estimate = smoother.update(now)
        world.alive = [k for k in world.alive if times[k] >= now - lag or k in kept]
        assert world.graph.variables("vector").ids == world.alive
        world.check(estimate)
    for variable in world.alive:
        world.add_factor(variable)
    every = world.graph.variables("vector")
    close(world.graph.optimize()[every], world.solved()[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_linear_graph_loses_nothing_by_marginalising_at_any_values(seed):
    world = Linear(seed)
    graph, smoother = world.graph, Smoother(world.graph)
    for _ in range(4):
        for _ in range(8):
            world.add_variable()
            stir(world)
        gone = world.random.choice(world.alive, 5, replace=False).tolist()
        graph.marginalize([world.variables[k] for k in gone], at=graph.guess())
        world.alive = [k for k in world.alive if k not in gone]
        world.check(smoother.update())
    for variable in world.alive:
        world.add_factor(variable)
    (means, covariance, _), result = world.solved(), graph.optimize()
    close(result[graph.variables("vector")], means)
    close(result.joint_covariance(graph.variables("vector")), covariance)


@pytest.mark.parametrize("anchor", ["a prior", "held", "fixed"])
def test_a_window_of_poses_stays_with_the_whole_graph(anchor):
    runs = [begun(anchor == "a prior", lag=8), begun(anchor == "a prior")]
    for graph, smoother, poses in runs:
        if anchor == "fixed":
            graph.fix(poses[0])
        for _ in range(40):
            advance(graph, poses)
            smoother.update()
    (graph, smoother, poses), (whole, _, same) = runs
    estimate, result = smoother.update(), whole.optimize()
    assert graph.poses.ids == list(range(33, 41)) and len(graph.factors) == 13
    close(estimate[poses[-8:]], result[same[-8:]], 2e-3)
    close(estimate.covariance(poses[-1]), result.covariance(same[-1]), 3e-4)
    close(graph.optimize(estimate)[graph.poses], estimate[graph.poses], 1e-3)
    with pytest.raises(GraphError, match="pose 32 has been marginalised out of the graph"):
        graph.add(factor.between(poses[32], poses[-1], Pose.identity(2)))


def test_a_fixed_pose_that_has_left_still_anchors_the_window():
    graph, smoother, poses = begun(anchored=False, lag=2)
    graph.fix(poses[0])
    for _ in range(2):
        advance(graph, poses)
        estimate = smoother.update()
    assert graph.poses.ids == [1, 2]
    close(estimate.covariance(poses[1]), 1e-4 * np.eye(3))


def test_sightings_of_landmarks_tell_a_window_nothing_of_its_heading():
    graph, smoother, poses = begun(anchored=False, lag=3)
    graph.add(factor.prior(poses[0], Pose.identity(2)), sigmas=0.1)
    landmarks, places = graph.add_vectors(4, dim=2, name="landmark"), 5 * torch.randn(4, 2).double()
    truth = Pose.identity(2)
    for _ in range(25):
        seen = truth.inverse().transform(places) + 0.2 * torch.randn(4, 2)
        graph.add(factor.landmark_position(poses[-1], landmarks, seen), sigmas=0.2)
        assert smoother.update().covariance(poses[-1])[2, 2] > 0.0999**2
        advance(graph, poses, loops=())
        truth = truth + AHEAD


def test_a_window_that_is_turned_far_gives_up_its_first_estimates():
    graph, smoother, poses = begun(anchored=False, lag=3)
    graph.add(factor.prior(poses[0], Pose.identity(2)), sigmas=[10, 10, 3])
    for _ in range(5):
        advance(graph, poses, loops=(2,))
        before = smoother.update()
    turned = Pose(1.2, [0, 0]) + before[poses[-3:]]
    graph.add(factor.gps(poses[-3:], turned.t), sigmas=0.01)
    estimate = smoother.update()
    result = graph.optimize(estimate)
    close(estimate[poses[-3:]], result[poses[-3:]], 0.02)
    close(estimate.covariance(poses[-3:]), result.covariance(poses[-3:]), 2e-5)


def test_a_factor_of_no_information_leaves_with_its_variable():
    graph, smoother, poses = begun(lag=2)
    advance(graph, poses)
    graph.add(factor.between(*poses, AHEAD), information=np.zeros((3, 3)))
    for _ in range(3):
        smoother.update()
        advance(graph, poses, loops=())
    estimate = smoother.update()
    assert len(graph.factors) == 2
    close(estimate[poses[-2:]], graph.optimize()[poses[-2:]], 1e-6)


def test_a_batch_graph_marginalises_poses_and_keeps_its_freedom():
    graph, _, poses = begun(anchored=False)
    for _ in range(12):
        advance(graph, poses)
    before = graph.optimize()
    graph.marginalize(poses[3:9], at=before)
    after, rest = graph.optimize(), poses[:3] + poses[9:]
    assert "held pose 0" in after.notes[0]
    close(after[rest], before[rest], 1e-6)
    close(after.joint_covariance(rest), before.joint_covariance(rest), 1e-8)


def test_each_graph_of_a_batch_gets_its_own_prior():
    graph = factor.Graph(batch=2)
    x = graph.add_vectors(3, dim=1)
    graph.add(factor.prior(x[0], [[1.0], [5.0]]))
    graph.add(factor.between(x[:-1], x[1:], [1.0]))
    graph.marginalize(x[:2], at=graph.guess())
    result = graph.optimize()
    close(result[x[2]], [[3], [7]])
    close(result.covariance(x[2]), [[[3]], [[3]]])


def test_a_constraint_is_not_marginalised():
    graph = factor.Graph()
    x = graph.add_vectors(2, dim=1)
    graph.constrain(factor.between(x[0], x[1], [1.0]))
    with pytest.raises(GraphError, match="cannot be marginalised"):
        graph.marginalize(x[0], at=graph.guess())
    assert len(graph.factors) == 1 and len(graph.variables("vector")) == 2


def test_a_landmark_is_as_old_as_its_last_sighting():
    graph, smoother, poses = begun(lag=4)
    steady, glimpsed = graph.add_vectors(2, dim=2, name="landmark")
    graph.add(factor.bearing_only(poses[0], glimpsed, 0.5))
    smoother.update()
    present, discarded = [], 0
    for step in range(1, 12):
        advance(graph, poses)
        if step < 7:
            graph.add(factor.landmark_position(poses[-1], steady, [0.0, 3.3]), sigmas=0.1)
        discarded += smoother.update().discarded
        present.append(repr(graph).split(", ")[1][0])
    assert "".join(present) == "22211111100" and discarded == 1


def test_variables_can_have_times_of_their_own():
    graph = factor.Graph()
    smoother, x = Smoother(graph, lag=1.5), graph.add_vectors(4, dim=1)
    graph.add(factor.prior(x[0], [1.0]))
    graph.add(factor.between(x[:-1], x[1:], [1.0]))
    smoother.stamp(x, [0, 3, 1, 2])
    close(smoother.update()[x[3]], [4])
    assert graph.variables("vector").ids == [1, 3]
    counting = begun(lag=3)[1]
    counting.update()
    with pytest.raises(GraphError, match="this window counts poses"):
        counting.update(1.0)


def test_memory_stays_flat():
    graph, smoother, poses = begun(lag=5)
    measured, sizes = Pose(0.1, torch.ones(2).double()), []
    tracemalloc.start()
    try:
        for step in range(1, 2101):
            poses = [poses[-1], graph.add_poses(1, dim=2)[0]]
            graph.add(factor.between(*poses, measured), sigmas=0.1)
            smoother.update()
            # Names of variables that have left are forgotten with this period.
            if step in (1098, 2100):
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 80_000
    assert np.isfinite(smoother.update().covariance(poses[-1]).numpy()).all()
