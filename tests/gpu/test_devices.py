"""`factor` and `tensor_orch` on a device: CUDA, and a stand-in through `test_without_a_gpu.py`."""

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.factor import Pose

from ..factor.scenes import Scene
from ..factor.test_control import pendulum
from ..factor.test_planning import ARM, ball
from ..factor.worlds import F64, World, problem_and_guess

DEVICES = ["mlu"] if hasattr(torch, "mlu") else [pytest.param("cuda", marks=pytest.mark.cuda)]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def pose_graph(device, dim=3, **options):
    world = World(dim, count=8, loops=8)
    leaf = world.measured.t.to(device).requires_grad_()
    world.measured = Pose(world.measured.phi.to(device), leaf)
    graph = world.graph(
        information=torch.eye(3 * dim - 3, device=device), trusted=world.second - world.first == 1
    )
    point = graph.add_vectors([1.0] * dim)
    graph.add(factor.landmark_position(graph.poses[[0, 5]], point, [[1.0] * dim] * 2), sigmas=5)
    result = graph.optimize(**options)
    return leaf, result[graph.poses].t, result.covariance(graph.poses)


def scene(device):
    made = Scene(cameras=3, points=10, views=3)
    made.pixels = made.pixels.to(device).requires_grad_()
    graph = made.graph(free=False)
    return made.pixels, graph.optimize()[graph.landmarks]


def control(device):
    leaf, graph = torch.tensor([1.0, 0], dtype=F64).to(device).requires_grad_(), factor.Graph()
    x, u = graph.add_vectors(4, dim=2), graph.add_vectors(3, dim=1)
    graph.constrain(factor.prior(x[0], leaf))
    graph.constrain(factor.dynamics(pendulum, x[:-1], u, x[1:]))
    graph.add(factor.quadratic_cost(x, torch.eye(2)))
    graph.add(factor.quadratic_cost(u, [[1]]))
    return leaf, graph.optimize(graph.optimize())[u]


def plan(device):
    leaf, graph = torch.randn(3, 6, dtype=F64).to(device).requires_grad_(), factor.Graph()
    x = graph.add_vectors(leaf.detach())
    graph.add(factor.prior(x, leaf))
    graph.add(factor.smoothness(x[:-1], x[1:], 1))
    graph.add(
        factor.collision(x[:-1], x[1:], ball([1, 0, 0], 0.5)[1], ARM, margin=0.2, samples=1),
        sigmas=3,
    )
    return leaf, graph.optimize()[x]


CASES = {
    "3-D": pose_graph,
    "2-D, robust": lambda device: pose_graph(device, 2, robust=True),
    "scene": scene,
    "control": control,
    "plan": plan,
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_the_cpus_and_stay_on_the_device(device, name):
    found = []
    for where in (device, "cpu"):
        torch.manual_seed(0)
        leaf, solved, *more = CASES[name](where)
        found.append([solved, *more, *torch.autograd.grad(solved.square().sum(), leaf)])
    assert {x.device.type for x in found[0]} == {device}
    torch.testing.assert_close([x.detach().cpu() for x in found[0]], found[1], atol=1e-5, rtol=1e-5)


def test_a_linearisation_is_done_on_the_device_and_copied_once(device, monkeypatch):
    world, copies, to_cpu = World(3), [], torch.Tensor.cpu
    graph = world.graph(world.truth.to(device))
    problem, state = problem_and_guess(graph)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: copies.append(x.device.type) or to_cpu(x))
    assert problem.evaluate(state, jacobian=True).jacobian.any() and copies == [device]


def test_a_cached_tensor_comes_back_on_its_device(device, tmp_path):
    # The stand-in device logs its `calls`.
    scaled = orch.define(lambda x, k: {"y": k * x}, ignore="calls")
    node = scaled(torch.ones(3).to(device), orch.Dim("k", [1, 2]))
    cold, warm = (orch.Runtime(tmp_path).run(node) for _ in range(2))
    assert (cold.computed, warm.hits, warm.sel(k=2)["y"].device.type) == (2, 2, device)
    assert warm.sel(k=2)["y"].cpu().tolist() == [2, 2, 2]
