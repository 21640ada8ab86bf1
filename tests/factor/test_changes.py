"""Graphs that change between solves: additions, updates, removals and fixed variables."""

import copy
import functools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose, Variables
from torch_mlu_cross.factor.formats import drawing
from torch_mlu_cross.factor.model import Factors, Model
from torch_mlu_cross.factor.problem import prepared

from ..support import run_code
from .scenes import Scene
from .test_localisation import BAL, BUNDLER
from .test_manifolds import Positive
from .test_planning import ARM, ball
from .worlds import F64, World, assert_same_poses, random_poses


def singly(world):
    graph = factor.Graph()
    xs = [graph.add_poses(pose) for pose in world.truth]
    for i, j, measured in zip(world.first, world.second, world.measured, strict=True):
        graph.add(factor.between(xs[i], xs[j], measured), sigmas=world.sigma)
    return graph, xs


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_changes_gives_the_dense_least_squares_solution(seed):
    """The reference is a list of rows `x[j] - x[i] = z`, where i is None for a prior."""
    rng, graph = random.Random(seed), factor.Graph()
    variables, fixed, rows, anchors = [], {}, {}, set()

    def add(pairs):
        z, sigma = torch.randn(len(pairs), 1, dtype=F64), rng.choice([None, 0.5, 2.0])
        first, second = (list(column) for column in zip(*pairs, strict=True))
        made = factor.between(first, second, z) if first[0] is not None else factor.prior(second, z)
        handle = graph.add(made, sigmas=sigma)
        rows.update({(handle, k): [*pair, z[k], sigma or 1.0] for k, pair in enumerate(pairs)})
        return handle

    for _ in range(40):
        action = rng.choice(
            ["grow", "grow", "link", "link", "cut", "drop", "update", "fix", "free"]
        )
        links = [key for key in rows if key[0] not in anchors]
        if action == "grow" or len(variables) < 3:
            new = list(graph.add_vectors(rng.randint(1, 3), dim=1))
            variables += new
            anchors.add(add([(None, one) for one in new]))
        elif action == "link":
            add([rng.sample(variables, 2) for _ in range(rng.randint(1, 3))])
        elif action == "cut" and links:
            del rows[key := rng.choice(links)]
            graph.remove(key[0], at=key[1])
        elif action == "drop":
            graph.remove(gone := variables.pop(rng.randrange(len(variables))))
            rows = {key: row for key, row in rows.items() if gone not in row[:2]}
        elif action == "update":
            handle, sigma = rng.choice(list(rows))[0], rng.random() + 0.1
            handle.update(sigmas=sigma)
            for key in (key for key in rows if key[0] is handle):
                rows[key][3] = sigma
        elif action == "fix":
            fixed[one := rng.choice(variables)] = rng.random()
            graph.fix(one, [fixed[one]])
        elif action == "free":
            graph.free(one := rng.choice(variables))
            fixed.pop(one, None)

        matrix, right = np.zeros((len(rows), len(variables))), np.zeros(len(rows))
        for k, (i, j, z, sigma) in enumerate(rows.values()):
            matrix[k, variables.index(j)], right[k] = 1 / sigma, z.item() / sigma
            if i is not None:
                matrix[k, variables.index(i)] = -1 / sigma
        expected = np.array([fixed.get(one, 0.0) for one in variables])
        free = [one not in fixed for one in variables]
        expected[free] = np.linalg.lstsq(matrix[:, free], right - matrix @ expected)[0]
        np.testing.assert_allclose(graph.optimize()[variables][:, 0], expected, atol=1e-9)
        assert set(graph.factors) == {handle for handle, _ in rows}


def test_solving_again_runs_no_python_for_each_add_and_growing_joins_only_the_new(monkeypatch):
    world = World(2, count=30)
    graph, xs = singly(world)
    whole = world.graph(world.truth)
    assert_same_poses(graph.optimize()[xs], whole.optimize()[whole.poses])
    joined, rows_of = [], prepared._rows_of
    monkeypatch.setattr(prepared, "_rows_of", lambda new: joined.append(len(new)) or rows_of(new))
    graph.add(factor.between(xs[3], xs[20], world.truth[20] - world.truth[3]), sigmas=world.sigma)
    monkeypatch.setattr(prepared.Layout, "of", None)
    graph.optimize(), graph.optimize()
    assert joined == [1]


CHANGES = {
    "in place": lambda z: z.t.add_(1),
    "through NumPy": lambda z: np.add(z.t.numpy(), 1, out=z.t.numpy()),
    "through .data": lambda z: setattr(z.t, "data", z.t + 1),
    "by a new attribute": lambda z: setattr(z, "t", z.t + 1),
}


@pytest.mark.parametrize("how", CHANGES)
def test_a_tensor_that_the_user_changes_is_seen(how):
    graph = factor.Graph()
    x, values = graph.add_poses(3, dim=2), [random_poses(2) for _ in range(3)]
    for one, value in zip(x, values, strict=True):
        graph.add(factor.prior(one, value))
    before, old = graph.optimize(), Pose.stack(values)
    CHANGES[how](values[1])
    assert_same_poses(graph.optimize()[x], Pose.stack(values))
    assert_same_poses(before[x], old)


def test_two_models_of_one_name_stay_apart():
    graph = factor.Graph()
    v = graph.add_vectors(2, dim=1)
    graph.add(Factors(Model("offset", lambda x: x - 1), [v[0]], 1, {}))
    graph.add(Factors(Model("offset", lambda x: x - 2), [v[1]], 1, {}))
    assert graph.optimize()[v].flatten().tolist() == pytest.approx([1, 2])


def test_a_refused_change_leaves_the_graph_as_it_was():
    graph = factor.Graph()
    v = graph.add_vectors(2, dim=1)
    handle = graph.add(factor.prior(v, [[1], [2]]))
    for changes in ({"value": [[1]] * 3}, {"value": [[5]], "sigmas": [1, 1]}, {"loss": "huber"}):
        with pytest.raises(GraphError):
            handle.update(**changes)
    with pytest.raises(GraphError):
        graph.add(factor.prior(v, [[1]] * 3))
    assert graph.factors == (handle,) and graph.optimize()[v].tolist() == [[1], [2]]


def test_a_window_slides_by_removing_its_oldest_pose():
    graph, step = factor.Graph(), Pose(0.1, [1, 0])
    window, truth, results = [graph.add_poses(Pose.identity(2))], Pose.identity(2), []
    for _ in range(8):
        window.append(graph.add_poses(Pose.identity(2)))
        graph.add(factor.between(window[-2], window[-1], step))
        results.append(graph.optimize())
        truth = truth + step
        assert_same_poses(results[-1][window[-1]], truth)
        if len(window) > 3:
            graph.remove(oldest := window.pop(0))
            graph.fix(window[0], results[-1])
    assert graph.poses.ids == [6, 7, 8] and graph.linearize().jacobian.shape == (6, 9)
    assert repr(graph) == "<Graph: 3 2-D poses, 2 factors>"
    assert graph.optimize(results[-1]).initial_cost < 1e-20
    assert results[-1].covariance(oldest).shape == (3, 3)
    for use in (graph.fix, graph.remove, lambda x: graph.add(factor.prior(x, step))):
        with pytest.raises(GraphError, match="pose 5 has been removed"):
            use(oldest)
    with pytest.raises(GraphError, match="had been removed"):
        graph.optimize()[oldest]
    assert graph.add_poses(step, ids=5).ids == [5]


def test_rejected_factors_are_removed_by_their_positions(tmp_path):
    world = World(2, count=40, loops=60, sigma=0.01)
    world.measured.t[[50, 70]] += 5
    graph = world.graph(trusted=torch.arange(99) < 39)
    graph.remove(graph.factors[0], at=[41, 42])
    robust = graph.optimize(robust=True)
    assert [one.position for one in robust.rejected] == [50, 70]
    for one in robust.rejected:
        graph.remove(one.factors, at=one.position)
    factor.write(tmp_path / "out", graph)
    for same in (graph, factor.read(tmp_path / "out")):
        assert same.optimize().cost == pytest.approx(robust.cost)
    graph.remove(graph.poses[-1])
    drawing.save(tmp_path / "out.png", graph, graph.optimize())
    graph.remove(handle := graph.factors[0])
    for use in (graph.remove, lambda factors: factors.update(sigmas=1)):
        with pytest.raises(GraphError, match="have been removed"):
            use(handle)


def test_an_earlier_result_keeps_the_multipliers_of_a_removed_constraint():
    graph = factor.Graph()
    v = graph.add_vectors([0.0])
    graph.add(factor.prior(v, [3.0]))
    limit = graph.constrain(v, upper=1)
    result = graph.optimize()
    graph.remove(limit)
    assert result.multipliers(limit).item() == pytest.approx(3 - 1) and result.active(limit)
    with pytest.raises(GraphError, match="not constraints of this solve"):
        graph.optimize().multipliers(limit)


def test_a_rejected_factor_never_goes_into_a_marginal_prior():
    graph = factor.Graph()
    x = graph.add_vectors(2, dim=1)
    graph.add(factor.prior(x[0], [1.0]), trusted=True)
    graph.add(factor.between(x[[0] * 4], x[1], [[2.0], [2.0], [50.0], [2.0]]))
    robust = graph.optimize(robust=True)
    assert [one.position for one in robust.rejected] == [2]
    with pytest.raises(GraphError, match="or of a copy of this one"):
        graph.marginalize(x[0], at=pickle.loads(pickle.dumps(robust)))
    graph.marginalize(x[0], at=robust)
    assert graph.optimize()[x[1]].item() == pytest.approx(1 + 2)


@pytest.mark.parametrize("text", [BAL, BUNDLER], ids=["BAL", "Bundler"])
def test_a_camera_file_closes_the_gap_that_a_point_leaves(tmp_path, text):
    (tmp_path / "in").write_text(text)
    graph = factor.read(tmp_path / "in")
    graph.remove(graph.landmarks[0])
    factor.write(tmp_path / "out", graph)
    assert float(factor.read(tmp_path / "out").cost()) == pytest.approx(0.5 * (15.4**2 + 36))


def test_a_cameras_position_and_its_distortion_can_be_fixed_alone():
    scene = Scene(noise=0.0)
    graph = scene.graph()
    cameras, lenses = graph.poses, graph.factors[0].variables[2].with_ids(range(6))
    tilted = scene.cameras + random_poses(3, 6, turn=0.02, reach=0)
    graph.fix(cameras[:4], tilted[:4], entries=slice(3))
    graph.fix(lenses, scene.intrinsics * torch.tensor([1.02, 1, 1]), entries=(1, 2))
    result = graph.optimize()
    assert result.converged and not result.notes
    assert torch.equal(result[cameras[:4]].t, tilted[:4].t)
    assert torch.equal(result[lenses][:, 1:], scene.intrinsics[:, 1:])
    assert_same_poses(result[cameras], scene.cameras, 1e-7)
    covariance = result.covariance(cameras[0])
    assert not covariance[:3].any() and covariance.diagonal()[3:].all()


def test_fixing_more_entries_leaves_those_that_are_fixed_already():
    graph = factor.Graph()
    v = graph.add_vectors(2, dim=3)
    graph.add(factor.prior(v, [5, 5, 5]))
    graph.fix(v[0], [1, 1, 1], entries=0)
    graph.fix(v, [2, 2, 2], entries=1)
    result = graph.optimize()
    np.testing.assert_allclose(result[v], [[1, 2, 5], [5, 2, 5]])
    assert result.covariance(v[:0]).shape == (0, 3, 3)
    graph.fix(v, [3, 3, 3], entries=1)
    np.testing.assert_allclose(graph.optimize()[v], [[1, 3, 5], [5, 3, 5]])


def test_the_start_keeps_fixed_entries_and_they_have_a_gradient():
    world = World(2, count=5, loops=2, sigma=0.1)

    def solve(positions):
        graph = world.graph()
        graph.fix(graph.poses[[1, 4]], Pose(0.0, positions), entries=[0, 1])
        solved = graph.optimize()[graph.poses]
        assert torch.equal(solved.t[[1, 4]], positions)
        return solved.vector()

    assert gradcheck(
        solve, (world.truth.t[[1, 4]] + 0.2).requires_grad_(), fast_mode=True, eps=1e-4
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, x: g.fix(x, entries=[2]), r"mix the entries \[2\] with others"),
        (lambda g, x: g.fix(x, entries=[6]), "entries must be an index into the 6 of 3-D poses"),
        (lambda g, x: g.fix(g.add_variables(factor.S2, 1), entries=0), "steps of directions"),
        (lambda g, x: g.fix(x, random_poses(3, 5)), r"does not fit \(2,\)"),
        (lambda g, x: g.remove(g.factors[0], at=2), "at must be an index into the 2"),
        (lambda g, x: g.remove(x, at=0), "index them"),
        (lambda g, x: g.remove(factor.prior(x, Pose.identity(3))), "not factors that this graph"),
        (lambda g, x: g.remove([]), "must be variables"),
        (lambda g, x: Variables.join([x, g.add_vectors([1])]), "mixes 3-D poses with vectors"),
        (lambda g, x: Variables.join([x, factor.Graph().add_poses(1, dim=3)]), "of two graphs"),
        (lambda g, x: g.fix(x, entries=slice(3)) or factor.write("-", g), "fixed in some entries"),
    ],
)
def test_a_mistake_is_named(change, message):
    graph = factor.Graph()
    x = graph.add_poses(2, dim=3)
    graph.add(factor.between(x, x[::-1], Pose.identity(3)))
    with pytest.raises(GraphError, match=message):
        change(graph, x)


def test_lists_of_variables_and_of_poses_serve_as_rows():
    world, graph = World(3), factor.Graph()
    xs = [graph.add_poses(world.truth[0]), *graph.add_poses(list(world.truth[1:]))]
    first, second = [xs[i] for i in world.first], Variables.join(xs)[world.second]
    graph.add(factor.between(first, second, list(world.measured)), sigmas=world.sigma)
    whole, result = world.graph(world.truth), graph.optimize()
    expected = whole.optimize()
    assert_same_poses(result[xs], expected[whole.poses])
    torch.testing.assert_close(result.covariance(xs[1:3]), expected.covariance(whole.poses[1:3]))


def tilt(pose, gain=1.0):
    return gain * torch.sin(pose.phi[:1])


def pendulum(state, torque):
    return state + 0.1 * torch.stack([state[1], torque[0] - state[0].sin()])


def soft_l1(square):
    return 2 * ((1 + square).sqrt() - 1)


def graph_of_every_sort():
    graph = World(3).graph(loss=soft_l1)
    graph.fix(graph.poses[0])
    graph.add(factor.custom(functools.partial(tilt, gain=2.0), graph.poses), loss=factor.Tukey(9))
    graph.add(factor.custom(tilt, graph.poses[1]))
    x, u = graph.add_vectors(3, dim=2), graph.add_vectors(2, dim=1)
    graph.add(factor.dynamics(pendulum, x[:-1], u, x[1:]))
    graph.add(factor.between(x[0], x[1], [1, 1]))
    graph.add(factor.quadratic_cost(x, torch.eye(2, dtype=F64)))
    plan = graph.add_vectors(2, dim=6)
    graph.add(factor.prior(plan, [0.1] * 6))
    graph.add(
        factor.collision(plan[0], plan[1], ball([1, 0, 0], 0.3)[1], ARM, margin=0.1, samples=1)
    )
    graph.add(factor.reach(plan[1], ARM, [1, 1, 0]))
    graph.add(factor.speed_limit(plan, 1.0, margin=0.1))
    graph.add(factor.prior(graph.add_variables(Positive(), 1), [2.0]))
    return graph


def test_a_graph_goes_to_another_process_and_its_result_comes_back(tmp_path):
    graph = graph_of_every_sort()
    here = graph.step()
    (tmp_path / "graph").write_bytes(pickle.dumps(graph))
    run_code(f"""
        import pathlib, pickle
        folder = pathlib.Path({str(tmp_path)!r})
        graph = pickle.loads((folder / "graph").read_bytes())
        graph.factors[2].update(sigmas=1.0)
        (folder / "result").write_bytes(pickle.dumps(graph.step()))
    """)
    there = pickle.loads((tmp_path / "result").read_bytes())
    assert_same_poses(there[graph.poses], here[graph.poses])
    assert float(graph.cost(there)) == pytest.approx(here.cost)
    torch.testing.assert_close(there.covariance(graph.poses), here.covariance(graph.poses))


def test_what_a_copy_adds_is_not_taken_for_what_the_original_adds():
    graph = factor.Graph()
    shared = graph.add_vectors([1.0])
    twin = copy.deepcopy(graph)
    own, others = graph.add_vectors([2.0]), twin.add_vectors([3.0])
    twin.fix(shared)
    assert twin.guess()[shared].item() == 1
    graph.add(factor.prior([shared, own], [0.0]))
    assert float(graph.cost(twin.guess())) == 2.5
    with pytest.raises(GraphError, match="another graph"):
        twin.guess()[own]
    with pytest.raises(GraphError, match="another graph"):
        graph.fix(others)
