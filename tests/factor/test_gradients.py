"""Gradients through the solve, and batches of graphs."""

import pytest
import torch
from torch.autograd import gradcheck

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose

from .scenes import Scene
from .test_control import pendulum
from .test_solver import with_false_loops
from .worlds import F64, World, assert_same_poses, random_information, random_poses


def leaves(*tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


def passes(function, inputs):
    return gradcheck(function, inputs, fast_mode=True, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("form", ["sigmas", "information", "covariance"])
def test_measurements_and_noise_with_residuals_left(dim, form):
    world, size = World(dim, count=5, loops=3, sigma=0.2), 3 * dim - 3
    noise = (
        torch.rand(7, size, dtype=F64) + 0.5 if form == "sigmas" else random_information(size, 7)
    )

    def solve(phi, t, noise):
        world.measured = Pose(phi, t)
        graph = world.graph(**{form: noise})
        result = graph.optimize()
        assert result.cost > 0.005
        return result[graph.poses].vector()

    inputs = leaves(world.measured.phi, world.measured.t, noise)
    assert gradcheck(solve, inputs) if form == "sigmas" else passes(solve, inputs)


def test_what_a_custom_factor_captures_and_a_fixed_guess_and_a_loss():
    world = World(2, count=5, loops=2, sigma=0.1)

    def solve(gain, anchor, beacon, ranges):
        graph = world.graph(Pose(world.truth.phi, world.truth.t + anchor), loss=factor.Cauchy(2))
        point = graph.add_vectors(beacon)
        graph.fix(graph.poses[0])
        graph.fix(point)
        ranging = factor.custom(
            lambda x, p, r: gain * (x.t - p).norm() - r, graph.poses, point, r=ranges
        )
        graph.add(ranging, sigmas=0.3)
        return graph.optimize(tolerance=0)[graph.poses].vector()

    beacon = torch.tensor([3.0, 4], dtype=F64)
    ranges = (world.truth.t - beacon).norm(dim=1) + 0.1
    assert gradcheck(
        solve, leaves(torch.tensor(1.1, dtype=F64), torch.zeros(2, dtype=F64), beacon, ranges)
    )


def test_through_curved_constraints():
    def solve(start, target, weight, strength):
        graph = factor.Graph()
        x, u = graph.add_vectors(7, dim=2), graph.add_vectors(6, dim=1)
        graph.constrain(factor.dynamics(lambda x, u: pendulum(x, strength * u), x[:-1], u, x[1:]))
        graph.constrain(factor.prior(x[0], start))
        graph.add(factor.quadratic_cost(x, weight.diag(), target))
        graph.add(factor.quadratic_cost(u, [[0.1]]))
        result = graph.optimize()
        return result[x], result[u]

    assert gradcheck(
        solve, leaves(*(torch.tensor(x, dtype=F64) for x in ([1, 0], [2, 1], [3, 1], 2)))
    )


def test_through_a_scene():
    scene = Scene(cameras=3, points=12, views=3)

    def solve(pixels):
        torch.manual_seed(0)
        scene.pixels = pixels
        graph = scene.graph(free=False)
        return graph.optimize()[graph.landmarks]

    assert passes(solve, leaves(scene.pixels))


def test_a_rejected_edge_gets_no_gradient():
    world = World(2, count=40, loops=60, sigma=0.01)
    (t,) = leaves(world.measured.t)
    world.measured = Pose(world.measured.phi, t)
    graph, false = with_false_loops(world, 3)
    (sigmas,) = leaves(torch.full((3, 1), 0.01))
    clean = torch.autograd.grad(graph.optimize()[graph.poses].t.sum(), t)
    graph.add(false, sigmas=sigmas)
    robust = torch.autograd.grad(graph.optimize(robust=True)[graph.poses].t.sum(), (t, sigmas))
    torch.testing.assert_close(robust[0], clean[0], atol=1e-5, rtol=0)
    assert not robust[1].any()


def test_memory_does_not_grow_with_the_iterations():
    world, counts = World(3, sigma=0.2), {}
    for tolerance in (1e-2, 0):
        saved, graph = [], world.graph(sigmas=torch.ones(6, requires_grad=True))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(1) or x, lambda x: x
        ):
            counts[graph.optimize(tolerance=tolerance).iterations] = len(saved)
    assert len(counts) == 2 and len(set(counts.values())) == 1


def test_one_graph_serves_a_training_loop():
    graph, weight = factor.Graph(), torch.tensor([1.0], dtype=F64, requires_grad=True)
    v, result = graph.add_vectors([0.0]), None
    graph.add(factor.prior(v, [0]))
    graph.add(factor.prior(v, [1]), sigmas=weight)
    for _ in range(3):
        result = graph.optimize(result)
        (grad,) = torch.autograd.grad(result[v].sum(), weight)
        assert grad.item() == pytest.approx((-2 * weight / (1 + weight**2) ** 2).item())
        with torch.no_grad():
            weight += 1


def test_gradients_that_do_not_exist_are_refused():
    sigmas = torch.ones(6, requires_grad=True)
    graph = World(3, sigma=0.2).graph(sigmas=sigmas)
    with pytest.raises(GraphError, match=r"did not converge \(stopped at 1 iterations\)"):
        graph.optimize(max_iterations=1)[graph.poses].t.sum().backward()
    with pytest.raises(GraphError, match="first derivatives only"):
        torch.autograd.grad(graph.optimize()[graph.poses].t.sum(), sigmas, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(GraphError, match="forward mode"):
        graph.optimize()

    graph = factor.Graph()
    v = graph.add_vectors([0.0])
    graph.add(factor.custom(lambda x: torch.cat([sigmas[:1] * x, x**2 - 1]), v))
    with pytest.raises(GraphError, match="saddle"):
        graph.optimize()[v].sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_custom_factors_solve_where_autograd_is_off(mode):
    target = torch.tensor(2.0, requires_grad=True)
    with mode():
        graph = factor.Graph()
        v = graph.add_vectors(torch.ones(1))
        graph.add(
            factor.custom(lambda x, scale: scale * x**3 - target**3, v, scale=torch.tensor(1.0))
        )
        solved = graph.optimize()[v]
    assert solved.item() == pytest.approx(2) and not solved.requires_grad


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("options", [{}, {"initialize": False}, {"elimination": "qr"}], ids=str)
def test_a_batch_gives_what_its_graphs_give_alone(dim, options):
    world = World(dim, count=8, loops=5)
    measured = world.measured + random_poses(dim, 4, 12, turn=0.1, reach=0.1)
    guess = world.truth + random_poses(dim, 4, 8, turn=0.3)
    (sigmas,) = leaves(torch.rand(4, 12, 1, dtype=F64) + 0.5)

    def solve(batch, guess, measured, sigmas):
        graph = factor.Graph(batch=batch)
        x = graph.add_poses(guess)
        graph.add(factor.between(x[world.first], x[world.second], measured), sigmas=sigmas)
        graph.add(
            factor.custom(lambda a, b, s: 0.1 * s * (a - b).t, x[0], x[5], s=sigmas[..., 0, 0])
        )
        return graph.optimize(**options), x

    together, x = solve(4, guess, measured, sigmas)
    (gradient,) = torch.autograd.grad(together[x].t.sum(), sigmas)
    assert together.converged.all() and together.reason == ["converged"] * 4
    for k in range(4):
        alone, y = solve(None, guess[k], measured[k], sigmas[k])
        assert float(together.cost[k]) == pytest.approx(alone.cost)
        assert_same_poses(together[x][k], alone[y], 1e-5)
        torch.testing.assert_close(
            together.covariance(x)[k], alone.covariance(y), atol=1e-4, rtol=0
        )
        (own,) = torch.autograd.grad(alone[y].t.sum(), sigmas)
        torch.testing.assert_close(gradient[k], own[k], atol=1e-4, rtol=0)


def test_one_failure_leaves_the_rest_of_a_batch_and_their_gradients():
    graph, (goal,) = factor.Graph(batch=3), leaves(torch.tensor([1.0, 2, 3], dtype=F64))
    v = graph.add_vectors([[[1.0]], [[-1.0]], [[50.0]]])[0]
    graph.add(factor.custom(lambda x, goal: x.log() - goal, v, goal=goal))
    result = graph.optimize()
    assert result.reason == ["converged", "failed", "converged"]
    (gradient,) = torch.autograd.grad(result[v][[0, 2]].sum(), goal, retain_graph=True)
    torch.testing.assert_close(gradient[[0, 2]], goal[[0, 2]].exp())
    with pytest.raises(GraphError, match="graph 1 did not converge"):
        result[v].sum().backward()


def test_a_closure_may_change_after_the_solve():
    target, results = torch.ones(1, dtype=F64, requires_grad=True), {}
    for gain in (1.0, 3.0):
        graph = factor.Graph()
        v = graph.add_vectors([0.0])
        graph.add(factor.prior(v, [0.0]))
        graph.add(factor.custom(lambda x: gain * (x - target), v))  # noqa: B023
        results[gain] = graph.optimize(), v
    for first_gain, (result, v) in results.items():
        (gradient,) = torch.autograd.grad(result[v].sum(), target)
        assert gradient.item() == pytest.approx(first_gain**2 / (1 + first_gain**2))
        assert result.covariance(v).item() == pytest.approx(1 / (1 + first_gain**2))
