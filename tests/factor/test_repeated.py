"""Residuals that are compiled as loops over their rows, against torch."""

import dataclasses

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor, use_backend
from torch_mlu_cross.factor.model import Factors, Model
from torch_mlu_cross.factor.model.repeated import Repeated
from torch_mlu_cross.factor.problem import repeated_terms
from torch_mlu_cross.factor.solver import hessians

from .test_compiled import assert_evaluators_agree, normal
from .worlds import F64, problem_and_guess, random_information

TABLE = torch.tensor([0.3, -0.2, 0.9], dtype=F64)


def wave(a, b, gain, outer, inner):
    return (a[0] * (outer + 1)).sin() * gain + TABLE[inner] * b[0] * b[1] - a[1]


def hinge(*arguments):
    return wave(*arguments).relu()


def repeated(row, v, gain, counts=(2, 3)):
    rows = Repeated(row, counts, variables=2)
    model = Model("waves", rows, rows.linearize, opaque=True)
    return Factors(model, [v[:-1], v[1:]], rows.size, {"gain": (gain, ())})


def test_the_first_counter_changes_fastest():
    graph = factor.Graph()
    a, b = guess = normal(2, 2)
    graph.add(repeated(wave, graph.add_vectors(guess), 2.0))
    expected = [wave(a, b, 2.0, outer, inner) for inner in range(3) for outer in range(2)]
    problem, state = problem_and_guess(graph)
    np.testing.assert_allclose(problem.evaluate(state, False).residuals[0], expected)


WAYS = {
    "plain": lambda graph, f: graph.add(f),
    "sigmas for each row": lambda graph, f: graph.add(f, sigmas=torch.rand(3, 6) + 0.5),
    "a loss": lambda graph, f: graph.add(f, sigmas=0.5, loss=factor.Cauchy(1.0)),
    "a matrix": lambda graph, f: graph.add(f, information=random_information(6, 3)),
    "hard": lambda graph, f: graph.constrain(f),
}


@pytest.mark.parametrize("row", [wave, hinge])
@pytest.mark.parametrize("way", WAYS)
def test_the_evaluators_agree(row, way):
    graph = factor.Graph(batch=2)
    WAYS[way](graph, repeated(row, graph.add_vectors(normal(2, 4, 2)), normal(2, 3)))
    problem, state = problem_and_guess(graph)
    assert_evaluators_agree(problem, state)
    multipliers = normal(6, 2, 3).relu() if way == "hard" else None
    ours = hessians.of_batch(problem.batches[0], state, multipliers)
    with use_backend("aten"):
        torch.testing.assert_close(ours, hessians.of_batch(problem.batches[0], state, multipliers))


def test_a_factor_of_no_weight_gives_zeros_whatever_it_holds():
    graph = factor.Graph()
    graph.add(repeated(wave, graph.add_vectors(normal(4, 2)), normal(3)))
    problem, state = problem_and_guess(graph)
    weights, gains = torch.tensor([[[0.5, 0, 2]], [[1, torch.nan, 2]]], dtype=F64)
    batch = dataclasses.replace(problem.batches[0], weights=weights, data=(gains,))
    assert_evaluators_agree(dataclasses.replace(problem, batches=[batch]), state)


@pytest.mark.parametrize("rows", [1, 6])
def test_gradients_through_the_solve(rows):
    def solve(gain, sigmas):
        graph = factor.Graph()
        v = graph.add_vectors(torch.full((3, 2), -0.3, dtype=F64))
        graph.add(factor.prior(v, [0.2, -0.6]), sigmas=0.3)
        graph.add(repeated(hinge, v, gain), sigmas=sigmas)
        return graph.optimize(tolerance=1e-16)[v]

    leaves = normal(2).requires_grad_(), (torch.rand(rows, dtype=F64) + 1).requires_grad_()
    assert torch.autograd.gradcheck(solve, leaves, fast_mode=True)


def test_an_index_out_of_range_in_a_later_pass_is_left_to_torch_to_raise():
    graph = factor.Graph()
    graph.add(repeated(hinge, graph.add_vectors(normal(2, 2)), 1.0, counts=(2, 4)))
    with pytest.raises(IndexError):
        graph.linearize()


@pytest.mark.parametrize(("row", "skips"), [(wave, False), (hinge, True)])
def test_only_a_hinges_idle_rows_are_cut_short(row, skips, monkeypatch):
    conditions, kernel = [], repeated_terms.LoopKernel
    monkeypatch.setattr(
        repeated_terms, "LoopKernel", lambda *given: conditions.append(given[-1]) or kernel(*given)
    )
    graph = factor.Graph()
    graph.add(repeated(row, graph.add_vectors(normal(2, 2)), 1.0, counts=(5, 3)))
    graph.linearize()
    assert {live.value is None for live in conditions} == {skips}
