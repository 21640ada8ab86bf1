"""The order in which variables are eliminated, chosen to keep the factor sparse."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from . import tree
from .block_rows import Pattern

try:
    import pymetis
except ImportError:  # It has no wheel for some platforms. Minimum degree alone then orders.
    pymetis = None

# Dissection takes about as long for each edge as this many flops of factorisation, so it is
# tried only where it can pay.
_FLOPS_PER_EDGE = 100_000
# A column that goes first ties all its neighbours together. A beacon that is seen along a whole
# trajectory would make the factor dense, so beyond this many the ordering decides.
_EARLY_NEIGHBOURS = 128


def adjacency(pattern: Pattern) -> scipy.sparse.csr_array:
    """Which block columns share a row. The diagonal is included for those that have one."""
    rows, columns = pattern.blocks
    shape = (len(pattern.heights), len(pattern.widths))
    starts = np.searchsorted(rows, np.arange(shape[0] + 1))
    incidence = scipy.sparse.csr_array((np.ones(len(rows), np.float32), columns, starts), shape)
    return incidence.T.tocsr() @ incidence


def fill_reducing(
    neighbours: scipy.sparse.csr_array, widths: np.ndarray, free: np.ndarray, early: np.ndarray
) -> np.ndarray:
    """The `free` columns in order. Those marked `early`, such as a scene's points, go first."""
    early = early & (np.diff(neighbours.indptr) <= _EARLY_NEIGHBOURS)
    first, rest = np.flatnonzero(free & early), np.flatnonzero(free & ~early)
    if len(rest) < 3:
        return np.concatenate([first, rest])
    graph = neighbours[rest]
    links, graph = graph[:, first], graph[:, rest]
    if len(first):
        graph = graph + links @ links.T
    graph = scipy.sparse.csr_array(graph + scipy.sparse.identity(len(rest), np.float32))

    order = _minimum_degree(graph)
    flops = _flops(graph, order, widths[rest])
    if pymetis and flops > _FLOPS_PER_EDGE * graph.nnz / 2:
        other = _nested_dissection(graph)
        if _flops(graph, other, widths[rest]) < flops:
            order = other
    return np.concatenate([first, rest[order]])


def _minimum_degree(graph: scipy.sparse.csr_array) -> np.ndarray:
    """SuperLU's. SciPy gives it only with a factorisation, so ask for one that drops everything."""
    size = graph.shape[0]
    on_diagonal = graph.indices == np.repeat(np.arange(size), np.diff(graph.indptr))
    indices = (graph.indices.astype(np.int32), graph.indptr.astype(np.int32))
    matrix = scipy.sparse.csc_array((np.where(on_diagonal, 1.0, 1e-9), *indices), graph.shape)
    factors = scipy.sparse.linalg.spilu(
        matrix,
        drop_tol=1.0,
        fill_factor=1.0,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0.0,
        panel_size=1,
        relax=1,
        options={"SymmetricMode": True},
    )
    return np.argsort(factors.perm_c)


def _nested_dissection(graph: scipy.sparse.csr_array) -> np.ndarray:
    graph = graph.copy()
    graph.setdiag(0)
    graph.eliminate_zeros()
    order, _ = pymetis.nested_dissection(pymetis.CSRAdjacency(graph.indptr, graph.indices))
    return np.asarray(order, np.int64)


def _flops(graph: scipy.sparse.csr_array, order: np.ndarray, widths: np.ndarray) -> float:
    _, below = tree.of(graph, order, widths)
    return float(np.sum(widths[order] * below.astype(float) ** 2))
