"""A solve reuses what the last one read and worked out, and must still see every change."""

import gc
import time
import weakref

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.graph import contents_of

F64 = torch.float64


def drawn_to(target, sigmas=1.0, singly=False):
    graph = factor.Graph()
    x = graph.add_vectors(len(target), dim=target.shape[1])
    for own, value in zip(x, target, strict=True) if singly else [(x, target)]:
        graph.add(factor.prior(own, value), sigmas=sigmas)
    return graph, x


def problem_of(graph):
    contents = contents_of(graph)
    return contents.problem(contents.working_format(None))


LAYOUTS = {
    "dense": lambda: torch.rand(6, 6, dtype=F64),
    "transposed": lambda: torch.rand(6, 6, dtype=F64).T,
    "with small gaps": lambda: torch.rand(6, 9, dtype=F64)[:, 2:8],
    "with large gaps": lambda: torch.rand(6, 2000, dtype=F64)[:, :6],
    "bfloat16": lambda: torch.rand(6, 6).bfloat16(),
}
CHANGES = {
    "the last entry": lambda x: x.data[-1, -1].add_(1),
    "the first entry": lambda x: x.data[0, 0].add_(1),
    "the strides": lambda x: x.t_(),
    "the storage": lambda x: setattr(x, "data", x + 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_leaves_no_trace_is_seen(layout, change):
    torch.manual_seed(0)
    target = LAYOUTS[layout]()
    graph, x = drawn_to(target)
    graph.optimize()
    CHANGES[change](target)
    torch.testing.assert_close(graph.optimize()[x].double(), target.double(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("count", [2, 9])
def test_a_change_to_one_of_many_factors_is_seen(count):
    target = torch.rand(count, 2, dtype=F64)
    graph, x = drawn_to(target, singly=True)
    graph.optimize()
    target.numpy()[-1, 0] = 7
    torch.testing.assert_close(graph.optimize()[x], target)


def test_changes_to_a_guess_a_noise_and_a_pose_are_seen():
    guess, sigmas = Pose.identity(2, 2), torch.ones(3, dtype=F64)
    step, graph = Pose(0.0, [1.0, 0.0]), factor.Graph()
    x = graph.add_poses(guess)
    graph.add(factor.between(x[0], x[1], step), sigmas=sigmas)
    assert graph.optimize().initial_cost == pytest.approx(0.5)
    sigmas *= 0.5
    assert graph.optimize().initial_cost == pytest.approx(2)
    guess.t.data[0, 1] = 3
    step.t = torch.tensor([2.0, 0.0], dtype=F64)
    assert graph.optimize()[x[1]].t.tolist() == pytest.approx([2, 3])
    sigmas[0] = -1
    for _ in range(2):
        with pytest.raises(factor.GraphError, match="sigmas must be positive"):
            graph.optimize()


def test_only_the_batches_that_changed_are_read_again():
    graph, x = drawn_to(torch.rand(3, 2, dtype=F64))
    step = torch.zeros(2, dtype=F64)
    graph.add(factor.between(x[0], x[1], step))
    graph.add(factor.custom(lambda v: v.sin(), x))
    before = problem_of(graph).batches
    step[0] = 1
    assert [a is b for a, b in zip(before, problem_of(graph).batches, strict=True)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_gradient_follows_a_solve_without_one(mode):
    target, scale = torch.rand(2, 2, dtype=F64), torch.ones((), dtype=F64)
    graph, x = drawn_to(target)
    graph.add(factor.custom(lambda v: v - scale, x))
    with mode():
        graph.linearize(), graph.optimize()
    graph.optimize()
    target.requires_grad_(), scale.requires_grad_()
    with mode():
        graph.optimize()
    graph.optimize()[x].sum().backward()
    torch.testing.assert_close(target.grad, torch.full_like(target, 0.5))
    assert scale.grad == pytest.approx(2)


def test_a_tensor_can_be_resized_after_a_solve():
    target = torch.rand(2, 2, dtype=F64)
    drawn_to(target)[0].optimize()
    assert target.resize_(1000).shape == (1000,)


def test_a_captured_tensor_that_was_replaced_by_its_equal_is_let_go():
    held = [torch.ones(1, dtype=F64)]
    graph = factor.Graph()
    x = graph.add_vectors(1, dim=1)
    graph.add(factor.custom(lambda v: v - held[0], x))
    graph.optimize()
    old, held[0] = held[0], held[0].clone()
    old += 5
    assert graph.optimize()[x].item() == pytest.approx(1)


def test_a_closure_that_changes_during_a_solve_does_not_mislead_the_next():
    held, graph = [1.0], factor.Graph()
    x = graph.add_vectors(1, dim=1)
    graph.add(factor.custom(lambda v: v - held[0] * 3, x))
    problem = problem_of(graph)
    held[0] = 2.0
    problem.why_not_compiled()
    held[0] = 1.0
    assert graph.optimize()[x].item() == pytest.approx(3)


def chain(measure, ids=None, fixed=None):
    graph = factor.Graph()
    x = graph.add_poses(3, dim=2, ids=ids)
    graph.add(measure(x[:-1], x[1:]))
    if fixed is not None:
        graph.fix(x[fixed])
    return graph, x


def stepping(length):
    return lambda a, b: factor.between(a, b, Pose(0.0, [length, 0.0]))


def test_graphs_of_one_shape_share_their_analysis_and_nothing_else():
    def pinned(a, b):
        return factor.custom(lambda a, b: (a + b).vector() - a.vector().sin(), a, b)

    first, x = chain(stepping(1.0))
    second, y = chain(stepping(2.0), ids=[7, 8, 9])
    assert problem_of(first).analysis is problem_of(second).analysis
    one, other = first.optimize(), second.optimize()
    assert one[x].t[:, 0].tolist() == pytest.approx([0, 1, 2])
    assert other[y].t[:, 0].tolist() == pytest.approx([0, 2, 4])
    assert "pose 0" in one.notes[0] and "pose 7" in other.notes[0]

    third, z = chain(stepping(1.0), fixed=2)
    assert third.optimize()[z].t[:, 0].tolist() == pytest.approx([-2, -1, 0])
    with pytest.raises(factor.UnderconstrainedError):
        chain(pinned)[0].optimize()


def test_a_shape_that_is_remembered_keeps_no_graph_alive():
    measured = Pose(torch.zeros(2, 1), torch.rand(2, 2))

    def residual(a, b, z):
        return (b - a) - z

    graph, _ = chain(lambda a, b, f=residual, z=measured: factor.custom(f, a, b, z=z))
    graph.optimize()
    gone = [weakref.ref(x) for x in (measured.t, residual, contents_of(graph))]
    del graph, _, measured, residual
    gc.collect()
    assert [x() for x in gone] == [None] * 3


def test_a_time_limit_stops_a_descent_at_its_best_point():
    graph = factor.Graph()
    x = graph.add_vectors([[3.0]])
    graph.add(factor.custom(lambda v: v**3 - 1, x))
    assert graph.optimize(time_limit=60).converged
    result = graph.optimize(time_limit=0.3, progress=lambda _: time.sleep(0.3))
    assert result.reason == "time_limit" and "time limit" in result.message
    assert result.iterations <= 1 and result.cost == graph.cost(result) <= result.initial_cost
