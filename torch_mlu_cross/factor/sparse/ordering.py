"""The order in which variables are eliminated, chosen to keep the factor sparse."""

import contextlib
import pickle
import subprocess
import sys

import numpy as np
import scipy.sparse

from . import minimum_fill, tree
from .block_rows import Pattern, starts_of
from .compiled import kernel, pointer
from .products import Rows, rows_of
from .signals import STEP, interrupted, listening
from .threads import read

try:
    import pymetis
except ImportError:  # It has no wheel for some platforms. The greedy ordering then does all.
    pymetis = None

# Dissection takes as long for each edge as 50,000 flops, and saves perhaps a fifth of each of a few
# factorisations, which run on several threads. So it is tried only where one takes more than this.
_FLOPS_PER_EDGE = 150_000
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
    (rows, columns), count = pattern.blocks, len(pattern.widths)
    column_starts = starts_of(np.bincount(columns, minlength=count))
    room = np.empty(len(rows), np.int64), column_starts.copy(), np.full(count, -1)
    lengths = np.diff(rows_of(pattern).record.block_starts)
    linked = np.empty(min(lengths @ lengths, count**2), np.int32)
    starts = np.zeros(count + 1, np.int64)
    listening(_link, rows_of(pattern).address, column_starts, *room, starts, linked)
    arrays = np.ones(starts[-1], np.float32), linked[: starts[-1]].copy(), starts
    return scipy.sparse.csr_array(arrays, (count, count))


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


@kernel
def _link(
    address: int,
    column_starts: np.ndarray,
    rows_by_column: np.ndarray,
    filled: np.ndarray,
    seen_by: np.ndarray,
    starts: np.ndarray,
    linked: np.ndarray,
    listener: np.ndarray,
) -> None:
    rows, end = read(Rows, address), 0
    for row in range(rows.size):
        for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
            rows_by_column[filled[rows.columns[block]]] = row
            filled[rows.columns[block]] += 1
    for column in range(len(seen_by)):
        for at in range(column_starts[column], column_starts[column + 1]):
            first, last = (
                rows.block_starts[rows_by_column[at]],
                rows.block_starts[rows_by_column[at] + 1],
            )
            for block in range(first, last):
                other = rows.columns[block]
                if seen_by[other] != column:
                    seen_by[other], linked[end] = column, other
                    end += 1
            if interrupted(pointer(listener, 0), STEP * (last - first)):
                return
        starts[column + 1] = end
