"""The parts of the set-up and of the starts that run as compiled code, against torch and SciPy."""

import numpy as np
import pytest
import scipy.sparse.csgraph
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor.compiler import direct, kernel
from torch_mlu_cross.factor.compiler.mapping import mapped, mapped_to_several
from torch_mlu_cross.factor.model import noise
from torch_mlu_cross.factor.sparse import components

F64 = torch.float64


@pytest.fixture
def launches(monkeypatch):
    seen, call = [], kernel.Launch.__call__
    monkeypatch.setattr(kernel.Launch, "__call__", lambda *a: seen.append(1) or call(*a))
    return seen


def outer_and_sign(a, power, b):
    return a[:, None] * b**power, a.sum(0) > b[0]


@pytest.mark.parametrize("items_first", [False, True])
@pytest.mark.parametrize("power", [2, 3])
def test_several_results_broadcast_as_in_torch(launches, items_first, power):
    a, b = torch.randn(2, 1, 5, dtype=F64), torch.randn(4, 3, 1, dtype=F64)
    found = mapped_to_several(outer_and_sign, a, power, b, masks=1, items_first=items_first)
    torch.testing.assert_close(found, list(outer_and_sign(a, power, b)))
    assert launches and found[0].permute(2, 3, 0, 1).is_contiguous() == items_first


def test_a_captured_tensor_keeps_its_gradient():
    scale = torch.ones((), dtype=F64, requires_grad=True)
    mapped(lambda x: scale * x, torch.ones(1, 2, 3, dtype=F64)).sum().backward()
    assert scale.grad == 6


def test_an_index_out_of_range_is_left_to_torch_to_raise(launches):
    table, places = torch.arange(3.0), torch.tensor([[[0.0, 3.0]]])
    with pytest.raises(IndexError):
        mapped(lambda at: table[at.long()], places)
    assert launches


def test_a_fold_takes_each_item_s_own_rows_in_order(launches):
    counts, rows = [3, 1, 0, 2, 5], torch.randn(11, 2, dtype=F64)
    states, decay = torch.randn(5, 2, dtype=F64), torch.tensor([[0.5]], dtype=F64)
    found = direct.fold(lambda x, row, k: x + row * (1 + k * x), states, rows, counts, decay)
    for x, own, last in zip(states, rows.split(counts), found, strict=True):
        for row in own:
            x = x + row * (1 + 0.5 * x)
        torch.testing.assert_close(last, x)
    assert launches


def test_many_noise_matrices_are_factorised_and_judged_as_few_are(launches):
    root = torch.randn(1200, 3, 3, dtype=F64)
    root[::3, 1] = 0
    matrices = root.mT @ root
    matrices[1, 0, 1] += 1
    matrices[2, 2, 2] = -1
    matrices[4] = torch.tensor([[0.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    matrices[5, 1, 1] = torch.nan
    found, invalid = noise.whitener("information", matrices.permute(1, 2, 0)[:, :, None])
    assert launches and invalid[0].nonzero().flatten().tolist() == [1, 2, 4, 5]
    found = found[:, :, 0].permute(2, 0, 1)[6:]
    torch.testing.assert_close(found.mT @ found, matrices[6:])
    assert not found.tril(-1).any()


def test_the_chordal_start_is_compiled_and_exact_without_noise(launches):
    truth = factor.Pose(*torch.randn(2, 6, 3, dtype=F64))
    graph = factor.Graph()
    x = graph.add_poses(6, dim=3)
    graph.add(factor.between(x[:-1], x[1:], truth[1:] - truth[:-1]))
    graph.add(factor.prior(x[0], truth[0]))
    start = graph.optimize(max_iterations=0)[x]
    assert len(launches) >= 6
    torch.testing.assert_close(start.matrix(), truth.matrix())


@pytest.mark.parametrize("seed", range(20))
def test_pieces_are_scipys(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 60)
    first, second = random.integers(count, size=(2, random.integers(2 * count)))
    links = scipy.sparse.csr_array((np.ones(len(first)), (first, second)), (count, count))
    expected = scipy.sparse.csgraph.connected_components(links, directed=False)
    np.testing.assert_equal(components.of_links(count, first, second), expected)
    np.testing.assert_equal(components.of_matrix(links), expected)
