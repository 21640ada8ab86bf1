"""Gives new variables their first values, from the factors that reach them.

The method knows no factor by name. It fits the unplaced variables of one factor to that factor, by
Gauss-Newton from a neighbour's value, and keeps the fit if it is unique. Odometry, a sighting and an
IMU interval all place their variables so. Failing that, it fits one variable to all its factors.
What is still left is placed by force, the oldest frame first, and the tree finds out whether it is
determined.

Only a point that is known by glimpses alone, such as bearings, ranges or pixels, is never forced. It
waits until they agree on one place, and are nearly linear over its uncertainty.
"""

import numpy as np

from ..sparse.calls import address_of
from ..sparse.compiled import Floats, helper, inlined, kernel, pointer
from .edits import relinearize
from .evaluation import bind, bind_factor, dot, evaluate, retract, run
from .fronts import absorb, scatter
from .memory import push, remember, reserve
from .records import at, clear, copy, floats, many
from .state import (
    CERTAIN,
    GLIMPSED,
    SEEN,
    Engine,
    Factor,
    Link,
    Variable,
    link_of,
    new_stamp,
    will_change,
)

# As shares of a column's norm: the damping of a fit, and the least pivot of one that is unique.
_DAMPING, _UNIQUE = 1e-9, 1e-7
_ITERATIONS, _HALVINGS = 25, 8
# A second fit is a rival if it is this far from the best and no worse by this much, in chi-squared.
_RIVAL = 9.0
# Two sigmas from a glimpsed point, its information may differ by this ratio. For a depth that means
# a sigma of a fifth of it.
_NONLINEAR = 8.0


@kernel
def place(address: int) -> None:
    """Place all that can be of the `unplaced`. A fit has its variables in `top`, its factors in `a`."""
    engine = at(Engine, address)
    queue = engine.unplaced
    for k in range(queue.count):
        variable = at(Variable, queue.items[k])
        is_taken = variable.guessed >= (CERTAIN if _is_glimpsed(variable) else 1)
        if is_taken and not variable.placed and not variable.gone:
            _accept(engine, variable)
    # Each way to place has its own cursor, and a later way is tried only when the earlier are through.
    cursors = reserve(engine.orphans, 4)
    clear(cursors, 4)
    stamp, way = new_stamp(engine), 0
    while way < 4:
        if cursors[way] == queue.count:
            way += 1
            continue
        variable = at(Variable, queue.items[cursors[way]])
        cursors[way] += 1
        if variable.placed or variable.gone or not variable.first:
            continue
        is_glimpsed, found = _is_glimpsed(variable), False
        if way == 0 and not is_glimpsed:
            found = _by_one_factor(engine, variable)
        elif way == 1 and variable.mark != stamp:
            variable.mark = stamp
            _gather(engine, variable)
            found = engine.a.count > 0 and _search(engine, is_glimpsed)
        elif way > 1 and not is_glimpsed and (variable.type.is_frame or way == 3):
            found = _can_be_forced(variable)
            if found:
                _gather(engine, variable)
                _search(engine, is_glimpsed)
        if found:
            for k in range(engine.top.count):
                _accept(engine, at(Variable, engine.top.items[k]))
            way = 0
    queue.count = 0


@helper
def _is_glimpsed(variable: Variable) -> bool:
    link = variable.first
    while link and link.role & GLIMPSED:
        link = link.next
    return variable.first.address != 0 and not link


@inlined
def _can_be_forced(variable: Variable) -> bool:
    """Not a frame that only glimpses unplaced points, which would be placed by its arbitrary value."""
    link = variable.first
    while link:
        is_blind = False
        for k in range(link.factor.arguments):
            other = link_of(link.factor, k)
            is_blind |= other.role & GLIMPSED != 0 and not other.variable.placed
        if not is_blind:
            return True
        link = link.next
    return not variable.type.is_frame


@helper
def _accept(engine: Engine, variable: Variable) -> None:
    relinearize(engine, variable, np.bool_(True))
    variable.placed = 1
    remember(engine.memory, address_of(variable.type.latest), variable.type.size)
    copy(variable.type.latest, variable.estimate, variable.type.size)
    link = variable.first
    while link:
        for k in range(link.factor.arguments):
            other = link_of(link.factor, k).variable
            if not other.placed:
                other.mark = 0
                push(engine.unplaced, other.address)
        link = link.next


@inlined
def _by_one_factor(engine: Engine, variable: Variable) -> bool:
    """Factors without a loss are tried first, and of those the one whose variables are the newest."""
    stamp = new_stamp(engine)
    while True:
        link, best, best_score = variable.first, at(Factor, 0), -1
        while link:
            factor, unknowns, newest = link.factor, 0, 0
            for k in range(factor.arguments):
                other = link_of(factor, k)
                if other.variable.placed:
                    newest = max(newest, other.variable.number + 1)
                else:
                    unknowns += other.variable.width + factor.rows * (other.role & GLIMPSED)
            score = newest + ((not factor.kind or not factor.kind.loss) << 48)
            if unknowns <= factor.rows and factor.mark != stamp and score >= best_score:
                best, best_score = factor, score
            link = link.next
        if not best:
            return False
        best.mark, engine.a.count, engine.top.count = stamp, 0, 0
        push(engine.a, best.address)
        listed = new_stamp(engine)
        for k in range(best.arguments):
            other_variable = link_of(best, k).variable
            if not other_variable.placed and other_variable.moved != listed:
                other_variable.moved = listed
                push(engine.top, other_variable.address)
        if _search(engine, np.bool_(False)):
            return True


@helper
def _gather(engine: Engine, variable: Variable) -> None:
    """One variable, and its factors whose other variables are placed."""
    engine.a.count = engine.top.count = 0
    push(engine.top, variable.address)
    link = variable.first
    while link:
        is_ready = True
        for k in range(link.factor.arguments):
            other = link_of(link.factor, k).variable
            is_ready &= other.placed != 0 or other == variable
        if is_ready:
            push(engine.a, link.factor.address)
        link = link.next


@helper
def _search(engine: Engine, is_glimpsed: bool) -> bool:
    """Seed and fit the variables. True if that is unique and, for a glimpsed point, can be trusted."""
    group, factors = many(Variable, engine.top.items), many(Factor, engine.a.items)
    height, sizes, rows, observer = np.int64(1), 0, 0, at(Link, 0)
    for number in range(engine.top.count):
        variable = group[number]
        will_change(engine, variable)
        variable.place, own = height - 1, variable.type
        height, sizes = height + variable.width, sizes + own.size
        copy(variable.estimate, own.latest if own.is_frame else variable.guess, own.size)
        for k in range(engine.a.count):
            for argument in range(factors[k].arguments):
                link = link_of(factors[k], argument)
                if link.variable.placed and link.variable.type == own:
                    copy(variable.estimate, link.variable.estimate, own.size)
                if link.variable == variable and link.role & SEEN and not observer:
                    observer = link
    for k in range(engine.a.count):
        rows += factors[k].rows
    if is_glimpsed and rows < height - 1:
        return False
    room = floats(reserve(engine.b, height * (2 * height + 4) + sizes + 64))
    if not observer or engine.top.count > 1:
        return _fit(engine, room, height) < np.inf and _is_unique(room, height)

    point, frame = group[0], observer.variable
    for k in range(observer.factor.arguments):
        other = link_of(observer.factor, k)
        if other.role & SEEN == 0 and other.role and other.variable.type.dim == point.width:
            frame = other.variable
    # The fits so far, each as its cost and its position.
    dim, step = point.width, pointer(room, height * (2 * height + 4) + sizes)
    seed, fits, count = pointer(step, 8), pointer(step, 16), 0
    if point.guessed:
        copy(point.estimate, point.guess, dim)
        if _triangle(engine, room, height) < np.inf:
            return _is_unique(room, height) and _is_linear(engine, room, height)
    # Seeds lie along each of the observer's axes, at the distance that fits best.
    has_front = observer.factor.kind.depth.address != 0
    for direction in range(2 * dim):
        fit = pointer(fits, 4 * count)
        if not (has_front and direction):
            fit[0] = np.inf
        for distance in (1.0, 10.0, 100.0):
            clear(step, 8)
            step[dim - 1 - direction // 2] = -distance if direction % 2 else distance
            retract(engine, frame, frame.estimate, step, seed)
            copy(point.estimate, seed, dim)
            square = _triangle(engine, room, height)
            if square < fit[0]:
                fit[0] = square
                copy(pointer(fit, 1), seed, dim)
        if has_front and direction < 2 * dim - 1:
            continue
        copy(point.estimate, pointer(fit, 1), dim)
        if fit[0] < np.inf:
            fit[0] = _fit(engine, room, height)
            copy(pointer(fit, 1), point.estimate, dim)
            count += 1
            if not is_glimpsed and fit[0] < 1e-6 and _is_unique(room, height):
                return True
    if not count:
        return False
    best = fits
    for k in range(count):
        best = pointer(fits, 4 * k) if fits[4 * k] < best[0] else best
    copy(point.estimate, pointer(best, 1), dim)
    found = _triangle(engine, room, height) < np.inf and _is_unique(room, height)
    for k in range(count if is_glimpsed else 0):
        for j in range(dim):
            step[j] = fits[4 * k + 1 + j] - best[1 + j]
        found &= fits[4 * k] > best[0] + _RIVAL or _image(room, height, step) < _RIVAL
    return found and (not is_glimpsed or _is_linear(engine, room, height))


@helper
def _triangle(engine: Engine, front: Floats, height: int) -> float:
    """The fit's QR, followed by its columns' squares. Returns the squared residual, or infinity."""
    clear(front, height * (height + 1))
    squares, row = pointer(front, height * height), pointer(front, height * (height + 1))
    total = 0.0
    for number in range(engine.a.count):
        factor = at(Factor, engine.a.items[number])
        terms = floats(reserve(engine.d, factor.rows * (1 + factor.columns)))
        if factor.kind and factor.kind.depth:
            bind_factor(factor.kind.depth, factor, np.bool_(True))
            bind(factor.kind.depth, factor.kind.depth.first_output, terms)
            run(engine, factor.kind.depth)
            if not terms[0] > 0:
                return np.inf
        total += evaluate(engine, factor, np.bool_(True), terms)
        for i in range(factor.rows):
            clear(row, height)
            row[height - 1] = terms[i]
            for k in range(factor.arguments):
                link = link_of(factor, k)
                if not link.variable.placed:
                    scatter(link, terms, i, row, squares)
            absorb(front, height, row)
    for j in range(height - 1):
        if not squares[j] < np.inf:
            return np.inf
        clear(row, height)
        row[j] = _DAMPING * np.sqrt(squares[j]) if squares[j] else 1.0
        absorb(front, height, row)
    return total if total < 1e150 else np.inf


@inlined
def _is_unique(front: Floats, height: int) -> bool:
    found = True
    for j in range(height - 1):
        found &= 0 < _UNIQUE**2 * front[height * height + j] < front[j * (height + 1)] ** 2
    return found


@helper
def _back(front: Floats, height: int, x: Floats) -> None:
    """x = R^-1 x."""
    for j in range(height - 2, -1, -1):
        row = pointer(front, j * (height + 1))
        x[j] = (x[j] - dot(pointer(row, 1), pointer(x, j + 1), height - 2 - j, 1)) / row[0]


@helper
def _image(front: Floats, height: int, x: Floats) -> float:
    """|R x|^2."""
    total = 0.0
    for j in range(height - 1):
        total += dot(pointer(front, j * (height + 1)), pointer(x, j), height - 1 - j, 1) ** 2
    return total


@helper
def _fit(engine: Engine, front: Floats, height: int) -> float:
    """Gauss-Newton from the estimates, with halved steps. Returns the squared residual."""
    group, step = many(Variable, engine.top.items), pointer(front, height * (height + 2))
    square = _triangle(engine, front, height)
    for _ in range(_ITERATIONS if square < np.inf else 0):
        for j in range(height - 1):
            step[j] = -front[j * height + height - 1]
        if dot(step, step, height - 1, 1) <= 1e-6 * square + 1e-18:
            break
        _back(front, height, step)
        for k in range(engine.top.count):
            copy(group[k].point, group[k].estimate, group[k].type.size)
        for halving in range(_HALVINGS + 1):
            for k in range(engine.top.count):
                own = group[k]
                retract(engine, own, own.point, pointer(step, own.place), own.estimate)
            found = _triangle(engine, front, height)
            if found < square:
                break
            for j in range(height - 1):
                step[j] *= 0.5 if halving < _HALVINGS - 1 else 0.0
        if not found < square:
            break
        square = found
    return square


@helper
def _is_linear(engine: Engine, front: Floats, height: int) -> bool:
    """Whether the point's information is much the same two sigmas away, whichever way."""
    point, dim = at(Variable, engine.top.items[0]), height - 1
    steps, found = pointer(front, height * (height + 3)), True
    clear(steps, dim * dim)
    for k in range(dim):
        steps[k * dim + k] = 2.0
        _back(front, height, pointer(steps, k * dim))
    copy(point.point, point.estimate, dim)
    for k in range(2 * dim):
        step = pointer(steps, k // 2 * dim)
        for j in range(dim):
            point.estimate[j] = point.point[j] + (1 - k % 2 * 2) * step[j]
        found = found and _triangle(engine, front, height) < np.inf
        found = found and 4 / _NONLINEAR < _image(front, height, step) < 4 * _NONLINEAR
    copy(point.estimate, point.point, dim)
    return found
