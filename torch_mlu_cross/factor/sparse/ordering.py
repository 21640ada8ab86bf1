"""The order in which variables are eliminated, chosen to keep the factor sparse."""

import contextlib
import pickle
import subprocess
import sys

import numpy as np
import scipy.sparse

from . import minimum_fill, tree
from .block_rows import Pattern

try:
    import pymetis
except ImportError:  # It has no wheel for some platforms. The greedy ordering then does all.
    pymetis = None

# Dissection takes about as long for each edge as this many flops of factorisation, so it is
# tried only where it can pay.
_FLOPS_PER_EDGE = 100_000
# A column that goes first ties all its neighbours together. A beacon that is seen along a whole
# trajectory would make the factor dense, so beyond this many the ordering decides.
_EARLY_NEIGHBOURS = 128
# METIS holds the GIL and hears no signal. Up to this many links it takes under half a second.
# Beyond, it gets a process of its own, which can be ended.
_LINKS_IN_PROCESS = 150_000
_DISSECT = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import numpy, pymetis
order, _ = pymetis.nested_dissection(pymetis.CSRAdjacency(*pickle.load(sys.stdin.buffer)))
sys.stdout.buffer.write(numpy.asarray(order, numpy.int64).tobytes())
"""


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
    graph = neighbours
    if len(rest) < len(free):
        graph = neighbours[rest]
        links, graph = graph[:, first], graph[:, rest]
        if len(first):
            graph = graph + links @ links.T

    order = minimum_fill.order(graph, widths[rest], tree.MAX_ENTRIES)
    if pymetis and (flops := _flops(graph, order, widths[rest])) > _FLOPS_PER_EDGE * graph.nnz / 2:
        other = _nested_dissection(graph)
        if _flops(graph, other, widths[rest]) < flops:
            order = other
    if order is None:
        raise tree.too_much_fill()
    return np.concatenate([first, rest[order]])


def _nested_dissection(graph: scipy.sparse.csr_array) -> np.ndarray:
    graph = scipy.sparse.csr_array(graph - scipy.sparse.diags_array(graph.diagonal()))
    # A frozen program's executable is no interpreter.
    if graph.nnz > _LINKS_IN_PROCESS and sys.executable and not getattr(sys, "frozen", False):
        job = pickle.dumps(sys.path) + pickle.dumps((graph.indptr, graph.indices))
        with contextlib.suppress(OSError):
            child = subprocess.run(
                [sys.executable, "-I", "-c", _DISSECT], input=job, capture_output=True
            )
            if child.returncode == 0 and len(child.stdout) == 8 * graph.shape[0]:
                return np.frombuffer(child.stdout, np.int64)
    order, _ = pymetis.nested_dissection(pymetis.CSRAdjacency(graph.indptr, graph.indices))
    return np.asarray(order, np.int64)


def _flops(graph: scipy.sparse.csr_array, order: np.ndarray | None, widths: np.ndarray) -> float:
    if order is None:
        return np.inf
    order, _, below = tree.of(graph, order, widths)
    return float(np.sum(widths[order] * below.astype(float) ** 2))
