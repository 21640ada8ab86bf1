"""Supernodal Cholesky factorisation of the normal equations of a block-row matrix.

It is left-looking: one thread assembles a panel, takes from it the products of the earlier panels,
always in the same order, and factorises it. So no two threads write to one place, and the bits do
not depend on how many there are. A thread waits only for the panel that it needs next, which lets
several work along one chain of large panels.
"""

from typing import NamedTuple

import numpy as np

from . import dense, schedule, signals, threads
from .analysis import Analysis, Layout
from .block_rows import Pattern
from .compiled import Flags, Floats, Indices, Integers, inlined, pointer
from .products import Rows, rows_of
from .schedule import Sources
from .signals import EXCEPTION, LISTENER_SIZE, interrupted
from .threads import Table, Threaded, announce, contiguous, increment, observe, read, wait
from .triangle import Damping, Triangle

# Added to a diagonal entry, this holds its scalar still to far below rounding.
HELD = 1e150
# What the threads share: a listener, and then the counts of the tasks that are taken and done.
_TAKEN, _DONE, SHARED_SIZE = range(LISTENER_SIZE, LISTENER_SIZE + 3)
# The work, in flops, between two looks at what the threads share.
_BETWEEN_LOOKS = 10**6
# A panel's sources lie scattered, so each is fetched into the cache this many turns early.
_AHEAD = 4
# Of a panel with more entries than this, an update may read little.
_SMALL_PANEL = 256


def factorize(
    analysis: Analysis,
    values: np.ndarray,
    damping: Damping,
    spent: Triangle | None = None,
) -> Triangle:
    """Factorise the damped J'J.

    The memory of a `spent` triangle is taken over, which saves its page faults.
    """
    return factorize_sum(analysis, [(analysis.pattern, values, values)], damping, spent)


def factorize_sum(
    analysis: Analysis,
    terms: list[tuple[Pattern, np.ndarray, np.ndarray]],
    damping: Damping,
    spent: Triangle | None = None,
) -> Triangle:
    """The same for a sum of symmetric products A'B, whose patterns may differ in row heights."""
    plan, graphs, tables = schedule.of(analysis), len(terms[0][1]), list[Table]()
    for pattern, left, right in terms:
        rows, following = rows_of(pattern), tables[-1].address if tables else 0
        assert left.shape == right.shape == (graphs, rows.record.value_starts[-1])
        tables.append(Table(Term(rows.address, contiguous(left), contiguous(right), following)))
    shape = graphs, analysis.pattern.column_starts[-1]
    panels = spent.panels if spent else np.empty((graphs, analysis.entries))
    assert panels.shape == (graphs, analysis.entries)
    triangle = Triangle(analysis, panels, np.zeros(shape), np.ones(shape))

    count, tasks = tasks_for(analysis, graphs)
    shared = np.array([*signals.new_listener(), 0, 0])
    job = Factorization(
        analysis.table.address,
        plan.sources.address,
        tables[-1].address,
        *_broadcast(damping.relative, shape),
        *_broadcast(damping.absolute, shape),
        *shape,
        panels,
        triangle.diagonal,
        triangle.pivots,
        len(tasks),
        tasks,
        np.empty((count, len(analysis.scalars)), np.int32),
        np.zeros((graphs, analysis.layout.nodes), np.uint8),
        shared,
    )
    factorize_tasks(job, count, count)
    signals.raise_heard(shared)
    return triangle


def tasks_for(analysis: Analysis, graphs: int) -> tuple[int, np.ndarray]:
    """How many threads to use, and the tasks of each graph."""
    plan = schedule.of(analysis)
    count = min(threads.count_for(graphs * plan.work), graphs * plan.breadth)
    # Whole graphs need no waiting, and keep to one core's cache.
    by_graphs = count == 1 or graphs >= 4 * count
    return count, np.array([[0, analysis.layout.nodes]]) if by_graphs else plan.tasks


def _broadcast(array: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, int, int]:
    """With its steps from graph to graph, and from column to column."""
    graphs, columns = array.shape
    assert graphs in (1, shape[0]) and columns in (1, shape[1])
    return contiguous(array), columns * (graphs > 1), columns > 1


class Term(NamedTuple):
    rows: int
    left: Floats
    right: Floats
    following: int


class Factorization(NamedTuple):
    """
    Attributes:
        places: for each thread, where each row is in the panel that it is making.
        finished: for each graph and node.
    """

    layout: int
    sources: int
    term: int
    relative: Floats
    relative_by_graph: int
    relative_by_column: int
    absolute: Floats
    absolute_by_graph: int
    absolute_by_column: int
    graphs: int
    columns: int
    panels: Floats
    diagonal: Floats
    pivots: Floats
    task_count: int
    tasks: Integers
    places: Indices
    finished: Flags
    shared: Integers


@Threaded
def factorize_tasks(thread: int, _: int, address: int) -> None:
    """Take tasks until there are none. That ends well even if the threads run one after another."""
    job = read(Factorization, address)
    layout, sources, shared = read(Layout, job.layout), read(Sources, job.sources), job.shared
    column_starts, row_starts, heights = layout.column_starts, layout.row_starts, layout.heights
    place = pointer(job.places, thread * column_starts[layout.nodes])
    work = waits = 0
    while True:
        task, graph = divmod(increment(pointer(shared, _TAKEN)), job.graphs)
        if task >= job.task_count:
            break
        panels = pointer(job.panels, graph * layout.entries)
        finished = pointer(job.finished, graph * layout.nodes)
        for node in range(job.tasks[2 * task], job.tasks[2 * task + 1]):
            first, end, height = column_starts[node], column_starts[node + 1], heights[node]
            panel = pointer(panels, layout.panel_starts[node])
            rows = pointer(layout.rows, row_starts[node])
            for i in range(height):
                place[rows[i]] = i
            for i in range(height * (end - first)):
                panel[i] = 0.0
            _assemble(address, graph, node, panel, place)
            work += 50 * height * (end - first)

            update, last = sources.update_starts[node], sources.update_starts[node + 1]
            while True:
                if work > _BETWEEN_LOOKS:
                    if _is_stopped(shared, thread, work):
                        return
                    work = 0
                if update == last:
                    break
                source, top = sources.updates[2 * update], sources.updates[2 * update + 1]
                if not observe(pointer(finished, source)):
                    waits += 1
                    work += wait(waits)
                    continue
                soon = sources.updates[2 * min(update + _AHEAD, last - 1)]
                entries = layout.panel_starts[soon + 1] - layout.panel_starts[soon]
                if entries <= _SMALL_PANEL:
                    dense.prefetch((pointer(panels, layout.panel_starts[soon]), entries))
                    dense.prefetch((pointer(layout.rows, row_starts[soon]), heights[soon]))
                below, count = pointer(layout.rows, row_starts[source] + top), heights[source] - top
                columns = min(count, end - first)
                while below[columns - 1] >= end:
                    columns -= 1
                block = pointer(panels, layout.panel_starts[source] + top)
                width = column_starts[source + 1] - column_starts[source]
                dense.subtract_product(
                    panel, height, place, block, heights[source], width, below, count, columns
                )
                work += (2 * width + 20) * count * columns
                update += 1

            # A panel that is not definite becomes the identity, so that the parts of the matrix
            # that have nothing to do with it are factorised all the same.
            is_sound = dense.factorize(panel, height, end - first, place, rows)
            if not is_sound:
                for i in range(height * (end - first)):
                    panel[i] = 0.0
            pivots = pointer(job.pivots, graph * job.columns)
            for j in range(end - first):
                column, entry = layout.scalars[first + j], pointer(panel, j * (height + 1))
                ratio = entry[0] * entry[0] / pivots[column]
                pivots[column] = ratio if ratio > 0 else 0.0
                if not is_sound:
                    entry[0] = 1.0
            announce(pointer(finished, node))
        increment(pointer(shared, _DONE))
    # The first thread is the caller's, and has to go on listening.
    while thread == 0 and observe(pointer(shared, _DONE)) < job.graphs * job.task_count:
        waits += 1
        if _is_stopped(shared, thread, wait(waits)):
            return


@inlined
def _is_stopped(shared: Integers, thread: int, work: int) -> bool:
    return interrupted(shared, work) if thread == 0 else observe(pointer(shared, EXCEPTION)) != 0


@inlined
def _prefetch_rows(rows: Rows, values: Floats, listed: Indices, turn: int, last: int) -> None:
    """For a later turn a block row's data, and for a still later one where that is."""
    row = listed[min(turn + _AHEAD, last)]
    first, end = rows.value_starts[row], rows.value_starts[row + 1]
    dense.prefetch((pointer(values, first), end - first + 7))
    dense.prefetch((pointer(rows.columns, rows.block_starts[row]), 9))
    row = listed[min(turn + 3 * _AHEAD, last)]
    dense.prefetch((pointer(rows.value_starts, row), 1))
    dense.prefetch((pointer(rows.block_starts, row), 1))


@inlined
def _assemble(address: int, graph: int, node: int, panel: Floats, place: Indices) -> None:
    """Add the node's columns of each term, and damp. The damped diagonal waits in `pivots`."""
    job = read(Factorization, address)
    layout, sources = read(Layout, job.layout), read(Sources, job.sources)
    first, end = layout.column_starts[node], layout.column_starts[node + 1]
    height, position, following = layout.heights[node], layout.position, job.term
    last = sources.block_row_starts[layout.nodes] - 1
    while following:
        term = read(Term, following)
        rows, following = read(Rows, term.rows), term.following
        offset = graph * rows.value_starts[rows.size]
        for source in range(sources.block_row_starts[node], sources.block_row_starts[node + 1]):
            _prefetch_rows(rows, pointer(term.right, offset), sources.block_rows, source, last)
            row = sources.block_rows[source]
            start = offset + rows.value_starts[row]
            blocks = range(rows.block_starts[row], rows.block_starts[row + 1])
            depth = np.int64(rows.heights[row])
            right = pointer(term.right, start)
            for p in blocks:
                across, wide = position[rows.columns[p]], np.int64(rows.widths[rows.columns[p]])
                if first <= across < end:
                    left = pointer(term.left, start)
                    for q in blocks:
                        down = position[rows.columns[q]]
                        tall = np.int64(rows.widths[rows.columns[q]])
                        if down >= across:
                            at = pointer(panel, (across - first) * height + place[down])
                            dense.add_product(at, height, left, tall, right, wide, depth)
                        left = pointer(left, depth * tall)
                right = pointer(right, depth * wide)

    for j in range(end - first):
        column, entry = layout.scalars[first + j], panel[j * (height + 1)]
        relative = job.relative[graph * job.relative_by_graph + column * job.relative_by_column]
        absolute = job.absolute[graph * job.absolute_by_graph + column * job.absolute_by_column]
        damped = entry + (relative * (entry if entry > 0 else 1.0) + absolute)
        job.diagonal[graph * job.columns + column] = entry
        job.pivots[graph * job.columns + column] = panel[j * (height + 1)] = damped
