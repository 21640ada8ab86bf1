"""Bounds on residuals and on variables."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch

import torch_mlu_cross
from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose
from torch_mlu_cross.factor.compiler.kernel import Kernel

from . import hock_schittkowski, programs
from .test_control import lqr, pendulum, system
from .worlds import F64


@pytest.mark.parametrize(
    "seeds", [range(500), pytest.param(range(500, 5000), marks=pytest.mark.slow)]
)
def test_random_programs_agree_with_clarabel(seeds):
    pytest.importorskip("clarabel")
    results = [programs.assert_agrees_with_clarabel(programs.random_program(s)) for s in seeds]
    met = [result.feasible for result in results if result]
    assert 0.6 < np.mean(met) < 0.8 and len(met) > 0.99 * len(seeds)


# From their starts these lead to another local minimum. IPOPT finds the same, but for 16.
LOCAL_MINIMA = {2: 4.941229318, 16: 100 * (0.5**0.5 - 0.25) ** 2 + 2.25, 20: 83.5 - 25 * 3**0.5}


@pytest.mark.parametrize("number", hock_schittkowski.PROBLEMS)
def test_hock_and_schittkowskis_problems(number):
    problem = hock_schittkowski.PROBLEMS[number]
    result = hock_schittkowski.graph_of(problem)[0].optimize()
    assert result.converged and result.violation <= 1e-10 and result.iterations < 50
    optimum = LOCAL_MINIMA.get(number, problem.optimum)
    assert 2 * result.cost == pytest.approx(optimum, rel=1e-8, abs=1e-20)


@pytest.mark.parametrize("number", [2, 20])
def test_ipopt_finds_the_same_local_minima(number):
    pytest.importorskip("casadi")
    theirs = hock_schittkowski.by_ipopt(hock_schittkowski.PROBLEMS[number])
    assert theirs == pytest.approx(LOCAL_MINIMA[number])


def cart(steps=40, limit=1.0):
    graph, x, u = lqr(*system("no speed cost"), steps)
    return graph, x, u, graph.constrain(u, lower=-limit, upper=limit)


def condensed(steps, lower, upper):
    """The cart's inputs, by SciPy's bounded least squares with the states eliminated."""
    A, B, Q, R, start = system("no speed cost")
    free, forced = [start], [np.zeros((2, steps))]
    for k in range(steps):
        free.append(A @ free[-1])
        forced.append(A @ forced[-1] + B * np.eye(steps)[k])
    rows = np.concatenate([*(Q**0.5 @ x for x in forced), R**0.5 * np.eye(steps)])
    right = np.concatenate([*(-(Q**0.5) @ x for x in free), np.zeros(steps)])
    return scipy.optimize.lsq_linear(rows, right, (lower, upper), "bvls", tol=1e-15).x


def test_bounds_can_be_changed_lifted_and_removed():
    graph, _, u, limits = cart(100)
    result, ramp = graph.optimize(), np.linspace(0.1, 9, 100)
    analysis = result._solution.problem.analysis
    for change, lower, upper in [
        ({}, -1, 1),
        ({"upper": 5}, -1, 5),
        ({"lower": None}, -inf, 5),
        ({"lower": -ramp[:, None], "upper": ramp[:, None]}, -ramp, ramp),
    ]:
        limits.update(**change)
        result = graph.optimize(result)
        assert result.converged and result._solution.problem.analysis is analysis
        np.testing.assert_allclose(result[u][:, 0], condensed(100, lower, upper), atol=1e-7)
    graph.remove(limits)
    np.testing.assert_allclose(
        graph.optimize(result)[u][:, 0], condensed(100, -inf, inf), atol=1e-7
    )


def test_a_bound_that_is_written_to_in_place_is_read_again():
    graph, upper = factor.Graph(), torch.ones(1, dtype=F64)
    v = graph.add_vectors([0.0])
    graph.add(factor.prior(v, [9.0]))
    graph.constrain(v, upper=upper)
    assert graph.optimize()[v].item() == pytest.approx(1)
    upper.numpy()[:] = 2
    assert graph.optimize()[v].item() == pytest.approx(2)


@pytest.mark.parametrize("sigma", [1e-9, 1e-3, 1, 1e6])
@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_a_bound_holds_whatever_the_weights(sigma, unit):
    graph = factor.Graph()
    v = graph.add_vectors([0.3, 0.1])
    graph.add(factor.prior(v, [30, 40]), sigmas=sigma)
    disc = factor.custom(lambda x, unit: unit * x.square().sum(), v, unit=unit)
    disc, result = graph.constrain(disc, upper=unit), graph.optimize()
    assert result.converged and unit * (result[v].square().sum() - 1) <= 1e-10
    assert result[v].tolist() == pytest.approx([0.6, 0.8], abs=1e-4)
    assert result.multipliers(disc).item() == pytest.approx(49 / 2 / unit / sigma**2, rel=1e-4)


def test_a_bound_written_as_a_hinge_holds_too():
    graph, _, u = lqr(*system("no speed cost"), 40)
    graph.constrain(factor.custom(lambda u: (u.abs() - 1).relu(), u))
    result = graph.optimize()
    assert result.feasible and result[u].abs().max() <= 1 + 1e-10
    assert not result.converged or result.cost == pytest.approx(cart()[0].optimize().cost)


def test_multipliers_are_the_slopes_of_the_least_cost():
    graph, _, u, limits = cart(100, 4.0)
    result, step = graph.optimize(), 1e-5 * torch.randn(100, 1, dtype=F64)
    multipliers, active = result.multipliers(limits), result.active(limits)
    assert multipliers.shape == (100, 1) and multipliers.min() < 0 < multipliers.max()
    assert torch.equal(active, multipliers != 0) and torch.equal(active, result[u].abs() > 4 - 1e-9)
    costs = []
    for shift in (step, -step):
        limits.update(lower=shift - 4, upper=shift + 4)
        costs.append(graph.optimize(result).cost)
    assert (costs[1] - costs[0]) / 2 == pytest.approx((multipliers * step).sum().item(), rel=1e-5)
    with pytest.raises(GraphError, match="not constraints of this solve"):
        result.multipliers(graph.factors[2])


def test_a_conflict_is_named_and_the_rest_is_not():
    graph, x, u, limits = cart()
    idle = graph.constrain(x, upper=100)
    goal = graph.constrain(x[-1], lower=[5, -inf])
    result = graph.optimize()
    assert (result.reason, result.feasible) == ("failed", False) and result.iterations < 5
    for name in ("lower bound on vector 40 (entry 0)", "linear_dynamics", "upper bound"):
        assert name in result.message
    assert result.active(goal).tolist() == [True, False] and not result.active(idle).any()
    assert result.active(limits).any() and result[u].abs().max() <= 1


def test_discs_that_do_not_meet_fail_promptly():
    graph = factor.Graph()
    v = graph.add_vectors([[0.3, 2.0]])
    graph.add(factor.prior(v, [1, 1]))
    discs = factor.custom(
        lambda x, c: (x - c).square().sum(), v[[0] * 3], c=[[0, 0], [3, 0], [1, 0]]
    )
    discs, result = graph.constrain(discs, upper=[[1], [1], [9]]), graph.optimize()
    assert result.reason == "failed" and result.iterations < 25
    assert result.active(discs).flatten().tolist() == [True, True, False]


def swing(steps=30, limit=3.0):
    graph = factor.Graph()
    x, u = graph.add_vectors(steps + 1, dim=2), graph.add_vectors(steps, dim=1)
    graph.constrain(factor.dynamics(pendulum, x[:-1], u, x[1:]))
    graph.constrain(factor.prior(x[0], [0, 0]))
    graph.add(factor.quadratic_cost(x, np.diag([1, 0.1]), [1.5, 0]))
    graph.add(factor.quadratic_cost(u, [[0.01]]))
    return graph, x, u, graph.constrain(u, lower=-limit, upper=limit)


def test_a_warm_start_has_the_multipliers_and_the_active_set(monkeypatch):
    from torch_mlu_cross.factor.solver.constrained.services import Services

    # With QR each factorisation passes through Python, and can be counted.
    counted, by_qr = [], Services._by_qr
    monkeypatch.setattr(Services, "_by_qr", lambda self: counted.append(1) or by_qr(self))
    graph, _, u, limits = cart(100, 4.0)
    cold = graph.optimize(elimination="qr")
    assert len(counted) > 5
    # Values that lie at their bounds tell which are active. Once those move, only multipliers do.
    for start, limit in ((cold.replace(u, cold[u]), 4.0), (cold, 4.0001)):
        counted.clear()
        limits.update(lower=-limit, upper=limit)
        again = graph.optimize(start, elimination="qr")
        assert len(counted) <= 2 and torch.equal(again.active(limits), cold.active(limits))


@pytest.mark.parametrize("budget", [{"time_limit": 0}, {"max_iterations": 1}])
def test_a_solve_that_is_cut_short_keeps_the_bounds_on_variables(budget):
    graph, _, u, _ = swing()
    result = graph.optimize(graph.guess().replace(u, [9.0]), **budget)
    assert result.reason == next(iter(budget)) and not result.converged
    assert result[u].abs().max() <= 3 and not result.feasible and result.violation > 1e-6
    assert result.cost == pytest.approx(float(graph.cost(result)))


def test_a_solve_that_is_cut_short_keeps_hard_joint_limits():
    """A lower limit's row falls as its position rises."""
    graph, guess = factor.Graph(), torch.tensor([[-3, 3, 0, 0], [0.7, -1.5, 0, 0]], dtype=F64)
    x, (lower, upper) = graph.add_vectors(guess), torch.tensor([[0.5, -2], [1, -1]], dtype=F64)
    graph.add(factor.prior(x, guess))
    graph.constrain(factor.joint_limits(x, lower, upper))
    result = graph.optimize(time_limit=0)
    assert torch.equal(result[x][:, :2], guess[:, :2].clamp(lower, upper))


def test_a_time_limit_ends_a_solve_midway():
    graph, _, u, _ = swing()
    whole = graph.optimize(time_limit=1e3)
    result = graph.optimize(time_limit=1, progress=lambda _: time.sleep(1))
    assert whole.converged and whole.iterations > 1 >= result.iterations
    assert result.reason == "time_limit" and "time" in result.message and result[u].abs().max() <= 3


def test_a_function_is_not_asked_outside_the_bounds_on_variables():
    graph = factor.Graph()
    v = graph.add_vectors([-5.0])
    graph.add(factor.custom(lambda x: x.log() + 10, v))
    graph.constrain(v, lower=1e-3)
    result = graph.optimize()
    assert result.converged and result[v].item() == pytest.approx(1e-3)


def test_gradients_reach_active_bounds_and_not_the_others():
    def solve(target, lower, upper, radius, weight):
        graph = factor.Graph()
        v = graph.add_vectors(3, dim=3)
        graph.add(factor.prior(v, target), sigmas=weight)
        graph.add(factor.between(v[:-1], v[1:], [0.1] * 3))
        box = graph.constrain(v, lower=lower, upper=upper)
        ball = graph.constrain(factor.custom(lambda x: x.square().sum(), v), upper=radius**2)
        result = graph.optimize()
        assert result.active(ball).flatten().tolist() == [False, True, False]
        assert result.multipliers(box).sign().unique().tolist() == [-1, 0, 1]
        return result[v]

    target = [[3, 0.1, -0.2], [0.4, 2, 2], [-0.2, -3, 0.1]]
    inputs = target, [-1, -0.7, -1], [0.8, 2, 2], [[2], [1], [2]], [0.5, 0.4, 0.6]
    inputs = [torch.tensor(x, dtype=F64, requires_grad=True) for x in inputs]
    assert torch.autograd.gradcheck(solve, inputs, eps=1e-5, atol=1e-5)
    solve(*inputs).sum().backward()
    assert (inputs[1].grad != 0).tolist() == [False, True, False]


def test_gradients_pass_through_a_bounded_controller():
    graph, x, u, limits = swing(8)

    def solve(limit, start):
        limits.update(lower=-limit, upper=limit)
        graph.factors[1].update(value=start)
        result = graph.optimize()
        assert 0 < result.active(limits).sum() < 8
        return result[u], result[x]

    inputs = [torch.tensor(x, dtype=F64, requires_grad=True) for x in (5.0, [0.1, 0.2])]
    assert torch.autograd.gradcheck(solve, inputs, eps=1e-5, atol=1e-5)


def test_each_graph_of_a_batch_has_its_own_bounds_and_its_own_fate():
    upper = torch.tensor([0.5, 5, -3, 1], dtype=F64, requires_grad=True)
    graph = factor.Graph(batch=4)
    v = graph.add_vectors([0.0, 0.0])
    graph.add(factor.prior(v, [2, 2]))
    total = graph.constrain(factor.custom(torch.sum, v), upper=upper[:, None])
    graph.constrain(v, lower=-1)
    result = graph.optimize()
    assert result.reason == ["converged", "converged", "failed", "converged"]
    assert result.feasible.tolist() == [True, True, False, True]
    assert result[v][[0, 1, 3], 0].tolist() == pytest.approx([0.25, 2, 0.5])
    assert result.multipliers(total)[[0, 1, 3], 0].tolist() == pytest.approx([1.75, 0, 1.5])
    result[v][[0, 1, 3], 0].sum().backward()
    assert upper.grad.tolist() == pytest.approx([0.5, 0, 0, 0.5])


@pytest.mark.parametrize("seed", [10, 12, 16, 20, 21, 24])
def test_a_covariance_is_that_within_the_active_constraints(seed):
    program = programs.random_program(seed)
    graph, x, *handles = programs.graph_of(program)
    result = graph.optimize()
    active = np.concatenate([result.active(one).flatten() for one in handles])
    free = scipy.linalg.null_space(program.A[active])
    expected = free @ np.linalg.inv(free.T @ program.M.T @ program.M @ free) @ free.T
    for ours in (result.covariance(x[0]), result.joint_covariance(x)):
        np.testing.assert_allclose(ours, expected, atol=1e-6 * np.abs(expected).max())


def test_only_active_bounds_count_as_observations():
    graph = factor.Graph()
    v = graph.add_vectors([[0.0, 0.0]])
    graph.add(factor.prior(v[[0, 0]], [[0, 0], [2, 2]]))
    graph.constrain(v, upper=[9, 0])
    assert graph.optimize().reduced_chi_squared == pytest.approx((2 + 4) / (4 + 1 - 2))


def test_the_torch_evaluator_takes_the_same_steps():
    graph, _, u, _ = swing()
    compiled = graph.optimize()
    with torch_mlu_cross.use_backend("aten"):
        assert len(graph.uncompiled()) == len(graph.factors)
        by_torch = graph.optimize()
    assert compiled.converged and by_torch.history == pytest.approx(compiled.history)
    torch.testing.assert_close(by_torch[u], compiled[u])


def test_no_later_solve_compiles(monkeypatch):
    """Not even one that is the first to need second derivatives."""
    graph = factor.Graph()
    v = graph.add_vectors([0.1, 2.0])
    pull = graph.add(factor.prior(v, [0.1, 0.9]))
    graph.constrain(factor.custom(lambda x: (x * x * x * x).sum() + x[0], v), upper=1)
    result = graph.optimize()
    monkeypatch.setattr(Kernel, "load", None)
    pull.update(value=[300, 20])
    result = graph.optimize(result)
    assert result.converged and result.iterations < 30


def test_a_pose_takes_bounds_through_a_factor():
    graph = factor.Graph()
    x = graph.add_poses(2, dim=3)
    graph.add(factor.prior(x[0], Pose.identity(3)), sigmas=1e-3)
    graph.add(factor.between(x[0], x[1], Pose([0, 0, 1.0], [1, 0, -2.0])))
    floor = graph.constrain(factor.custom(lambda pose: pose.t[2], x), lower=-0.5)
    result = graph.optimize()
    assert result.converged and result[x[1]].t.tolist() == pytest.approx([1, 0, -0.5], abs=1e-4)
    assert result.active(floor).flatten().tolist() == [False, True]
    with pytest.raises(GraphError, match="only vectors take bounds themselves"):
        graph.constrain(x, lower=0)


@pytest.mark.parametrize(("fixed", "reason"), [(0.5, "converged"), (2.0, "failed")])
def test_a_fixed_variable_stays_even_outside_its_bounds(fixed, reason):
    graph = factor.Graph()
    v = graph.add_vectors([[fixed], [0.0]])
    graph.add(factor.between(v[0], v[1], [3.0]))
    graph.fix(v[0])
    graph.constrain(v, upper=1)
    result = graph.optimize()
    assert result.reason == reason and result[v].flatten().tolist() == pytest.approx([fixed, 1])
    assert reason == "converged" or "upper bound on vector 0" in result.message


def test_what_only_an_idle_bound_touches_is_undetermined():
    graph = factor.Graph()
    v = graph.add_vectors(2, dim=1)
    graph.add(factor.prior(v[0], [5.0]))
    graph.constrain(v, lower=-1, upper=1)
    with pytest.raises(factor.UnderconstrainedError, match="vector 1"):
        graph.optimize()


def test_bounds_that_carry_no_force_can_still_determine_a_solution():
    graph = factor.Graph()
    v = graph.add_vectors([[0.0], [1.0], [-2.0]])
    graph.add(factor.prior(v[0], [5.0]))
    graph.constrain(v[1:], lower=0)
    graph.constrain(factor.custom(lambda a, b: a + b, v[1], v[2]), upper=0)
    result = graph.optimize()
    assert result.converged and result[v].flatten().tolist() == pytest.approx([5, 0, 0], abs=1e-9)


def test_bounds_in_float32():
    graph = factor.Graph(dtype=torch.float32)
    v = graph.add_vectors(torch.zeros(3))
    graph.add(factor.prior(v, torch.tensor([3.0, 4, 5])))
    graph.constrain(v, upper=[inf, inf, 0.1])
    graph.constrain(factor.custom(lambda x: x[:2].square().sum(), v), upper=1)
    result = graph.optimize()
    assert result.converged and result[v].dtype == torch.float32 and result[v][2] <= 0.1
    assert result[v].tolist() == pytest.approx([0.6, 0.8, 0.1], abs=1e-3)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"lower": 2, "upper": 1}, "lower must be at most upper"),
        ({"lower": nan}, "lower must be at most upper"),
        ({"lower": inf}, "lower must be at most upper"),
        ({"upper": [1, 2, 3]}, r"upper must be a number or end in an axis of 2 or 1"),
        ({"upper": np.ones((3, 2))}, r"upper has shape \(3, 2\)"),
        ({"upper": "high"}, "upper must be a tensor or numbers"),
        ({}, "variables need lower or upper"),
    ],
)
def test_bad_bounds_are_named(bounds, message):
    graph = factor.Graph()
    v = graph.add_vectors(4, dim=2)
    graph.add(factor.prior(v, [0, 0]))
    with pytest.raises(GraphError, match=message):
        graph.constrain(v, **bounds)
        graph.optimize()


def test_copies_and_threads_solve_alike():
    graph, _, u, limits = cart()
    result = graph.optimize()
    graphs = [copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), *[graph] * 6]
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(x[u], result[u]) for x in pool.map(factor.Graph.optimize, graphs))
    multipliers = result.multipliers(limits).clone()
    limits.update(upper=0.5)
    graph.optimize(result)
    assert torch.equal(result.multipliers(limits), multipliers)
