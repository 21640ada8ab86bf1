"""Hard constraints, and optimal control."""

import numpy as np
import pytest
import scipy.optimize
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose

from .test_factors import assert_jacobian_is_right
from .worlds import F64, World, assert_same_poses, random_information


def lqr(A, B, Q, R, start, steps):
    graph = factor.Graph()
    x, u = graph.add_vectors(steps + 1, dim=len(A)), graph.add_vectors(steps, dim=len(R))
    graph.constrain(factor.prior(x[0], start))
    graph.constrain(factor.linear_dynamics(x[:-1], u, x[1:], A, B))
    graph.add(factor.quadratic_cost(x, Q))
    graph.add(factor.quadratic_cost(u, R))
    return graph, x, u


def riccati(A, B, Q, R, start, steps):
    value, gains = Q, []
    for _ in range(steps):
        gains.append(np.linalg.solve(R + B.T @ value @ B, B.T @ value @ A))
        value = Q + A.T @ value @ (A - B @ gains[-1])
        value = (value + value.T) / 2
    states, controls = [start], []
    for gain in reversed(gains):
        controls.append(-gain @ states[-1])
        states.append(A @ states[-1] + B @ controls[-1])
    return states, controls, start @ value @ start / 2


def system(name):
    if name == "unstable":
        Q, R = random_information(5).numpy(), random_information(2).numpy()
        return (
            torch.randn(5, 5).double().numpy() * 0.6,
            torch.randn(5, 2).double().numpy(),
            Q,
            R,
            np.ones(5),
        )
    A, B = np.array([[1, 0.01], [0, 1]]), np.array([[5e-5], [0.01]])
    Q, R = {"cart": ([1, 1], 1), "no speed cost": ([1, 0], 1e-4), "dear input": ([1e-3, 1e3], 1e4)}[
        name
    ]
    return A, B, np.diag(Q).astype(float), np.array([[R]], float), np.array([1.0, -2])


@pytest.mark.parametrize("name", ["cart", "no speed cost", "dear input", "unstable"])
@pytest.mark.parametrize(
    ("steps", "elimination"), [(1, None), (50, "qr"), (1000, None), (10_000, None)]
)
def test_lqr_is_the_riccati_recursion(name, steps, elimination):
    problem = (*system(name), steps)
    graph, x, u = lqr(*problem)
    result, (states, controls, cost) = graph.optimize(elimination=elimination), riccati(*problem)
    assert result.converged and result.violation < 1e-12 and result.iterations <= 2
    np.testing.assert_allclose(result[x], states, atol=1e-8, rtol=0)
    np.testing.assert_allclose(result[u], controls, atol=1e-8, rtol=0)
    assert result.cost == pytest.approx(cost, rel=1e-10) == float(graph.cost(result))


def test_each_row_of_an_lqr_is_one_run():
    graph, _, _ = lqr(*system("unstable"), 20)
    matrix = graph.linearize().jacobian
    assert len(matrix.COL_IND) == len(matrix.row_heights) and matrix.NUM_NZ.min() > 0
    assert_jacobian_is_right(graph)


def pendulum(state, torque):
    angle, rate = state
    return torch.stack([angle + 0.1 * rate, rate + 0.1 * (torque[0] - 5 * angle.sin())])


def test_a_pendulum_swings_up_as_scipy_has_it():
    graph = factor.Graph()
    x, u = graph.add_vectors(21, dim=2), graph.add_vectors(20, dim=1)
    graph.constrain(factor.dynamics(pendulum, x[:-1], u, x[1:]))
    graph.constrain(factor.prior(x[[0, -1]], [[0, 0], [np.pi, 0]]))
    graph.add(factor.quadratic_cost(u, [[1]]))
    result = graph.optimize()
    assert result.converged and result.violation < 1e-10

    def miss(torques):
        state = torch.zeros(2, dtype=F64)
        for torque in torch.tensor(torques)[:, None]:
            state = pendulum(state, torque)
        return state.numpy() - [np.pi, 0]

    guess, goal = result[u].flatten().numpy() + 0.1, {"type": "eq", "fun": miss}
    theirs = scipy.optimize.minimize(lambda u: u @ u / 2, guess, constraints=goal, tol=1e-12)
    assert result.cost == pytest.approx(theirs.fun, rel=1e-7)


@pytest.mark.parametrize("distance", [0.5, 1.5, 10, 30, 50, 200, 1000])
@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_the_nearest_point_of_a_circle(distance, dtype):
    graph = factor.Graph(dtype=dtype)
    v = graph.add_vectors([0.1, 2.0])
    graph.add(factor.prior(v, [distance, 0]), sigmas=1e-3)
    graph.constrain(factor.custom(lambda x: x.square().sum() - 1, v))
    result = graph.optimize()
    assert result.converged and result[v].tolist() == pytest.approx(
        [1, 0], abs=1e-3 if dtype == F64 else 1e-2
    )
    assert result.violation == pytest.approx(abs(result[v].square().sum().item() - 1), abs=1e-6)
    assert result.violation < (1e-10 if dtype == F64 else 1e-5)


def test_a_constraint_between_poses_holds_against_any_weight():
    world, exact = World(3), Pose([0.1, 0.2, 0.3], [1, 1, 1])
    graph = world.graph(sigmas=1e-8)
    graph.constrain(
        factor.between(graph.poses[2], graph.poses[9], (world.truth[9] - world.truth[2]) + exact)
    )
    result = graph.optimize()
    assert result.converged
    seen = result[graph.poses[9]] - result[graph.poses[2]]
    assert_same_poses(seen, (world.truth[9] - world.truth[2]) + exact)


@pytest.mark.parametrize(("second", "reason", "violation"), [(1, "converged", 0), (3, "failed", 1)])
def test_constraints_that_repeat_or_contradict_each_other(second, reason, violation):
    graph = factor.Graph()
    v = graph.add_vectors([0.0])
    graph.constrain(factor.prior(v, [1]))
    graph.constrain(factor.prior(v, [second]))
    result = graph.optimize()
    assert (result.reason, result.violation) == (reason, pytest.approx(violation, abs=1e-9))


def test_an_input_with_no_cost_and_no_effect_is_named():
    graph, _, u = lqr(np.eye(2), np.zeros((2, 1)), np.eye(2), np.zeros((1, 1)), np.ones(2), 3)
    with pytest.raises(factor.UnderconstrainedError) as caught:
        graph.optimize()
    assert caught.value.variables == tuple(f"vector {one}" for one in u.ids)


def test_a_predictive_loop_reuses_the_analysis_and_the_last_plan():
    A, B, Q, R, state = system("cart")
    graph, x, u = lqr(A, B, Q, R, state, 30)
    result = graph.optimize()
    analysis = result._solution.problem.analysis
    for _ in range(3):
        state = A @ state + B @ result[u[0]].numpy()
        graph.factors[0].update(value=state)
        shifted = result.replace(x[:-1], result[x[1:]])
        assert torch.equal(shifted[x[:-1]], result[x[1:]]) and torch.equal(shifted[u], result[u])
        result = graph.optimize(shifted)
        assert result._solution.problem.analysis is analysis
        np.testing.assert_allclose(result[u], riccati(A, B, Q, R, state, 30)[1], atol=1e-9)


def test_dynamics_of_the_wrong_shape_are_named():
    graph = factor.Graph()
    x, u = graph.add_vectors(3, dim=2), graph.add_vectors(2, dim=1)
    with pytest.raises(GraphError, match=r"shape \(2,\), not \(1,\)"):
        graph.constrain(factor.dynamics(lambda x, u: u, x[:-1], u, x[1:]))
