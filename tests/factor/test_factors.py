"""Residuals, Jacobians and noise, and how a graph takes them."""

import math
import pickle

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose
from torch_mlu_cross.factor.model.factors import measurement_of

from .worlds import (
    F64,
    World,
    assert_same_poses,
    problem_and_guess,
    random_information,
    random_poses,
)

both_dims = pytest.mark.parametrize("dim", [2, 3])


def assert_jacobian_is_right(graph):
    """Against central differences, and for a model with its own `linearize` against autograd too."""
    problem, state = problem_and_guess(graph)
    matrix = graph.linearize().jacobian.to_scipy().toarray()
    for step in np.random.default_rng(0).standard_normal((3, 1, matrix.shape[1])):
        ahead, behind = (
            problem.evaluate(problem.move(state, h * step), False) for h in (1e-6, -1e-6)
        )
        change = (ahead.residuals - behind.residuals)[0] / 2e-6
        assert np.abs(change).max() > 1e-3
        np.testing.assert_allclose(matrix @ step[0], change, atol=1e-6 * np.abs(change).max())
    for batch in problem.batches:
        if batch.model.linearize:
            arguments = batch.gather(state)
            analytic = batch.model.linearize(*arguments, *batch.data)
            torch.testing.assert_close(analytic, batch.linearize_by_autograd(arguments))


BUILT_IN = {
    "pose prior": lambda x, v, dim: factor.prior(x, random_poses(dim, 6)),
    "vector prior": lambda x, v, dim: factor.prior(v, torch.randn(dim)),
    "between": lambda x, v, dim: factor.between(x[:5], x[1:], random_poses(dim, 5)),
    "between at zero": lambda x, v, dim: factor.between(x, x, Pose.identity(dim)),
    "vector between": lambda x, v, dim: factor.between(v[0], v[1:], torch.randn(5, dim)),
    "landmark": lambda x, v, dim: factor.landmark_position(x, v, torch.randn(6, dim)),
    "sensor": lambda x, v, dim: factor.landmark_position(x, v, [1] * dim, random_poses(dim)),
    "bearing": lambda x, v, dim: factor.bearing_range(
        x, v, torch.randn(6, 3) if dim == 3 else 1, 2
    ),
    "custom": lambda x, v, dim: factor.custom(lambda a, b: a.transform(b).sin() * a.phi[0], x, v),
}


@both_dims
@pytest.mark.parametrize("name", BUILT_IN)
def test_jacobians(name, dim):
    graph = factor.Graph()
    x, v = graph.add_poses(random_poses(dim, 6)), graph.add_vectors(torch.randn(6, dim))
    added = graph.add(BUILT_IN[name](x, v, dim))
    added.update(information=random_information(measurement_of(added).size, *added.shape))
    graph.add(factor.prior(v, torch.zeros(dim)))
    assert_jacobian_is_right(graph)


@both_dims
def test_the_cost_is_half_of_e_omega_e_with_translation_first(dim):
    world, poses = World(dim), random_poses(dim, 12)
    errors, information = world.errors(poses), random_information(3 * dim - 3, len(world.first))
    expected = 0.5 * np.einsum("ni,nij,nj", errors, information, errors)
    assert float(world.graph(poses, information=information).cost()) == pytest.approx(expected)
    assert float(world.graph(poses, covariance=information.inverse()).cost()) == pytest.approx(
        expected
    )
    for sigmas in (0.3, torch.rand(3 * dim - 3) + 0.1, torch.rand(len(errors), 1) + 0.1):
        expected = 0.5 * np.sum((errors / np.asarray(sigmas)) ** 2)
        assert float(world.graph(poses, sigmas=sigmas).cost()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "rho"),
    [(factor.Huber(2), 2 * 2 * 5 - 4), (factor.Cauchy(2), 4 * math.log(1 + 25 / 4))],
)
def test_the_value_of_each_loss(loss, rho):
    graph = factor.Graph()
    graph.add(factor.prior(graph.add_vectors([3, 4]), [0, 0]), loss=loss)
    assert float(graph.cost()) == pytest.approx(rho / 2)


def test_sightings_by_hand():
    graph = factor.Graph()
    x, point = graph.add_poses(Pose(math.pi / 2, [1, 0])), graph.add_vectors([-2, 4])
    graph.add(factor.landmark_position(x, point, [4, 2]))
    graph.add(factor.bearing_range(x, point, 2 * math.pi, 4.5))
    np.testing.assert_allclose(
        graph.linearize().residual, [0, 1, math.atan2(3, 4), 0.5], atol=1e-12
    )

    graph = factor.Graph()
    x, point = graph.add_poses(Pose.identity(3)), graph.add_vectors([0, 3, 4])
    graph.add(factor.bearing_range(x, point, [0, 0, 7], 4.5))
    assert float(graph.cost()) == pytest.approx(0.5 * (math.atan2(3, 4) ** 2 + 0.25))


@both_dims
def test_custom_factors_added_singly_are_one_batch_and_match_the_built_in(dim):
    world, calls = World(dim), []
    graph = factor.Graph()
    x = graph.add_poses(world.truth)
    for i, j, measured in zip(world.first, world.second, world.measured, strict=True):

        def error(a, b, z):
            calls.append(1)
            return (b - a) - z

        graph.add(factor.custom(error, x[i], x[j], z=measured), sigmas=world.sigma)
    calls.clear()
    ours, theirs = graph.linearize(), world.graph(world.truth).linearize()
    assert len(calls) == 1
    np.testing.assert_allclose(ours.jacobian.VAL, theirs.jacobian.VAL, atol=1e-9)
    result, built_in = graph.optimize(), world.graph(world.truth)
    assert "held pose 0" in result.notes[0]
    assert_same_poses(result[x], built_in.optimize()[built_in.poses], 1e-5)


def test_functions_that_differ_only_in_what_they_capture_stay_apart():
    graph = factor.Graph()
    v = graph.add_vectors(3, dim=1)
    for k in range(3):
        graph.add(factor.custom(lambda x, k=k: x - k, v[k]))
    assert graph.optimize()[v].flatten().tolist() == pytest.approx([0, 1, 2])


def test_the_block_row_format():
    graph = factor.Graph()
    v = graph.add_vectors(4, dim=2)
    graph.add(factor.between(v[[0, 1, 2, 0]], v[[1, 2, 3, 3]], [1, 1]), sigmas=[0.5, 0.25])
    system = graph.linearize()
    matrix = system.jacobian
    assert matrix.COL_IND.tolist() == [0, 1, 2, 0, 3]
    assert matrix.NUM_NZ.tolist() == [2, 2, 2, -1, 1]
    assert matrix.VAL.tolist() == [-2, 0, 0, -4, 2, 0, 0, 4] * 4
    incidence = [[-1, 1, 0, 0], [0, -1, 1, 0], [0, 0, -1, 1], [-1, 0, 0, 1]]
    expected = np.kron(incidence, np.diag([2.0, 4.0]))
    assert np.array_equal(matrix.to_scipy().toarray(), expected)
    assert np.array_equal(matrix.to_torch().to_dense(), expected)
    assert system.columns(v[2]).tolist() == [4, 5]


def test_an_update_keeps_the_analysis_and_an_addition_does_not():
    graph = factor.Graph()
    v = graph.add_vectors(2, dim=1)
    first = graph.add(factor.prior(v, [[1], [2]]))
    result = graph.optimize()
    analysis = result._solution.problem.analysis
    first.update(value=[[5], [6]], sigmas=0.1)
    result = graph.optimize(result)
    assert result[v].flatten().tolist() == pytest.approx([5, 6])
    assert result._solution.problem.analysis is analysis

    later = graph.add_vectors([0.0])
    graph.add(factor.between(v[1], later, [1]))
    with pytest.raises(GraphError, match="added later"):
        result[later]
    assert graph.optimize(result)[later].item() == pytest.approx(7)
    with pytest.raises(GraphError, match="prior has no 'measured'; it has value"):
        first.update(measured=[1])


def test_a_graph_and_its_result_survive_pickling():
    graph = World(2).graph()
    result = graph.optimize()
    again, same = pickle.loads(pickle.dumps((graph, result)))
    assert again.optimize().cost == result.cost == same.cost
    assert_same_poses(same[again.poses], result[graph.poses])


def test_the_dtype_follows_the_tensors():
    for guess, data, expected in [
        (torch.zeros(2), [1, 2], torch.float32),
        (torch.zeros(2), torch.ones(2, dtype=F64), F64),
        ([0, 0], [1, 2], F64),
    ]:
        graph = factor.Graph()
        v = graph.add_vectors(guess)
        graph.add(factor.prior(v, data))
        assert graph.optimize()[v].dtype == expected


def stranger():
    return factor.Graph().add_poses(1, dim=2)


ONE = Pose.identity(2)
MISTAKES = {
    "must be a 2-D Pose, not a 3-D": lambda g, x, v: factor.prior(x, Pose.identity(3)),
    "must be a 2-D Pose, not a list": lambda g, x, v: factor.prior(x, [0, 0, 0]),
    "second must be 2-D poses, not vectors": lambda g, x, v: factor.between(x, v, ONE),
    "do not pair up": lambda g, x, v: factor.between(x, x[1:], ONE),
    "must be variables of a graph": lambda g, x, v: factor.between(0, 1, ONE),
    r"must end in the axes \(2,\)": lambda g, x, v: factor.prior(v, [1, 2, 3]),
    r"does not fit \(3,\)": lambda g, x, v: g.add(factor.prior(v, torch.zeros(4, 2))),
    "another graph": lambda g, x, v: g.add(factor.prior(stranger(), ONE)),
    "one form": lambda g, x, v: g.add(factor.prior(x, ONE), sigmas=1, information=torch.eye(3)),
    "axis of 3 or 1": lambda g, x, v: g.add(factor.prior(x, ONE), sigmas=[1, 2]),
    "prior on pose 1: sigmas must be positive": lambda g, x, v: g.add(
        factor.prior(x, ONE), sigmas=[[1], [0], [1]]
    ),
    "semi-definite": lambda g, x, v: g.add(factor.prior(v, [0, 0]), information=[[1, 2], [2, 1]]),
    "symmetric": lambda g, x, v: g.add(factor.prior(v, [0, 0]), information=[[1, 0.5], [0, 1]]),
    "positive definite": lambda g, x, v: g.add(
        factor.prior(v, [0, 0]), covariance=[[1, 1], [1, 1]]
    ),
    "on vector 2: value must be finite": lambda g, x, v: g.add(factor.prior(v[2], [0, math.nan])),
    "guess for vector 3 is not finite": lambda g, x, v: g.add_vectors([math.inf, 0]),
    "already a pose 2": lambda g, x, v: g.add_poses(2, dim=2, ids=[7, 2]),
    "must return a tensor": lambda g, x, v: g.add(factor.custom(lambda a: [a.t], x)),
    "trusted must be": lambda g, x, v: g.add(factor.prior(x, ONE), trusted=[0, 1]),
    "unknown method": lambda g, x, v: g.optimize(method="newton"),
    "has the id 9": lambda g, x, v: x.with_ids([0, 9]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    graph = factor.Graph()
    x, v = graph.add_poses(3, dim=2), graph.add_vectors(3, dim=2)
    with pytest.raises(GraphError, match=message):
        MISTAKES[message](graph, x, v)
        graph.cost()


def test_a_loop_variable_that_a_function_captures_is_not_silently_shared():
    graph = factor.Graph()
    v = graph.add_vectors(3, dim=1)
    for k in range(3):
        graph.add(factor.custom(lambda x: x - k, v[k]))  # noqa: B023
    with pytest.raises(GraphError, match="outside name 'k', which changed"):
        graph.optimize()
