"""Sparse elimination against dense linear algebra, on random patterns."""

import numpy as np
import pytest

from torch_mlu_cross import factor
from torch_mlu_cross.factor import BlockRowMatrix
from torch_mlu_cross.factor.sparse import cholesky, ordering, products, qr
from torch_mlu_cross.factor.sparse.analysis import Analysis
from torch_mlu_cross.factor.sparse.block_rows import Pattern
from torch_mlu_cross.factor.sparse.inverse import SelectedInverse
from torch_mlu_cross.factor.sparse.triangle import Damping


class System:
    """Two graphs with blocks of mixed sizes, some fixed columns, and rows that repeat a column."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        count = int(rng.choice([1, 2, 5, 20, 60]))
        widths = rng.choice([[1, 2, 3, 6, 9, 17], [3], [6]][seed % 3], count)
        rows = [np.arange(count)[:, None], *(rng.integers(count, size=(count, k)) for k in (2, 3))]
        self.pattern = Pattern.of_rows(rows, [20, int(widths[0]), 2], widths)
        block_rows, block_columns = self.pattern.blocks
        self.values = rng.standard_normal(
            (2, self.pattern.heights[block_rows] @ widths[block_columns])
        )
        free, early = rng.random(count) < 0.85, rng.random(count) < 0.2 * (seed % 2)
        self.neighbours = ordering.adjacency(self.pattern)
        order = ordering.fill_reducing(self.neighbours, widths, free, early)
        self.analysis = Analysis(self.pattern, self.neighbours, order)
        self.free = np.repeat(free, widths)
        self.dense = np.stack(
            [BlockRowMatrix(self.pattern, v).to_scipy().toarray() for v in self.values]
        )
        self.right = rng.standard_normal(self.dense.shape[:2])
        self.relative, self.absolute = np.array([0.0, 0.5]), rng.random((2, widths.sum()))

    def damping(self):
        return Damping(self.relative[:, None], self.absolute)

    def normal(self):
        matrix = self.dense.swapaxes(1, 2) @ self.dense
        added = self.relative[:, None] * matrix.diagonal(0, 1, 2) + self.absolute
        return (matrix + added[:, None] * np.eye(len(self.free)))[:, self.free][:, :, self.free]


@pytest.mark.parametrize("seed", range(24))
def test_cholesky_and_its_inverse(seed, monkeypatch):
    if seed % 4 == 0:
        monkeypatch.setattr(ordering, "_FLOPS_PER_EDGE", 0)
    system = System(seed)
    gradient = products.transposed_times(system.pattern, system.values, system.right)
    np.testing.assert_allclose(gradient, np.einsum("gij,gi->gj", system.dense, system.right))
    image = products.times(system.pattern, system.values, gradient)
    np.testing.assert_allclose(image, np.einsum("gij,gj->gi", system.dense, gradient))

    triangle = cholesky.factorize(system.analysis, system.values, system.damping())
    inverse = np.zeros((2, len(system.free), len(system.free)))
    inverse[np.ix_([0, 1], system.free, system.free)] = np.linalg.inv(system.normal())
    expected = np.einsum("gij,gj->gi", inverse, gradient)
    np.testing.assert_allclose(triangle.solve(gradient), expected, atol=1e-10)

    selected, starts = SelectedInverse(triangle), system.pattern.column_starts
    for pair in zip(*system.neighbours.nonzero(), strict=True):
        scalars = np.concatenate([np.arange(starts[k], starts[k + 1]) for k in pair])
        expected = inverse[:, scalars][:, :, scalars]
        np.testing.assert_allclose(selected.blocks(scalars[None])[:, 0], expected, atol=1e-12)


def test_a_breakdown_in_one_graph_leaves_the_other_whole():
    system = System(3)
    system.values[0] = 0
    triangle = cholesky.factorize(system.analysis, system.values, Damping(*np.zeros((2, 1, 1))))
    assert triangle.pivots[0].min() == 0 < triangle.pivots[1].min()


@pytest.mark.parametrize("seed", range(24))
def test_qr(seed):
    system = System(seed)
    system.relative[:] = 0
    triangle, solution = qr.factorize(
        system.analysis, system.values, system.right, system.damping()
    )
    gradient = np.einsum("gij,gi->gj", system.dense, system.right)
    expected = np.zeros(gradient.shape)
    expected[:, system.free] = np.linalg.solve(system.normal(), -gradient[:, system.free, None])[
        ..., 0
    ]
    np.testing.assert_allclose(solution, expected, atol=1e-10)
    np.testing.assert_allclose(triangle.solve(-gradient), expected, atol=1e-10)


def test_qr_keeps_what_the_normal_equations_lose():
    # The sum of two numbers is known a billion times better than either.
    graph = factor.Graph()
    v = graph.add_vectors([[5.0], [-4.0]])
    graph.add(factor.custom(lambda a, b: a + b - 1, v[0], v[1]), sigmas=1e-9)
    graph.add(factor.prior(v, [[1], [2]]))
    assert not graph.optimize(elimination="cholesky").converged
    for result in (graph.optimize(elimination="qr"), graph.optimize()):
        assert result.converged and result[v].flatten().tolist() == pytest.approx([0, 1], abs=1e-6)
    assert "by QR" in result.notes[0]


def test_qr_of_a_system_without_rows_names_the_loose_variable():
    graph = factor.Graph()
    graph.add_vectors(1, dim=2)
    with pytest.raises(factor.UnderconstrainedError, match="vector 0"):
        graph.optimize(elimination="qr")


def test_qr_of_a_system_without_rows_keeps_a_fixed_variable():
    graph = factor.Graph()
    v = graph.add_vectors([[1.0, 2.0]])
    graph.fix(v)
    result = graph.optimize(elimination="qr")
    assert result.converged and result[v].tolist() == [[1.0, 2.0]]
