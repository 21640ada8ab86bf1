"""The numbers of the clique tree: each new clique's front, by Cholesky or else by QR.

Cholesky is tried first. Where it has lost too many digits, or meets a column that is undetermined,
that clique and all below it are done by Givens rotations, which never form the normal equations.
So QR costs time only under the cliques that need it, and only for as long as they do.
"""

import numpy as np

from ..sparse import dense
from ..sparse.calls import address_of, pointer_at
from ..sparse.compiled import Floats, helper, inlined, kernel, pointer
from ..sparse.emitter import LANES, Code, Value, emitted
from ..sparse.signals import interrupted
from .evaluation import PythonRaisedError
from .memory import allocate, discard, push, remember, reserve
from .records import at, clear, copy, floats
from .state import CLIQUE_STATE, RIGID, ROOT, Clique, Engine, Link, Variable, link_of

# Cholesky's relative error is about epsilon times the square of the probe, and QR's about epsilon
# times the probe. Beyond the first limit QR takes over, and beyond the second a column is null.
_CHOLESKY_LIMIT, _QR_LIMIT = 1e5, 1e12
# The kernels of `dense` reach this far above the diagonal.
_OVERHANG = 2 * LANES


@kernel
def eliminate(address: int) -> None:
    """Every clique under the new roots that has no front yet."""
    engine = at(Engine, address)
    todo = engine.a
    todo.count = 0
    for k in range(engine.roots.count):
        if at(Clique, engine.roots.items[k]).retired != engine.memory.transaction:
            push(todo, engine.roots.items[k])
    while todo.count:
        waiting = todo.count
        clique = at(Clique, todo.items[waiting - 1])
        for k in range(clique.child_count):
            if clique.children[k].form < clique.wanted:
                clique.children[k].wanted = clique.wanted
                push(todo, clique.children[k].address)
        if todo.count > waiting:
            continue
        height, row = clique.height, 0
        for k in range(clique.variable_count):
            clique.variables[k].place = row
            row += clique.variables[k].width
        remember(engine.memory, clique.address, CLIQUE_STATE)
        if clique.form:
            discard(engine.memory, address_of(clique.front))
            remember(engine.memory, address_of(clique.diagonal), 2 * height)
        clique.front = floats(allocate(engine.memory, height * height + dense.PADDING))
        clear(clique.diagonal, 2 * height)
        clique.form, clique.fresh = clique.wanted, engine.memory.transaction
        if clique.form == ROOT:
            _by_rotations(engine, clique)
        elif not _by_cholesky(engine, clique):
            clique.wanted = ROOT
            continue
        todo.count -= 1
        if interrupted(engine.listener, 10**4 + height * height * (clique.width + 50)):
            raise PythonRaisedError


@inlined
def _from_child(clique: Clique, child: Clique, place: Floats) -> int:
    """Write the front's row for each that a child passes up, count those, and add up its vectors."""
    count = 0
    for k in range(child.frontals, child.variable_count):
        variable = child.variables[k]
        row, end = variable.place, variable.place + variable.width
        while row < end:
            place[count] = row
            clique.diagonal[row] += child.diagonal[child.width + count]
            clique.probe[row] += child.probe[child.width + count]
            row, count = row + 1, count + 1
    place[count] = clique.height - 1
    return count + 1


@inlined
def noise(variable: Variable, entry: int) -> float:
    """A number between 0.5 and 1.5 in size that looks random, and is always the same."""
    mixed = (variable.number * 64 + entry + 1) * 6364136223846793005
    mixed = (mixed ^ (mixed >> 29)) * 1442695040888963407
    share = (mixed >> 11) * 2.0**-52
    return share + (0.5 if share > 0 else -0.5)


@inlined
def _by_cholesky(engine: Engine, clique: Clique) -> bool:
    front, height, width = clique.front, clique.height, clique.width
    if height <= 4 * _OVERHANG:
        clear(front, height * height)
    else:
        for j in range(height):
            first = max(j - _OVERHANG, 0)
            clear(pointer(front, j * height + first), height - first)
    for number in range(clique.factor_count):
        factor = clique.factors[number]
        depth = factor.rows
        for k in range(factor.arguments):
            column = link_of(factor, k).variable
            if not column.clique:
                continue
            right = pointer(factor.linear, depth * (1 + link_of(factor, k).column))
            # The residual comes last, as a block of one column.
            for other in range(factor.arguments + 1):
                left, row, tall = factor.linear, height - 1, 1
                if other < factor.arguments:
                    link = link_of(factor, other)
                    if not link.variable.clique or link.variable.place < column.place:
                        continue
                    left = pointer(left, depth * (1 + link.column))
                    row, tall = link.variable.place, link.variable.width
                target = pointer(front, column.place * height + row)
                dense.add_product(target, height, left, tall, right, column.width, depth)
    for j in range(height - 1):
        clique.diagonal[j] = front[j * (height + 1)]

    place = reserve(engine.b, 3 * height)
    run_end, rising = (
        pointer(place, height),
        pointer_at(address_of(pointer(place, 2 * height)), np.int32),
    )
    for j in range(height):
        rising[j] = j
    for number in range(clique.child_count):
        child = clique.children[number]
        count, pitch, sign = _from_child(clique, child, place), child.height, 1.0
        source = pointer(child.front, child.width * (pitch + 1))
        if child.form == ROOT:
            square = floats(reserve(engine.c, count * count))
            clear(square, count * count)
            rows = count - 1
            dense.subtract_product(square, count, rising, source, pitch, rows, rising, count, rows)
            source, pitch, sign = square, count, -1.0
        run_end[count - 1] = count
        for i in range(count - 2, -1, -1):
            run_end[i] = run_end[i + 1] if place[i + 1] == place[i] + 1 else i + 1
        for j in range(count - 1):
            i, own = j, pointer(source, j * pitch)
            while i < count:
                if place[i] >= place[j]:
                    target = pointer(front, place[j] * height + place[i])
                    _add_scaled((target, pointer(own, i), run_end[i] - i, sign))
                    i = run_end[i]
                else:
                    # An orphan's variables are in the order of an earlier tree.
                    front[place[i] * height + place[j]] += sign * own[i]
                    i += 1

    for k in range(clique.frontals):
        variable = clique.variables[k]
        for entry in range(variable.width):
            j = variable.place + entry
            clique.probe[j] += noise(variable, entry) * np.sqrt(clique.diagonal[j])
            if variable.held or variable.frozen[entry]:
                front[j * (height + 1)] = RIGID**2
    if not dense.factorize(front, height, width, rising, rising):
        return False
    dense.substitute_forward(front, height, width, clique.probe)
    for j in range(width):
        own_share = np.sqrt(clique.diagonal[j]) / front[j * (height + 1)]
        if not max(abs(clique.probe[j]), own_share) < _CHOLESKY_LIMIT:
            return False
    rest = height - width
    if rest > 1:
        corner, below = pointer(front, width * (height + 1)), pointer(front, width)
        dense.subtract_product(corner, height, rising, below, height, width, rising, rest, rest - 1)
    return True


@inlined
def _by_rotations(engine: Engine, clique: Clique) -> None:
    front, height = clique.front, clique.height
    clear(front, height * height + dense.PADDING)
    row, place = floats(reserve(engine.c, height)), reserve(engine.b, height)
    for number in range(clique.child_count):
        child = clique.children[number]
        count = _from_child(clique, child, place)
        for j in range(count - 1):
            source = pointer(child.front, (child.width + j) * child.height + child.width)
            if source[j]:
                clear(row, height)
                for i in range(j, count):
                    row[place[i]] = source[i]
                absorb(front, height, row)
    for number in range(clique.factor_count):
        factor = clique.factors[number]
        for i in range(factor.rows):
            clear(row, height)
            row[height - 1] = factor.linear[i]
            for k in range(factor.arguments):
                link = link_of(factor, k)
                if link.variable.clique:
                    scatter(link, factor.linear, i, row, clique.diagonal)
            absorb(front, height, row)

    clique.nulls = 0
    for k in range(clique.frontals):
        variable = clique.variables[k]
        for entry in range(variable.width):
            j = variable.place + entry
            column, size = pointer(front, j * height), np.sqrt(clique.diagonal[j])
            probe = clique.probe[j] + noise(variable, entry) * size
            is_frozen = k < clique.masked and (variable.held or variable.frozen[entry] != 0)
            if is_frozen or not max(abs(probe), size) < _QR_LIMIT * abs(column[j]):
                drop_pivot(front, height, j, row)
                column[j] = RIGID
                clique.nulls += not is_frozen
            else:
                rest = pointer(clique.probe, j + 1)
                _add_scaled((rest, pointer(column, j + 1), height - j - 1, -probe / column[j]))


@inlined
def scatter(link: Link, terms: Floats, i: int, row: Floats, squares: Floats) -> None:
    """Add row `i` of an argument's block to a front's `row`, and its squares to the columns' sums.

    `terms` are laid out as a factor's `linear`.
    """
    width, place = link.variable.width, link.variable.place
    source = pointer(terms, link.factor.rows * (1 + link.column) + i * width)
    for j in range(width):
        row[place + j] += source[j]
        squares[place + j] += source[j] ** 2


@inlined
def drop_pivot(front: Floats, height: int, j: int, room: Floats) -> None:
    """Empty a row of a triangle. What it says of the later columns still holds."""
    own = pointer(front, j * height)
    own[j] = 0.0
    copy(room, own, height)
    clear(own, height)
    absorb(front, height, room)


@helper
def absorb(front: Floats, height: int, row: Floats) -> None:
    """Rotate a row into a triangle, whose rows are the front's columns. Its last entry has no pivot."""
    for j in range(height - 1):
        if abs(row[j]) > 1e-150:
            own = pointer(front, j * (height + 1))
            pivot = own[0]
            scale = 1 / np.sqrt(pivot * pivot + row[j] * row[j])
            _rotate((own, pointer(row, j), height - j, pivot * scale, row[j] * scale))
            if not pivot:
                return


@emitted
def _add_scaled(code: Code, target: Value, source: Value, count: Value, scale: Value) -> None:
    with code.loop(0, count, LANES) as i:
        mask = code.mask(count - i)
        code.store(
            target + i, code.load(target + i, mask) + code.load(source + i, mask) * scale, mask
        )


@emitted
def _rotate(code: Code, a: Value, b: Value, count: Value, cosine: Value, sine: Value) -> None:
    with code.loop(0, count, LANES) as i:
        mask = code.mask(count - i)
        first, second = code.load(a + i, mask), code.load(b + i, mask)
        code.store(a + i, first * cosine + second * sine, mask)
        code.store(b + i, second * cosine - first * sine, mask)
