"""Products, Cholesky and substitution as compiled code calls them, for all graphs at once.

A `Multiplier` or an `Eliminator` only describes the work. It can be kept, and used by many threads.
"""

from typing import NamedTuple

import numpy as np

from ...backends.cpu import system
from . import cholesky, products, schedule, triangle
from .analysis import Analysis, Layout
from .block_rows import Pattern
from .calls import address_of, on_stack, pointer_at, run
from .cholesky import SHARED_SIZE, Factorization, Term
from .compiled import Floats, Integers, helper, inlined, pointer, stack
from .products import Product, Rows
from .signals import LISTENER_SIZE
from .threads import Table, read
from .triangle import Substitution, Triangle


class Multiplier(NamedTuple):
    rows: int
    graphs: int
    pool: int
    function: int
    threads: int


def multiplier(pattern: Pattern, graphs: int) -> Table:
    """For `times` and `transposed_times`. It is good while the pattern lives."""
    rows = products.rows_of(pattern)
    count = products.threads_for(graphs * int(rows.record.value_starts[-1]))
    function = products.multiply_rows.address
    return Table(Multiplier(rows.address, graphs, system.pool_address(), function, count))


@inlined
def times(address: int, values: Floats, x: Floats, y: Floats) -> None:
    """y = J x."""
    _multiply(address, values, x, y, False)


@inlined
def transposed_times(address: int, values: Floats, y: Floats, x: Floats) -> None:
    """x = J' y."""
    _multiply(address, values, x, y, True)


@helper
def _multiply(address: int, values: Floats, x: Floats, y: Floats, transposed: bool) -> None:
    plan = read(Multiplier, address)
    rows = read(Rows, plan.rows)
    result, size = (x, rows.scalars) if transposed else (y, rows.row_starts[rows.size])
    for i in range(plan.graphs * size):
        result[i] = 0.0
    items = plan.graphs * (1 if transposed else rows.size)
    job = on_stack(Product(plan.rows, values, x, y, transposed))
    run(plan.pool, plan.function, items, -(-items // plan.threads), job)


class Eliminator(NamedTuple):
    """
    Attributes:
        memory: the float64s of a factorisation's memory. That starts with a `Triangle`'s diagonal,
            pivots and panels, and what is needed only on the way follows at the other offsets.
    """

    rows: int
    layout: int
    sources: int
    graphs: int
    columns: int
    pool: int
    factorize: int
    factorizing_threads: int
    substitute: int
    substituting_threads: int
    task_count: int
    tasks: Integers
    room_size: int
    room: int
    places: int
    finished: int
    memory: int


def eliminator(analysis: Analysis, graphs: int) -> Table:
    """For `factorize` and `substitute`. It is good while the analysis lives."""
    columns = int(analysis.pattern.column_starts[-1])
    count, tasks = cholesky.tasks_for(analysis, graphs)
    room_size, room = columns + analysis.tallest, graphs * (2 * columns + analysis.entries)
    places = room + graphs * room_size
    finished = places + count * len(analysis.scalars) // 2 + 1
    record = Eliminator(
        products.rows_of(analysis.pattern).address,
        analysis.table.address,
        schedule.of(analysis).sources.address,
        graphs,
        columns,
        system.pool_address(),
        cholesky.factorize_tasks.address,
        count,
        triangle.substitute_graphs.address,
        triangle.threads_for(graphs * analysis.entries),
        len(tasks),
        tasks,
        room_size,
        room,
        places,
        finished,
        finished + graphs * analysis.layout.nodes // 8 + 1,
    )
    return Table(record)


def triangle_in(memory: np.ndarray, analysis: Analysis, plan: Eliminator) -> Triangle:
    """What `factorize` has left there, as views."""
    vectors = memory[: 2 * plan.graphs * plan.columns].reshape(2, plan.graphs, -1)
    panels = memory[vectors.size : plan.room].reshape(plan.graphs, -1)
    return Triangle(analysis, panels, vectors[0], vectors[1])


@inlined
def factorize(
    address: int,
    memory: Floats,
    left: Floats,
    right: Floats,
    relative: Floats,
    absolute: Floats,
    listener: Integers,
) -> None:
    """The symmetric left' right, with the (graphs, columns) parts of a `Damping`."""
    term = on_stack(Term(read(Eliminator, address).rows, left, right, 0))
    factorize_terms(address, memory, term, relative, absolute, listener)


@helper
def factorize_terms(
    address: int, memory: Floats, term: int, relative: Floats, absolute: Floats, listener: Integers
) -> None:
    """The same for the sum of the `Term` at that address and those that follow it."""
    plan = read(Eliminator, address)
    size, shared = plan.graphs * plan.columns, stack(SHARED_SIZE)
    for i in range(size):
        memory[i], memory[size + i] = 0.0, 1.0
    for i in range(plan.finished, plan.memory):
        memory[i] = 0.0
    for i in range(SHARED_SIZE):
        shared[i] = listener[i] if i < LISTENER_SIZE else 0
    job = Factorization(
        plan.layout,
        plan.sources,
        term,
        relative,
        plan.columns,
        1,
        absolute,
        plan.columns,
        1,
        plan.graphs,
        plan.columns,
        pointer(memory, 2 * size),
        memory,
        pointer(memory, size),
        plan.task_count,
        plan.tasks,
        pointer_at(address_of(pointer(memory, plan.places)), np.int32),
        pointer_at(address_of(pointer(memory, plan.finished)), np.uint8),
        shared,
    )
    run(plan.pool, plan.factorize, plan.factorizing_threads, 1, on_stack(job))
    for i in range(LISTENER_SIZE):
        listener[i] = shared[i]


@helper
def substitute(
    address: int, memory: Floats, right: Floats, solution: Floats, listener: Integers
) -> None:
    """As `Triangle.solve`. The two vectors must be apart."""
    plan = read(Eliminator, address)
    size = plan.graphs * plan.columns
    if read(Layout, plan.layout).column_starts[read(Layout, plan.layout).nodes] < plan.columns:
        for i in range(size):
            solution[i] = 0.0
    panels, room = pointer(memory, 2 * size), pointer(memory, plan.room)
    job = Substitution(
        plan.layout,
        plan.graphs,
        plan.columns,
        plan.room_size,
        1,
        panels,
        right,
        solution,
        room,
        listener,
    )
    grain = -(-plan.graphs // plan.substituting_threads)
    run(plan.pool, plan.substitute, plan.graphs, grain, on_stack(job))
