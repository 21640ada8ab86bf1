"""Each of the solver's accelerations and safeguards, on a problem that needs it."""

import math

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.problem.problem import Problem
from torch_mlu_cross.factor.sparse import cholesky

from .worlds import F64, World, assert_same_poses


def test_l_bfgs_ends_a_descent_that_gauss_newton_would_creep_along():
    # At the minimum, x = 0, each Gauss-Newton step leaves 0.97 of the error.
    graph = factor.Graph()
    v = graph.add_vectors([0.3])
    graph.add(factor.custom(lambda x: torch.cat([x + 1, 0.97 * x**2 + x - 1]), v))
    result = graph.optimize(tolerance=1e-14)
    assert result.converged and abs(result[v].item()) < 1e-5 and result.iterations < 25


def test_the_second_order_correction_lets_full_steps_follow_a_curved_constraint():
    # Maratos' effect: each full step leaves the circle, and so raises the merit.
    graph = factor.Graph()
    v = graph.add_vectors([math.cos(2.5), math.sin(2.5)])
    graph.add(factor.prior(v, [1.0, 0.0]))
    graph.constrain(factor.custom(lambda x: x.square().sum() - 1, v))
    result = graph.optimize()
    assert result.converged and result[v].tolist() == pytest.approx([1, 0], abs=1e-9)
    assert result.iterations <= 10


def test_the_last_steps_reuse_a_factorisation(monkeypatch):
    graph, calls, factorize = World(3, count=40, loops=40).graph(), [], cholesky.factorize
    start = graph.optimize(max_iterations=0)
    monkeypatch.setattr(
        cholesky, "factorize", lambda *a, **k: calls.append(1) or factorize(*a, **k)
    )
    compiled = graph.optimize(start)
    # The loop then asks Python for each factorisation.
    monkeypatch.setattr(Problem, "has_points", True)
    result = graph.optimize(start)
    assert result.converged and 0 < len(calls) < result.iterations
    assert compiled.history == pytest.approx(result.history, rel=1e-14)
    assert result.cost == pytest.approx(graph.optimize(elimination="qr").cost, rel=1e-9)


def test_the_outlier_threshold_comes_down_where_the_noise_is_overstated():
    world = World(2, count=80, loops=200, sigma=0.002)
    graph = world.graph(sigmas=0.06, trusted=torch.arange(len(world.first)) < world.count - 1)
    clean, x = graph.optimize(), graph.poses
    # Three stated sigmas off, and ninety real ones.
    wrong = (world.truth[9] - world.truth[2]) + Pose(0.0, torch.tensor([0.18, 0], dtype=F64))
    false = graph.add(factor.between(x[2], x[9], wrong), sigmas=0.06)
    result = graph.optimize(robust=True)
    assert [one.factors for one in result.rejected] == [false]
    assert_same_poses(result[x], clean[x], 1e-5)
