"""What each panel of a Cholesky factor is made from, and how threads share the panels.

A *task* is a range of nodes: a few whole subtrees, or some of the nodes above those. Tasks are
listed so that none needs a later one, and each thread takes the next that is free.
"""

import weakref
from typing import NamedTuple

import numpy as np

from . import threads
from .analysis import Analysis, Layout
from .compiled import Indices, Integers, kernel, pointer
from .products import Rows, rows_of
from .signals import ENTRY, interrupted, listening
from .threads import Table, read

# As measured, in flops: to find the rows of an update, to assemble a block, to scatter an entry.
_UPDATE, _BLOCK, _SCATTER = 2000, 800, 20
# No task is a larger share of the work than this, unless it is a single node or would be tiny.
_SHARE, _LEAST_TASK = 1 / 128, 400_000


class Sources(NamedTuple):
    """For each node, in rising order, what is added to its panel.

    Attributes:
        block_rows: those that have a block in its columns.
        updates: pairs of an earlier node that has rows in its columns, and the first such row,
            counted from that node's top.
    """

    block_row_starts: Integers
    block_rows: Indices
    update_starts: Integers
    updates: Indices


class Schedule(NamedTuple):
    """
    Attributes:
        tasks: (tasks, 2), the first node and the end of each.
        work: of one graph, in flops.
        breadth: how many threads one graph can keep busy.
    """

    sources: Table
    tasks: np.ndarray
    work: int
    breadth: int


_schedules = weakref.WeakKeyDictionary[Analysis, Schedule]()


def of(analysis: Analysis) -> Schedule:
    """It is kept as long as the analysis lives."""
    if (schedule := _schedules.get(analysis)) is None:
        schedule = _schedules[analysis] = _make(analysis)
    return schedule


def _make(analysis: Analysis) -> Schedule:
    nodes, tables = (
        analysis.layout.nodes,
        (analysis.table.address, rows_of(analysis.pattern).address),
    )
    counts, work = np.zeros((2, nodes + 1), np.int64), np.zeros(nodes, np.int64)
    lists = [np.zeros(0, np.int32)] * 2
    listening(_list_sources, *tables, counts, *lists, work)
    starts = counts.cumsum(1) - counts
    lists = [np.empty(starts[0, -1], np.int32), np.empty(2 * starts[1, -1], np.int32)]
    listening(_list_sources, *tables, starts.copy(), *lists, work)
    sources, total = Table(Sources(starts[0], lists[0], starts[1], lists[1])), int(work.sum())
    if total < 2 * threads.WORK_FOR_A_THREAD:
        return Schedule(sources, np.array([[0, nodes]]), total, 1)

    tasks, largest = np.zeros((nodes, 3), np.int64), max(int(total * _SHARE), _LEAST_TASK)
    room = np.zeros((2, nodes + 1), np.int64)
    count, path = _cut(analysis.parents, work, largest, tasks, room)
    tasks = tasks[np.argsort(tasks[:count, 2], kind="stable"), :2]
    return Schedule(sources, np.ascontiguousarray(tasks), total, round(total / path))


@kernel
def _list_sources(
    layout_address: int,
    rows_address: int,
    places: np.ndarray,
    block_rows: np.ndarray,
    updates: np.ndarray,
    work: np.ndarray,
    listener: np.ndarray,
) -> None:
    """Count each node's sources in `places`. Given lists, write there too, and add up its work."""
    layout, rows, writing = read(Layout, layout_address), read(Rows, rows_address), len(block_rows)
    next_row, next_update = pointer(places, 0), pointer(places, layout.nodes + 1)
    for row in range(rows.size):
        first, end = rows.block_starts[row], rows.block_starts[row + 1]
        for block in range(first, end):
            position = layout.position[rows.columns[block]]
            if position < 0:
                continue
            node, earlier = layout.node_of[position], block - 1
            low, high = layout.column_starts[node], layout.column_starts[node + 1]
            while earlier >= first and not low <= layout.position[rows.columns[earlier]] < high:
                earlier -= 1
            if writing:
                work[node] += _BLOCK * (end - first + 1) // 2
                if earlier < first:
                    block_rows[next_row[node]] = row
            next_row[node] += earlier < first

    for node in range(layout.nodes):
        own, height = pointer(layout.rows, layout.row_starts[node]), layout.heights[node]
        i = width = layout.column_starts[node + 1] - layout.column_starts[node]
        while i < height:
            above, first = layout.node_of[own[i]], i
            while i < height and own[i] < layout.column_starts[above + 1]:
                i += 1
            if writing:
                updates[2 * next_update[above]], updates[2 * next_update[above] + 1] = node, first
                work[above] += _UPDATE + (width + _SCATTER) * (i - first) * (2 * height - first - i)
            next_update[above] += 1
        if writing:
            work[node] += _UPDATE + (width + _SCATTER) * width * height
        if interrupted(pointer(listener, 0), ENTRY * height):
            return


@kernel
def _cut(
    parents: np.ndarray, work: np.ndarray, largest: int, tasks: np.ndarray, room: np.ndarray
) -> tuple[int, int]:
    """Give each task its nodes, and the time at which it could start. Returns (tasks, end time)."""
    nodes, parent = len(parents), pointer(parents, 0)
    # For each node, the work of its subtree, and when its children are done.
    subtree, ready = pointer(room, 0), pointer(room, nodes + 1)
    for node in range(nodes):
        subtree[node] += work[node]
        subtree[parent[node]] += subtree[node]
    count = first = own = start = 0
    for node in range(nodes):
        own, start, is_top = own + work[node], max(start, ready[node]), subtree[node] > largest
        whole = subtree[parent[node]] > largest or parent[node] == nodes
        full = own >= _LEAST_TASK if is_top else whole and own >= largest // 2
        if full or node + 1 == nodes or is_top != (subtree[node + 1] > largest):
            tasks[count, 0], tasks[count, 1], tasks[count, 2] = first, node + 1, start
            # A large node takes in its other updates while its last child is still being made.
            finish = start + (own // 8 + 1 if is_top and node == first else own)
            for child in range(first, node + 1):
                ready[parent[child]] = max(ready[parent[child]], finish)
            count, first, own, start = count + 1, node + 1, 0, 0
    return count, ready[nodes]
