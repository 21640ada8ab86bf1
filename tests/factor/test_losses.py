"""Losses: their values, their weights, a user's own, and changing one."""

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import torch
from torch.autograd import gradcheck

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError

from .test_changes import soft_l1
from .worlds import F64

ERRORS = [0.0, 1e-6, 0.5, 1.99, 2.0, 2.01, 7.0, 1e3]


@pytest.mark.parametrize(
    ("loss", "name", "parameter"),
    [
        (factor.Huber(2), "Huber", 2),
        (factor.Cauchy(2), "Cauchy", 2),
        (factor.Tukey(2), "Tukey", 2),
        (factor.GemanMcClure(2), "GemanMcClure", 2),
        (factor.DynamicCovarianceScaling(2), "DCS", 4),
    ],
)
def test_the_weights_are_gtsams_and_the_cost_is_their_integral(loss, name, parameter):
    theirs = getattr(pytest.importorskip("gtsam").noiseModel.mEstimator, name).Create(parameter)
    errors, graph = torch.tensor(ERRORS, dtype=F64, requires_grad=True), factor.Graph()
    graph.add(factor.prior(graph.add_vectors(errors[:, None]), [0]), loss=loss)
    weights = np.array([theirs.weight(error) for error in ERRORS])
    np.testing.assert_allclose(graph.linearize().jacobian.VAL ** 2, weights, atol=1e-14)
    (slopes,) = torch.autograd.grad(graph.cost(), errors)
    np.testing.assert_allclose(slopes, weights * ERRORS, atol=1e-14)
    integrals = [
        scipy.integrate.quad(lambda e: e * theirs.weight(e), 0, x, points=[2]) for x in ERRORS
    ]
    assert float(graph.cost().detach()) == pytest.approx(sum(value for value, _ in integrals))


def location(values, loss):
    graph = factor.Graph()
    x = graph.add_vectors([0.0])
    return graph, x, graph.add(factor.prior([x] * len(values), values[:, None]), loss=loss)


def test_a_users_loss_gives_scipys_optimum_and_can_be_swapped():
    values = torch.cat([torch.randn(20, dtype=F64), torch.tensor([30, 40])])
    graph, x, handle = location(values, soft_l1)
    for loss, name in [(soft_l1, "soft_l1"), (None, "linear"), (factor.Cauchy(), "cauchy")]:
        handle.update(loss=loss)
        theirs = scipy.optimize.least_squares(
            lambda m: m - values.numpy(), [0], loss=name, ftol=1e-14
        )
        assert graph.optimize()[x].item() == pytest.approx(theirs.x[0], abs=1e-4)


def test_the_scale_of_a_users_loss_can_be_learnt():
    values = torch.tensor([0.3, -0.2, 0.5, 4.0], dtype=F64)

    def solve(scale):
        graph, x, _ = location(values, lambda s: scale * (s / scale).log1p())
        return graph.optimize()[x]

    assert gradcheck(solve, torch.tensor(2.0, dtype=F64, requires_grad=True), eps=1e-4)


def test_a_custom_factors_datum_may_be_called_loss():
    graph = factor.Graph()
    x = graph.add_vectors([0.0])
    graph.add(factor.custom(lambda x, loss: x - loss, x, loss=1.0)).update(loss=3.0)
    assert graph.optimize()[x].item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (factor.Huber, r"such as Huber\(scale\)"),
        (torch.sqrt, "at a square of 0 sqrt is 0 with the slope inf"),
        (lambda s: 1 / (1 + s), "with the slope -1"),
        (torch.sum, "sum must return a tensor of the shape"),
    ],
)
def test_a_bad_loss_is_refused_at_once(loss, message):
    with pytest.raises(GraphError, match=message):
        location(torch.zeros(2), loss)


def test_a_loop_variable_that_a_loss_captures_is_not_silently_shared():
    graph, x, _ = location(torch.zeros(1), None)
    for scale in (1, 2):
        graph.add(factor.prior(x, [1]), loss=lambda s: s / scale)  # noqa: B023
    with pytest.raises(GraphError, match="the loss <lambda> uses the outside name 'scale'"):
        graph.optimize()
