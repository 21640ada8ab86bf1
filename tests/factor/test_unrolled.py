"""A fixed number of steps, and their derivative."""

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose

from .scenes import Scene
from .worlds import F64, World, random_poses


def assert_derivative(function, *inputs, step=1e-6, tolerance=1e-5):
    """Along a random direction of each input, against central differences."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    output = function(*inputs)
    weights = torch.randn_like(output)
    for k, gradient in enumerate(torch.autograd.grad((output * weights).sum(), inputs)):
        direction = torch.randn_like(gradient)
        with torch.no_grad():
            ahead, behind = (
                function(*inputs[:k], inputs[k] + h * direction, *inputs[k + 1 :])
                for h in (step, -step)
            )
        expected = float(((ahead - behind) * weights).sum() / (2 * step))
        assert float((gradient * direction).sum()) == pytest.approx(expected, rel=tolerance), k
        assert abs(expected) > 1e-6


def curve(guess, samples):
    graph = factor.Graph()
    x = graph.add_vectors(guess)
    times = torch.linspace(0, 2, len(samples), dtype=F64)
    graph.add(
        factor.custom(lambda p, t, y: p[0] * (p[1] * t).exp() - y, x[[0] * 6], t=times, y=samples)
    )
    return graph, x, times


def test_the_steps_and_their_gradient_are_those_of_gauss_newton_written_in_torch():
    guess = torch.tensor([[1.5, -0.5]], dtype=F64, requires_grad=True)
    samples = (
        2 * (-torch.linspace(0, 2, 6, dtype=F64)).exp() + 0.1 * torch.randn(6)
    ).requires_grad_()
    graph, x, times = curve(guess, samples)
    p = guess[0]
    for _ in range(2):
        decay = (p[1] * times).exp()
        jacobian = torch.stack([decay, p[0] * times * decay], 1)
        p = p - torch.linalg.solve(jacobian.T @ jacobian, jacobian.T @ (p[0] * decay - samples))
    result = graph.optimize(unroll=2)
    assert (result.reason, result.iterations) == ("max_iterations", 2)
    assert result.message == "stopped at 2 iterations"
    torch.testing.assert_close(result[x][0], p)
    ours, theirs = (torch.autograd.grad(y.prod(), (guess, samples)) for y in (result[x], p))
    torch.testing.assert_close(ours, theirs)


def test_a_step_that_would_raise_the_cost_is_damped():
    samples = 2 * (-torch.linspace(0, 2, 6, dtype=F64)).exp()

    def solved(guess, samples):
        graph, x, _ = curve(guess, samples)
        result = graph.optimize(unroll=3)
        assert result.history == sorted(set(result.history), reverse=True)
        return result[x]

    assert_derivative(solved, torch.tensor([[0.01, -3.0]], dtype=F64), samples, step=1e-7)


@pytest.mark.parametrize("method", ["gauss-newton", "levenberg-marquardt"])
def test_a_batch_of_pose_graphs_with_a_loss_and_a_fixed_pose(method):
    world = World(3, count=5, loops=2)
    edges = world.truth[world.second] - world.truth[world.first]

    def solved(guess, measured, root):
        graph = factor.Graph(batch=2)
        x = graph.add_poses(Pose(guess[..., 3:], guess[..., :3]))
        graph.fix(x[1])
        between = factor.between(
            x[world.first], x[world.second], Pose(measured[:, 3:], measured[:, :3])
        )
        graph.add(between, information=root @ root.T, loss=factor.Cauchy(1))
        return graph.optimize(unroll=2, method=method)[x].vector()

    guess = world.truth + random_poses(3, 2, 5, turn=0.2, reach=0.2)
    root = torch.eye(6, dtype=F64) + 0.2 * torch.randn(6, 6)
    assert_derivative(solved, guess.vector(), edges.vector() + 0.1 * torch.randn(6, 6), root)


@pytest.mark.parametrize("elimination", [None, "schur"])
def test_a_scene_with_a_free_gauge_and_a_point_that_has_no_depth(elimination):
    scene = Scene(points=12)
    seer, seen = scene.seer[3:], scene.seen[3:]

    def solved(pixels, cloud):
        graph = factor.Graph()
        x, points = graph.add_poses(scene.cameras), graph.add_vectors(cloud)
        graph.add(factor.reprojection(x[seer], points[seen], scene.intrinsics[0], pixels))
        result = graph.optimize(unroll=1, elimination=elimination)
        assert any("too weakly" in note for note in result.notes)
        return result[points]

    cloud = scene.points + 0.05 * torch.randn_like(scene.points)
    assert_derivative(solved, scene.pixels[3:], cloud, step=1e-4, tolerance=1e-3)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("options", [{}, {"initialize": True}])
def test_from_a_minimum_enough_steps_give_the_minimum_s_own_gradient(noise, options):
    world, graph = World(2, count=5, loops=2), factor.Graph()
    edges = world.truth[world.second] - world.truth[world.first]
    shifts = (edges.t + noise * torch.randn_like(edges.t)).requires_grad_()
    x = graph.add_poses(world.truth)
    graph.add(factor.between(x[world.first], x[world.second], Pose(edges.phi, shifts)))
    with torch.no_grad():
        start = graph.optimize(tolerance=0)
    result = graph.optimize(start, unroll=6, **options)
    assert result.converged and result.iterations == 6
    ours, exact = (torch.autograd.grad(y[x].t.sum(), shifts) for y in (result, graph.optimize()))
    torch.testing.assert_close(ours, exact)


def test_the_damping_of_a_far_point_is_differentiated_too():
    def solved(pixels, sigmas):
        graph = factor.Graph()
        x = graph.add_poses(Pose([0, 0, 0], [[0, 0, 0], [2e-4, 0, 0]]))
        point = graph.add_vectors([0.0, 0.0, 1.0])
        graph.fix(x)
        graph.add(factor.reprojection(x, point, [500, 0, 0], pixels), sigmas=sigmas)
        result = graph.optimize(unroll=1)
        assert any("too weakly" in note for note in result.notes)
        return result[point]

    pixels = torch.tensor([[0, 0], [-0.08, 0]], dtype=F64)
    assert_derivative(solved, pixels, torch.ones(2, 2, dtype=F64), step=1e-4, tolerance=1e-3)


def test_the_damping_falls_tenfold_with_each_step():
    graph = factor.Graph()
    x = graph.add_vectors([1.0])
    graph.add(factor.prior(x, [0.0]))
    result = graph.optimize(unroll=2, method="levenberg-marquardt")
    assert result[x].item() == pytest.approx(1e-4 / (1 + 1e-4) * 1e-5 / (1 + 1e-5), abs=1e-15)


def test_a_start_that_was_worked_out_is_a_constant_but_for_what_is_fixed():
    guess, graph = torch.randn(3, 2, dtype=F64, requires_grad=True), factor.Graph()
    x = graph.add_poses(Pose(torch.zeros(3, 1), guess))
    graph.fix(x[0])
    graph.add(factor.between(x, x[[1, 2, 0]], Pose(2.0, [1, 0])))
    graph.optimize(unroll=1, initialize=True)[x[2]].t.sum().backward()
    assert guess.grad[0].all() and not guess.grad[1:].any()


def test_a_graph_of_a_batch_that_fails_harms_no_other():
    values = torch.tensor([[[1.0]], [[-1.0]]], dtype=F64, requires_grad=True)
    graph = factor.Graph(batch=2)
    x = graph.add_vectors([[2.0]])
    graph.add(factor.custom(lambda x, y: x - y.sqrt(), x, y=values))
    result = graph.optimize(unroll=2)
    assert result.reason == ["converged", "failed"] and result[x].flatten().tolist() == [1, 2]
    assert torch.autograd.grad(result[x][0].sum(), values, retain_graph=True)[0][0] == 0.5
    with pytest.raises(GraphError, match=r"the solve failed .* no gradient"):
        result[x].sum().backward()


def test_what_cannot_be_unrolled_is_refused():
    graph, value = factor.Graph(), torch.ones(1, requires_grad=True)
    x = graph.add_vectors(1, dim=1)
    graph.add(factor.prior(x, value))
    for bad in (0, -1, 1.5, True):
        with pytest.raises(GraphError, match="unroll must be a number of steps"):
            graph.optimize(unroll=bad)
    assert graph.optimize(unroll=5, time_limit=0).reason == "time_limit"
    with pytest.raises(GraphError, match="first derivatives only"):
        torch.autograd.grad(graph.optimize(unroll=1)[x].sum(), value, create_graph=True)
    graph.constrain(factor.prior(x, [2.0]))
    with pytest.raises(GraphError, match="unroll cannot take hard constraints"):
        graph.optimize(unroll=1)
