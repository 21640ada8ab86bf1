"""Marginalises variables: their factors are rotated into one triangle, whose rest is a prior.

A *front* takes one leaving variable with its factors. It also takes the leaving variables that those
reach, for as long as they are not most of it. Any others get fronts of their own later, which take in
this one's prior. So a long chain leaves in linear time, and a dense prior is rewritten only once.
"""

import numpy as np

from ..sparse.compiled import Floats, helper, inlined, kernel, pointer
from .edits import new_factor, refresh, relinearize, unlink
from .fronts import absorb, drop_pivot, scatter
from .memory import push, reserve
from .records import at, clear, copy, floats, many
from .state import MOVES, Engine, Factor, Kind, Variable, has_starts, link_of, new_stamp

# A front takes leaving variables of at least so many scalars.
_LEAST_FRONT = 48
# A column says nothing new if elimination leaves it this share of its norm.
_NULL = 1e-11
# Beside MOVES in a variable's `index`: some factor of the front does not move it with the world.
_PINNED = 2


@kernel
def prepare(address: int, leaving: np.ndarray) -> None:
    """Have the factors that will go linearised anew, at the estimate unless a prior has the point."""
    engine = at(Engine, address)
    stamp = new_stamp(engine)
    for number in range(len(leaving)):
        variable = at(Variable, leaving[number])
        variable.leaving, link = engine.memory.transaction, variable.first
        while link:
            refresh(engine, link.factor)
            for k in range(link.factor.arguments if link.factor.active else 0):
                other = link_of(link.factor, k).variable
                if other.mark != stamp and other.clique and not other.priors:
                    other.mark = stamp
                    relinearize(engine, other, np.bool_(True))
            link = link.next


@kernel
def marginalize(address: int, leaving: np.ndarray) -> int:
    """After `prepare` and `linearize`, replace the variables' factors by the engine's `priors`.

    `absorbed` gets the entry and the position of each that goes. Returns how many of those are lost,
    as they have a variable with no start. A front has its variables in `top`, and its factors in `a`.
    """
    engine = at(Engine, address)
    engine.absorbed.count = engine.priors.count = lost = 0
    for number in range(len(leaving)):
        variable = at(Variable, leaving[number])
        if not variable.first:
            continue
        pivots = _gather(engine, variable)
        height, factors = np.int64(1), many(Factor, engine.a.items)
        for k in range(engine.top.count):
            other = at(Variable, engine.top.items[k])
            other.place, other.index, height = height - 1, 0, height + other.width
        front = floats(reserve(engine.b, height * (height + 2)))
        _triangle(engine, front, height, pivots)
        _leave_prior(engine, front, height, pivots)
        for k in range(engine.a.count):
            factor = factors[k]
            lost += not has_starts(factor)
            if factor.entry >= 0:
                push(engine.absorbed, factor.entry)
                push(engine.absorbed, factor.position)
            unlink(engine, factor)
    count = 0
    for k in range(engine.priors.count):
        engine.priors.items[count] = engine.priors.items[k]
        count += not at(Factor, engine.priors.items[k]).gone
    engine.priors.count = count
    return lost


@inlined
def _gather(engine: Engine, first: Variable) -> int:
    """List a front's factors and its variables, and count the pivots, which come first."""
    stamp, top, now = new_stamp(engine), engine.top, engine.memory.transaction
    top.count = engine.a.count = pivots = taken = 0
    push(top, first.address)
    first.mark, total, cursor = stamp, first.width, 0
    while cursor < top.count:
        variable = at(Variable, top.items[cursor])
        if variable.leaving == now and taken < max(_LEAST_FRONT, total // 2):
            top.items[cursor], top.items[pivots] = top.items[pivots], variable.address
            pivots, taken, link = pivots + 1, taken + variable.width, variable.first
            while link:
                if link.factor.mark != stamp:
                    link.factor.mark = stamp
                    push(engine.a, link.factor.address)
                    for k in range(link.factor.arguments if has_starts(link.factor) else 0):
                        other = link_of(link.factor, k).variable
                        if other.mark != stamp and not other.fixed:
                            other.mark, total = stamp, total + other.width
                            push(top, other.address)
                link = link.next
        cursor += 1

    # In the order of arrival, the last prior's rows are nearly a triangle here too.
    variables = many(Variable, top.items)
    for cursor in range(pivots, top.count):
        variable, k = variables[cursor], cursor
        while k > pivots and variables[k - 1].number > variable.number:
            variables[k], k = variables[k - 1], k - 1
        variables[k] = variable
        # Priors would pile up, if those that add no variable were not taken along.
        link = variable.first
        while link and variable.priors:
            fits = not link.factor.kind and link.factor.mark != stamp
            for k in range(link.factor.arguments if fits else 0):
                fits &= link_of(link.factor, k).variable.mark == stamp
            if fits:
                link.factor.mark = stamp
                push(engine.a, link.factor.address)
            link = link.next
    return pivots


@helper
def _triangle(engine: Engine, front: Floats, height: int, pivots: int) -> None:
    """As in a clique's front, the rows of R are columns. One that says nothing has a pivot of zero."""
    clear(front, height * (height + 1))
    squares, row = pointer(front, height * height), pointer(front, height * (height + 1))
    count = engine.a.count
    for turn in range(2 * count):
        factor = at(Factor, engine.a.items[turn % count])
        # Priors go first, while their rows find empty places.
        if (turn < count) != (not factor.kind) or not has_starts(factor):
            continue
        for i in range(factor.rows):
            clear(row, height)
            row[height - 1] = factor.linear[i]
            for k in range(factor.arguments):
                link = link_of(factor, k)
                if not link.variable.fixed:
                    scatter(link, factor.linear, i, row, squares)
            for k in range(pivots):
                variable = at(Variable, engine.top.items[k])
                for j in range(variable.width):
                    if variable.held or variable.frozen[j]:
                        row[height - 1] += row[variable.place + j] * variable.delta[j]
                        row[variable.place + j] = 0.0
            absorb(front, height, row)
    for j in range(height - 1):
        if front[j * (height + 1)] ** 2 <= _NULL**2 * squares[j]:
            drop_pivot(front, height, j, row)


@inlined
def _is_anchored(engine: Engine, pivots: int) -> bool:
    """Whether the front's factors tie it to the world. Each variable's roles go to its `index`."""
    found = False
    for number in range(engine.a.count):
        factor = at(Factor, engine.a.items[number])
        for k in range(factor.arguments if has_starts(factor) else 0):
            link = link_of(factor, k)
            link.variable.index |= MOVES if link.role & MOVES else _PINNED
            found |= link.variable.fixed != 0 and link.role & MOVES != 0
    for k in range(engine.top.count):
        variable = at(Variable, engine.top.items[k])
        is_still = variable.index & _PINNED != 0
        for j in range(variable.width if k < pivots else 0):
            is_still |= variable.held != 0 or variable.frozen[j] != 0
        found |= is_still and variable.index & MOVES != 0
    return found


@inlined
def _leave_prior(engine: Engine, front: Floats, height: int, pivots: int) -> None:
    count, variables = engine.top.count - pivots, many(Variable, pointer(engine.top.items, pivots))
    first, rows, sizes = variables[0].place if count else height - 1, 0, 0
    for j in range(first, height - 1):
        rows += front[j * (height + 1)] != 0
    if not rows:
        return
    is_anchored, arguments = _is_anchored(engine, pivots), reserve(engine.c, 2 * count)
    for k in range(count):
        arguments[2 * k] = variables[k].address
        arguments[2 * k + 1] = 0 if is_anchored else variables[k].index & MOVES
        sizes += variables[k].type.size
    terms = rows * (height - first)
    prior = new_factor(engine, at(Kind, 0), rows, arguments, count, sizes + terms)
    prior.entry, origin, i = -1, prior.data, 0
    for k in range(0 if is_anchored else engine.a.count):
        factor = at(Factor, engine.a.items[k])
        prior.breaks |= factor.breaks * has_starts(factor)
    for j in range(first, height - 1):
        source = pointer(front, j * height)
        if source[j]:
            prior.linear[i] = source[height - 1]
            for k in range(count):
                place, width = variables[k].place, variables[k].width
                target = pointer(prior.linear, rows * (1 + place - first) + i * width)
                copy(target, pointer(source, place), width)
            i += 1
    for k in range(count):
        copy(origin, variables[k].point, variables[k].type.size)
        origin = pointer(origin, variables[k].type.size)
    copy(origin, prior.linear, terms)
    push(engine.priors, prior.address)


@kernel
def read_prior(address: int, origins: np.ndarray, terms: np.ndarray) -> None:
    """Its points and its [J | r], as `marginal_prior` takes them."""
    prior = at(Factor, address)
    copy(pointer(origins, 0), prior.data, len(origins))
    stored, rows = pointer(prior.data, len(origins)), prior.rows
    for k in range(prior.arguments):
        link = link_of(prior, k)
        width = link.variable.width
        for i in range(rows):
            target = pointer(terms, i * (prior.columns + 1))
            copy(
                pointer(target, link.column),
                pointer(stored, rows * (1 + link.column) + i * width),
                width,
            )
            target[prior.columns] = stored[i]
