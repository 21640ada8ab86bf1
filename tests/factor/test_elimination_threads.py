"""Elimination on several threads, on graphs that are large enough to have wide fronts and tasks."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse.linalg
import torch

from torch_mlu_cross.backends.cpu import system
from torch_mlu_cross.factor import BlockRowMatrix
from torch_mlu_cross.factor.sparse import (
    cholesky,
    minimum_fill,
    ordering,
    products,
    qr,
    schedule,
    tree,
)
from torch_mlu_cross.factor.sparse.analysis import Analysis
from torch_mlu_cross.factor.sparse.block_rows import Pattern
from torch_mlu_cross.factor.sparse.inverse import SelectedInverse
from torch_mlu_cross.factor.sparse.triangle import Damping

from ..support import run_code

DAMPING = Damping(np.full((1, 1), 1e-3), np.zeros((1, 1)))


def grid(*sides):
    numbers = np.arange(np.prod(sides)).reshape(sides)
    along = (np.moveaxis(numbers, axis, 0) for axis in range(len(sides)))
    return np.concatenate([np.stack([x[:-1].ravel(), x[1:].ravel()], 1) for x in along])


class Case:
    def __init__(self, shape, graphs=1):
        rng, points = np.random.default_rng(0), 0
        if shape == "bundle":
            cameras, points = rng.integers(12, size=1600), 400
            rows = np.stack([points + cameras, np.arange(1600) // 4, points + 12 + cameras], 1)
            widths, height = np.repeat([3, 6, 3], [points, 12, 12]), 2
        elif shape == "mixed":
            rows = rng.integers(1, 200, size=(500, 2)).cumsum(1) % 200
            widths, height = rng.integers(1, 12, 200), 7
            widths[5] = 70
        else:
            rows = {"cube": grid(7, 7, 6), "chain": grid(20_000), "small": grid(10)}[shape]
            widths, height = np.full(rows.max() + 1, 6), 6
        self.pattern = Pattern.of_rows([rows], [height], widths)
        neighbours, early = ordering.adjacency(self.pattern), np.arange(len(widths)) < points
        order = ordering.fill_reducing(neighbours, widths, widths > 0, early)
        self.analysis = Analysis(self.pattern, neighbours, order)
        self.values = rng.standard_normal((graphs, height * widths[rows].sum()))
        self.residuals = rng.standard_normal((graphs, height * len(rows)))

    def solve(self):
        triangle = cholesky.factorize(self.analysis, self.values, DAMPING)
        step = triangle.solve(products.transposed_times(self.pattern, self.values, self.residuals))
        image = products.times(self.pattern, self.values, step)
        return step, image, triangle.pivots, triangle.diagonal


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def shares(monkeypatch):
    """Into how many parts each call to the pool was divided."""
    counts, parallel_for = [], system.parallel_for

    def counting(count, grain, kernel):
        counts.append(-(-count // max(grain, 1)))
        return parallel_for(count, grain, kernel)

    monkeypatch.setattr(system, "parallel_for", counting)
    return counts


@pytest.mark.parametrize("shape", ["cube", "bundle", "mixed"])
def test_wide_fronts_against_dense_algebra(shape):
    case = Case(shape)
    assert len(case.analysis.fronts) <= case.analysis.layout.nodes, "some front is cut"
    jacobian = BlockRowMatrix(case.pattern, case.values).to_scipy()
    normal = (jacobian.T @ jacobian).toarray()
    inverse = np.linalg.inv(normal + np.diag(DAMPING.of(normal.diagonal())[0]))
    expected = inverse @ (jacobian.T @ case.residuals[0])
    np.testing.assert_allclose(case.solve()[0][0], expected, atol=1e-10)
    by_qr, step = qr.factorize(case.analysis, case.values, -case.residuals, DAMPING)
    np.testing.assert_allclose(step[0], expected, atol=1e-10)

    starts, pairs = case.pattern.column_starts, ordering.adjacency(case.pattern).nonzero()
    scalars = np.stack([starts[pairs[0]], starts[pairs[1] + 1] - 1], 1)
    for triangle in (by_qr, cholesky.factorize(case.analysis, case.values, DAMPING)):
        blocks = SelectedInverse(triangle).blocks(scalars)[0]
        np.testing.assert_allclose(
            blocks, inverse[scalars[..., None], scalars[:, None]], atol=1e-10
        )


@pytest.mark.parametrize(
    ("shape", "graphs"), [("cube", 1), ("bundle", 1), ("mixed", 3), ("chain", 1), ("small", 500)]
)
def test_any_number_of_threads_gives_the_same_bits(shape, graphs, set_threads, shares):
    case = Case(shape, graphs)
    set_threads(1)
    expected = case.solve()
    assert set(shares) == {1}
    for threads in (2, 3, 5):
        set_threads(threads)
        for got, wanted in zip(case.solve(), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)
        assert (1 < max(shares) <= threads) == system.has_thread_pool()


def test_a_graph_has_the_same_bits_alone_as_in_a_batch():
    case = Case("mixed", 3)
    together = case.solve()[0]
    case.values, case.residuals = case.values[2:], case.residuals[2:]
    np.testing.assert_array_equal(case.solve()[0], together[2:])


def test_a_small_graph_stays_on_one_thread(set_threads, shares):
    set_threads(4)
    Case("small").solve()
    assert set(shares) == {1}


def test_threads_that_run_one_after_another_do_not_wait_for_each_other(monkeypatch):
    # As when the pool is busy, because the solve itself was called from one of its threads.
    case, parallel_for = Case("cube"), system.parallel_for
    expected = case.solve()[0]
    monkeypatch.setattr(system, "thread_count", lambda: 4)
    monkeypatch.setattr(system, "parallel_for", lambda n, _, code: parallel_for(n, n, code))
    np.testing.assert_array_equal(case.solve()[0], expected)


@pytest.mark.parametrize("shape", ["cube", "bundle", "mixed", "chain"])
def test_no_task_needs_a_later_one(shape):
    analysis = Case(shape).analysis
    tasks = schedule.of(analysis).tasks
    nodes = np.concatenate([np.arange(*task) for task in tasks])
    turn = np.argsort(np.append(nodes, len(nodes)))
    assert len(tasks) > 1 and sorted(nodes) == list(range(analysis.layout.nodes))
    assert (turn[:-1] < turn[analysis.parents]).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_does_not_read_the_original_s_memory(duplicate):
    case = Case("cube")
    expected, twin = case.solve()[0], duplicate(case)
    case.analysis.scalars[:] = 0
    np.testing.assert_array_equal(twin.solve()[0], expected)


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_and_its_counts_against_elimination_by_hand(seed):
    rng = np.random.default_rng(seed)
    links = rng.random((40, 40)) < 0.01 * seed
    links, widths = links | links.T, rng.integers(1, 5, 40)
    found = tree.of(scipy.sparse.csr_array(links), rng.permutation(40)[:35], widths)
    filled = links[found.order][:, found.order]
    for column in range(35):
        rows = column + 1 + np.flatnonzero(filled[column, column + 1 :])
        filled[np.ix_(rows, rows)] = True
        assert found.parent[column] == (rows[0] if len(rows) else -1)
        assert found.below[column] == widths[found.order[rows]].sum()


@pytest.mark.parametrize("sides", [(500,), (40, 40), (12, 12, 12)])
def test_the_greedy_order_fills_little_more_than_superlu_s(sides):
    widths = np.ones(np.prod(sides), int)
    graph = ordering.adjacency(Pattern.of_rows([grid(*sides)], [1], widths))
    matrix = (graph + 100 * scipy.sparse.identity(len(widths))).tocsc()
    peer = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", options={"SymmetricMode": True})
    ours, theirs = minimum_fill.order(graph, widths, 2**40), np.argsort(peer.perm_c)
    assert (
        tree.of(graph, ours, widths).below.sum()
        <= 1.15 * tree.of(graph, theirs, widths).below.sum()
    )


def test_a_hub_goes_last():
    rows = np.concatenate([grid(400), np.stack([np.arange(400), np.full(400, 7)], 1)])
    graph = ordering.adjacency(Pattern.of_rows([rows], [1], np.ones(400, int)))
    assert minimum_fill.order(graph, np.ones(400, int), 2**40)[-1] == 7


@pytest.mark.slow
def test_the_kernels_on_a_processor_without_wide_vectors_or_masks(tmp_path):
    code = """
        from tests.factor.test_elimination_threads import test_wide_fronts_against_dense_algebra
        from torch_mlu_cross.factor.sparse import emitter
        assert emitter.LANES == 4
        test_wide_fronts_against_dense_algebra("mixed")
    """
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    run_code(code, env={**target, "NUMBA_CACHE_DIR": str(tmp_path)})
