"""Solves with the clique tree: back from the roots for a step, and up to them for a covariance."""

import numpy as np

from ..sparse import dense
from ..sparse.compiled import inlined, kernel, pointer
from .evaluation import evaluate
from .fronts import noise
from .memory import push, reserve
from .records import at, clear, copy, floats
from .state import RIGID, Clique, Engine, Factor, Variable, allowance, new_stamp, will_change

# A variable stays as it is unless its change, squared and in sigmas, is this many allowances in a
# new clique, or this many for each of its rows in an old one, where its neighbours lag along with it.
# Nor may that lose much more than linearising does, so a linear graph is solved to `_EXACT`.
_VISIBLE_IN_TOP, _VISIBLE, _EXACT = 0.1, 8.0, 1e-24
# It is undetermined if it moves by this much along a null direction of about unit length.
_INVOLVED = 1e-6


@kernel
def substitute(address: int) -> int:
    """Find the deltas under the new roots, as far down as they change, and count those that do.

    Their old values go to `scratch`. A second solve, with random numbers in the null columns and no
    residual, finds the variables that are undetermined.
    """
    engine = at(Engine, address)
    todo, now, stamp = engine.a, engine.memory.transaction, new_stamp(engine)
    todo.count = engine.moved.count = 0
    most, rows = max(100 * engine.curvature, _EXACT), engine.rows / max(engine.variables, 1)
    in_top = min(_VISIBLE_IN_TOP * allowance(engine), most)
    below = min(_VISIBLE * rows * allowance(engine), most)
    for k in range(engine.roots.count):
        if at(Clique, engine.roots.items[k]).retired != now:
            push(todo, engine.roots.items[k])
    engine.roots.count = 0
    while todo.count:
        todo.count -= 1
        clique = at(Clique, todo.items[todo.count])
        visible = in_top if clique.fresh == now else below
        clique.fresh, is_loose = 0, clique.nulls > 0
        for k in range(clique.variable_count):
            is_loose |= clique.variables[k].waiting != 0
        x = floats(reserve(engine.b, clique.height))
        for for_slack in range(1 + is_loose):
            _solve(clique, x, for_slack)
            row = 0
            for k in range(clique.frontals):
                variable, change, size = clique.variables[k], 0.0, 0.0
                old = variable.slack if for_slack else variable.delta
                for j in range(variable.width):
                    if clique.front[(row + j) * (clique.height + 1)] == RIGID:
                        is_null = not (variable.held or variable.frozen[j])
                        x[row + j] = x[row + j] * is_null if for_slack else old[j]
                        size += is_null
                    change += (x[row + j] - old[j]) ** 2 * clique.diagonal[row + j]
                    size += x[row + j] ** 2 * clique.diagonal[row + j]
                if for_slack:
                    is_waiting = size > _INVOLVED**2
                    if is_waiting != variable.waiting or (is_waiting and change > 1e-20 * size):
                        will_change(engine, variable)
                        variable.waiting, variable.moved = is_waiting, stamp
                        for j in range(variable.width):
                            old[j] = x[row + j] * is_waiting
                elif not change <= visible:
                    will_change(engine, variable)
                    copy(variable.scratch, old, variable.width)
                    copy(old, pointer(x, row), variable.width)
                    variable.moved = stamp
                    push(engine.moved, variable.address)
                row += variable.width
        for number in range(clique.child_count):
            child = clique.children[number]
            k = child.frontals
            while k < child.variable_count and child.variables[k].moved != stamp:
                k += 1
            if k < child.variable_count or child.fresh == now:
                push(todo, child.address)
    return engine.moved.count


@inlined
def _solve(clique: Clique, x: np.ndarray, for_slack: int) -> None:
    row = 0
    for k in range(clique.variable_count):
        variable = clique.variables[k]
        known = variable.slack if for_slack else variable.delta
        for j in range(variable.width):
            x[row] = known[j]
            if k < clique.frontals:
                if clique.front[row * (clique.height + 1)] != RIGID:
                    x[row] = 0.0
                elif for_slack and not (variable.held or variable.frozen[j]):
                    x[row] = RIGID * noise(variable, j) / np.sqrt(clique.diagonal[row] or 1.0)
                else:
                    x[row] *= RIGID * (1 - for_slack)
            row += 1
    x[row] = 1.0 - for_slack
    dense.substitute_backward(clique.front, clique.height, clique.width, x)


@kernel
def paths(address: int, variables: np.ndarray) -> int:
    """List in `a` the cliques from these variables up, children last, and count their columns."""
    engine = at(Engine, address)
    stamp, found, columns = new_stamp(engine), engine.a, 0
    found.count = 0
    for k in range(len(variables)):
        clique, first = at(Variable, variables[k]).clique, found.count
        while clique and clique.mark != stamp:
            clique.mark = stamp
            push(found, clique.address)
            columns += clique.width
            clique = clique.parent
        for i in range((found.count - first) // 2):
            low, high = first + i, found.count - 1 - i
            found.items[low], found.items[high] = found.items[high], found.items[low]
    return columns


@kernel
def whiten(address: int, variables: np.ndarray, rows: np.ndarray, found: np.ndarray) -> None:
    """After `paths`, write L^-1 b for each row b over those variables' steps.

    With Y those results as rows, the covariance of B times the steps is Y Y'.
    """
    engine = at(Engine, address)
    cliques = engine.a
    for number in range(len(rows)):
        for k in range(cliques.count):
            clique = at(Clique, cliques.items[k])
            for i in range(clique.frontals):
                clear(clique.variables[i].scratch, clique.variables[i].width)
        given, target = (
            pointer(rows, number * rows.shape[1]),
            pointer(found, number * found.shape[1]),
        )
        for k in range(len(variables)):
            variable = at(Variable, variables[k])
            for j in range(variable.width):
                variable.scratch[j] += given[j]
            given = pointer(given, variable.width)
        for k in range(cliques.count - 1, -1, -1):
            clique = at(Clique, cliques.items[k])
            x, row = floats(reserve(engine.b, clique.height)), 0
            for i in range(clique.variable_count):
                copy(pointer(x, row), clique.variables[i].scratch, clique.variables[i].width)
                row += clique.variables[i].width
            x[row], row = 0.0, 0
            dense.substitute_forward(clique.front, clique.height, clique.width, x)
            for i in range(clique.variable_count):
                copy(clique.variables[i].scratch, pointer(x, row), clique.variables[i].width)
                row += clique.variables[i].width
            copy(target, x, clique.width)
            target = pointer(target, clique.width)


@kernel
def at_estimate(address: int, factor: int, target: np.ndarray) -> None:
    """Write a factor's whitened residual and blocks."""
    evaluate(at(Engine, address), at(Factor, factor), np.bool_(True), pointer(target, 0))
