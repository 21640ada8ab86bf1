"""Takes the top off the clique tree, and builds a new one in its place.

The top is every dirty clique with its ancestors. The subtrees below it, the *orphans*, stay as they
are, and each acts as one factor on its separator. Factors and orphans are the top's *elements*.
"""

import numpy as np

from ..sparse.calls import address_of
from ..sparse.compiled import Integers, helper, inlined, kernel, pointer
from .edits import relinearize
from .memory import allocate, discard, push, remember, reserve
from .records import NULL, at, clear, floats, many
from .state import (
    CLIQUE,
    CLIQUE_STATE,
    FACTOR_STATE,
    MOVES,
    NORMAL,
    Clique,
    Engine,
    Factor,
    Variable,
    allowance,
    has_starts,
    link_of,
    new_stamp,
    will_change,
)

_NONE = -1
# A top of so few variables costs less to eliminate in a plain order than to order well.
FEW = 24
# A variable joins its child's clique if the zeros that this adds cost fewer flops than a front of its
# own would: this many for each entry that would be passed up, and this many for any front.
_FLOPS_PER_ENTRY, _FLOPS_PER_FRONT = 12, 1500
# A variable that is eliminated again anyway is linearised again for this share of an allowance.
_WORTH_TAKING = 0.3


@kernel
def take_top(address: int) -> int:
    """List the top's variables and elements, and return the count of the variables.

    The variables of new factors are *recent*. They stay near the root, as the next measurements are
    likely to touch them.
    """
    engine = at(Engine, address)
    memory, now, stamp = engine.memory, engine.memory.transaction, new_stamp(engine)
    top, cliques = engine.top, engine.a
    top.count = cliques.count = engine.assembled.count = engine.orphans.count = 0
    for number in range(engine.pending.count):
        factor = at(Factor, engine.pending.items[number])
        is_active = not factor.gone and has_starts(factor)
        is_new = is_active and not factor.active
        if is_new:
            factor.active, engine.rows = 1, engine.rows + factor.rows
            engine.factors += 1
        for k in range(factor.arguments if is_active or factor.gone else 0):
            variable = link_of(factor, k).variable
            if variable.clique:
                push(engine.dirty, variable.clique.address)
            elif is_active and not variable.fixed and variable.mark != stamp:
                variable.mark = stamp
                push(top, variable.address)
            if is_new and factor.kind:
                variable.recent = now
    for number in range(engine.dirty.count):
        clique = at(Clique, engine.dirty.items[number])
        while clique and clique.retired != now:
            clique.retired = now
            push(cliques, clique.address)
            clique = clique.parent

    worth = _WORTH_TAKING * allowance(engine)
    for number in range(cliques.count):
        clique = at(Clique, cliques.items[number])
        for k in range(clique.frontals):
            variable = clique.variables[k]
            if variable.fixed or variable.gone:
                variable.clique = NULL
                continue
            push(top, variable.address)
            link, error = variable.first, 0.0
            while link and (not link.factor.clique or link.factor.clique.retired == now):
                error += link.factor.error
                link = link.next
            if not link and error > worth and not variable.priors:
                relinearize(engine, variable, np.bool_(True))
    for number in range(cliques.count):
        clique = at(Clique, cliques.items[number])
        for k in range(clique.factor_count):
            if clique.factors[k].clique == clique:
                push(engine.assembled, clique.factors[k].address)
        for k in range(clique.child_count):
            if clique.children[k].retired != now:
                push(engine.orphans, clique.children[k].address)
        if clique.form:
            discard(memory, address_of(clique.front))
        push(memory.released, clique.address)
    for number in range(engine.pending.count):
        factor = at(Factor, engine.pending.items[number])
        if factor.active:
            push(engine.assembled, factor.address)
    engine.dirty.count = 0
    return top.count


@kernel
def list_elements(address: int, order: np.ndarray) -> None:
    """Write each element's variables to `a`, after where each list starts, and order a `FEW`.

    That order is the one of arrival, with points before frames, and the recent variables last.
    """
    engine = at(Engine, address)
    count, top = engine.top.count, many(Variable, engine.top.items)
    for number in range(engine.pending.count):
        at(Factor, engine.pending.items[number]).pending = 0
    engine.pending.count, stamp = 0, new_stamp(engine)
    for k in range(count):
        variable = top[k]
        variable.index, variable.mark = k, stamp
        variable.place = variable.number + (variable.type.is_frame << 48)
        variable.place += (variable.recent == engine.memory.transaction) << 49
        place = k
        while count <= FEW and place and top[order[place - 1]].place > variable.place:
            order[place], place = order[place - 1], place - 1
        order[place] = k

    factors, lists = engine.assembled.count, engine.a
    elements = factors + engine.orphans.count
    reserve(lists, elements + 1)
    lists.count = elements + 1
    for element in range(elements):
        lists.items[element] = lists.count
        if element < factors:
            factor = at(Factor, engine.assembled.items[element])
            for k in range(factor.arguments):
                if link_of(factor, k).variable.mark == stamp:
                    push(lists, link_of(factor, k).variable.index)
        else:
            orphan = at(Clique, engine.orphans.items[element - factors])
            for k in range(orphan.frontals, orphan.variable_count):
                push(lists, orphan.variables[k].index)
    lists.items[elements] = lists.count


@kernel
def adjacency(address: int, starts: np.ndarray, widths: np.ndarray) -> int:
    """Write each variable's neighbours to `c`, and count those. A recent one gets a width of 0."""
    engine = at(Engine, address)
    count, lists, elements = len(widths), engine.a, engine.assembled.count + engine.orphans.count
    # Each variable's elements, as a linked list through the places at which it is in `a`.
    members, room = lists.items, reserve(engine.b, 2 * count + 2 * lists.count)
    head, seen, after = room, pointer(room, count), pointer(room, 2 * count)
    owner = pointer(after, lists.count)
    for k in range(count):
        head[k] = seen[k] = _NONE
        variable = at(Variable, engine.top.items[k])
        widths[k] = 0 if variable.recent == engine.memory.transaction else variable.width
    for element in range(elements):
        for place in range(members[element], members[element + 1]):
            after[place], owner[place], head[members[place]] = head[members[place]], element, place
    end = 0
    for k in range(count):
        starts[k], place, found = end, head[k], reserve(engine.c, end + count + 1)
        while place != _NONE:
            for other in range(members[owner[place]], members[owner[place] + 1]):
                found[end] = members[other]
                end += seen[members[other]] != k
                seen[members[other]] = k
            place = after[place]
    starts[count] = end
    return end


@inlined
def _insert(row: Integers, length: int, rank: int) -> None:
    while length and row[length - 1] > rank:
        row[length] = row[length - 1]
        length -= 1
    row[length] = rank


@kernel
def build(address: int, order: np.ndarray) -> bool:
    """Make the cliques for an order of the top. False if holds changed, and it has to be done again."""
    engine = at(Engine, address)
    count, factors, members = len(order), engine.assembled.count, engine.a.items
    elements, top = factors + engine.orphans.count, many(Variable, engine.top.items)
    room = reserve(engine.b, 13 * count + elements)
    # By rank: lists of the elements and the children that it is first to touch; its separator, as a
    # run in `c` and in scalars; and the earlier rank whose clique it joins.
    rank, seen, first_element = room, pointer(room, count), pointer(room, 2 * count)
    first_child, sibling = pointer(room, 3 * count), pointer(room, 4 * count)
    start, length = pointer(room, 5 * count), pointer(room, 6 * count)
    below, width = pointer(room, 7 * count), pointer(room, 8 * count)
    joins, is_joined = pointer(room, 9 * count), pointer(room, 10 * count)
    scalars, made = pointer(room, 11 * count), many(Clique, pointer(room, 12 * count))
    next_element = pointer(room, 13 * count)
    for k in range(count):
        rank[order[k]], scalars[k], is_joined[k] = k, top[order[k]].width, 0
        seen[k] = first_element[k] = first_child[k] = joins[k] = _NONE
    for element in range(elements):
        first = count
        for place in range(members[element], members[element + 1]):
            members[place] = rank[members[place]]
            first = min(first, members[place])
        if first < count:
            next_element[element], first_element[first] = first_element[first], element

    end = 0
    for k in range(count):
        rows = reserve(engine.c, end + count)
        row, size, total, seen[k] = pointer(rows, end), 0, 0, k
        child, element, best = first_child[k], first_element[k], _NONE
        while child != _NONE or element != _NONE:
            if child != _NONE:
                source, number = pointer(rows, start[child]), length[child]
                best = child if best == _NONE or below[child] > below[best] else best
                child = sibling[child]
            else:
                source, number = pointer(members, members[element]), members[element + 1]
                number -= members[element]
                element = next_element[element]
            for place in range(number):
                if seen[source[place]] != k:
                    seen[source[place]] = k
                    _insert(row, size, source[place])
                    size, total = size + 1, total + scalars[source[place]]
        start[k], length[k], below[k], width[k] = end, size, total, scalars[k]
        end += size
        if size:
            sibling[k], first_child[row[0]] = first_child[row[0]], k
        if best != _NONE:
            added = width[best] * ((total + scalars[k]) ** 2 - below[best] ** 2)
            if added <= _FLOPS_PER_ENTRY * below[best] ** 2 + _FLOPS_PER_FRONT:
                joins[k], is_joined[best] = best, 1
                width[k] += width[best]

    is_final = True
    for k in range(count):
        if is_joined[k]:
            continue
        frontals = children = own_factors = 0
        member = k
        while member != _NONE:
            frontals += 1
            child, element = first_child[member], first_element[member]
            while child != _NONE:
                children, child = children + 1 - is_joined[child], sibling[child]
            while element != _NONE:
                own_factors, children = (
                    own_factors + (element < factors),
                    children + (element >= factors),
                )
                element = next_element[element]
            member = joins[member]
        height = width[k] + below[k] + 1
        made[k] = clique = new_clique(engine, frontals + length[k], children, own_factors, height)
        clique.frontals, clique.masked, clique.width = frontals, frontals, width[k]
        for place in range(length[k]):
            clique.variables[frontals + place] = top[order[engine.c.items[start[k] + place]]]
        member, column = k, width[k]
        while member != _NONE:
            frontals, variable = frontals - 1, top[order[member]]
            will_change(engine, variable)
            column -= variable.width
            clique.variables[frontals] = variable
            variable.clique, variable.stiffness = clique, pointer(clique.diagonal, column)
            child, element = first_child[member], first_element[member]
            while child != _NONE:
                if not is_joined[child]:
                    children -= 1
                    clique.children[children], made[child].parent = made[child], clique
                child = sibling[child]
            while element != _NONE:
                if element < factors:
                    own_factors, factor = (
                        own_factors - 1,
                        at(Factor, engine.assembled.items[element]),
                    )
                    remember(engine.memory, factor.address, FACTOR_STATE)
                    clique.factors[own_factors], factor.clique = factor, clique
                else:
                    children, orphan = (
                        children - 1,
                        at(Clique, engine.orphans.items[element - factors]),
                    )
                    remember(engine.memory, orphan.address, CLIQUE_STATE)
                    clique.children[children], orphan.parent = orphan, clique
                element = next_element[element]
            member = joins[member]
        _summarize(clique)
        if not length[k]:
            push(engine.roots, clique.address)
            is_final &= _settle_hold(engine, clique)
    return is_final


@helper
def new_clique(engine: Engine, variables: int, children: int, factors: int, height: int) -> Clique:
    address = allocate(engine.memory, CLIQUE + variables + children + factors + 2 * height)
    clear(address, CLIQUE)
    clique = at(Clique, address)
    clique.variable_count, clique.child_count, clique.factor_count = variables, children, factors
    clique.height, clique.wanted = height, NORMAL
    clique.variables = many(Variable, address + 8 * CLIQUE)
    clique.children = many(Clique, pointer(clique.variables, variables))
    clique.factors = many(Factor, pointer(clique.children, children))
    clique.diagonal = floats(pointer(clique.factors, factors))
    clique.probe = pointer(clique.diagonal, height)
    return clique


@inlined
def is_pinned(variable: Variable) -> bool:
    """Whether some factors move it with the world, and something else keeps it still."""
    still = variable.pins > 0 or variable.fixed != 0
    for j in range(variable.width):
        still |= variable.frozen[j] != 0
    return still and variable.moves > 0


@helper
def _summarize(clique: Clique) -> None:
    for k in range(clique.factor_count):
        factor = clique.factors[k]
        for argument in range(factor.arguments):
            link = link_of(factor, argument)
            clique.anchored |= link.variable.fixed & link.role & MOVES
    for k in range(clique.child_count + clique.frontals):
        if k < clique.child_count:
            child = clique.children[k]
            clique.anchored |= child.anchored
            frame, hold = child.frame, child.hold
            if child.second_hold:
                clique.second_hold = child.second_hold
        else:
            variable = clique.variables[k - clique.child_count]
            clique.anchored |= is_pinned(variable)
            frame = at(Variable, variable.address * (variable.type.is_frame and variable.moves > 0))
            hold = at(Variable, variable.address * variable.held)
        if frame and (not clique.frame or _precedence(frame) < _precedence(clique.frame)):
            clique.frame = frame
        if hold and clique.hold:
            is_earlier = _precedence(hold) < _precedence(clique.hold)
            clique.second_hold = clique.hold if is_earlier else hold
            hold = hold if is_earlier else clique.hold
        if hold:
            clique.hold = hold


@inlined
def _precedence(frame: Variable) -> int:
    """A frame that rules out more motions comes first, and then the earlier."""
    return frame.number - (frame.width << 48)


@inlined
def _settle_hold(engine: Engine, root: Clique) -> bool:
    """A piece has one held frame if nothing anchors it, and otherwise none. True if it had that."""
    variable = root.second_hold
    if not variable and root.hold and (root.anchored or not root.hold.moves):
        variable = root.hold
    if not variable and not root.hold and not root.anchored:
        variable = root.frame
    if variable:
        will_change(engine, variable)
        variable.held = 1 - variable.held
        push(engine.dirty, variable.clique.address)
    return not variable
