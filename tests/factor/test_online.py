"""`Smoother`, against dense algebra and the batch solver."""

import gc
import pickle
import signal
import threading

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose, Smoother

from .online import AHEAD, Linear, advance, begun, close


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(k, marks=pytest.mark.slow) for k in range(4, 150))]
)
def test_any_sequence_of_changes_to_a_linear_graph_is_solved_exactly(seed):
    world = Linear(seed)
    graph, random, smoother = world.graph, world.random, Smoother(world.graph)
    for _ in range(45):
        for _ in range(random.integers(1, 9)):
            action, handles = random.uniform(), list(world.rows)
            if action < 0.25 or len(world.alive) < 3:
                world.add_variable()
            elif action < 0.75 or not handles:
                world.add_factor(*random.choice(world.alive, 1 + (action > 0.3)))
            elif action < 0.85:
                world.change(handles[random.integers(len(handles))])
            elif action < 0.96:
                graph.remove(handle := handles[random.integers(len(handles))])
                del world.rows[handle]
            else:
                gone = world.alive.pop(random.integers(len(world.alive)))
                graph.remove(world.variables[gone])
                world.rows = {k: row for k, row in world.rows.items() if gone not in row[0]}
        world.check(smoother.update())
    for variable in world.alive:
        world.add_factor(variable)
    estimate, result, every = smoother.update(), graph.optimize(), graph.variables("vector")
    close(estimate[every], result[every])
    close(estimate.covariance(every), result.covariance(every))
    assert graph.cost(estimate).item() == pytest.approx(result.cost, rel=1e-9)


@pytest.mark.parametrize("anchored", [True, False], ids=["a prior", "held"])
def test_a_pose_graph_with_no_guesses_follows_the_batch_solver(anchored):
    graph, smoother, poses = begun(anchored)
    for _ in range(130):
        advance(graph, poses, loops=(3, 21) if len(poses) % 4 == 0 else ())
        estimate = smoother.update()
    result = graph.optimize(estimate)
    assert estimate.converged and not estimate.waiting
    assert result.cost <= graph.cost(estimate) < 1.001 * result.cost
    expected = result.covariance(poses)
    close(estimate.covariance(poses), expected, 0.02 * expected.max())
    close(estimate.covariance(poses)[77], estimate.covariance(poses[77]), 1e-12)


@pytest.mark.parametrize("turn", [0.6, 2.0])
def test_a_map_that_gps_turns_far_reaches_its_optimum_in_that_update(turn):
    graph, smoother, poses = begun(anchored=False)
    graph.add(factor.prior(poses[0], Pose.identity(2)), sigmas=[10, 10, 3])
    for _ in range(5):
        advance(graph, poses, loops=(2,))
        before = smoother.update()
    graph.add(factor.gps(poses[-3:], (Pose(turn, [0, 0]) + before[poses[-3:]]).t), sigmas=0.01)
    estimate = smoother.update()
    assert graph.cost(estimate).item() == pytest.approx(graph.optimize(estimate).cost, rel=1e-3)


def test_the_work_follows_the_change_and_not_the_size():
    graph, smoother, poses = begun()
    counts = []
    for _ in range(300):
        advance(graph, poses)
        counts.append(smoother.update().eliminated)
    assert np.median(counts[-100:]) < 20 and smoother.update().eliminated == 0


def test_an_estimate_never_changes():
    graph, smoother, poses = begun()
    kept = []
    for k in range(30):
        advance(graph, poses)
        estimate = smoother.update()
        if k % 4 == 0:
            known = list(poses)
            kept.append(
                (
                    estimate,
                    known,
                    [estimate[x].vector() for x in known],
                    estimate.covariance(known[-1]),
                )
            )
            estimate[known[-1]].t.add_(1)
    for estimate, known, values, covariance in kept:
        close(estimate[known], torch.stack(values), 0)
        close(estimate.covariance(known[-1]), covariance, 0)
    with pytest.raises(GraphError, match="has been updated since"):
        kept[0][0].covariance(poses[0])
    with pytest.raises(GraphError, match="added later"):
        kept[0][0][poses[-1]]
    assert pickle.loads(pickle.dumps((poses[1], kept[0][0])))[1] is not None


def test_a_landmark_waits_until_its_bearings_cross():
    graph, smoother, poses = begun()
    landmark, truth, place = (
        graph.add_vectors(1, dim=2, name="landmark")[0],
        Pose.identity(2),
        [2.0, 4.0],
    )
    waiting = []
    for _ in range(4):
        x, y = truth.inverse().transform(place)
        graph.add(factor.bearing_only(poses[-1], landmark, y.atan2(x)), sigmas=0.01)
        waiting.append(smoother.update().waiting)
        advance(graph, poses)
        truth = truth + AHEAD
    assert waiting[0] == ("landmark 0",) and waiting[-1] == ()
    close(smoother.update()[landmark], place, 0.4)


def test_a_landmark_waits_while_its_ranges_leave_a_mirror_image():
    graph, place = factor.Graph(), torch.tensor([2.0, -3.0]).double()
    smoother, landmark = Smoother(graph), graph.add_vectors(1, dim=2, name="landmark")[0]
    waiting = []
    for beacon in torch.tensor([[0, 0], [4, 0], [1, 2]]).double():
        graph.fix(pose := graph.add_poses(Pose(0.3, beacon)))
        graph.add(factor.range_only(pose, landmark, place.dist(beacon)), sigmas=0.01)
        waiting.append(len(smoother.update().waiting))
    assert waiting == [1, 1, 0]
    close(smoother.update()[landmark], place, 1e-4)


def test_a_step_that_raises_the_cost_is_shortened():
    graph = factor.Graph()
    x = graph.add_vectors([3.0])
    # From beyond 1.4, whole Gauss-Newton steps on the arctangent grow without end.
    graph.add(factor.custom(torch.atan, x), sigmas=0.01)
    close(Smoother(graph).update()[x], [0], 1e-4)


def test_a_limit_is_noticed_when_a_neighbour_pulls_its_variable_past_it():
    graph = factor.Graph()
    smoother, (x, y) = Smoother(graph), graph.add_vectors([[0.1, 0.0]] * 2)
    graph.add(factor.joint_limits(x, -2, 2))
    graph.add(factor.between(x, y, [0, 0]))
    pull = graph.add(factor.prior(y, [1, 0]))
    close(smoother.update()[x], [1, 0])
    pull.update(value=[5, 0])
    # The three factors share the gap of 3 equally.
    close(smoother.update()[x], [3, 0])


def test_a_variable_waits_again_when_its_factor_is_removed():
    graph, smoother, poses = begun()
    advance(graph, poses)
    landmark = graph.add_vectors(1, dim=2, name="landmark")[0]
    graph.add(factor.range_only(poses[0], landmark, 5.0), sigmas=0.1)
    seen = graph.add(factor.landmark_position(poses[0], landmark, [3.0, 4.0]), sigmas=0.1)
    close(smoother.update()[landmark], [3, 4], 1e-6)
    graph.remove(seen)
    estimate = smoother.update()
    assert estimate.waiting == ("landmark 0",) and estimate.covariance(landmark).isnan().all()
    assert estimate.covariance(poses).isfinite().all()


def test_digits_that_cholesky_loses_are_recovered():
    graph = factor.Graph()
    smoother, x = Smoother(graph), [graph.add_vectors(1, dim=1)[0]]
    graph.add(factor.prior(x[0], [1.0]), sigmas=1e4)
    for _ in range(40):
        x.append(graph.add_vectors([0.5]))
        graph.add(factor.between(x[-2], x[-1], [1.0]), sigmas=1e-5)
        estimate = smoother.update()
    assert not estimate.waiting
    close(estimate[x][:, 0], np.arange(1, 42), 1e-6)
    assert estimate.covariance(x[-1]).item() == pytest.approx(1e8, rel=1e-5)


def test_cholesky_goes_on_above_a_clique_that_needs_rotations():
    graph = factor.Graph()
    smoother, (loose, *x) = Smoother(graph), graph.add_vectors(torch.ones(2, 2).double())
    # Its undetermined second entry puts its clique to QR.
    graph.add(factor.prior(loose, [3, 0]), information=np.diag([1.0, 0.0]))
    graph.add(factor.between(x[0], loose, [0, 0]), information=np.diag([1.0, 0.0]))
    for _ in range(30):
        x.append(graph.add_vectors(1, dim=2)[0])
        graph.add(factor.between(x[-2], x[-1], [1, 0]))
        graph.add(factor.prior(x[-1], torch.randn(2).double()), sigmas=0.5)
        estimate = smoother.update()
    assert estimate.is_waiting(loose)
    # With a prior on that entry the batch solver takes it, and the others stay as they are.
    graph.add(factor.prior(loose, [0, 0]), information=np.diag([0.0, 1.0]))
    result = graph.optimize()
    close(estimate[x], result[x])
    close(estimate.covariance(x), result.covariance(x))


def test_two_pieces_are_held_apart_until_a_factor_joins_them():
    graph, smoother, first = begun(anchored=False)
    second = [graph.add_poses(1, dim=2)[0]]
    for _ in range(6):
        advance(graph, first)
        advance(graph, second)
        assert not smoother.update().waiting
    link = factor.between(first[-1], second[2], Pose(2.5, [10, -3]))
    with pytest.raises(factor.UnderconstrainedError, match="cannot be tested"):
        smoother.chi_squared(link, sigmas=0.1)
    with pytest.raises(factor.UnderconstrainedError, match="nothing tells yet where pose 0 is"):
        smoother.chi_squared(factor.gps(first[-1], [0, 0]), sigmas=0.1)
    graph.add(link, sigmas=0.1)
    estimate = smoother.update()
    close(estimate[first + second], graph.optimize()[first + second], 5e-3)


def test_fixing_and_freeing():
    graph, smoother, poses = begun(tolerance=1e-6)
    for _ in range(8):
        advance(graph, poses)
    changes = [
        lambda: graph.fix(poses[4], smoother.update()[poses[4]] + Pose(0.01, [0.02, 0])),
        lambda: graph.fix(poses[8], smoother.update()[poses[8]], entries=slice(2)),
        lambda: graph.free(poses[4]),
        lambda: graph.free(poses[8]),
    ]
    for change in changes:
        change()
        estimate = smoother.update()
        result = graph.optimize(estimate)
        close(estimate[poses], result[poses], 1e-3)
        close(estimate.covariance(poses), result.covariance(poses), 1e-5)


def test_a_loop_closure_is_tested_added_and_removed():
    graph, smoother, poses = begun(tolerance=1e-8)
    for _ in range(12):
        advance(graph, poses)
    before = smoother.update()
    seen, cost = before[poses[-1]] - before[poses[2]], graph.cost(before)
    measured = Pose.stack([seen + Pose(0.01, [0.02, 0]), seen + Pose(0, [3, 0])])
    true, false = smoother.chi_squared(
        factor.between(poses[2], poses[-1:] * 2, measured), sigmas=0.01
    )
    assert true < 8 and false > 100
    loop = graph.add(factor.between(poses[2], poses[-1], measured[0]), sigmas=0.01)
    assert 2 * (graph.cost(smoother.update()) - cost).item() == pytest.approx(true.item(), rel=0.02)
    graph.remove(loop)
    close(smoother.update()[poses], before[poses], 1e-5)


class Circle(factor.Manifold):
    size, tangent_size = 2, 1

    def identity(self):
        return torch.tensor([1.0, 0.0])

    def retract(self, x, step):
        return x * step.cos() + torch.stack([-x[1], x[0]]) * step.sin()

    def local(self, x, y):
        return torch.atan2(x[0] * y[1] - x[1] * y[0], x @ y)[None]


def pointing(direction, scale, target):
    return direction * scale - target


def soft(square):
    return 2 * ((1 + square).sqrt() - 1)


def test_custom_manifolds_factors_and_losses():
    graph = factor.Graph()
    smoother = Smoother(graph, tolerance=1e-9)
    direction, scale = graph.add_variables(Circle(), 1)[0], graph.add_vectors([1.0])
    for target, loss in [
        ([1, 2], soft),
        ([1.1, 2], soft),
        ([9, -3], factor.Huber(1)),
        ([1, 2.2], soft),
    ]:
        graph.add(factor.custom(pointing, direction, scale, target=target), sigmas=0.2, loss=loss)
        estimate = smoother.update()
    result = graph.optimize(estimate)
    close(estimate[direction], result[direction], 1e-4)
    assert (
        graph.cost(estimate).item() == pytest.approx(result.cost, rel=1e-7)
        and 2 < estimate[scale] < 2.6
    )


def test_a_change_to_what_a_function_captures_reaches_all_its_factors():
    graph, offset = factor.Graph(), torch.zeros(1, dtype=torch.float64)
    smoother, x = Smoother(graph), graph.add_vectors(2, dim=1)

    def residual(value):
        return value - offset

    graph.add(factor.custom(residual, x[0]))
    smoother.update()
    offset += 2
    graph.add(factor.custom(residual, x[1]))
    close(smoother.update()[x], [[2], [2]])


@pytest.fixture
def hears_ctrl_c():
    """A job in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("hears_ctrl_c")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("lag", [None, 5])
@pytest.mark.parametrize("trouble", ["not finite", "a constraint", "Ctrl-C"])
def test_an_update_that_fails_leaves_the_smoother_as_it_was(trouble, lag):
    runs, armed = [begun(lag=lag), begun(lag=lag)], []

    def interrupting(pose):
        if armed:
            signal.raise_signal(signal.SIGINT)
        # The compiler has no `cummax`, so this runs in torch, called from the compiled code.
        return pose.t.cummax(0).values - 9

    for step in range(12):
        for graph, _, poses in runs:
            advance(graph, poses)
        graph, smoother, poses = runs[0]
        if step == 8:
            if trouble == "not finite":
                bad = graph.add(factor.gps(poses[-2], [np.nan, 0]))
            elif trouble == "a constraint":
                bad = graph.constrain(factor.gps(poses[-2], [0, 0]))
            else:
                bad = graph.add(factor.custom(interrupting, poses[-2]))
                assert bad in graph.uncompiled()
                scout = Smoother(graph)
                scout.update()
                armed.append(True)
            expected = KeyboardInterrupt if armed else GraphError
            with pytest.raises(expected, match=None if armed else "gps on pose 8"):
                smoother.update()
            graph.remove(bad)
        disturbed, plain = (own.update()[poses[-2:]] for _, own, poses in runs)
        close(disturbed, plain, 0)


def test_a_failure_after_the_tree_has_been_rebuilt_is_undone_too():
    runs = [begun(), begun()]
    for graph, smoother, poses in runs:
        for _ in range(40):
            advance(graph, poses, loops=(3, 21))
            smoother.update()
    graph, smoother, poses = runs[0]
    edge = smoother.update()[poses[5]].t[0] + 1e-6
    # It is finite only where the pose is now, and pulls it away.
    bad = graph.add(
        factor.custom(
            lambda x, edge: 1e6 + 0 * (edge - x.t[:1]).sqrt() - 1e5 * x.t[:1], poses[5], edge=edge
        )
    )
    with pytest.raises(GraphError, match="on pose 5 has a residual or a slope that is not finite"):
        smoother.update()
    graph.remove(bad)
    for graph, _, poses in runs:
        advance(graph, poses, loops=(3, 21))
    close(*(smoother.update()[poses] for _, smoother, poses in runs), 0)


def test_a_graph_that_is_large_already_starts_from_a_batch_solve():
    graph, _, poses = begun()
    for _ in range(210):
        advance(graph, poses, loops=(21,))
    estimate = Smoother(graph).update()
    close(estimate[poses], graph.optimize()[poses], 1e-4)


def test_rows_of_factors_with_some_removed_or_of_no_information():
    graph = factor.Graph()
    smoother, x = Smoother(graph), graph.add_vectors(1, dim=1)[0]
    information = torch.tensor([1.0, 1.0, 0.0, 2.0]).double()[:, None, None]
    row = graph.add(factor.prior([x] * 4, [[1], [2], [np.nan], [4]]), information=information)
    close(smoother.update()[x], [11 / 4])
    graph.remove(row, at=1)
    close(smoother.update()[x], [3])


def test_a_float32_graph_gives_float32():
    graph = factor.Graph()
    x = graph.add_poses(Pose.identity(2, dtype=torch.float32))
    graph.add(factor.prior(x, AHEAD.to(torch.float32)))
    estimate = Smoother(graph).update()
    assert estimate[x].t.dtype == estimate.covariance(x).dtype == torch.float32
    close(estimate[x], AHEAD, 1e-6)


def test_another_thread_can_update_and_an_estimate_outlives_its_smoother():
    graph, smoother, poses = begun()
    advance(graph, poses)
    found = []
    worker = threading.Thread(target=lambda own=smoother: found.append(own.update()))
    worker.start()
    worker.join()
    del smoother, worker
    gc.collect()
    close(found[0].covariance(poses[0]), 1e-4 * np.eye(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Smoother("graph"), "follows a Graph"),
        (lambda: Smoother(factor.Graph(batch=2)), "this is a batch"),
        (lambda: Smoother(factor.Graph(), lag=-1), "negative"),
        (lambda: Smoother(factor.Graph(), lag="5"), "lag must be a number"),
        (lambda: Smoother(factor.Graph(), tolerance=0), "between 0 and 1"),
        (lambda: Smoother(factor.Graph()).update(float("nan")), "time must be finite"),
        (lambda: begun(lag=2.5)[1].update(), "no count of poses"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(GraphError, match=message):
        call()
