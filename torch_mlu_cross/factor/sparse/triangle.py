"""The result of elimination: a lower triangle L, with L L' the damped normal matrix."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from . import dense, signals, threads
from .analysis import Analysis, Layout
from .compiled import Floats, Integers, pointer
from .signals import interrupted
from .threads import Threaded, contiguous, read

# Substitution is bound by memory, and each pass takes as long for an entry as this many flops.
_ENTRY = 20


@dataclass
class Triangle:
    """
    Attributes:
        panels: L, as `analysis` lays it out.
        diagonal: that of the undamped normal matrix, by the matrix's own columns.
        pivots: likewise, each pivot over its damped diagonal entry. It is 0 where elimination broke
            down, and 1 in a column that is not eliminated.
    """

    analysis: Analysis
    panels: np.ndarray
    diagonal: np.ndarray
    pivots: np.ndarray

    def solve(self, right: np.ndarray, forward: bool = True) -> np.ndarray:
        """x with L L' x = `right`, or else L' x. Columns that are not eliminated get zero.

        `right` is (graphs, columns), or a stack of those.
        """
        analysis, (graphs, columns) = self.analysis, self.diagonal.shape
        assert right.shape[-2:] == self.diagonal.shape
        count = math.prod(right.shape[:-1])
        solution, room = np.zeros(right.shape), np.empty((count, columns + analysis.tallest))
        right, listener = contiguous(right), np.array(signals.new_listener())
        sizes = graphs, columns, room.shape[1], forward
        job = Substitution(
            analysis.table.address, *sizes, self.panels, right, solution, room, listener
        )
        substitute_graphs(job, count, threads_for(count * analysis.entries))
        signals.raise_heard(listener)
        return solution


def threads_for(entries: int) -> int:
    """To substitute through this many entries of panels."""
    return threads.count_for(2 * _ENTRY * entries)


class Damping(NamedTuple):
    """What is added to the diagonal: `relative` times each entry, or times 1 for a zero, and `absolute`.

    Both broadcast to (graphs, columns).
    """

    relative: np.ndarray
    absolute: np.ndarray

    def of(self, diagonal: np.ndarray) -> np.ndarray:
        return self.relative * np.where(diagonal > 0, diagonal, 1.0) + self.absolute


class Substitution(NamedTuple):
    """`room` has, for each right side, the vector in elimination order and then one node's rows of it."""

    layout: int
    graphs: int
    columns: int
    room_size: int
    forward: int
    panels: Floats
    right: Floats
    solution: Floats
    room: Floats
    listener: Integers


@Threaded
def substitute_graphs(begin: int, end: int, address: int) -> None:
    job = read(Substitution, address)
    layout = read(Layout, job.layout)
    nodes, column_starts, scalars = layout.nodes, layout.column_starts, layout.scalars
    for graph in range(begin, end):
        x = pointer(job.room, graph * job.room_size)
        front, panels = (
            pointer(x, job.columns),
            pointer(job.panels, graph % job.graphs * layout.entries),
        )
        for i in range(column_starts[nodes]):
            x[i] = job.right[graph * job.columns + scalars[i]]
        for turn in range(0 if job.forward else nodes, 2 * nodes):
            node = turn if turn < nodes else 2 * nodes - 1 - turn
            width, height = column_starts[node + 1] - column_starts[node], layout.heights[node]
            panel = pointer(panels, layout.panel_starts[node])
            rows = pointer(layout.rows, layout.row_starts[node])
            for i in range(height):
                front[i] = x[rows[i]]
            if turn < nodes:
                dense.substitute_forward(panel, height, width, front)
            else:
                dense.substitute_backward(panel, height, width, front)
            for i in range(height if turn < nodes else width):
                x[rows[i]] = front[i]
            # Only the first thread is the caller's, and can listen.
            if begin == 0 and interrupted(job.listener, _ENTRY * width * height):
                return
        for i in range(column_starts[nodes]):
            job.solution[graph * job.columns + scalars[i]] = x[i]
