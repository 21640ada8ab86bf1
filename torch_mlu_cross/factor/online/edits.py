"""Variables and factors arriving, changing and leaving. Each edit notes what it makes stale."""

import numpy as np

from ..sparse.compiled import Integers, helper, inlined, kernel, pointer
from .memory import allocate, push, remember
from .records import NULL, at, clear, copy, floats, words
from .state import (
    ENGINE_STATE,
    FACTOR,
    FACTOR_STATE,
    LINK,
    LINK_STATE,
    MOVES,
    VARIABLE,
    Engine,
    Factor,
    Kind,
    Link,
    Type,
    Variable,
    link_of,
    will_change,
)


@kernel
def begin(address: int) -> None:
    engine = at(Engine, address)
    engine.pending.count = engine.dirty.count = engine.unplaced.count = 0
    engine.roots.count = engine.changed.count = 0
    remember(engine.memory, address, ENGINE_STATE)


@kernel
def add_variable(address: int, type_address: int, serial: int, row: int) -> int:
    """It still needs its `set_guess`."""
    engine, own = at(Engine, address), at(Type, type_address)
    count = VARIABLE + 3 * own.size + 4 * own.width
    variable = at(Variable, allocate(engine.memory, count))
    clear(variable.address, count)
    variable.type, variable.width, variable.waiting = own, own.width, 1
    variable.number, variable.serial, variable.row = engine.arrivals, serial, row
    engine.arrivals, engine.variables = engine.arrivals + 1, engine.variables + 1
    variable.point = floats(variable.address + 8 * VARIABLE)
    variable.estimate = pointer(variable.point, own.size)
    variable.delta = pointer(variable.estimate, own.size)
    variable.slack = pointer(variable.delta, own.width)
    variable.frozen = pointer(variable.slack, own.width)
    variable.scratch = pointer(variable.frozen, own.width)
    variable.guess = pointer(variable.scratch, own.width)
    return variable.address


@kernel
def set_guess(address: int, variable_address: int, guess: np.ndarray, is_given: bool) -> None:
    engine, variable = at(Engine, address), at(Variable, variable_address)
    size = variable.type.size
    will_change(engine, variable)
    remember(engine.memory, variable.address + 8 * (VARIABLE + 2 * size + 4 * variable.width), size)
    copy(variable.guess, pointer(guess, 0), size)
    if not variable.placed:
        variable.guessed = is_given
        copy(variable.point, variable.guess, size)
        copy(variable.estimate, variable.guess, size)
        push(engine.unplaced, variable.address)


@kernel
def touch(address: int, variable_address: int, moves_point: bool) -> None:
    """Python may then change the variable's values and flags. Its factors are assembled anew."""
    engine, variable = at(Engine, address), at(Variable, variable_address)
    relinearize(engine, variable, moves_point)
    if not variable.placed:
        push(engine.unplaced, variable.address)


@helper
def refresh(engine: Engine, factor: Factor) -> None:
    """Have a factor linearised and assembled again."""
    if factor.pending != engine.memory.transaction:
        remember(engine.memory, factor.address, FACTOR_STATE)
        push(engine.pending, factor.address)
        factor.pending = engine.memory.transaction
        if factor.clique:
            push(engine.dirty, factor.clique.address)
            factor.clique = NULL


@helper
def relinearize(engine: Engine, variable: Variable, moves_point: bool) -> None:
    """Refresh a variable's factors and, if asked, move its point to its estimate."""
    will_change(engine, variable)
    if moves_point:
        copy(variable.point, variable.estimate, variable.type.size)
        clear(variable.delta, variable.width)
    if variable.clique:
        push(engine.dirty, variable.clique.address)
    link = variable.first
    while link:
        refresh(engine, link.factor)
        link = link.next


@inlined
def account(engine: Engine, factor: Factor, cost: float, square: float, error: float) -> None:
    """The factor's state must have been remembered."""
    engine.cost += cost - factor.cost
    engine.square += square - factor.square
    engine.error += error - factor.error
    engine.peak = max(engine.peak, engine.square, engine.cost, engine.error)
    factor.cost, factor.square, factor.error = cost, square, error


@kernel
def add_factor(
    address: int,
    kind: int,
    rows: int,
    breaks: int,
    arguments: np.ndarray,
    data: np.ndarray,
    entry: int,
    position: int,
) -> int:
    """`arguments` has each variable and then its role."""
    engine, count = at(Engine, address), len(arguments) // 2
    factor = new_factor(engine, at(Kind, kind), rows, pointer(arguments, 0), count, len(data))
    factor.breaks, factor.entry, factor.position = breaks, entry, position
    copy(factor.data, pointer(data, 0), len(data))
    return factor.address


@helper
def new_factor(
    engine: Engine, kind: Kind, rows: int, arguments: Integers, count: int, data: int
) -> Factor:
    """It is linked to its `count` variables, and has room for so much data."""
    columns = 0
    for k in range(count):
        columns += at(Variable, arguments[2 * k]).width
    head, terms = FACTOR + count * LINK, rows * (1 + columns)
    factor = at(Factor, allocate(engine.memory, head + terms + data))
    clear(factor.address, head)
    factor.kind, factor.arguments, factor.rows, factor.columns = kind, count, rows, columns
    factor.linear = floats(factor.address + 8 * head)
    factor.data = pointer(factor.linear, terms)
    column = 0
    for k in range(count):
        link, variable = link_of(factor, k), at(Variable, arguments[2 * k])
        link.factor, link.variable, link.role = factor, variable, arguments[2 * k + 1]
        link.column, link.next = column, variable.first
        column += variable.width
        _count(engine, link, np.int64(1))
        if variable.first:
            remember(engine.memory, variable.first.address, LINK_STATE)
            variable.first.previous = link
        variable.first = link
    factor.next, engine.first = engine.first, factor
    if factor.next:
        remember(engine.memory, factor.next.address, FACTOR_STATE)
        factor.next.previous = factor
    refresh(engine, factor)
    return factor


@kernel
def remove_factor(address: int, factor: int) -> None:
    unlink(at(Engine, address), at(Factor, factor))


@helper
def unlink(engine: Engine, factor: Factor) -> None:
    """Its fields can be read until the transaction ends."""
    refresh(engine, factor)
    account(engine, factor, 0.0, 0.0, 0.0)
    engine.rows -= factor.active * factor.rows
    engine.factors -= factor.active
    factor.gone, factor.active = 1, 0
    for k in range(factor.arguments):
        link = link_of(factor, k)
        _count(engine, link, np.int64(-1))
        if link.previous:
            remember(engine.memory, link.previous.address, LINK_STATE)
            link.previous.next = link.next
        else:
            link.variable.first = link.next
        if link.next:
            remember(engine.memory, link.next.address, LINK_STATE)
            link.next.previous = link.previous
    if factor.previous:
        remember(engine.memory, factor.previous.address, FACTOR_STATE)
        factor.previous.next = factor.next
    else:
        engine.first = factor.next
    if factor.next:
        remember(engine.memory, factor.next.address, FACTOR_STATE)
        factor.next.previous = factor.previous
    push(engine.memory.released, factor.address)


@kernel
def remove_variable(address: int, variable_address: int) -> None:
    """It has no factors left."""
    engine, variable = at(Engine, address), at(Variable, variable_address)
    will_change(engine, variable)
    variable.gone, engine.variables = 1, engine.variables - 1
    if variable.clique:
        push(engine.dirty, variable.clique.address)
    push(engine.memory.released, variable.address)


@helper
def _count(engine: Engine, link: Link, change: int) -> None:
    variable = link.variable
    will_change(engine, variable)
    variable.moves += change * (link.role & MOVES)
    variable.pins += change * (1 - (link.role & MOVES))
    if not link.factor.kind:
        variable.priors += change
    elif not link.factor.kind.is_smooth:
        variable.rough += change
    variable.position_radius = variable.other_radius = 0.0
    if not variable.placed:
        push(engine.unplaced, variable.address)


@kernel
def publish(address: int, last: np.ndarray, values: np.ndarray) -> None:
    """Bring up to date `values`, which are those from before the `last`, or a copy of the last.

    A variable's row has its serial or else -1, whether it is waiting, and its estimate.
    """
    engine = at(Engine, address)
    rows = engine.published
    for k in range(0, rows.count, 2):
        copy(pointer(values, rows.items[k]), pointer(last, rows.items[k]), rows.items[k + 1])
    rows.count = 0
    for k in range(engine.changed.count):
        variable = at(Variable, words(engine.changed.items)[k])
        row = pointer(values, variable.row)
        row[0], row[1] = -1 if variable.gone else variable.serial, variable.waiting
        copy(pointer(row, 2), variable.estimate, variable.type.size)
        push(rows, variable.row)
        push(rows, 2 + variable.type.size)
